"""Attention with 8-bit products, over every block of keys or over those that pooled scores pick.

Tensors are [batch, heads, tokens, width]. `attend` is shared; `pack_into` and `attend_into` are the reference for
the two Triton kernels, with the same roundings.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .quantise import FP8, LARGEST, SMALLEST_PEAK, narrow

BLOCK = 128  # tokens
WIDTHS = (64, 128)
# Weights and values are scaled to just under 2 ** 8, the largest power of two that FP8 holds.
HEADROOM = 8
_GROUPS = 5  # the codes of a fifth of the heads are under a tenth of q, k, v and the result
# The type of the softmax's weights and of V. Q and K are always int8: in FP8 their three bits of mantissa put sharp
# attention 7% off, for 2% of the time.
PRECISIONS = {"int8+fp8": FP8, "int8+fp16": torch.float16}


class TokenOrder(NamedTuple):
    tokens: Tensor  # the one at each place
    free: int  # the first so many blocks may be left out. The others, and always the last, see and are seen by all


class Sparsity(NamedTuple):
    order: TokenOrder
    density: float

    @property
    def kept(self) -> int:
        """Of the free blocks of keys, for each free block of queries."""
        return max(1, round(self.density * self.order.free))

    @property
    def share(self) -> float:
        """Of all pairs of blocks, those that are computed."""
        return 1 - self.order.free * (self.order.free - self.kept) / blocks_of(len(self.order.tokens)) ** 2


class Packed(NamedTuple):
    """Keys or values, less their mean. After the tokens' blocks come blocks that hold the mean of each free one."""

    codes: Tensor  # [heads, blocks, BLOCK, width]
    scales: Tensor  # [heads, blocks]. Of values, the power of two


class Selection(NamedTuple):
    order: Tensor
    ranked: Tensor  # [heads, blocks, blocks - 1]: each block of queries takes the first so many
    dropped: Tensor  # [heads, blocks, free]: 1 where a block's mean stands in for it
    visits: int  # for a free block of queries. The others take all


class Kernels(NamedTuple):
    pack_into: Callable[..., None]
    attend_into: Callable[..., None]


