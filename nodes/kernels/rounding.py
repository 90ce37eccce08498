"""Rounds a weight to a grid so that the layer's output changes least, given what its inputs are like.

The inputs' second moments are kept only within blocks of neighbouring columns. All of them would take more memory than
the model, and blocks can be rounded side by side.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

WIDEST_BLOCK = 256
_DAMPING = 0.2  # of the mean second moment. Less fits the calibration's own prompts too closely
_SPARE_CODES = (-0.9, -0.6, -0.3, 0.0, 0.3, 0.6, 0.9, 1.3, 1.8)  # how far beyond the codes a group's range is tried


def block_width(cols: int) -> int:
    return min(WIDEST_BLOCK, cols & -cols)


class Moments:
    """The mean of x xᵀ over a layer's inputs, as [blocks, width, width]. This is GPTQ's Hessian."""

    def __init__(self, blocks: Tensor) -> None:
        self.blocks = blocks

    @cached_property
    def squares(self) -> Tensor:
        return self.blocks.diagonal(dim1=1, dim2=2).flatten()

    @cached_property
    def damped(self) -> Tensor:
        identity = torch.eye(self.blocks.shape[1], device=self.blocks.device)
        return self.blocks + identity * (_DAMPING * self.squares.mean()).clamp(min=1e-20)

    @cached_property
    def order(self) -> Tensor:
        """The strongest columns are rounded first, while most others can still make up for them."""
        return self.squares.view(len(self.blocks), -1).argsort(dim=1, descending=True, stable=True)

    @cached_property
    def factor(self) -> Tensor:
        """Upper triangular, in that order, and its product with its own transpose is the damped matrix."""
        backwards, width = self.order.flip(1), self.order.shape[1]
        rows = self.damped.gather(1, backwards[..., None].expand(-1, -1, width))
        ordered = rows.gather(2, backwards[:, None].expand(-1, width, -1))
        wide = torch.float32 if ordered.device.type == "mps" else torch.float64
        return torch.linalg.cholesky(ordered.to(wide)).flip(1, 2).float()

    @cached_property
    def importance(self) -> Tensor:
        """What an error in each column costs, once later columns have made up for it."""
        left = self.factor.diagonal(dim1=1, dim2=2).square()
        return torch.empty_like(left).scatter_(1, self.order, left).flatten()

    def of_columns(self, cols: slice) -> Moments:
        """Of a whole number of blocks, or of their halves."""
        first, end, _ = cols.indices(len(self.squares))
        width = min(self.blocks.shape[1], block_width(end - first), block_width(first or end))
        parts = self.blocks.unflatten(1, (-1, width)).unflatten(3, (-1, width)).diagonal(dim1=1, dim2=3)
        return Moments(parts.movedim(3, 1).flatten(0, 1)[first // width : end // width])

    def divided(self, scale: Tensor) -> Moments:
        """Of the inputs divided by `scale`."""
        scale = scale.view(len(self.blocks), -1)
        return Moments(self.blocks / (scale[:, :, None] * scale[:, None]))


class Grid(NamedTuple):
    """A weight is `code * step + offset`. Both are [rows, groups]."""

    step: Tensor
    offset: Tensor | None
    nearest: Callable[[Tensor], Tensor]  # of the values that a code can stand for


def between(least: int, most: int) -> Callable[[Tensor], Tensor]:
    return lambda values: values.round().clamp_(least, most)


def inverse(step: Tensor) -> Tensor:
    return torch.where(step.abs() > 1e-30, step.reciprocal(), 0.0)


def _codes(groups: Tensor, grid: Grid) -> Tensor:
    shifted = groups if grid.offset is None else groups - grid.offset[..., None]
    return grid.nearest(shifted * inverse(grid.step)[..., None])


def importance_of(moments: Moments | None, matrix: Tensor, group: int) -> Tensor:
    """As [groups, group], with a mean of 1 in each."""
    found = (matrix.new_ones(matrix.shape[1]) if moments is None else moments.importance).view(-1, group)
    return found / found.mean(dim=1, keepdim=True)


def _values(groups: Tensor, grid: Grid) -> Tensor:
    values = _codes(groups, grid).mul_(grid.step[..., None])
    return values if grid.offset is None else values.add_(grid.offset[..., None])


def _lost_gain(groups: Tensor, importance: Tensor, grid: Grid) -> Tensor:
    """Least squares shrinks a weight. That error is small in one layer, but has the same sign in all of them."""
    weighted = groups * importance
    return ((weighted * groups).sum(-1) * inverse((weighted * _values(groups, grid)).sum(-1))).clamp(1, 1.25)


def best_of(groups: Tensor, importance: Tensor, grids: list[Grid]) -> Tensor:
    """For each group, the index of the grid that leaves the least error."""

    def error(grid: Grid) -> Tensor:
        return _values(groups, grid).sub_(groups).square_().mul_(importance).sum(dim=-1)

    return torch.stack(list(map(error, grids))).argmin(dim=0)


def picked(choices: list[Tensor], index: Tensor) -> Tensor:
    return torch.stack(choices).gather(0, index[None])[0]


def fit_symmetric(groups: Tensor, importance: Tensor, least: int, most: int, any_sign: bool = True) -> Tensor:
    """Each group's step. A negative one gives the longer side of the range to the largest weight."""
    nearest, grids = between(least, most), []
    peak = groups.gather(-1, groups.abs().argmax(dim=-1, keepdim=True))[..., 0]
    for spare in _SPARE_CODES:
        step = peak / (least - spare) if any_sign else peak.abs() / (most + spare)
        codes = _codes(groups, Grid(step, None, nearest))
        weighted = codes * importance
        grids.append(Grid((weighted * groups).sum(-1) * inverse((weighted * codes).sum(-1)), None, nearest))
    step = picked([grid.step for grid in grids], best_of(groups, importance, grids))
    return step * _lost_gain(groups, importance, Grid(step, None, nearest))


