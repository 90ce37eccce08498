"""Which blocks stay on the card. Plain logic, with no tensors."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

# One block computes from its slot while the next arrives in another. The third takes up the unevenness of the
# gaps between streamed blocks, so that the link need not idle.
SLOTS = 3
GUESSED_ACTIVATIONS = 800 << 20  # until a size has been measured. The pager corrects a guess that is too low


def spread(count: int) -> list[int]:
    """0 to `count` - 1, in an order of which every beginning is evenly spread: van der Corput's sequence."""
    bits = max(1, (count - 1).bit_length())
    fractions = (int(f"{i:0{bits}b}"[::-1], 2) for i in range(1 << bits))
    return list(dict.fromkeys(fraction * count >> bits for fraction in fractions)) if count else []


def priority(always_run: Sequence[bool]) -> list[int]:
    """The order in which blocks get a place on the card: those that no cache skips, then the others, spread out so
    that there are resident blocks to compute during each copy."""
    others = [i for i, always in enumerate(always_run) if not always]
    return [i for i, always in enumerate(always_run) if always] + [others[i] for i in spread(len(others))]


@dataclass(frozen=True)
class MemoryPlan:
    resident: int  # how many, in order of priority
    slots: int
    slot_bytes: int


def streaming_from(resident: int, sizes: Sequence[int], slots: int) -> MemoryPlan:
    streamed = sizes[resident:]
    return MemoryPlan(resident, min(slots, len(streamed)), max(streamed, default=0))


def make_plan(sizes: Sequence[int], budget: int, most_slots: int = SLOTS) -> MemoryPlan:
    """`sizes` are the blocks', in order of priority. If not even one slot fits the budget, it is still planned."""
    totals = [0, *accumulate(sizes)]
    for slots in range(most_slots, 0, -1):
        for resident in range(len(sizes), -1, -1):
            plan = streaming_from(resident, sizes, slots)
            if totals[resident] + plan.slots * plan.slot_bytes <= budget:
                return plan
    return streaming_from(0, sizes, 1)
