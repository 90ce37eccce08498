"""The ways to multiply activations by a packed weight."""

from __future__ import annotations

from typing import Any, NamedTuple

import comfy_kitchen
import torch
from torch import Tensor

from ...profiling.stages import stage
from ..kernels import quantise
from ..kernels.backends import REFERENCE, Backend
from ..kernels.packed_weight import LowRank, PackedWeight, Segment
from ..kernels.scaled_mm import torch_scaled_mm
from . import four_bit

EIGHT_BIT = {"fp8": quantise.FP8, "int8": torch.int8}
TORCH = "torch._scaled_mm"
RIVALS = {"fp8": TORCH, "int8": four_bit.KITCHEN}  # of our own kernel
_STORED_AS = {"fp8": "e4m3", "int8": "int8"}
# Fewer rows than this are modulation vectors: sensitive, and too small to gain anything.
FEWEST_FAST_ROWS = 9

Quantised = tuple[Tensor, Tensor]  # 8-bit codes and row scales


class Matmul(NamedTuple):
    precision: str = "exact"  # exact, fp16, fp8, int8 or 4bit
    backend: Backend = REFERENCE
    uncompiled: bool = False  # Python launches each kernel in each step
    vendor: str = ""  # whose kernel multiplies, if it is not the back end's

    @property
    def name(self) -> str:
        return f"{self.precision} ({self.vendor or self.backend.name})"

    @property
    def is_emulated(self) -> bool:
        """It rounds as its precision does, and then multiplies in float32."""
        by_reference = self.precision in EIGHT_BIT and self.backend is REFERENCE
        return self.vendor == four_bit.EMULATED if self.vendor else by_reference

    @property
    def is_repeatable(self) -> bool:
        """Whether a routine can see all that it launches."""
        return self.uncompiled and self.backend is not REFERENCE and not self.vendor


def supports(weight: PackedWeight, product: str) -> bool:
    if product == "exact":
        return True
    rows, cols = weight.shape
    if weight.activations == "never" or rows % 16 or cols % 16:
        return False
    return product != "4bit" or four_bit.supports(weight)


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
    with stage("product", *["float16"] * (path.precision == "fp16")):
        return torch.nn.functional.linear(x, matrix, bias)


def _in_fp16(x: Tensor, weight: PackedWeight, bias: Tensor | None, lora: LowRank | None, path: Matmul) -> Tensor:
    """Each row is scaled to a peak of 1, so activations beyond fp16's range do not overflow."""
    with stage("input scale"):
        peaks = x.abs().amax(dim=1, keepdim=True).clamp(min=quantise.SMALLEST_PEAK)
        scaled = torch.div(x, peaks, out=torch.empty_like(x, dtype=torch.float16))
    out = _exact(scaled, weight, None, lora and (lora[0].half(), lora[1].half()), path)
    with stage("bias"):
        return (out * peaks if bias is None else torch.addcmul(bias, out, peaks)).to(x.dtype)


def _eight_bit(weight: PackedWeight, path: Matmul, scale: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Any]:
    """The weight's codes and row scales."""
    if not needs_scale(weight, path):
        return weight.segments[0].codes.view(EIGHT_BIT[path.precision]), weight.segments[0].row_scale
    scale = weight_scale(weight, path, dtype) if scale is None else scale
    return _unpacked(weight, EIGHT_BIT[path.precision], path, _own_factors(weight, dtype), scale), scale


def _kitchen_int8(
    x: Tensor, weight: PackedWeight, bias: Tensor | None, path: Matmul, scale: Tensor | None, branch: LowRank | None
) -> Tensor:
    """It rotates and quantises the input itself."""
    matrix, scale = _eight_bit(weight, path, scale, x.dtype)
    with stage("product", "int8"):
        out = comfy_kitchen.int8_linear(x, matrix, scale, bias, x.dtype, bool(weight.rotation), weight.rotation or 256)
    with stage("low rank"):
        return out if branch is None else out.addmm_(branch[0], branch[1].T)


def _branch(lora: LowRank | None, path: Matmul, x: Tensor, x_scale: Tensor | None = None) -> LowRank | None:
    """Eight bits would round a LoRA away, so it keeps a 16-bit branch of its own."""
    if lora is None:
        return None
    with stage("low rank"):
        return path.backend.low_rank_mm(x, lora[0], x_scale), lora[1]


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
    if path.precision == "fp16":
        return _in_fp16(x, weight, bias, lora, path)
    branch = _branch(lora, path, x)
    if path.precision == "4bit":
        return four_bit.linear(x, weight, bias, branch, four_bit.VENDORS[path.vendor].multiply, path.backend)
    if path.vendor == four_bit.KITCHEN:
        return _kitchen_int8(x, weight, bias, path, scale, branch)
    with stage("activation quantise"):
        codes = torch.empty(shape, dtype=EIGHT_BIT[path.precision], device=device)
        row_scales = torch.empty(shape[0], dtype=torch.float32, device=device)
        path.backend.quantise_rows_into(codes, row_scales, x, weight.rotation)
    return _in_eight_bits((codes, row_scales), weight, bias, path, scale, x.dtype, branch)


def linear_quantised(
    x: Quantised, weight: PackedWeight, bias: Tensor | None, path: Matmul, scale: Tensor | None, dtype: torch.dtype,
    lora: LowRank | None = None,
) -> Tensor:  # fmt: skip
    """The same for an input that is in FP8 already. The LoRA reads those codes, as it would if it were merged."""
    return _in_eight_bits(x, weight, bias, path, scale, dtype, _branch(lora, path, *x))


def _in_eight_bits(
    x: Quantised, weight: PackedWeight, bias: Tensor | None, path: Matmul, scale: Tensor | None, dtype: torch.dtype,
    branch: LowRank | None,
) -> Tensor:  # fmt: skip
    matrix, scale = _eight_bit(weight, path, scale, dtype)
    with stage("product", path.precision):
        if path.vendor == TORCH:
            return torch_scaled_mm(*x, matrix, scale, bias, branch, dtype)
        return path.backend.scaled_mm(*x, matrix, scale, bias, branch, dtype, path.uncompiled)
