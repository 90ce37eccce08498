"""Encodes Q8_0 and the K-quants, which `ggml` decodes. A K-quant's groups have scales of a few bits, in units that
256 weights share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from torch import Tensor

from . import rounding
from .rounding import Grid, Moments, between

_SUPER_BLOCK = 256


def _planes(fields: Tensor, bits: int, run: int) -> Tensor:
    """The inverse of the decoder's."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)[:, None]
    masked = (fields & (2**bits - 1)).reshape(len(fields), -1, 8 // bits, run)
    return (masked << shifts).sum(dim=2, dtype=torch.uint8).flatten(1)


def _half(values: Tensor) -> Tensor:
    return values.half().flatten().clone().view(torch.uint8).view(-1, 2)


def _in_units(values: Tensor, group: int, extreme: int) -> tuple[Tensor, Tensor]:
    """Each super-block's unit, as fp16 holds it and repeated for each group, and the groups' values in it."""
    parts = values.unflatten(1, (-1, _SUPER_BLOCK // group))
    peak = parts.gather(2, parts.abs().argmax(dim=2, keepdim=True))
    unit = (peak / extreme).clamp(-65504, 65504).half().float().expand_as(parts).flatten(1)
    return unit, values * rounding.inverse(unit)


def _bytes(values: Tensor, count: int) -> Tensor:
    return values.reshape(-1, count).to(torch.int8).view(torch.uint8)


def _affine(matrix: Tensor, moments: Moments | None, group: int, most: int, largest_scale: int) -> list[Tensor]:
    """Codes, scales and minimums by super-block, and the bytes of the two units."""
    groups, importance = matrix.unflatten(1, (-1, group)), rounding.importance_of(moments, matrix, group)
    step, offset = rounding.fit_affine(groups, importance, most)
    (unit, scales), (low_unit, lows) = (_in_units(values, group, largest_scale) for values in (step, -offset))
    pairs = [
        (first(scales).clamp(0, largest_scale), second(lows).clamp(0, largest_scale))
        for first, second in product((torch.floor, torch.ceil), repeat=2)
    ]
    best = rounding.best_of(groups, importance, [Grid(unit * a, -low_unit * b, between(0, most)) for a, b in pairs])
    scales, lows = (rounding.picked(list(choices), best) for choices in zip(*pairs, strict=True))
    codes, count = (
        rounding.rounded(matrix, Grid(unit * scales, -low_unit * lows, between(0, most)), moments),
        _SUPER_BLOCK // group,
    )
    units = torch.cat([_half(unit[:, ::count]), _half(low_unit[:, ::count])], dim=1)
    return [_bytes(codes, _SUPER_BLOCK), _bytes(scales, count), _bytes(lows, count), units]


def _symmetric(matrix: Tensor, moments: Moments | None, half_range: int, half_scale_range: int) -> list[Tensor]:
    """Codes from 0 up, and signed scales, by super-block, and the bytes of the unit."""
    groups, importance = matrix.unflatten(1, (-1, 16)), rounding.importance_of(moments, matrix, 16)
    nearest = between(-half_range, half_range - 1)
    step = rounding.fit_symmetric(groups, importance, -half_range, half_range - 1)
    unit, scales = _in_units(step, 16, -half_scale_range)
    choices = [way(scales).clamp(-half_scale_range, half_scale_range - 1) for way in (torch.floor, torch.ceil)]
    scales = rounding.picked(
        choices, rounding.best_of(groups, importance, [Grid(unit * s, None, nearest) for s in choices])
    )
    codes = rounding.rounded(matrix, Grid(unit * scales, None, nearest), moments)
    return [_bytes(codes + half_range, _SUPER_BLOCK), _bytes(scales, 16), _half(unit[:, ::16])]


def _q2_k(matrix: Tensor, moments: Moments | None) -> list[Tensor]:
    codes, scales, lows, units = _affine(matrix, moments, 16, 3, 15)
    return [scales | (lows << 4), _planes(codes, 2, 32), units]


def _q3_k(matrix: Tensor, moments: Moments | None) -> list[Tensor]:
    codes, scales, unit = _symmetric(matrix, moments, 4, 32)
    scales = scales + 32
    return [_planes(codes >> 2, 1, 32), _planes(codes, 2, 32), _planes(scales, 4, 8), _planes(scales >> 4, 2, 4), unit]


def _q4_k_or_q5_k(bits: int, matrix: Tensor, moments: Moments | None) -> list[Tensor]:
    codes, scales, lows, units = _affine(matrix, moments, 32, 2**bits - 1, 63)
    twelve = [values[:, :4] | (values[:, 4:] >> 4 << 6) for values in (scales, lows)]
    twelve.append((scales[:, 4:] & 15) | (lows[:, 4:] << 4))
    return [units, *twelve, *([_planes(codes >> 4, 1, 32)] if bits == 5 else []), _planes(codes, 4, 32)]


def _q6_k(matrix: Tensor, moments: Moments | None) -> list[Tensor]:
    codes, scales, unit = _symmetric(matrix, moments, 32, 128)
    return [_planes(codes, 4, 64), _planes(codes >> 4, 2, 32), scales, unit]


def _q8_0(matrix: Tensor, moments: Moments | None) -> list[Tensor]:
    step = (matrix.unflatten(1, (-1, 32)).abs().amax(dim=2) / 127).clamp(max=65504).half().float()
    return [_half(step), _bytes(rounding.rounded(matrix, Grid(step, None, between(-127, 127)), moments), 32)]


_ENCODERS: dict[str, Callable[[Tensor, Moments | None], list[Tensor]]] = {
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": partial(_q4_k_or_q5_k, 4),
    "Q5_K": partial(_q4_k_or_q5_k, 5),
    "Q6_K": _q6_k,
    "Q8_0": _q8_0,
}
TYPES = tuple(_ENCODERS)


def encode(matrix: Tensor, kind: str, moments: Moments | None = None) -> Tensor:
    """uint8 [rows, bytes a row], from float32."""
    return torch.cat(_ENCODERS[kind](matrix, moments), dim=1).view(len(matrix), -1)
