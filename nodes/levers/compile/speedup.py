"""What compiling takes off one call, timed on that call's own inputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ....profiling.timers import now_ms
from ...blocks.arguments import Arguments, copied_call, outer_tensors

TURNS = 3
SIMILAR_SIZE = 1.25


def size_of(arguments: Arguments) -> int:
    return sum(tensor.numel() for tensor in outer_tensors(arguments))


@dataclass(frozen=True)
class Speedup:
    ms: float
    most_ms: float  # on the timings that favour compiling most
    compiled_ms: float
    size: int

    def holds_for(self, size: int) -> bool:
        return max(size, self.size) <= SIMILAR_SIZE * min(size, self.size)


def time_speedup(eager: Any, compiled: Callable[..., Any], arguments: Arguments) -> Speedup:
    """The two take turns, so that another program's burst of work slows both. `compiled` must have run before."""
    device = outer_tensors(arguments)[0].device

    def timed(call: Callable[..., Any]) -> float:
        args, kwargs = copied_call(eager, arguments)
        start = now_ms(device)
        call(*args, **kwargs)
        return now_ms(device) - start

    timed(eager)  # its first call sets up kernels
    before, after = zip(*((timed(eager), timed(compiled)) for _ in range(TURNS)), strict=True)
    return Speedup(min(before) - min(after), max(before) - min(after), min(after), size_of(arguments))