def blocks_of(tokens: int) -> int:
    return -(-tokens // BLOCK)


def head_groups(q: Tensor, groups: int) -> Iterator[tuple[int, slice]]:
    """Indices of a few heads at a time, which bounds the memory that their copies take."""
    size = max(1, min(q.shape[1], q.shape[0] * q.shape[1] // groups))
    for batch, first in itertools.product(range(len(q)), range(0, q.shape[1], size)):
        yield batch, slice(first, first + size)


def pack_into(
    packed: Packed | None, pooled: Tensor | None, x: Tensor, mean: Tensor | None, order: Tensor | None, values: bool
) -> None:
    """Of `x` less `mean`, taken in `order`: each block's codes and scale, and its mean."""
    x = (x if order is None else x[:, order]).float() - (0 if mean is None else mean[:, None])
    x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    if pooled is not None:
        pooled[:] = x.mean(dim=2)
    if packed is not None:
        peak, dtype = x.abs().amax(dim=(2, 3)).clamp(min=SMALLEST_PEAK), packed.codes.dtype
        packed.scales[:] = peak.log2().ceil() - HEADROOM if values else peak / LARGEST[dtype]
        x = x * (packed.scales.exp2() if values else packed.scales).reciprocal()[..., None, None]
        packed.codes[:] = x.to(dtype) if values else narrow(x, dtype)


def attend_into(
    out: Tensor, q: Tensor, k: Packed, v: Packed, v_mean: Tensor, keys: int, scale: float, selection: Selection | None
) -> None:
    device, last, stored = q.device, blocks_of(keys) - 1, k.codes.shape[1]
    head, k_codes, v_codes = torch.arange(len(q), device=device)[:, None], k.codes.float(), v.codes.float()
    order = torch.arange(q.shape[1], device=device) if selection is None else selection.order
    masked = stored - last  # the last block and the means, which are visited first
    for block, rows in enumerate(order.split(BLOCK)):
        visited = torch.arange(stored, device=device).roll(masked).expand(len(q), -1)
        bias = torch.full((len(q), masked * BLOCK), -math.inf, device=device)
        bias[:, : keys - last * BLOCK] = 0
        if selection is not None:
            free = selection.dropped.shape[2]
            chosen = selection.ranked[:, block, : selection.visits if block < free else last]
            visited = torch.cat([visited[:, :masked], chosen], dim=1)
            bias[:, BLOCK : BLOCK + free] = (selection.dropped[:, block] * float(BLOCK)).log2()
        x = q[:, rows].float() * (scale * math.log2(math.e))
        q_scale = x.abs().amax(dim=2, keepdim=True).clamp(min=SMALLEST_PEAK) / LARGEST[k.codes.dtype]
        scores = k_codes[head, visited] @ narrow(x * q_scale.reciprocal(), k.codes.dtype).float().mT[:, None]
        power = v.scales[head, visited][..., None, None]
        scores = scores.mul_(k.scales[head, visited][..., None, None] * q_scale.mT[:, None]).add_(power)
        scores[:, :masked] += bias.view(len(q), -1, BLOCK, 1)
        top = scores.amax(dim=2, keepdim=True).ceil().cummax(dim=1).values
        weights, fade = scores.sub_(top - HEADROOM).exp2_(), (top - top[:, -1:]).exp2()
        total = (weights.sum(dim=2, keepdim=True) * fade / power.exp2()).sum(dim=1).mT
        weights = weights.to(v.codes.dtype).float().mul_(fade).flatten(1, 2)
        out[:, rows] = (weights.mT @ v_codes[head, visited].flatten(1, 2) / total + v_mean[:, None]).to(out.dtype)


REFERENCE = Kernels(pack_into, attend_into)


def rank_blocks(pooled_q: Tensor, pooled_k: Tensor, free: int) -> Tensor:
    """For each block of queries: the blocks of keys that all see, then its own, then the others by pooled score."""
    scores = pooled_q @ pooled_k.mT
    scores.diagonal(dim1=1, dim2=2).fill_(torch.finfo(scores.dtype).max)
    scores[:, :, free:] = math.inf
    return scores.argsort(dim=2, descending=True, stable=True)


def _mean(kernels: Kernels, x: Tensor) -> Tensor:
    """By way of each block's. On CUDA, torch's own mean over so long an axis takes much scratch memory."""
    pooled = x.new_empty((len(x), blocks_of(x.shape[1]), x.shape[2]), dtype=torch.float32)
    kernels.pack_into(None, pooled, x, None, None, False)
    return pooled.sum(dim=1) * (BLOCK / x.shape[1])


def _packed(
    kernels: Kernels, x: Tensor, mean: Tensor, dtype: torch.dtype, values: bool, order: TokenOrder | None
) -> tuple[Packed, Tensor | None]:
    (heads, _, width), blocks = x.shape, blocks_of(x.shape[1])
    shape = heads, blocks + (blocks_of(order.free) if order else 0)
    # Tensor cores take an 8-bit operand only if the axis that is summed over comes last in memory.
    codes = x.new_empty((*shape, BLOCK, width), dtype=dtype)
    codes = codes.view(*shape, width, BLOCK).mT if values else codes
    scales = mean.new_empty(shape)
    pooled = mean.new_empty((heads, blocks, width)) if order else None
    own = Packed(codes[:, :blocks], scales[:, :blocks])
    kernels.pack_into(own, pooled, x, mean, order.tokens if order else None, values)
    if order and pooled is not None:
        means = Packed(codes[:, blocks:], scales[:, blocks:])
        kernels.pack_into(means, None, pooled[:, : order.free], None, None, values)
    return Packed(codes, scales), pooled


def _select(kernels: Kernels, q: Tensor, pooled_k: Tensor, sparsity: Sparsity) -> Selection:
    (order, free), pooled_q = sparsity.order, torch.empty_like(pooled_k)
    kernels.pack_into(None, pooled_q, q, None, order, False)
    ranked = rank_blocks(pooled_q, pooled_k[:, :-1], free)
    count = sparsity.kept + ranked.shape[2] - free
    dropped = ranked.new_zeros((*ranked.shape[:2], free), dtype=torch.int8)
    dropped[:, :free].scatter_(2, ranked[:, :free, count:], 1)
    return Selection(order, ranked.int(), dropped, count)


def attend(
    kernels: Kernels,
    precision: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    sparsity: Sparsity | None = None,
) -> Tensor:
    """With `sparsity`, queries and keys are the same tokens. The result is laid out as the queries are."""
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    scale, order = q.shape[3] ** -0.5 if scale is None else scale, sparsity.order if sparsity else None
    out = torch.empty_like(q)
    for heads in head_groups(q, _GROUPS):
        # The softmax ignores K's mean, and V's is added back. Either would otherwise use up the codes' range.
        k_mean, v_mean = _mean(kernels, k[heads]), _mean(kernels, v[heads])
        keys, pooled_k = _packed(kernels, k[heads], k_mean, torch.int8, False, order)
        selection = _select(kernels, q[heads], pooled_k, sparsity) if sparsity and pooled_k is not None else None
        values, _ = _packed(kernels, v[heads], v_mean, precision, True, order)
        kernels.attend_into(out[heads], q[heads], keys, values, v_mean, k.shape[2], scale, selection)
        del keys, values, selection  # before the next group's are made
    return out
