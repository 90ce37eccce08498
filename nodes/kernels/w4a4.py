"""Four-bit weights times four-bit activations, in plain PyTorch: the reference for other people's kernels."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from . import dequantise
from .packed_weight import GELU_SHIFT, LowRank, Segment
from .quantise import FP8, SMALLEST_PEAK, nvfp4_scale

INT4_GROUP, FP4_GROUP = 64, 16


class Part(NamedTuple):
    """One segment of a layer, with its own share of all that goes with it."""

    x: Tensor
    segment: Segment
    factors: LowRank | None
    bias: Tensor | None
    input_scale: float | None  # calibrated, for NVFP4


def rounded_to_int4(x: Tensor, unsigned: bool) -> Tensor:
    groups, (least, most) = x.unflatten(1, (-1, INT4_GROUP)), (0, 15) if unsigned else (-7, 7)
    step = groups.abs().amax(dim=2, keepdim=True).clamp(min=SMALLEST_PEAK) / most
    return ((groups / step).round().clamp(least, most) * step).flatten(1)


def nearest_e2m1(values: Tensor) -> Tensor:
    spacing = values.abs().clamp(1, 4).log2().floor().exp2() / 2  # it has one bit of mantissa
    return ((values / spacing).round() * spacing).clamp(-6, 6)


def rounded_to_nvfp4(x: Tensor, tensor_scale: Tensor | float) -> Tensor:
    groups = x.unflatten(1, (-1, FP4_GROUP))
    step = (groups.abs().amax(dim=2, keepdim=True) / 6 / tensor_scale).clamp(max=448).to(FP8).float() * tensor_scale
    return (nearest_e2m1(groups / step.clamp(min=SMALLEST_PEAK)) * step).flatten(1)


def emulated(part: Part) -> Tensor:
    x, segment, factors, bias, input_scale = part
    smoothing, sums = 1.0 if segment.col_scale is None else segment.col_scale, segment.shifted_sums
    smoothed = (x.float() + (0.0 if sums is None else GELU_SHIFT)) * smoothing
    if segment.codec == "int4":
        rounded = rounded_to_int4(smoothed, unsigned=sums is not None)
    else:
        rounded = rounded_to_nvfp4(smoothed, input_scale or nvfp4_scale(smoothed))
    out = rounded @ dequantise.decode(replace(segment, col_scale=None)).T
    if factors is not None:
        out += x.float() @ factors[0].float().T @ factors[1].float().T
    if sums is not None:
        out -= sums
    return (out if bias is None else out + bias).to(x.dtype)
