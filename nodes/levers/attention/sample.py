"""A few rows of a call's attention, computed in full: they measure a result's error, and forecast each density's."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import comfy.ops
import torch
from torch import Tensor

from ...kernels.attention import BLOCK, blocks_of, head_groups
from ...kernels.sparsity import Ranking, in_bits

ROWS = 128  # of each head. A dense kernel takes as long over fewer
_GOLDEN = (5**0.5 - 1) / 2
_GROUPS = 2  # so a forecast fits in the room that the result takes afterwards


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

    def forecast(self, ranking: Ranking, densities: Sequence[float]) -> list[float]:
        """The error that sparsity alone would give at each density, from one pass over the keys."""
        order, thresholds = ranking.order.long(), ranking.thresholds(densities)
        places = torch.arange(order.shape[2], device=order.device).expand_as(order)
        blocks = torch.empty_like(order).scatter_(2, order, places).take_along_dim(self.rows[None], dim=2) // BLOCK
        importance = ranking.importance[..., : ranking.free].take_along_dim(blocks[..., None], dim=2)
        squares = self.expected.new_zeros(thresholds.shape)
        for batch, heads in head_groups(self.q, _GROUPS):
            dropped = importance[batch, heads, :, None] <= thresholds[batch, :, None]
            squares[batch] += self._squared_errors((batch, heads), ranking, dropped)
        return self._relative(squares)

    def _squared_errors(self, heads: tuple[int, slice], ranking: Ranking, dropped: Tensor) -> Tensor:
        """`dropped` is [heads, rows, densities, free blocks]."""
        q, k, v, free = self.queries[heads], self.k[heads], self.v[heads], ranking.free
        # Less their means, which would otherwise use up 16 bits.
        k_centre, v_centre = centres = ranking.k_means[heads].mean(dim=1), ranking.v_means[heads].mean(dim=1)
        k_means, v_means = ranking.k_means[heads] - k_centre[:, None], ranking.v_means[heads] - v_centre[:, None]
        shape, scale = (*q.shape[:2], blocks_of(k.shape[1])), in_bits(self.scale, q.shape[2])
        sums, results = k_means.new_empty(shape), q.new_empty((*shape, q.shape[2]))
        ranking.kernels.blockwise_into(sums, results, q, k, v, ranking.order[heads], centres, scale)

        # Each dropped block's share of a row's softmax, and the share that its mean gets in its place.
        total = (sums * math.log(2)).logsumexp(dim=2, keepdim=True) / math.log(2)
        own = dropped * (sums[..., :free] - total).exp2().to(q.dtype)[:, :, None]
        lost, lost_share = own @ results[:, :, :free], own.sum(dim=3, keepdim=True, dtype=torch.float32)
        stand_in = dropped * ((q.float() @ k_means.mT * scale - total).exp2() * BLOCK)[:, :, None]
        gain = stand_in.sum(dim=3, keepdim=True) - lost_share
        expected = self.expected[heads][:, :, None] - v_centre[:, None, None]
        changes = (stand_in.flatten(1, 2) @ v_means).view_as(lost) - lost - gain * expected
        return (changes / (1 + gain)).square().sum(dim=(0, 1, 3))
