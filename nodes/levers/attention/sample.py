"""A few rows of a call's attention, computed in full: they measure a result's error, and forecast each density's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import comfy.ops
import torch
from torch import Tensor

from ...kernels.attention import BLOCK, Sparsity, TokenOrder, head_groups, rank_blocks

ROWS = 128  # of each head. A dense kernel takes as long over fewer
_GOLDEN = (5**0.5 - 1) / 2
_GROUPS = 10  # a forecast holds eight tensors of a head's size, in the room that the result takes afterwards


def _stride(tokens: int) -> int:
    """Its multiples spread evenly over the sequence, and fall into step with no row or frame of it."""
    return next(n for n in itertools.count(round(tokens * _GOLDEN)) if math.gcd(n, tokens) == 1)


class Sample:
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, step: int) -> None:
        """Each head and each step has other rows."""
        self.q, self.k, self.v, self.scale = q, k, v, scale
        heads, tokens = q.shape[1:3]
        count = heads * min(ROWS, tokens)
        serials = torch.arange(step * count, (step + 1) * count, device=q.device)
        self.rows = (serials * _stride(tokens) % tokens).view(heads, -1)
        self.queries = self.rows_of(q)
        self.expected = comfy.ops.scaled_dot_product_attention(self.queries, k, v, scale=scale).float()

    def rows_of(self, x: Tensor) -> Tensor:
        return x.gather(2, self.rows[None, :, :, None].expand(len(x), -1, -1, x.shape[3]))

    def _relative(self, squares: Tensor) -> list[float]:
        """`squares` are [batch, cases]. A batch holds separate pictures, so the worst of them counts."""
        sizes = self.expected.square().sum(dim=(1, 2, 3)).clamp(min=1e-30)
        return (squares / sizes[:, None]).sqrt().nan_to_num(math.inf, math.inf).amax(dim=0).tolist()

    def error(self, rows: Tensor) -> float:
        """The norm of the difference over the norm of the full rows; infinite if either is not finite."""
        return self._relative((rows - self.expected).square().sum(dim=(1, 2, 3))[:, None])[0]

    def forecast(self, order: TokenOrder, densities: Sequence[float]) -> list[float]:
        """The error that sparsity alone would give at each density, from one pass over the keys."""
        q, free = self.q, order.free
        kept = torch.tensor([Sparsity(order, density).kept for density in densities], device=q.device)
        blocks = (order.tokens.argsort()[self.rows] // BLOCK).clamp(max=free)  # of the sampled rows
        squares = self.expected.new_zeros((len(q), len(densities)))
        for batch, heads in head_groups(q, _GROUPS):
            squares[batch] += self._squared_errors(batch, heads, order, blocks[heads], kept)
        return self._relative(squares)

    def _squared_errors(self, batch: int, heads: slice, order: TokenOrder, blocks: Tensor, kept: Tensor) -> Tensor:
        def in_blocks(x: Tensor, dim: int = 1) -> Tensor:
            return x.narrow(dim, 0, free * BLOCK).unflatten(dim, (free, BLOCK))

        free, (tokens, width) = order.free, self.k.shape[2:]
        pooled_q = in_blocks(self.q[batch, heads].index_select(1, order.tokens)).mean(dim=2, dtype=torch.float32)
        k, v = (x[batch, heads].index_select(1, order.tokens) for x in (self.k, self.v))
        k -= k.mean(dim=1, keepdim=True)  # which keeps the scores small enough for 16 bits
        pooled_k, pooled_v = (in_blocks(x).mean(dim=2, dtype=torch.float32) for x in (k, v))
        ranks = rank_blocks(pooled_q, pooled_k, free).argsort(dim=2)
        ranks = torch.nn.functional.pad(ranks, (0, 0, 0, 1))  # rows outside the free blocks drop none
        dropped = (ranks.take_along_dim(blocks[..., None], dim=1)[:, :, None] >= kept[:, None]).float()

        queries = self.queries[batch, heads] * (width**-0.5 if self.scale is None else self.scale)
        weights = (queries @ torch.cat([k, pooled_k.to(k.dtype)], dim=1).mT).softmax(dim=2)
        own, stand_in = in_blocks(weights, dim=2), weights[:, :, tokens:].float() * BLOCK
        total = weights[:, :, :tokens].sum(dim=2, dtype=torch.float32)[..., None, None]
        # What swapping each block for its mean changes in a row's sums: [heads, rows, blocks, ...].
        in_total = (stand_in - own.sum(dim=3, dtype=torch.float32))[..., None]
        in_result = stand_in[..., None] * pooled_v[:, None]
        in_result -= (own.transpose(1, 2) @ in_blocks(v)).transpose(1, 2)
        in_total, in_result = dropped @ in_total, dropped @ in_result
        changes = (in_result - in_total * self.expected[batch, heads, :, None]) / (total + in_total)
        return changes.square().sum(dim=(0, 1, 3))
