"""The kernels behind `8bit` and `sparse`, Dyno's and its peers', and the self-check of each."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...host import cards
from ...kernels import attention, sparsity
from ...kernels.attention import BLOCK, PRECISIONS, REFERENCE, Selection, blocks_of
from ...kernels.backends import runs_triton
from ...kernels.quantise import FP8
from ...kernels.selfcheck import MAX_KERNEL_ERROR, Trial, Verdict, random_source, self_check
from ...kernels.sparsity import Ranking, TokenOrder
from . import peers
from .backends import LONGEST_RACED, MAX_LOSSY_ERROR
from .sample import Sample

Attend = Callable[[Tensor, Tensor, Tensor, float | None, Selection | None], Tensor]

TIMED_DENSITY = 0.25
_CHECKED_BLOCKS = 8
_FLASH = {"FlashAttention 2": "flash_attn", "FlashAttention 3": "flash_attn_interface"}


@dataclass(frozen=True)
class Kernel:
    name: str
    attend: Attend
    dense: bool = True  # whether it runs over every block, and takes fewer queries than keys
    sparse: bool = False
    precision: torch.dtype | None = None  # of one of our Triton kernels, which has a reference of the same arithmetic


def _triton(precision: torch.dtype, *call: Tensor | float | Selection | None) -> Tensor:
    from ...kernels.attention_triton import TRITON

    return attention.attend(TRITON, precision, *call)  # type: ignore[arg-type]


def rank(q: Tensor, k: Tensor, v: Tensor, scale: float | None, order: TokenOrder) -> Ranking:
    if not (q.is_cuda and q.shape[3] in attention.WIDTHS and runs_triton(q.device)):
        return sparsity.rank(sparsity.REFERENCE, q, k, v, scale, order)
    from ...kernels.sparsity_triton import TRITON

    return sparsity.rank(TRITON, q, k, v, scale, order)


def _own(name: str, triton: bool) -> Kernel:
    if triton:
        return Kernel(f"{name} (Triton)", partial(_triton, PRECISIONS[name]), sparse=True, precision=PRECISIONS[name])
    return Kernel(f"{name} (PyTorch)", partial(attention.attend, REFERENCE, PRECISIONS[name]), sparse=True)


def references() -> list[Kernel]:
    """For a user who forces a back end where no kernel runs: slow, but with the error that the kernels would have."""
    return [_own(name, triton=False) for name in PRECISIONS]


def installed(q: Tensor) -> list[Kernel]:
    """Those that could run on these queries."""
    card, width, found = cards.capability(q.device), q.shape[3], []
    if width in attention.WIDTHS and cards.eight_bit_products(q.device):
        has_fp8 = card >= cards.SINCE["fp8"][0]
        found += [_own(name, triton=True) for name, values in PRECISIONS.items() if has_fp8 or values != FP8]
    if card == (0, 0) or q.dtype.itemsize != 2:
        return found
    if peers.kitchen_offers("int8_attention", q.device):
        found.append(Kernel("int8 (comfy-kitchen)", peers.kitchen_int8))
    if peers.kitchen_offers("sol_attn", q.device, width):
        found.append(Kernel("sol_attn (comfy-kitchen)", peers.kitchen_sol, dense=False, sparse=True))
    if importlib.util.find_spec("sageattention"):
        found.append(Kernel("SageAttention", peers.sage))
    flashes = ((name, module) for name, module in _FLASH.items() if importlib.util.find_spec(module))
    return found + [Kernel(name, partial(peers.flash, module)) for name, module in flashes]


def _against_float32(kernel: Kernel, like: Tensor, sparse: bool) -> tuple[Tensor, Tensor]:
    """On noise, since a real layer that 8 bits do not suit would condemn the kernel for all the others."""
    tokens = _CHECKED_BLOCKS * BLOCK
    q, k, v = random_source(like.device, like.dtype)(3, 1, 2, tokens, like.shape[3])
    selection = None
    if sparse:  # each token then attends to itself, which any choice of blocks keeps
        order = torch.arange(tokens, device=like.device, dtype=torch.int32).flip(0)
        q = 2 * k
        selection = rank(q, k, v, 0.11, TokenOrder(order, _CHECKED_BLOCKS - 1)).select(TIMED_DENSITY)
    expected = (q.float() @ k.float().mT * 0.11).softmax(dim=3) @ v.float()
    return kernel.attend(q, k, v, 0.11, selection), expected


def _against_reference(
    kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, scale: float | None, selection: Selection | None
) -> tuple[Tensor, Tensor]:
    """Some blocks of the head with the highest addresses. The reference takes seconds over all of them."""
    assert kernel.precision is not None
    last, count = (slice(-1, None), slice(-1, None)), blocks_of(q.shape[2])
    own, blocks = selection.of(last) if selection else None, range(count)[:: -max(1, count // _CHECKED_BLOCKS)]
    order = own.order.flatten() if own else torch.arange(q.shape[2], device=q.device)
    rows = torch.cat([order[block * BLOCK :][:BLOCK] for block in blocks])
    found = kernel.attend(q, k, v, scale, selection)[last][:, :, rows]
    reference = REFERENCE._replace(attend_into=partial(attention.attend_into, only=blocks))
    return found, attention.attend(reference, kernel.precision, q[last], k[last], v[last], scale, own)[:, :, rows]


def check(kernel: Kernel, q: Tensor, k: Tensor, v: Tensor, scale: float | None, order: TokenOrder | None) -> Verdict:
    """Over every block, or over a quarter of them. The time includes choosing those, and measuring the error."""
    if (tokens := q.shape[2]) > LONGEST_RACED:
        q, k, v = (x[:, :, :LONGEST_RACED] for x in (q, k, v))
        every = torch.arange(LONGEST_RACED, device=q.device, dtype=torch.int32)
        order = order and TokenOrder(every, max(2, order.free * blocks_of(LONGEST_RACED) // blocks_of(tokens)))
        verdict = check(kernel, q, k, v, scale, order)
        return replace(verdict, ms=verdict.ms and verdict.ms * (tokens / LONGEST_RACED) ** 2)

    def measured() -> float:
        sample = Sample(q, k, v, scale, 0)
        selection = rank(q, k, v, scale, order).select(TIMED_DENSITY) if order else None
        return sample.error(sample.rows_of(kernel.attend(q, k, v, scale, selection)))

    def trial() -> Trial:
        selection = None
        if order:
            Sample(q, k, v, scale, 0).forecast(ranking := rank(q, k, v, scale, order), [TIMED_DENSITY])  # it has to run
            selection = ranking.select(TIMED_DENSITY)
        if kernel.precision is None:
            return Trial([_against_float32(kernel, q, order is not None)], measured, calls=2)
        return Trial([_against_reference(kernel, q, k, v, scale, selection)], measured, calls=2)

    bound = MAX_KERNEL_ERROR if kernel.precision else MAX_LOSSY_ERROR
    # Lengths within 2% share a verdict, or each new prompt would pay for a race.
    length, free = round(32 * math.log2(tokens)), order and round(32 * order.free * BLOCK / tokens)
    case = q.shape[:2], length, q.shape[3], q.stride(1) > q.stride(2), q.dtype, scale, free
    path = f"{'sparse' if order else '8bit'}, {kernel.name}"
    return self_check(path, trial, bound, q.device, case, device_only=False)


def race(
    kernels: list[Kernel], q: Tensor, k: Tensor, v: Tensor, scale: float | None, order: TokenOrder | None
) -> Iterator[tuple[Kernel, bool, Verdict]]:
    """Each in each way that it can run, with whether that is the sparse one."""
    for kernel in kernels:
        if kernel.dense:
            yield kernel, False, check(kernel, q, k, v, scale, None)
        if kernel.sparse and order:
            yield kernel, True, check(kernel, q, k, v, scale, order)
