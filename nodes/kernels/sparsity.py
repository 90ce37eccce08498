"""Which pairs of blocks sparse attention computes. Each head's tokens are grouped by their keys or by their place,
every pair of groups gets an importance, and one threshold for all heads keeps the most important. So each head has a
density of its own.

The four functions of `Kernels` are the reference for those in `sparsity_triton`. They take [heads, tokens, width], and
scores are in bits: the scale includes log2(e).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .attention import BLOCK, Selection, blocks_of

REGION = 32  # blocks that are neighbours by place, within which tokens are grouped by content
SAMPLED, POWER_STEPS = 64, 3  # to find the direction in which some keys differ most
POSITIONS = 1024  # along that direction, over eight deviations. Times REGION, it has to fit in 15 bits
_JUDGES = 64  # queries that choose between two orders
_MOST_SORTED = 1 << 18  # importances, to find a threshold
_LN_2, _TINY = math.log(2), 1e-30


class TokenOrder(NamedTuple):
    tokens: Tensor  # the one at each place
    free: int  # the first so many blocks may be left out. The others, and always the last, see and are seen by all

    def share(self, density: float) -> float:
        """Of all pairs of blocks, those that are computed if that is the share of the free ones."""
        return 1 - self.free * (self.free - max(1, density * self.free)) / blocks_of(len(self.tokens)) ** 2


class Kernels(NamedTuple):
    positions_into: Callable[..., None]
    moments_into: Callable[..., None]
    weights_into: Callable[..., None]
    blockwise_into: Callable[..., None]


def _in_blocks(x: Tensor, order: Tensor) -> Tensor:
    ordered = x[torch.arange(len(x), device=x.device)[:, None], order].float()
    return torch.nn.functional.pad(ordered, (0, 0, 0, -order.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))


def positions_into(out: Tensor, k: Tensor, order: Tensor, parts: Tensor) -> None:
    """Numbers that sort each part's keys along their principal axis, and leave the parts of a region where they are.
    `parts` has, for each block, the first block of its part and their number."""
    keys = _in_blocks(k, order).flatten(1, 2)
    for first, count in parts.unique(dim=0).tolist():
        own = keys[:, (places := slice(first * BLOCK, (first + count) * BLOCK))]
        sample = own[:, :: count * BLOCK // SAMPLED]
        sample = sample - (mean := sample.mean(dim=1, keepdim=True))
        axis = sample.take_along_dim(sample.square().sum(dim=2, keepdim=True).argmax(dim=1, keepdim=True), dim=1)
        for _ in range(POWER_STEPS):
            axis = torch.nn.functional.normalize((axis @ sample.mT) @ sample, dim=2, eps=_TINY)
        deviation = (sample @ axis.mT).square().mean(dim=1).sqrt().clamp(min=_TINY)
        position = (((own - mean) @ axis.mT)[..., 0] / deviation + 4) * (POSITIONS / 8)
        out[:, places] = position.nan_to_num().clamp(0, POSITIONS - 1).int() + first % REGION * POSITIONS


def moments_into(means: Tensor, variances: Tensor, x: Tensor, order: Tensor) -> None:
    variances[:], means[:] = torch.var_mean(_in_blocks(x, order[:, : means.shape[1] * BLOCK]), dim=2, correction=0)


def weights_into(
    by_query: Tensor, by_key: Tensor, q: Tensor, k: Tensor, order: Tensor, q_means: Tensor, k_means: Tensor,
    centre: Tensor, scale: float,
) -> None:  # fmt: skip
    """Two estimates of the attention between blocks, each of which sees what the other's means hide.

    `by_query` [heads, queries, keys] is the mean over a block's queries of their softmax over the keys' means.
    `by_key` [heads, keys, queries] is the log-sum-exp of a block's keys' scores with the queries' means."""
    q, k = (_in_blocks(x, order[:, : q_means.shape[1] * BLOCK]) for x in (q, k))
    by_query[:] = (q @ (k_means - centre[:, None]).mT[:, None] * (scale * _LN_2)).softmax(dim=3).mean(dim=2)
    by_key[:] = ((k - centre[:, None, None]) @ q_means.mT[:, None] * (scale * _LN_2)).logsumexp(dim=2) / _LN_2


