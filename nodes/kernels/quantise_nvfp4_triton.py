# mypy: ignore-errors
"""Quantise activations to NVFP4 in ComfyUI's layout, code for code as comfy-kitchen's reference does."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _nearest_e4m3(value):
    """Adding a large power of two pushes out the bits that E4M3 lacks, and rounds ties to even."""
    exponent = tl.maximum(value.to(tl.int32, bitcast=True) >> 23, 127 - 6)
    large = ((exponent + 20) << 23).to(tl.float32, bitcast=True)
    return (value + large) - large


@triton.jit
def _e2m1_code(value):
    size = tl.abs(value)
    # A tie goes to the even code, hence the two kinds of comparison.
    code = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    code += (size > 2.5).to(tl.int32) + (size >= 3.5) + (size > 5.0)
    return code | ((value.to(tl.int32, bitcast=True) >> 28) & 8)


@triton.jit(do_not_specialize=["rows"])
def dyno_quantise_nvfp4(
    codes, scales, x, tensor_scale, rows, groups, tiles_across, GROUPS: tl.constexpr, ON_GPU: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)
    inside = (group < groups) & (row < rows)
    unit = row * groups + group
    values = tl.load(x + (unit * 16)[:, None] + tl.arange(0, 16)[None, :], mask=inside[:, None], other=0.0)
    values = values.to(tl.float32)

    whole = tl.load(tensor_scale)
    peak = tl.max(tl.abs(values), axis=1)
    # On a GPU, PyTorch divides by a constant through its reciprocal. That decides which way a scale's ties fall.
    sixth = peak * (1 / 6) if ON_GPU else tl.div_rn(peak, 6.0)
    scale = _nearest_e4m3(tl.minimum(tl.div_rn(sixth, whole), 448.0))
    step = (scale * whole)[:, None]
    scaled = tl.where(step == 0, 0.0, tl.div_rn(values, tl.where(step == 0, 1.0, step)))
    even, odd = tl.split(tl.reshape(_e2m1_code(scaled), (GROUPS, 8, 2)))
    pairs = ((even << 4) | odd).to(tl.uint8)
    tl.store(codes + (unit * 8)[:, None] + tl.arange(0, 8)[None, :], pairs, mask=(group < groups)[:, None])

    tiled = (row // 128 * tiles_across + group // 4) * 512 + row % 32 * 16 + row % 128 // 32 * 4 + group % 4
    scale_code = (scale * (1 / 256)).to(tl.float16).to(tl.uint16, bitcast=True) >> 7
    tl.store(scales + tiled, scale_code.to(tl.uint8), mask=group < tiles_across * 4)


def quantise_nvfp4(x: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
    """Codes, padded to 16 rows, and tiled E4M3 block scales."""
    rows, groups = x.shape[0], x.shape[1] // 16
    height, tiles_across = rows + -rows % 128, -(-groups // 4)
    codes = torch.empty((height, groups * 8), dtype=torch.uint8, device=x.device)
    scales = torch.empty((height, tiles_across * 4), dtype=torch.uint8, device=x.device)
    dyno_quantise_nvfp4[(height, -(-groups // 128))](
        codes, scales, x.contiguous(), tensor_scale, rows, groups, tiles_across, 128, x.is_cuda
    )
    return codes[: rows + -rows % 16], scales.view(torch.float8_e4m3fn)
