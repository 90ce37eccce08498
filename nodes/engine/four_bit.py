"""The 4-bit product of SVDQuant and NVFP4 layers, through comfy-kitchen's kernels or Nunchaku's.

Weights stay in the one layout that every other path reads, so each call lays them out as its kernel wants.
"""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import comfy_kitchen
import torch
from torch import Tensor

from ...profiling.stages import stage
from ..formats import nunchaku_layers, nvfp4
from ..kernels import quantise, w4a4
from ..kernels.backends import Backend
from ..kernels.packed_weight import GELU_SHIFT, LowRank, PackedWeight
from ..kernels.w4a4 import Part

KITCHEN, NUNCHAKU, EMULATED = "comfy-kitchen", "Nunchaku", "emulated"
_NUNCHAKU_CARDS = {"int4": ((7, 5), (8, 0), (8, 6), (8, 9)), "fp4": ((12, 0), (12, 1))}
_LEAST_RANK = 16

Multiply = Callable[[Part, Backend], Tensor]


def supports(weight: PackedWeight) -> bool:
    segments = weight.segments
    in_one_line = not any(s.top for s in segments) or not any(s.left for s in segments)
    alike = len({s.codec == "int4" for s in segments}) == 1
    scaled = all(s.codec in ("int4", "e2m1", "e2m1_high_first") and s.scales is not None for s in segments)
    return in_one_line and alike and scaled and not weight.rotation and not any(s.cols % 32 for s in segments)


def number_format(weight: PackedWeight) -> str:
    return "int4" if weight.segments[0].codec == "int4" else "fp4"


def has_tensor_cores(weight: PackedWeight, capability: tuple[int, int]) -> bool:
    """Hopper and Blackwell still take int4, and emulate it slowly."""
    return (7, 5) <= capability < (9, 0) if number_format(weight) == "int4" else capability >= (10, 0)


def vendors(weight: PackedWeight, capability: tuple[int, int], forced: bool) -> list[str]:
    """Whose kernels could take this weight on this card. Importing a Nunchaku that was built for another torch can
    take the process down, so Dyno is the first to do so only where the user has asked for 4 bits."""
    numbers = number_format(weight)
    found = [KITCHEN] if numbers == "int4" or capability >= (10, 0) else []
    suits_nunchaku = weight.format == "svdquant" and capability in _NUNCHAKU_CARDS[numbers]
    has_nunchaku = importlib.util.find_spec("nunchaku") if forced else "nunchaku" in sys.modules
    return [*found, NUNCHAKU] if suits_nunchaku and has_nunchaku else found


def _smoothing_and_factors(part: Part) -> tuple[Tensor, Tensor, Tensor]:
    """SVDQuant's kernels cannot do without them."""
    x, segment = part.x, part.segment
    smooth = x.new_ones(segment.cols) if segment.col_scale is None else segment.col_scale.reciprocal().to(x.dtype)
    return smooth, *(part.factors or (x.new_zeros(_LEAST_RANK, segment.cols), x.new_zeros(segment.rows, _LEAST_RANK)))


def _kitchen_int4(part: Part) -> Tensor:
    x, segment, _, bias, _ = part
    assert segment.scales is not None
    (smooth, down, up), sums = _smoothing_and_factors(part), segment.shifted_sums
    unsigned = sums is not None
    with stage("activation quantise"):
        shifted = x + GELU_SHIFT if unsigned else x
        codes, scales, hidden = comfy_kitchen.quantize_svdquant_w4a4(
            shifted, smooth, down.T.contiguous(), act_unsigned=unsigned, lora_x=x
        )
    with stage("unpack"):
        steps = segment.scales if segment.row_scale is None else segment.scales * segment.row_scale[:, None]
        steps = steps.T.to(x.dtype).contiguous()
        bias = bias if sums is None else (-sums if bias is None else bias - sums).to(x.dtype)
    with stage("product", "int4"):
        matrix = segment.codes.view(torch.int8)
        return comfy_kitchen.scaled_mm_svdquant_w4a4(codes, matrix, scales, steps, hidden, up, bias, unsigned)[: len(x)]


