"""Encodes SVDQuant's int4 layers, and the AWQ layers that Nunchaku uses for modulation."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from ..kernels import dequantise, rounding
from ..kernels.packed_weight import GELU_SHIFT, LowRank, PackedWeight, Segment
from ..kernels.rounding import Grid, Moments, between
from ..kernels.w4a4 import INT4_GROUP

TILE = 128  # rows and columns come in these
RANK = 32


def _smoothing(matrix: Tensor, moments: Moments | None) -> Tensor:
    """What the input is divided by. As in SmoothQuant, it shares each column's size evenly between input and weight."""
    if moments is None:
        return matrix.new_ones(matrix.shape[1])
    inputs, weights = moments.damped.diagonal(dim1=1, dim2=2).flatten(), matrix.square().mean(dim=0)
    ratio = (inputs / (weights + 0.05 * weights.mean() + 1e-30)).log() / 4
    return (ratio - ratio.mean()).exp()


def _low_rank(matrix: Tensor, moments: Moments | None, rank: int) -> LowRank:
    """The factors that leave the least of the layer's output to the rest."""
    if moments is not None:
        root = torch.linalg.cholesky(moments.damped)
        weighted = torch.einsum("nbi,bij->nbj", matrix.unflatten(1, (len(root), -1)), root).flatten(1)
    else:
        weighted = matrix
    # Subspace iteration, from a start that does not touch the global generator.
    start = torch.randn(matrix.shape[1], rank + 16, generator=torch.Generator().manual_seed(0)).to(matrix.device)
    basis = torch.linalg.qr(weighted @ start).Q
    for _ in range(3):
        basis = torch.linalg.qr(weighted @ torch.linalg.qr(weighted.T @ basis).Q).Q
    projected = basis.T @ weighted
    up = basis @ torch.linalg.eigh(projected @ projected.T).eigenvectors[:, -rank:]
    up = torch.nn.functional.pad(up, (0, rank - up.shape[1]))
    return up.T @ matrix, up


def _int4(matrix: Tensor, moments: Moments | None, dtype: torch.dtype) -> Segment:
    groups, importance = matrix.unflatten(1, (-1, INT4_GROUP)), rounding.importance_of(moments, matrix, INT4_GROUP)
    step = rounding.fit_symmetric(groups, importance, -8, 7, any_sign=False).to(dtype)
    codes = rounding.rounded(matrix, Grid(step.float(), None, between(-8, 7)), moments)
    return Segment("int4", rounding.nibbles(codes), matrix.shape[1], scales=step)


def encode(matrix: Tensor, moments: Moments | None, rank: int, dtype: torch.dtype, after_gelu: bool) -> PackedWeight:
    """`dtype` is the 16-bit type of its scales and factors."""
    smooth = _smoothing(matrix, moments).to(dtype).float()
    down, up = (factor.to(dtype) for factor in _low_rank(matrix, moments, rank))
    residual = torch.addmm(matrix, up.float(), down.float(), alpha=-1) * smooth
    segment = replace(_int4(residual, moments and moments.divided(smooth), dtype), col_scale=smooth.reciprocal())
    # The branch is fitted again to all that the codes leave, so that it takes some of their error too.
    codes = dequantise.dense(PackedWeight("svdquant", (segment,)))
    down, up = (factor.to(dtype) for factor in _low_rank(matrix - codes, moments, rank))
    segment = replace(
        segment, rows_share_scale=True, shifted_sums=GELU_SHIFT * codes.sum(dim=1) if after_gelu else None
    )
    return PackedWeight("svdquant", (segment,), down=down, up=up)


def encode_awq(matrix: Tensor, moments: Moments | None, dtype: torch.dtype) -> PackedWeight:
    groups, importance = matrix.unflatten(1, (-1, INT4_GROUP)), rounding.importance_of(moments, matrix, INT4_GROUP)
    step, offset = (part.to(dtype) for part in rounding.fit_affine(groups, importance, 15))
    codes = rounding.rounded(matrix, Grid(step.float(), offset.float(), between(0, 15)), moments)
    segment = Segment("uint4", rounding.nibbles(codes), matrix.shape[1], scales=step, zeros=offset)
    return PackedWeight("svdquant", (segment,), activations="never")
