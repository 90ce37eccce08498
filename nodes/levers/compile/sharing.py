"""Keeps a quick GPU at work while a new size is recorded.

Recording a block can take Python three times as long as the GPU takes to run it. Blocks that differ only in their
weights then share one graph, which reads a copy of whichever block's turn it is. The copying costs a twentieth of a
block's time, so each still gets a graph of its own, as soon as the GPU has enough queued to hide that.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

QUEUED_BLOCKS = 12  # that hide one recording, and then the Python with which the next step begins
MOST_TURNS = 8  # of one block in one run. Where Python never gets ahead, the copying must not go on for ever
_TIMES_IDLE = 2  # in a row. Once could be another program's doing


class SharedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    weights: list[Tensor]

    def replay_with(self, weights: list[Tensor]) -> None:
        for copy, weight in zip(self.weights, weights, strict=True):
            copy.copy_(weight)
        self.graph.replay()


def _mark(device: torch.device) -> torch.cuda.Event:
    return torch.cuda.current_stream(device).record_event()


class Sharing:
    """Of one list of blocks at one size, for one run."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.times_idle = device, 0
        self.graphs: dict[Hashable, SharedGraph | None] = {}  # None where there can be none
        self.turns: Counter[str] = Counter()
        self.ends: deque[torch.cuda.Event] = deque(maxlen=QUEUED_BLOCKS)  # of the blocks that were queued last

    def block_queued(self) -> None:
        self.ends.append(_mark(self.device))

    def block_recorded(self) -> None:
        if self.ends and self.times_idle < _TIMES_IDLE:
            self.times_idle = self.times_idle + 1 if self.ends[-1].query() else 0

    def is_due(self, block: str) -> bool:
        """Whether the GPU would have to wait for this block's own graph. If so, that counts as its turn."""
        if self.times_idle < _TIMES_IDLE or self.turns[block] >= MOST_TURNS:
            return False
        if len(self.ends) == QUEUED_BLOCKS and not self.ends[0].query():
            return False
        self.turns[block] += 1
        return True
