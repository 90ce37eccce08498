"""GGML's block types in plain PyTorch. Each decoder takes uint8 [blocks, bytes] and gives float32."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

IQ4_VALUES = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[:, at : at + 2].reshape(-1).clone().view(torch.float16).float()[:, None]


def _planes(data: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes into fields. Each `run` of bytes gives all its lowest fields, then the next ones up."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    return ((data.reshape(len(data), -1, 1, run) >> shifts) & (2**bits - 1)).flatten(1)


def _spread(per_group: Tensor) -> Tensor:
    return per_group.repeat_interleave(256 // per_group.shape[1], dim=1)


def _iq4(codes: Tensor) -> Tensor:
    return torch.tensor(IQ4_VALUES, dtype=torch.float32, device=codes.device)[codes.int()]


def _five_bits(data: Tensor) -> Tensor:
    return _planes(data[:, 4:], 4, 16) + 16 * _planes(data[:, :4], 1, 1)


def _k_affine(b: Tensor, codes: Tensor) -> Tensor:
    """Q4_K and Q5_K keep eight 6-bit scales and eight 6-bit minimums in twelve bytes."""
    first, second, third = b[:, 4:8], b[:, 8:12], b[:, 12:16]
    scales = torch.cat([first & 63, (third & 15) + 16 * (first >> 6)], dim=1)
    minimums = torch.cat([second & 63, (third >> 4) + 16 * (second >> 6)], dim=1)
    return _spread(_half(b, 0) * scales) * codes - _spread(_half(b, 2) * minimums)


def _q2_k(b: Tensor) -> Tensor:
    scales, minimums = _half(b, 80) * (b[:, :16] & 15), _half(b, 82) * (b[:, :16] >> 4)
    return _spread(scales) * _planes(b[:, 16:80], 2, 32) - _spread(minimums)


def _q3_k(b: Tensor) -> Tensor:
    scales = _planes(b[:, 96:104], 4, 8) + 16 * _planes(b[:, 104:108], 2, 4)
    codes = _planes(b[:, 32:96], 2, 32) + 4 * _planes(b[:, :32], 1, 32)
    return _spread(_half(b, 108) * (scales - 32.0)) * (codes - 4.0)


def _q6_k(b: Tensor) -> Tensor:
    codes = _planes(b[:, :128], 4, 64) + 16 * _planes(b[:, 128:192], 2, 32)
    return _spread(_half(b, 208) * b[:, 192:208].view(torch.int8)) * (codes - 32.0)


def _iq4_xs(b: Tensor) -> Tensor:
    scales = _planes(b[:, 4:8], 4, 1) + 16 * _planes(b[:, 2:4], 2, 1)
    return _spread(_half(b, 0) * (scales - 32.0)) * _iq4(_planes(b[:, 8:], 4, 16))


class BlockType(NamedTuple):
    weights: int
    size: int
    decode: Callable[[Tensor], Tensor]


_DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "Q4_0": lambda b: _half(b, 0) * (_planes(b[:, 2:], 4, 16) - 8.0),
    "Q4_1": lambda b: _half(b, 0) * _planes(b[:, 4:], 4, 16) + _half(b, 2),
    "Q5_0": lambda b: _half(b, 0) * (_five_bits(b[:, 2:]) - 16.0),
    "Q5_1": lambda b: _half(b, 0) * _five_bits(b[:, 4:]) + _half(b, 2),
    "Q8_0": lambda b: _half(b, 0) * b[:, 2:].view(torch.int8),
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": lambda b: _k_affine(b, _planes(b[:, 16:], 4, 32)),
    "Q5_K": lambda b: _k_affine(b, _planes(b[:, 48:], 4, 32) + 16 * _planes(b[:, 16:48], 1, 32)),
    "Q6_K": _q6_k,
    "IQ4_NL": lambda b: _half(b, 0) * _iq4(_planes(b[:, 2:], 4, 16)),
    "IQ4_XS": _iq4_xs,
}
BLOCK_TYPES = {
    name: BlockType(*gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]], decode)
    for name, decode in _DECODERS.items()
}
