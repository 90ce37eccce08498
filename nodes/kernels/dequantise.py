"""From a packed weight's codes to the matrix that they stand for."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .ggml import BLOCK_TYPES
from .packed_weight import LowRank, PackedWeight, Segment
from .quantise import FP8, narrow, rotate

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_VALUES = (*_E2M1, *(-v for v in _E2M1))
# bitsandbytes' two tables. NF4's are quantiles of the normal distribution.
NF4_VALUES = (
    -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
    0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
)  # fmt: skip
BNB_FP4_VALUES = tuple(sign * v / 12 for sign in (1, -1) for v in (0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0))
NIBBLE_VALUES = {
    "int4": (*range(8), *range(-8, 0)),
    "uint4": tuple(range(16)),
    "e2m1": E2M1_VALUES,
    "e2m1_high_first": E2M1_VALUES,
    "nf4": NF4_VALUES,
    "bnb_fp4": BNB_FP4_VALUES,
}
HIGH_NIBBLE_FIRST = ("e2m1_high_first", "nf4", "bnb_fp4")
BYTE_TYPES = {"int8": torch.int8, "e4m3": FP8, "e5m2": torch.float8_e5m2, "mxfp8": FP8}

# Decoding goes through several float32 temporaries, so it works on this many weights at a time.
_CHUNK = 1 << 22


def _bytes_as(data: Tensor, dtype: torch.dtype) -> Tensor:
    if data.device.type == "mps" and dtype.is_floating_point:  # Apple GPUs have no FP8 types
        return torch.arange(256, dtype=torch.uint8).view(dtype).float().to(data.device)[data.int()]
    return data.view(dtype).float()


def _per_group(values: Tensor, codec: str) -> Tensor:
    if codec == "mxfp8":  # a bare exponent
        return (values.int() << 23).view(torch.float32)[..., None]
    return (_bytes_as(values, FP8) if values.dtype == torch.uint8 else values.float())[..., None]


def decode(segment: Segment) -> Tensor:
    """The segment's values in float32."""
    codes, codec = segment.codes, segment.codec
    if codec in BLOCK_TYPES:
        values = BLOCK_TYPES[codec].decode(codes.reshape(-1, BLOCK_TYPES[codec].size))
    elif codec in BYTE_TYPES:
        values = _bytes_as(codes, BYTE_TYPES[codec])
    else:
        pair = (codes >> 4, codes & 15) if codec in HIGH_NIBBLE_FIRST else (codes & 15, codes >> 4)
        table = torch.tensor(NIBBLE_VALUES[codec], dtype=torch.float32, device=codes.device)
        values = table[torch.stack(pair, dim=-1).int()]
    if segment.scales is not None:
        values = values.reshape(*segment.scales.shape, -1) * _per_group(segment.scales, codec)
    if segment.zeros is not None:
        values = values + _per_group(segment.zeros, codec)
    values = values.reshape(segment.rows, -1)[:, : segment.cols]
    if segment.row_scale is not None:
        values = values * segment.row_scale[:, None]
    return values if segment.col_scale is None else values * segment.col_scale


def dequantise_into(
    out: Tensor, segment: Segment, out_scale: Tensor | None = None, factors: LowRank | None = None
) -> None:
    """Write the segment, plus its share of the factors' product, to its place in `out`.
    An 8-bit `out` holds each row divided by its `out_scale`."""
    step, cols = max(1, _CHUNK // segment.cols), slice(segment.left, segment.left + segment.cols)
    for start in range(0, segment.rows, step):
        values = decode(segment.take_rows(slice(start, start + step)))
        rows = slice(segment.top + start, segment.top + start + len(values))
        if factors is not None:
            values = torch.addmm(values, factors[1][rows].float(), factors[0][:, cols].float())
        if out_scale is not None:
            values = narrow(values / out_scale[rows, None], out.dtype)
        out[rows, cols] = values


def dense(
    weight: PackedWeight,
    dtype: torch.dtype = torch.float32,
    unpack: Callable[[Tensor, Segment], None] = dequantise_into,
) -> Tensor:
    """The matrix that a packed weight stands for."""
    plain = not weight.rotation and weight.up is None
    out = torch.empty(weight.shape, dtype=dtype if plain else torch.float32, device=weight.device)
    for segment in weight.segments:
        unpack(out, segment)
    if weight.rotation:
        out = rotate(out, weight.rotation)
    for segment, factors in zip(weight.segments, weight.factors, strict=True):
        if factors is not None:
            rows, cols = (
                slice(segment.top, segment.top + segment.rows),
                slice(segment.left, segment.left + segment.cols),
            )
            out[rows, cols].addmm_(factors[1][rows].float(), factors[0][:, cols].float())
    return out.to(dtype)
