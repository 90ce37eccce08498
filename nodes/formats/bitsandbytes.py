"""bitsandbytes' NF4 and FP4, as Forge and diffusers save them. A weight is flat, with a scale for each block
of it, and those scales may themselves be quantised ("nested")."""

from __future__ import annotations

import math
import re
from typing import Any

import torch
from torch import Tensor

from ..kernels import dequantise
from ..kernels.packed_weight import PackedWeight, Segment
from .containers.checkpoint import element_count
from .containers.safetensors_file import parse_json
from .errors import ANOTHER_FILE, BadFile
from .state import Value

_SETTINGS = re.compile(r"(.+)\.quant_state\.bitsandbytes__(\w+)")
_CODECS = {"nf4": "nf4", "fp4": "bnb_fp4"}


def _take(tensors: dict[str, Tensor], name: str, count: int) -> Tensor:
    if name not in tensors:
        raise BadFile(f"lacks {name}, which bitsandbytes' formats need")
    if tensors[name].numel() != count:
        raise BadFile(f"is damaged: {name} has {tensors[name].numel():,} values, not {count:,}")
    return tensors.pop(name).reshape(-1)


def _block_size(name: str, size: Any) -> int:
    if size not in [2**n for n in range(4, 13)]:
        raise BadFile(f"is damaged: it claims that {name} has blocks of {str(size)[:40]}")
    return int(size)


def _scales(tensors: dict[str, Tensor], name: str, settings: dict[str, Any], count: int) -> Tensor:
    scales = _take(tensors, f"{name}.absmax", count)
    if scales.dtype == torch.uint8:
        block, offset = _block_size(name, settings.get("nested_blocksize")), settings.get("nested_offset")
        if not isinstance(offset, (int, float)):
            raise BadFile(f"is damaged: the nested scales of {name} have no offset")
        outer = _take(tensors, f"{name}.nested_absmax", -(-count // block)).float().repeat_interleave(block)
        scales = _take(tensors, f"{name}.nested_quant_map", 256).float()[scales.int()] * outer[:count] + offset
    if not scales.is_floating_point() or not scales.float().isfinite().all():
        raise BadFile(f"is damaged: {name}.absmax holds something other than finite numbers")
    return scales.float()


def _weight(tensors: dict[str, Tensor], name: str, kind: str, settings: dict[str, Any]) -> Value:
    shape, block = settings.get("shape", ()), _block_size(name, settings.get("blocksize"))
    count, table = element_count(name, shape), _take(tensors, f"{name}.quant_map", 16).float()
    codec = _CODECS.get(kind)
    # Forge saves the table in the model's own 16-bit type. bitsandbytes never reads it.
    if not codec or not count or not torch.allclose(table, torch.tensor(dequantise.NIBBLE_VALUES[codec]), rtol=0.01):
        raise BadFile(f"holds {name} in a scheme of bitsandbytes' that Dyno does not know", ANOTHER_FILE)
    if name in tensors:  # its bytes may be stored under any type
        tensors[name] = tensors[name].reshape(-1).view(torch.uint8)
    codes, scales = _take(tensors, name, -(-count // 2)), _scales(tensors, name, settings, -(-count // block))

    if len(shape) == 2 and (group := math.gcd(shape[1], block)) >= 16:
        # Where a block runs on into the next row, each of its parts gets the scale.
        scales = scales.repeat_interleave(block // group)[: count // group] if group < block else scales
        segment = Segment(codec, codes.view(shape[0], -1), shape[1], scales=scales.view(shape[0], -1))
        return PackedWeight(codec, (segment,), activations="allowed")
    blocks = torch.nn.functional.pad(codes, (0, -len(codes) % (block // 2))).view(-1, block // 2)
    return dequantise.decode(Segment(codec, blocks, block, scales=scales[:, None])).reshape(-1)[:count].view(shape)


def is_in(tensors: dict[str, Tensor]) -> bool:
    return any(map(_SETTINGS.fullmatch, tensors))


def extract(tensors: dict[str, Tensor]) -> dict[str, Value]:
    """Takes bitsandbytes' layers out of `tensors`."""
    weights = {}
    for match in filter(None, map(_SETTINGS.fullmatch, list(tensors))):
        text = tensors.pop(match[0]).reshape(-1).view(torch.uint8).numpy().tobytes()
        weights[match[1]] = _weight(tensors, match[1], match[2], parse_json(text, match[0][:200]))
    return weights
