# mypy: ignore-errors
"""Rotate and quantise activations, reading each row once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import quantise
from .decode_triton import narrow
from .launcher import launch

WIDEST_ROW = 32768  # a row has to fit one program's registers
ROTATIONS = (0, 16, 64, 256)


@triton.jit
def _rotation_matrix(SIZE: tl.constexpr):
    """16 x 16, with copies of `quantise.rotation_matrix(SIZE)` along the diagonal."""
    differ = tl.arange(0, 16)[:, None] ^ tl.arange(0, 16)[None, :]
    matrix = tl.where(differ < SIZE, tl.where((differ & 3) == 3, -0.5, 0.5), 0.0)
    if SIZE == 16:
        matrix *= tl.where((differ >> 2) == 3, -0.5, 0.5)
    return matrix


@triton.jit
def _rotated(x, ROTATION: tl.constexpr, WIDTH: tl.constexpr):
    """A Kronecker product acts on a 16 x 16 tile as one small product from each side."""
    y = tl.dot(tl.reshape(x, (WIDTH // 16, 16)), _rotation_matrix(16).to(x.dtype), input_precision="ieee")
    if ROTATION > 16:
        turned = tl.permute(tl.reshape(y.to(x.dtype), (WIDTH // 256, 16, 16)), (0, 2, 1))
        outer = _rotation_matrix(ROTATION // 16).to(x.dtype)
        y = tl.dot(tl.reshape(turned, (WIDTH // 16, 16)), outer, input_precision="ieee")
        y = tl.permute(tl.reshape(y, (WIDTH // 256, 16, 16)), (0, 2, 1))
    return tl.reshape(y, (WIDTH,))


@triton.jit
def store_codes(out, out_scale, values, row, col, cols, LARGEST: tl.constexpr, SMALLEST: tl.constexpr):
    scale = tl.maximum(tl.max(tl.abs(values), axis=0), SMALLEST) / LARGEST
    tl.store(out_scale + row, scale)
    tl.store(out + row * cols + col, narrow(values * (1.0 / scale), out.dtype.element_ty), mask=col < cols)


@triton.jit
def dyno_quantise_rows(
    out, out_scale, x, cols, stride,
    LARGEST: tl.constexpr, SMALLEST: tl.constexpr, ROTATION: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    col = tl.arange(0, WIDTH)
    loaded = tl.load(x + row * stride + col, mask=col < cols, other=0.0)
    values = _rotated(loaded, ROTATION, WIDTH) if ROTATION else loaded.to(tl.float32)
    store_codes(out, out_scale, values, row, col, cols, LARGEST, SMALLEST)


@triton.jit(do_not_specialize=["count"])
def dyno_rotate(out, x, count, ROTATION: tl.constexpr, WIDTH: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * WIDTH + tl.arange(0, WIDTH)
    inside = at < count.to(tl.int64) * 16
    values = _rotated(tl.load(x + at, mask=inside, other=0.0), ROTATION, WIDTH)
    tl.store(out + at, values.to(out.dtype.element_ty), mask=inside)


def rotate(x: Tensor, group: int) -> Tensor:
    if group not in ROTATIONS:
        return quantise.rotate(x, group)
    x = x.contiguous()
    out = torch.empty_like(x)
    launch(dyno_rotate, (-(-x.numel() // 4096), 1, 1), (out, x), (x.numel() // 16, group, 4096))
    return out


def quantise_rows_into(codes: Tensor, scale: Tensor, x: Tensor, rotation: int = 0) -> None:
    rows, cols = x.shape
    if cols > WIDEST_ROW or rotation not in ROTATIONS:
        return quantise.quantise_rows_into(codes, scale, x, rotation)
    if x.stride(1) != 1:
        x = x.contiguous()
    width = max(256, 1 << (cols - 1).bit_length())
    values = cols, x.stride(0), quantise.LARGEST[codes.dtype], quantise.SMALLEST_PEAK, rotation, width
    launch(dyno_quantise_rows, (rows, 1, 1), (codes, scale, x), values, warps=min(16, max(4, width // 2048)))
