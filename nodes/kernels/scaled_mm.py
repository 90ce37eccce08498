"""Matmuls of 8-bit operands with a scale for each row, and a LoRA's first matmul."""

from __future__ import annotations

import torch
from torch import Tensor

from ..host import torch_internals


def low_rank_mm(x: Tensor, down: Tensor, x_scale: Tensor | None = None) -> Tensor:
    """With row scales, `x` holds FP8 codes."""
    if x_scale is None:
        return torch.nn.functional.linear(x, down)
    return (x.float() @ down.float().T * x_scale[:, None]).to(down.dtype)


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
    """`x @ w.T` from 8-bit codes and row scales, plus the bias, plus `low_rank[0] @ low_rank[1].T`."""
    out = (x.float() @ w.float().T) * x_scale[:, None] * w_scale
    if low_rank is not None:
        out += low_rank[0].float() @ low_rank[1].float().T
    return (out if bias is None else out + bias).to(dtype)


def torch_scaled_mm(
    x: Tensor,
    x_scale: Tensor,
    w: Tensor,
    w_scale: Tensor,
    bias: Tensor | None,
    low_rank: tuple[Tensor, Tensor] | None,
    dtype: torch.dtype,
) -> Tensor:
    """The same for FP8, by PyTorch's own kernel."""
    out = torch_internals.scaled_mm(x, w.T, x_scale[:, None], w_scale[None], bias, out_dtype=dtype, use_fast_accum=True)
    return out if low_rank is None else out.addmm_(low_rank[0], low_rank[1].T)
