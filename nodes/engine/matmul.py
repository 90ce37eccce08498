"""The ways to multiply activations by a packed weight."""

from __future__ import annotations

from typing import Any, NamedTuple

import comfy_kitchen
import torch
from torch import Tensor

from ...profiling.stages import stage
from ..formats import nvfp4
from ..kernels import quantise
from ..kernels.backends import REFERENCE, Backend
from ..kernels.packed_weight import LowRank, PackedWeight, Segment

EIGHT_BIT = {"fp8": quantise.FP8, "int8": torch.int8}
_STORED_AS = {"fp8": "e4m3", "int8": "int8"}
# Fewer rows than this are modulation vectors: sensitive, and too small to gain anything.
FEWEST_FAST_ROWS = 9

Quantised = tuple[Tensor, Tensor]  # 8-bit codes and row scales


class Matmul(NamedTuple):
    precision: str = "exact"  # exact, fp8, int8 or fp4
    backend: Backend = REFERENCE
    uncompiled: bool = False  # Python launches each kernel in each step

    @property
    def name(self) -> str:
        return f"{self.precision} ({self.backend.name})"


def supports(weight: PackedWeight, product: str) -> bool:
    if product == "exact":
        return True
    rows, cols = weight.shape
    if weight.activations == "never" or rows % 16 or cols % 16:
        return False
    return product != "fp4" or (weight.format == "nvfp4" and len(weight.segments) == 1)


def _ready_to_multiply(weight: PackedWeight, product: str) -> bool:
    """Whether its codes and row scales are the whole of it."""
    first, *others = weight.segments
    extras = first.scales, first.zeros, first.col_scale, weight.down
    return not others and first.codec == _STORED_AS[product] and all(extra is None for extra in extras)


def _own_factors(weight: PackedWeight, dtype: torch.dtype) -> list[LowRank | None]:
    return [own and (own[0].to(dtype), own[1].to(dtype)) for own in weight.factors]


def _unpacked(
    weight: PackedWeight, dtype: torch.dtype, path: Matmul, factors: list[LowRank | None], scale: Tensor | None = None
) -> Tensor:
    """Factors are added here, in float32, on the way out. That is nearly free, whereas a branch of their
    own would read the input and write the output a second time."""
    with stage("unpack"):
        out = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for segment, its_factors in zip(weight.segments, factors, strict=True):
            path.backend.dequantise_into(out, segment, scale, its_factors)
    return out


def needs_scale(weight: PackedWeight, path: Matmul) -> bool:
    return path.precision in EIGHT_BIT and not _ready_to_multiply(weight, path.precision)


def weight_scale(weight: PackedWeight, path: Matmul, dtype: torch.dtype) -> Tensor | None:
    """The row scales that an 8-bit product needs. They take a pass over the weight, so keep them."""
    if not needs_scale(weight, path):
        return None
    matrix = _unpacked(weight, dtype, path, _own_factors(weight, dtype))
    return quantise.row_scales(matrix.abs_().amax(dim=1, keepdim=True), EIGHT_BIT[path.precision])


def unpacked_to_fp8(weight: PackedWeight, device: torch.device) -> PackedWeight:
    """The matrix that an FP8 product would unpack in every call, worked out once on `device`."""
    if not supports(weight, "fp8") or _ready_to_multiply(weight, "fp8"):
        return weight
    there = weight.to(device)
    matrix = _unpacked(there, torch.float32, Matmul(), _own_factors(there, torch.float32))
    codes, scale = quantise.quantise_rows(matrix, quantise.FP8)
    segment = Segment("e4m3", codes.view(torch.uint8), weight.shape[1], row_scale=scale).to(weight.device)
    return PackedWeight(f"{weight.format} as fp8", (segment,), rotation=weight.rotation)


def _exact(x: Tensor, weight: PackedWeight, bias: Tensor | None, lora: LowRank | None, path: Matmul) -> Tensor:
    kernels, factors = path.backend, _own_factors(weight, x.dtype)
    if lora is not None:
        with stage("low rank"):
            down, up = kernels.rotate(lora[0], weight.rotation) if weight.rotation else lora[0], lora[1]
            factors = [
                (torch.cat([own[0], down]), torch.cat([own[1], up], 1)) if own else (down, up) for own in factors
            ]
    if weight.rotation:
        with stage("input scale"):
            x = kernels.rotate(x, weight.rotation)
    matrix = _unpacked(weight, x.dtype, path, factors)
    with stage("product"):
        return torch.nn.functional.linear(x, matrix, bias)


def _four_bit(x: Tensor, weight: PackedWeight, bias: Tensor | None, branch: LowRank | None, kernels: Any) -> Tensor:
    (segment,) = weight.segments
    assert segment.scales is not None and segment.row_scale is not None
    if segment.col_scale is not None:
        with stage("input scale"):
            x = x * segment.col_scale.to(x.dtype)
    with stage("activation quantise"):
        calibrated = weight.input_scale
        scale = quantise.nvfp4_scale(x) if calibrated is None else x.new_full((), calibrated, dtype=torch.float32)
        codes, block_scales = kernels.quantise_nvfp4(x, scale)
    with stage("unpack"):
        matrix, matrix_scales = nvfp4.in_comfy_layout(segment)
    with stage("product", "fp4"):
        out = comfy_kitchen.scaled_mm_nvfp4(
            codes, matrix, scale, segment.row_scale[0], block_scales, matrix_scales, bias, x.dtype
        )[: len(x)]
    with stage("low rank"):
        return out if branch is None else out.addmm_(branch[0], branch[1].T)


def linear(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    path: Matmul,
    scale: Tensor | None = None,
    lora: LowRank | None = None,
) -> Tensor:
    """`x @ weight.T + bias` for a matrix `x`. `scale` is `weight_scale(weight, path)`."""
    shape, device = x.shape, x.device
    if path.precision == "exact" or shape[0] < FEWEST_FAST_ROWS:
        return _exact(x, weight, bias, lora, path)
    branch = None
    if lora is not None:  # eight bits would round a LoRA away, so it keeps a 16-bit branch of its own
        with stage("low rank"):
            branch = path.backend.low_rank_mm(x, lora[0]), lora[1]
    if path.precision == "fp4":
        return _four_bit(x, weight, bias, branch, path.backend)
    with stage("activation quantise"):
        codes = torch.empty(shape, dtype=EIGHT_BIT[path.precision], device=device)
        row_scales = torch.empty(shape[0], dtype=torch.float32, device=device)
        path.backend.quantise_rows_into(codes, row_scales, x, weight.rotation)
    return linear_quantised((codes, row_scales), weight, bias, path, scale, x.dtype, branch)


def linear_quantised(
    x: Quantised,
    weight: PackedWeight,
    bias: Tensor | None,
    path: Matmul,
    scale: Tensor | None,
    dtype: torch.dtype,
    branch: LowRank | None = None,
) -> Tensor:
    if needs_scale(weight, path):
        scale = weight_scale(weight, path, dtype) if scale is None else scale
        matrix = _unpacked(weight, EIGHT_BIT[path.precision], path, _own_factors(weight, dtype), scale)
    else:
        matrix, scale = weight.segments[0].codes.view(EIGHT_BIT[path.precision]), weight.segments[0].row_scale
    with stage("product", path.precision):
        return path.backend.scaled_mm(*x, matrix, scale, bias, branch, dtype, path.uncompiled)