def fit_affine(groups: Tensor, importance: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Each group's step and offset, by least squares on the codes of several ranges. No offset is positive."""
    nearest, steps, offsets = between(0, most), [], []
    low, high, mean = groups.amin(dim=-1).clamp(max=0), groups.amax(dim=-1), (groups * importance).mean(dim=-1)
    for index, spare in enumerate(_SPARE_CODES):
        step = (high - low) / (most + spare)
        codes = _codes(groups, Grid(step, high - most * step if index % 2 else low, nearest))
        weighted = codes * importance
        centre, squares, products = weighted.mean(-1), (weighted * codes).mean(-1), (weighted * groups).mean(-1)
        variance = squares - centre.square()
        slope = (products - centre * mean) * torch.where(variance > 1e-4, variance.reciprocal(), 0.0)
        offsets.append((mean - slope * centre).clamp(max=0))
        steps.append(((products - offsets[-1] * centre) * inverse(squares)).clamp(min=0))
    best = best_of(groups, importance, [Grid(*pair, nearest) for pair in zip(steps, offsets, strict=True)])
    step, offset = picked(steps, best), picked(offsets, best)
    gain = _lost_gain(groups, importance, Grid(step, offset, nearest))
    return step * gain, offset * gain


def rounded(matrix: Tensor, grid: Grid, moments: Moments | None) -> Tensor:
    """The codes, as floats. With moments, each column takes on the errors of those before it: GPTQ's error feedback."""
    groups = matrix.unflatten(1, (grid.step.shape[1], -1))
    if moments is None:
        return _codes(groups, grid).flatten(1)
    blocks, width = moments.order.shape
    order = (moments.order + width * torch.arange(blocks, device=matrix.device)[:, None]).flatten()

    def by_block(values: Tensor, group: int = groups.shape[2]) -> Tensor:
        return values.T[order // group].view(blocks, width, -1)

    wanted, step, inverses = by_block(matrix, 1), by_block(grid.step), by_block(inverse(grid.step))
    wanted = wanted if grid.offset is None else wanted - by_block(grid.offset)
    shares = (moments.factor / moments.factor.diagonal(dim1=1, dim2=2)[:, None]).transpose(1, 2).contiguous()
    codes, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for i in range(width):
        at = slice(i, i + 1)
        aim = torch.baddbmm(wanted[:, at], shares[:, at, :i], errors[:, :i])
        codes[:, at] = code = grid.nearest(aim * inverses[:, at])
        torch.addcmul(wanted[:, at], code, step[:, at], value=-1, out=errors[:, at])
    return codes.flatten(0, 1)[order.argsort()].T.contiguous()


def nibbles(codes: Tensor) -> Tensor:
    """Two to a byte, the even column's low."""
    fields = codes.to(torch.int8).view(torch.uint8) & 15
    return fields[:, 0::2] | (fields[:, 1::2] << 4)
