"""Memory from each source that can see it. torch's counter misses weights that dynamic VRAM pages in;
the device's figure includes other programs."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

Reading = dict[str, int | None]
_WATCH_SECONDS = 0.02
_process = functools.cache(psutil.Process)  # making one takes longer than reading it


def read(device: torch.device) -> Reading:
    from_torch = from_device = None
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        from_torch, from_device = torch.cuda.memory_allocated(device), total - free
    elif device.type == "mps":
        from_torch, from_device = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
    resident = _process(os.getpid()).memory_info().rss
    return {"torch_bytes": from_torch, "device_bytes": from_device, "process_bytes": resident}


class Peak:
    """torch tracks its own peak on CUDA. The other figures are the largest seen at a sample."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._lock = device, threading.Lock()
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        self.highest = read(device)

    def sample(self) -> None:
        """A Peak that begins later resets torch's figure, so sample this one first."""
        reading = read(self.device)
        if self.device.type == "cuda":
            reading["torch_bytes"] = torch.cuda.max_memory_allocated(self.device)
        self.include(reading)

    def include(self, reading: Reading) -> None:
        with self._lock:
            for source, value in reading.items():
                self.highest[source] = None if value is None else max(value, self.highest[source] or 0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """On a CPU nothing tracks the peak, and what a node frees before it ends would never be seen."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_WATCH_SECONDS):
                self.sample()

        if self.device.type == "cpu":
            threading.Thread(target=watch, name="dyno-memory", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def result(self) -> Reading:
        self.sample()
        return dict(self.highest)
