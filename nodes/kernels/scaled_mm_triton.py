# mypy: ignore-errors
"""An FP8 or int8 matrix product that also applies the scales, the low-rank branch and the bias, so that
the output is written once."""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..host import cards
from . import scaled_mm as reference
from .launcher import launch


class Tiling(NamedTuple):
    rows: int
    cols: int
    depth: int
    warps: int
    stages: int
    dots: int = 1  # in each turn, which share its depth


HOPPER = Tiling(128, 256, 128, 8, 4)
# It fits the 99 KB of shared memory on consumer cards. With one 8-bit dot a turn, Triton 3.8 would carry the operands
# byte by byte there, and spill them.
SMALL = Tiling(128, 128, 64, 4, 4, dots=2)
NARROW = {HOPPER: Tiling(64, 64, 128, 4, 4), SMALL: Tiling(64, 64, 64, 4, 3)}  # for a LoRA's first product
# PyTorch's own kernel has no low-rank branch. It runs a tenth quicker, but takes thrice as long to launch,
# which is the greater cost where Python launches every product and this one is over in a quarter of a millisecond.
BRIEF_OPERATIONS = 4e11


@functools.cache
def tiling(device: torch.device) -> Tiling:
    return HOPPER if cards.capability(device)[0] == cards.HOPPER else SMALL


@triton.jit(do_not_specialize=["M"])
def dyno_gemm(
    out, x, x_scale, w, w_scale, bias, hidden, up, M, N, K, R,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, WHOLE: tl.constexpr, INT: tl.constexpr,
    DOTS: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs cover eight tile rows, so that they share operands in the L2 cache.
    band = 8 * tl.cdiv(N, BN)
    first = tl.program_id(0) // band * 8
    height = tl.minimum(tl.cdiv(M, BM) - first, 8)
    m0 = (first + tl.program_id(0) % band % height) * BM
    n0 = tl.program_id(0) % band // height * BN
    m = m0 + tl.arange(0, BM)
    n = n0 + tl.arange(0, BN)
    m_in = tl.minimum(m, M - 1).to(tl.int64)
    n_in = tl.minimum(n, N - 1)

    total = tl.zeros((BM, BN), tl.int32 if INT else tl.float32)
    STEP: tl.constexpr = BK // DOTS
    k = tl.arange(0, STEP)
    x_at = x + m_in[:, None] * K + k[None, :]
    w_at = w + n_in[None, :] * K + k[:, None]
    for start in range(0, K, BK):
        for dot in tl.static_range(DOTS):
            if WHOLE:
                a, b = tl.load(x_at), tl.load(w_at)
            else:
                a = tl.load(x_at, mask=k[None, :] < K - start - dot * STEP, other=0.0)
                b = tl.load(w_at, mask=k[:, None] < K - start - dot * STEP, other=0.0)
            total = tl.dot(a.to(b.dtype), b, total, out_dtype=total.dtype)
            x_at += STEP
            w_at += STEP

    result = total.to(tl.float32)
    if x_scale is not None:
        result *= tl.load(x_scale + m_in)[:, None]
    if w_scale is not None:
        result *= tl.load(w_scale + n_in)[None, :]
    if hidden is not None:
        BR: tl.constexpr = 1024 // up.dtype.element_ty.primitive_bitwidth  # more would not fit shared memory
        for start in range(0, R, BR):
            r = start + tl.arange(0, BR)
            left = tl.load(hidden + m_in[:, None] * R + r[None, :], mask=r[None, :] < R, other=0.0)
            right = tl.load(up + n_in[None, :] * R + r[:, None], mask=r[:, None] < R, other=0.0)
            result = tl.dot(left, right, result)
    if bias is not None:
        result += tl.load(bias + n_in).to(tl.float32)[None, :]
    inside = (m[:, None] < M) & (n[None, :] < N)
    tl.store(out + m.to(tl.int64)[:, None] * N + n[None, :], result.to(out.dtype.element_ty), mask=inside)


def _product(tile: Tiling, dtype: torch.dtype, *tensors: Tensor | None) -> Tensor:
    """`tensors` are the kernel's inputs."""
    x, _, w, *_, up = tensors
    (rows, depth), cols = x.shape, w.shape[0]
    out, rank = x.new_empty((rows, cols), dtype=dtype), 0 if up is None else up.shape[1]
    grid = -(-rows // tile.rows) * -(-cols // tile.cols), 1, 1
    values = rows, cols, depth, rank, *tile[:3], depth % tile.depth == 0, x.dtype == torch.int8, tile.dots
    launch(dyno_gemm, grid, (out, *tensors), values, tile.warps, tile.stages)
    return out


def low_rank_mm(x: Tensor, down: Tensor, x_scale: Tensor | None = None) -> Tensor:
    """PyTorch has no kernel for codes, and on Hopper its other one takes several times as long to launch as to run."""
    tile = tiling(x.device)
    pays = tile is HOPPER or x_scale is not None
    if not pays or down.dtype.itemsize != 2 or not (x.is_contiguous() and down.is_contiguous()):
        return reference.low_rank_mm(x, down, x_scale)
    return _product(NARROW[tile], down.dtype, x, x_scale, down, None, None, None, None)


def scaled_mm(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    low_rank: tuple[Tensor, Tensor] | None,
    dtype: torch.dtype,
    uncompiled: bool = False,
) -> Tensor:
    (rows, depth), cols = x.shape, w.shape[0]
    tile, integer = tiling(x.device), x.dtype == torch.int8
    brief = uncompiled and 2 * rows * cols * depth < BRIEF_OPERATIONS
    if tile is HOPPER and not integer and low_rank is None and dtype == torch.bfloat16 and not brief:
        try:
            return reference.torch_scaled_mm(x, x_scale, w, w_scale, bias, None, dtype)
        except RuntimeError as fault:  # cuBLAS has no kernel for some products, and says so before it launches any
            if "CUBLAS_STATUS_NOT_SUPPORTED" not in str(fault):
                raise
    return _product(tile, dtype, x, x_scale, w, w_scale, bias, *low_rank or (None, None))
