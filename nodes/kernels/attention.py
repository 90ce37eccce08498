"""Attention with 8-bit products, over every block of keys or over those that `sparsity` has selected.

Tensors are [batch, heads, tokens, width]. `attend` is shared; `pack_into` and `attend_into` are the reference for
the two Triton kernels, with the same roundings.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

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


class Packed(NamedTuple):
    """Keys or values, less their mean. After the tokens' blocks come blocks that hold the mean of each free one."""

    codes: Tensor  # [heads, blocks, BLOCK, width]
    scales: Tensor  # [heads, blocks]. Of values, the power of two


class Selection(NamedTuple):
    """Each tensor begins [batch, heads], or [heads] for the kernels. The last block of keys is always visited."""

    order: Tensor  # [tokens]: the one at each place
    listed: Tensor  # [blocks, blocks - 1]: for each block of queries, those of keys, beginning with the ones it takes
    dropped: Tensor  # the same shape: 1 where a block's mean stands in for it
    visits: Tensor  # [blocks]: how many it takes
    k_mean: Tensor  # [width], of the free blocks
    v_mean: Tensor
    free: int  # only the first so many blocks can be dropped
    density: float  # of their pairs, the share that was asked for

    @property
    def share(self) -> float:
        """Of all pairs of blocks, those that are computed."""
        return (self.visits.float().mean().item() + 1) / self.visits.shape[-1]

    def of(self, heads: tuple[int | slice, slice]) -> Selection:
        fields: list[Any] = [field[heads] if isinstance(field, Tensor) else field for field in self]
        return Selection(*fields)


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
    x = x if order is None else x[torch.arange(len(x), device=x.device)[:, None], order]
    x = x.float() - (0 if mean is None else mean[:, None])
    x = torch.nn.functional.pad(x, (0, 0, 0, -x.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    if pooled is not None:
        pooled[:] = x.mean(dim=2)
    if packed is not None:
        peak, dtype = x.abs().amax(dim=(2, 3)).clamp(min=SMALLEST_PEAK), packed.codes.dtype
        packed.scales[:] = peak.log2().ceil() - HEADROOM if values else peak / LARGEST[dtype]
        x = x * (packed.scales.exp2() if values else packed.scales).reciprocal()[..., None, None]
        packed.codes[:] = x.to(dtype) if values else narrow(x, dtype)


def attend_into(
    out: Tensor, q: Tensor, k: Packed, v: Packed, v_mean: Tensor, keys: int, scale: float, selection: Selection | None,
    only: Iterable[int] | None = None,
) -> None:  # fmt: skip
    """`only` names the blocks of queries to compute."""
    device, last, stored = q.device, blocks_of(keys) - 1, k.codes.shape[1]
    head, k_codes, v_codes = torch.arange(len(q), device=device)[:, None], k.codes.float(), v.codes.float()
    order = torch.arange(q.shape[1], device=device)[None] if selection is None else selection.order
    masked = stored - last  # the last block and the means, which are visited first
    for block in range(blocks_of(q.shape[1])) if only is None else only:
        rows = order[:, block * BLOCK : (block + 1) * BLOCK]
        visited = torch.arange(stored, device=device).roll(masked).expand(len(q), -1)
        bias = torch.full((len(q), masked * BLOCK), -math.inf, device=device)
        is_skipped = torch.zeros_like(visited, dtype=torch.bool)
        bias[:, : keys - last * BLOCK] = 0
        if selection is not None:
            free, visits = selection.free, selection.visits[:, block, None]
            visited = torch.cat([visited[:, :masked], selection.listed[:, block, : int(visits.max())]], dim=1)
            is_skipped = torch.arange(visited.shape[1], device=device) >= masked + visits
            bias[:, BLOCK : BLOCK + free] = (selection.dropped[:, block, :free] * float(BLOCK)).log2()
        x = q[head, rows].float() * (scale * math.log2(math.e))
        q_scale = x.abs().amax(dim=2, keepdim=True).clamp(min=SMALLEST_PEAK) / LARGEST[k.codes.dtype]
        scores = k_codes[head, visited] @ narrow(x * q_scale.reciprocal(), k.codes.dtype).float().mT[:, None]
        power = v.scales[head, visited][..., None, None]
        scores = scores.mul_(k.scales[head, visited][..., None, None] * q_scale.mT[:, None]).add_(power)
        scores[:, :masked] += bias.view(len(q), -1, BLOCK, 1)
        top = (
            scores.masked_fill_(is_skipped[..., None, None], -math.inf)
            .amax(dim=2, keepdim=True)
            .ceil()
            .cummax(dim=1)
            .values
        )
        weights, fade = scores.sub_(top - HEADROOM).exp2_(), (top - top[:, -1:]).exp2()
        total = (weights.sum(dim=2, keepdim=True) * fade / power.exp2()).sum(dim=1).mT
        weights = weights.to(v.codes.dtype).float().mul_(fade).flatten(1, 2)
        out[head, rows] = (weights.mT @ v_codes[head, visited].flatten(1, 2) / total + v_mean[:, None]).to(out.dtype)


REFERENCE = Kernels(pack_into, attend_into)


def _mean(kernels: Kernels, x: Tensor) -> Tensor:
    """By way of each block's. On CUDA, torch's own mean over so long an axis takes much scratch memory."""
    pooled = x.new_empty((len(x), blocks_of(x.shape[1]), x.shape[2]), dtype=torch.float32)
    kernels.pack_into(None, pooled, x, None, None, False)
    return pooled.sum(dim=1) * (BLOCK / x.shape[1])


def _packed(
    kernels: Kernels, x: Tensor, mean: Tensor, dtype: torch.dtype, values: bool, selection: Selection | None
) -> Packed:
    (heads, _, width), blocks = x.shape, blocks_of(x.shape[1])
    shape = heads, blocks + (blocks_of(selection.free) if selection else 0)
    # Tensor cores take an 8-bit operand only if the axis that is summed over comes last in memory.
    codes = x.new_empty((*shape, BLOCK, width), dtype=dtype)
    codes = codes.view(*shape, width, BLOCK).mT if values else codes
    scales = mean.new_empty(shape)
    pooled = mean.new_empty((heads, blocks, width)) if selection else None
    own = Packed(codes[:, :blocks], scales[:, :blocks])
    kernels.pack_into(own, pooled, x, mean, selection.order if selection else None, values)
    if selection and pooled is not None:
        means = Packed(codes[:, blocks:], scales[:, blocks:])
        kernels.pack_into(means, None, pooled[:, : selection.free], None, None, values)
    return Packed(codes, scales)


def attend(
    kernels: Kernels,
    precision: torch.dtype,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    selection: Selection | None = None,
) -> Tensor:
    """With a `selection`, queries and keys are the same tokens. The result is laid out as the queries are."""
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    scale, out = q.shape[3] ** -0.5 if scale is None else scale, torch.empty_like(q)
    # A few queries keep the GPU busy only with many heads, and leave the room of a full result for their codes.
    for heads in head_groups(q, _GROUPS if q.shape[2] > BLOCK else 2):
        own = selection.of(heads) if selection else None
        # The softmax ignores K's mean, and V's is added back. Either would otherwise use up the codes' range.
        k_mean, v_mean = (own.k_mean, own.v_mean) if own else (_mean(kernels, k[heads]), _mean(kernels, v[heads]))
        keys = _packed(kernels, k[heads], k_mean, torch.int8, False, own)
        values = _packed(kernels, v[heads], v_mean, precision, True, own)
        kernels.attend_into(out[heads], q[heads], keys, values, v_mean, k.shape[2], scale, own)
        del keys, values  # before the next group's are made
    return out