def _kitchen_fp4(part: Part, kernels: Backend) -> Tensor:
    x, segment, factors, bias, calibrated = part
    with stage("input scale"):
        smoothed = x if segment.col_scale is None else x * segment.col_scale.to(x.dtype)
    with stage("activation quantise"):
        scale = x.new_full((), calibrated, dtype=torch.float32) if calibrated else quantise.nvfp4_scale(smoothed)
        codes, block_scales = kernels.quantise_nvfp4(smoothed, scale)
    with stage("unpack"):
        matrix, matrix_scales = nvfp4.in_comfy_layout(segment)
        rows = x.new_ones(1, dtype=torch.float32) if segment.row_scale is None else segment.row_scale
    with stage("product", "fp4"):
        # The kernel takes one scale for the whole weight. Where rows have their own, they follow it, before the bias.
        whole, fused_bias = (rows[0], bias) if segment.rows_share_scale else (rows.abs().amax(), None)
        out = comfy_kitchen.scaled_mm_nvfp4(
            codes, matrix, scale, whole, block_scales, matrix_scales, fused_bias, x.dtype
        )
        out = out[: len(x)]
        if not segment.rows_share_scale:
            ratios = (rows / whole.clamp(min=quantise.SMALLEST_PEAK)).to(x.dtype)
            out = out * ratios if bias is None else torch.addcmul(bias, out, ratios)
    with stage("low rank"):
        return out if factors is None else out.addmm_(x @ factors[0].T, factors[1].T)


def _kitchen(part: Part, kernels: Backend) -> Tensor:
    return _kitchen_int4(part) if part.segment.codec == "int4" else _kitchen_fp4(part, kernels)


def _nunchaku(part: Part, _: Backend) -> Tensor:
    from nunchaku.ops.gemm import svdq_gemm_w4a4_cuda
    from nunchaku.ops.quantize import svdq_quantize_w4a4_act_fuse_lora_cuda

    x, segment, fp4 = part.x, part.segment, part.segment.codec != "int4"
    with stage("unpack"):
        tiled = nunchaku_layers.in_tiles(segment, *_smoothing_and_factors(part), part.bias)
    with stage("activation quantise"):
        codes, scales, hidden = svdq_quantize_w4a4_act_fuse_lora_cuda(
            x, lora_down=tiled["proj_down"], smooth=tiled["smooth_factor"], fp4=fp4
        )
    with stage("product", "fp4" if fp4 else "int4"):
        out = x.new_empty(len(x), segment.rows)
        svdq_gemm_w4a4_cuda(
            act=codes, wgt=tiled["qweight"], out=out, ascales=scales, wscales=tiled["wscales"], lora_act_in=hidden,
            lora_up=tiled["proj_up"], bias=tiled.get("bias"), fp4=fp4, wcscales=tiled.get("wcscales"),
        )  # fmt: skip
    return out


def _emulated(part: Part, _: Backend) -> Tensor:
    with stage("product"):
        return w4a4.emulated(part)


def _emulated_nunchaku(part: Part, _: Backend) -> Tensor:
    """Outside its own fused feed-forward it rounds to signed codes, and it has no scale for the whole input."""
    return w4a4.emulated(part._replace(segment=replace(part.segment, shifted_sums=None), input_scale=1.0))


class Vendor(NamedTuple):
    multiply: Multiply
    reference: Multiply  # of the same arithmetic


VENDORS = {
    KITCHEN: Vendor(_kitchen, _emulated),
    NUNCHAKU: Vendor(_nunchaku, _emulated_nunchaku),
    EMULATED: Vendor(_emulated, _emulated),
}


def linear(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, branch: LowRank | None, multiply: Multiply, kernels: Backend
) -> Tensor:
    """`branch` is a LoRA's hidden state and its second factor."""
    outs: list[Tensor] = []
    for segment, own in zip(weight.segments, weight.factors, strict=True):
        rows, cols = slice(segment.top, segment.top + segment.rows), slice(segment.left, segment.left + segment.cols)
        factors = own and (own[0][:, cols].to(x.dtype), own[1][rows].to(x.dtype))
        its_bias = None if bias is None or segment.left else bias[rows]
        out = multiply(Part(x[:, cols].contiguous(), segment, factors, its_bias, weight.input_scale), kernels)
        outs.append(outs.pop().add_(out) if segment.left else out)
    out = outs[0] if len(outs) == 1 else torch.cat(outs, dim=1)
    with stage("low rank"):
        return out if branch is None else out.addmm_(branch[0], branch[1].T)
