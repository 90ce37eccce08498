# mypy: ignore-errors
"""The fused kernels. `fused` has the plain reference of each."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import quantise
from .decode_triton import narrow
from .launcher import launch
from .quantise_triton import store_codes

GATED_AT_ONCE = 2048
_FP8_LIMITS = quantise.LARGEST[quantise.FP8], quantise.SMALLEST_PEAK


@triton.jit
def _gated(gate, up, gate_stride, up_stride, row, col, COLS: tl.constexpr):
    g = tl.load(gate + row * gate_stride + col, mask=col < COLS, other=0.0).to(tl.float32)
    if up is None:  # GELU's tanh is a sigmoid too, of 2 sqrt(2 / pi) (g + 0.044715 g^3)
        factor, bits = g, g * (g * g * -0.1029432395800235 - 2.302208198144325)
    else:
        factor = g * tl.load(up + row * up_stride + col, mask=col < COLS, other=0.0).to(tl.float32)
        bits = g * -1.4426950408889634
    root = tl.rsqrt(1.0 + tl.exp2(bits))  # of the sigmoid; tl.sigmoid takes twice the instructions
    return factor * root * root


@triton.jit
def dyno_gate_quantise(
    out, out_scale, gate, up, lead, gate_stride, up_stride, lead_stride,
    COLS: tl.constexpr, LEAD: tl.constexpr, FIRST: tl.constexpr, SECOND: tl.constexpr, LEAD_WIDTH: tl.constexpr,
    LARGEST: tl.constexpr, SMALLEST: tl.constexpr,
):  # fmt: skip
    # Two pieces, because widths such as 10240 would waste much of the next power of two.
    row = tl.program_id(0).to(tl.int64)
    col_a, col_b = tl.arange(0, FIRST), FIRST + tl.arange(0, SECOND)
    a = _gated(gate, up, gate_stride, up_stride, row, col_a, COLS)
    b = _gated(gate, up, gate_stride, up_stride, row, col_b, COLS)
    peak = tl.maximum(tl.max(tl.abs(a), axis=0), tl.max(tl.abs(b), axis=0))
    if lead is not None:
        col = tl.arange(0, LEAD_WIDTH)
        c = tl.load(lead + row * lead_stride + col, mask=col < LEAD, other=0.0).to(tl.float32)
        peak = tl.maximum(peak, tl.max(tl.abs(c), axis=0))
    scale = tl.maximum(peak, SMALLEST) / LARGEST
    tl.store(out_scale + row, scale)
    start, inverse = out + row * (LEAD + COLS), 1.0 / scale
    tl.store(start + LEAD + col_a, narrow(a * inverse, out.dtype.element_ty), mask=col_a < COLS)
    tl.store(start + LEAD + col_b, narrow(b * inverse, out.dtype.element_ty), mask=col_b < COLS)
    if lead is not None:
        tl.store(start + col, narrow(c * inverse, out.dtype.element_ty), mask=col < LEAD)


@triton.jit
def dyno_gate(out, gate, up, gate_stride, up_stride, COLS: tl.constexpr, WIDTH: tl.constexpr):
    row, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    values = _gated(gate, up, gate_stride, up_stride, row, col, COLS)
    tl.store(out + row * COLS + col, values.to(out.dtype.element_ty), mask=col < COLS)


def gate(gate: Tensor, up: Tensor) -> Tensor:
    """Both are matrices whose rows are contiguous."""
    (rows, cols), out = gate.shape, gate.new_empty(gate.shape)
    values = gate.stride(0), up.stride(0), cols, GATED_AT_ONCE
    launch(dyno_gate, (rows, -(-cols // GATED_AT_ONCE), 1), (out, gate, up), values)
    return out


def _power_from(n: int) -> int:
    return 1 << (max(n, 16) - 1).bit_length()


def gate_quantise(gate: Tensor, up: Tensor | None, lead: Tensor | None) -> tuple[Tensor, Tensor]:
    """All are matrices whose rows are contiguous."""
    (rows, cols), before = gate.shape, 0 if lead is None else lead.shape[1]
    out = torch.empty((rows, before + cols), dtype=quantise.FP8, device=gate.device)
    scale = torch.empty(rows, dtype=torch.float32, device=gate.device)
    first = _power_from(cols) // 2
    values = (
        *(0 if x is None else x.stride(0) for x in (gate, up, lead)),
        cols, before, first, _power_from(cols - first), _power_from(before), *_FP8_LIMITS,
    )  # fmt: skip
    launch(dyno_gate_quantise, (rows, 1, 1), (out, scale, gate, up, lead), values, 8 if cols <= 16384 else 16)
    return out, scale


@triton.jit
def _normed_row(x, weight, vector, vector_stride, epsilon, tokens, row, col, COLS: tl.constexpr):
    values = tl.load(x + row * COLS + col, mask=col < COLS, other=0.0).to(tl.float32)
    if weight is not None:
        factors = tl.load(weight + col, mask=col < COLS, other=0.0).to(tl.float32)
        if vector is not None:
            factors *= tl.load(vector + row // tokens * vector_stride + col, mask=col < COLS, other=0.0).to(tl.float32)
        values *= factors * tl.rsqrt(tl.sum(values * values, axis=0) / COLS + epsilon)
    return values


@triton.jit(do_not_specialize=["tokens"])
def dyno_add_norm(
    out, residual, x, weight, vector, vector_stride, epsilon, tokens, COLS: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    if residual is not None:
        total = tl.load(residual + row * COLS + col, mask=col < COLS, other=0.0).to(tl.float32)
    total += _normed_row(x, weight, vector, vector_stride, epsilon, tokens, row, col, COLS)
    tl.store(out + row * COLS + col, total.to(out.dtype.element_ty), mask=col < COLS)


@triton.jit(do_not_specialize=["tokens"])
def dyno_norm_quantise(
    out, out_scale, x, weight, vector, vector_stride, epsilon, tokens,
    COLS: tl.constexpr, WIDTH: tl.constexpr, LARGEST: tl.constexpr, SMALLEST: tl.constexpr,
):  # fmt: skip
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = _normed_row(x, weight, vector, vector_stride, epsilon, tokens, row, col, COLS)
    store_codes(out, out_scale, values, row, col, COLS, LARGEST, SMALLEST)


@triton.jit(do_not_specialize=["tokens"])
def dyno_layer_norm_quantise(
    out, out_scale, x, factor, shift, vector_stride, epsilon, tokens,
    COLS: tl.constexpr, WIDTH: tl.constexpr, LARGEST: tl.constexpr, SMALLEST: tl.constexpr,
):  # fmt: skip
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    values = tl.load(x + row * COLS + col, mask=col < COLS, other=0.0).to(tl.float32)
    values = tl.where(col < COLS, values - tl.sum(values, axis=0) / COLS, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, axis=0) / COLS + epsilon)
    at = row // tokens * vector_stride + col
    values *= tl.load(factor + at, mask=col < COLS, other=0.0).to(tl.float32)
    values += tl.load(shift + at, mask=col < COLS, other=0.0).to(tl.float32)
    store_codes(out, out_scale, values, row, col, COLS, LARGEST, SMALLEST)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _over_rows(kernel, first: Tensor, second: Tensor | None, x: Tensor, weight, vector, epsilon: float, *more) -> None:
    """`x` is [batch, tokens, width], and `vector` [batch, 1, width] or one for all."""
    batch, tokens, cols = x.shape
    values = 0 if vector is None or vector.numel() == cols else cols, epsilon, tokens, cols, _power_from(cols), *more
    tensors = first, second, x.contiguous(), _dense(weight), _dense(vector)
    launch(kernel, (batch * tokens, 1, 1), tensors, values, 4 if cols <= 8192 else 16)


def add_norm(
    residual: Tensor | None, x: Tensor, weight: Tensor, vector: Tensor | None, epsilon: float, out: Tensor | None = None
) -> Tensor:
    out = x.new_empty(x.shape) if out is None else out
    _over_rows(dyno_add_norm, out, _dense(residual), x, weight, vector, epsilon)
    return out


def _quantised_by(
    kernel, x: Tensor, weight: Tensor | None, vector: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    out = x.new_empty((x.shape[0] * x.shape[1], x.shape[2]), dtype=quantise.FP8)
    scale = x.new_empty(len(out), dtype=torch.float32)
    _over_rows(kernel, out, scale, x, weight, vector, epsilon, *_FP8_LIMITS)
    return out, scale


norm_quantise = partial(_quantised_by, dyno_norm_quantise)
layer_norm_quantise = partial(_quantised_by, dyno_layer_norm_quantise)