def blockwise_into(
    sums: Tensor, out: Tensor | None, q: Tensor, k: Tensor, v: Tensor, order: Tensor, centres: tuple[Tensor, Tensor],
    scale: float,
) -> None:  # fmt: skip
    """A few queries against each block of keys alone. `sums` [heads, queries, blocks] are the scores' log-sum-exps,
    and `out` is the attention's result. The `centres` are first taken from the keys and from the values."""
    scores = q.float()[:, None] @ (_in_blocks(k, order) - centres[0][:, None, None]).mT * (scale * _LN_2)
    scores[:, -1, :, k.shape[1] - (scores.shape[1] - 1) * BLOCK :] = -math.inf
    sums[:] = scores.logsumexp(dim=3).mT / _LN_2
    if out is not None:
        out[:] = (scores.softmax(dim=3) @ (_in_blocks(v, order) - centres[1][:, None, None])).transpose(1, 2)


REFERENCE = Kernels(positions_into, moments_into, weights_into, blockwise_into)


@functools.lru_cache(maxsize=8)
def _halvings(blocks: int, device: torch.device) -> Tensor:
    """[rounds, blocks, 2]: the `parts` of each round, from regions down to pairs of blocks."""
    rounds, parts = [], [(first, min(REGION, blocks - first)) for first in range(0, blocks, REGION)]
    while len(parts) < blocks:
        rounds.append([part for part in parts for _ in range(part[1])])
        parts = [half for at, n in parts for half in ((at, n // 2), (at + n // 2, n - n // 2)) if half[1]]
    return torch.tensor(rounds, dtype=torch.int32, device=device)


def grouped(kernels: Kernels, k: Tensor, by_place: TokenOrder) -> Tensor:
    """Each head's order. Halving at the median always gives full blocks, which k-means does not. A region is short
    enough for torch to sort it in one kernel."""
    free, region = by_place.free * BLOCK, REGION * BLOCK
    order = torch.nn.functional.pad(by_place.tokens[:free], (0, -free % region)).repeat(len(k), 1)
    positions = torch.full_like(order, REGION * POSITIONS - 1, dtype=torch.int16)  # so the padding stays last
    for parts in _halvings(by_place.free, k.device):
        kernels.positions_into(positions, k, order, parts)
        places = positions.view(-1, region).argsort(dim=1, stable=True)
        order = order.view(-1, region).gather(1, places).view_as(order)
    return torch.cat([order[:, :free], by_place.tokens[free:].expand(len(k), -1)], dim=1)


def _better_order(kernels: Kernels, q: Tensor, k: Tensor, scale: float, by_place: TokenOrder) -> Tensor:
    """For each head, the one that gathers a few queries' attention in fewer blocks. Grouping by content would scatter
    the neighbours that some heads attend to, and they would need three times the blocks."""
    orders = grouped(kernels, k, by_place), by_place.tokens.repeat(len(k), 1)
    queries = q[:, by_place.tokens[:: by_place.free * BLOCK // _JUDGES][:_JUDGES]]
    sums = q.new_empty((2, len(q), _JUDGES, blocks_of(k.shape[1])), dtype=torch.float32)
    a_key = k[:, 0].float().contiguous()  # any is near enough to their mean
    for own, order in zip(sums, orders, strict=True):
        kernels.blockwise_into(own, None, queries, k, k, order, (a_key, a_key), scale)
    by_content, by_tiles = (sums * _LN_2).softmax(dim=3).sqrt().sum(dim=(2, 3))
    return torch.where((by_content < by_tiles)[:, None], *orders)


class Ranking(NamedTuple):
    """Of one call. Each tensor begins [batch, heads]."""

    order: Tensor
    importance: Tensor  # [blocks, blocks - 1], as a logarithm. Infinite for a pair that is always computed
    k_means: Tensor  # of the free blocks
    v_means: Tensor
    kernels: Kernels

    @property
    def free(self) -> int:
        return self.k_means.shape[2]

    def thresholds(self, densities: Sequence[float]) -> Tensor:
        """[batch, densities]. A pair is left out unless its importance is above that."""
        pairs = self.importance[:, :, : self.free, : self.free].flatten(1)
        stride = next(n for n in range(-(-pairs.shape[1] // _MOST_SORTED), 1 << 30) if math.gcd(n, self.free) == 1)
        falling = pairs[:, ::stride].sort(descending=True).values.nan_to_num(math.nan)  # which makes it finite
        falling = torch.nn.functional.pad(falling, (0, 1), value=-math.inf)
        return torch.stack([falling[:, round(density * (falling.shape[1] - 1))] for density in densities], dim=1)

    def select(self, density: float) -> Selection:
        """That share of the free pairs."""
        dropped = self.importance <= self.thresholds([density])[..., None, None]
        visits = dropped.shape[3] - dropped.sum(dim=3, dtype=torch.int32)
        dropped, k_mean, v_mean = dropped.view(torch.int8), self.k_means.mean(dim=2), self.v_means.mean(dim=2)
        kept_first = dropped.argsort(dim=3, stable=True).int()
        return Selection(self.order, kept_first, dropped, visits, k_mean, v_mean, self.free, density)


def _moments(kernels: Kernels, x: Tensor, order: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    means, variances = (x.new_empty((len(x), blocks, x.shape[2]), dtype=torch.float32) for _ in range(2))
    kernels.moments_into(means, variances, x, order)
    return means, variances


def _rank(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, scale: float, by_place: TokenOrder) -> tuple[Tensor, ...]:
    order, free, blocks = _better_order(kernels, q, k, scale, by_place), by_place.free, blocks_of(q.shape[1])
    (q_means, q_variances), (k_means, k_variances), (v_means, v_variances) = (
        _moments(kernels, x, order, free) for x in (q, k, v)
    )
    by_query, by_key = q_means.new_empty((2, len(q), free, free))
    kernels.weights_into(by_query, by_key, q, k, order, q_means, k_means, k_means.mean(dim=1), scale)
    weight = torch.logaddexp(by_query.log_(), (by_key.mT * _LN_2).log_softmax(dim=2))
    # The estimates miss some sharp peaks, so each block of queries has its weights divided by their ranks.
    ranks = torch.arange(1, free + 1, device=q.device).log().expand_as(weight)
    weight.scatter_add_(2, weight.argsort(dim=2, descending=True), -ranks)
    # A mean stands in well for a block whose scores, or whose values, are all alike.
    variance = q_variances.addcmul_(q_means, q_means) @ k_variances.mul_(v_variances.sum(dim=2, keepdim=True)).mT
    weight.add_(variance.clamp_(min=_TINY).log_(), alpha=0.5).diagonal(dim1=1, dim2=2).fill_(math.inf)
    importance = torch.nn.functional.pad(weight, (0, blocks - 1 - free, 0, blocks - free), value=math.inf)
    return order, importance, k_means, v_means


def in_bits(scale: float | None, width: int) -> float:
    return (width**-0.5 if scale is None else scale) / _LN_2


def rank(kernels: Kernels, q: Tensor, k: Tensor, v: Tensor, scale: float | None, by_place: TokenOrder) -> Ranking:
    """Tensors are [batch, heads, tokens, width], and queries and keys are the same tokens."""
    found = [_rank(kernels, *each, in_bits(scale, q.shape[3]), by_place) for each in zip(q, k, v, strict=True)]
    order, importance, k_means, v_means = (
        torch.stack(parts) if len(q) > 1 else parts[0][None] for parts in zip(*found, strict=True)
    )
    return Ranking(order, importance, k_means, v_means, kernels)
