"""Pinned memory, counted against the host's own limits, and a stream that copies while the GPU computes."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import comfy.memory_management
import comfy.model_management
import numpy
import psutil
import torch

Ticket = Any  # a moment on one of the two streams
_SPARE = 2 << 30  # what the host leaves free when it pins
SHORT_OF_MEMORY, _REFUSED = "main memory is short", "pinning is off, or the system refused it"


def on_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """One that a loader has mapped is read straight from its file, in a third of the time."""
    if device.type != "cuda" or type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.device.type != "cpu":
        return tensor.to(device)
    there = torch.empty_like(tensor, device=device)
    is_read = comfy.memory_management.read_tensor_file_slice_into(tensor, there, torch.cuda.current_stream(device))
    return there if is_read else there.copy_(tensor)


def touched_bytes(size: int) -> torch.Tensor:
    """Main memory that the system has already handed over, which takes several times as long as a copy into it. NumPy
    asks for large pages, and other threads run while it fills them."""
    return torch.from_numpy(numpy.full(size, 0, numpy.uint8))


class PinRefused(Exception):
    """There is no room for it. Its text says why."""


class PinFailed(PinRefused):
    """The system will not pin it, and the host has logged that. Making room would not help."""


class Pinned:
    """Bytes in main memory that the GPU can fetch by itself."""

    def __init__(self, size: int, may_evict: bool = True) -> None:
        """`may_evict` lets the host give up pinned memory of its own for it."""
        memory = comfy.model_management
        # The host cannot take this back. If it ran short of its headroom, it would drop the loaders' results instead,
        # and the next prompt would open every file again.
        wanted = size + comfy.memory_management.RAM_CACHE_HEADROOM
        if not may_evict and memory.TOTAL_PINNED_MEMORY + size > memory.MAX_PINNED_MEMORY > 0:
            raise PinRefused(_REFUSED)
        if not may_evict and psutil.virtual_memory().available < wanted + _SPARE:
            raise PinRefused(SHORT_OF_MEMORY)
        if not memory.ensure_pin_budget(wanted):
            raise PinRefused(SHORT_OF_MEMORY)
        try:
            # torch's pinned pool would round the size up to a power of two, and never give it back.
            self.bytes = torch.empty(size, dtype=torch.uint8, device="cpu")
        except RuntimeError:
            raise PinRefused(SHORT_OF_MEMORY) from None
        if not memory.ensure_pin_registerable(size):
            raise PinRefused(_REFUSED)
        if not memory.pin_memory(self.bytes):
            raise PinFailed(_REFUSED)
        weakref.finalize(self, memory.unpin_memory, self.bytes).atexit = False


@functools.cache
def _copy_stream(device: torch.device) -> Any:
    stream: Any = torch.cuda.Stream(device)
    stream.as_context = torch.cuda.stream  # as the host's own streams have
    return stream


class Link:
    """Off CUDA, a copy is simply made at once."""

    def __init__(self, device: torch.device, timed: bool) -> None:
        self.device, self.timed = device, timed and device.type == "cuda"
        self.stream = _copy_stream(device) if device.type == "cuda" else None
        self._waits: list[tuple[Ticket, Ticket]] = []
        self._copies: list[tuple[Ticket, Ticket, int]] = []

    def _mark(self, stream: Any) -> Ticket:
        return stream.record_event(torch.cuda.Event(enable_timing=self.timed))

    def computed(self) -> Ticket:
        """The moment at which all that is queued to compute has ended."""
        return self.stream and self._mark(torch.cuda.current_stream(self.device))

    def copy(self, work: Callable[[], object], after: Ticket, pinned_bytes: int = 0) -> Ticket:
        """`pinned_bytes` says that this is one plain copy, which shows the link's speed."""
        if self.stream is None:
            work()
            return None
        if after is not None:
            self.stream.wait_event(after)
        start = self._mark(self.stream) if self.timed and pinned_bytes else None
        with torch.cuda.stream(self.stream):
            work()
        end = self._mark(self.stream)
        if start is not None:
            self._copies.append((start, end, pinned_bytes))
        return end

    def wait(self, copied: Ticket) -> None:
        """The GPU waits, not Python."""
        if copied is not None:
            start = self.computed() if self.timed else None
            torch.cuda.current_stream(self.device).wait_event(copied)
            if start is not None:
                self._waits.append((start, self.computed()))

    def drain(self) -> None:
        if self.stream is not None:
            self.stream.synchronize()

    def figures(self) -> dict[str, float | None]:
        if not self.timed:
            return {"wait_ms": None, "link_gib_s": None}
        torch.cuda.synchronize(self.device)
        ms = sum(start.elapsed_time(end) for start, end, _ in self._copies)
        speed = sum(size for *_, size in self._copies) / 2**30 / ms * 1e3 if ms else None
        return {"wait_ms": sum(start.elapsed_time(end) for start, end in self._waits), "link_gib_s": speed}
