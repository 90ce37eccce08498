"""Memory from each source that can see it. torch's counter misses weights that dynamic VRAM pages in;
the device's figure includes other programs."""

from __future__ import annotations

import contextlib

import torch

Reading = dict[str, int | None]


def _process_bytes() -> int | None:
    with contextlib.suppress(ImportError):
        import psutil

        return psutil.Process().memory_info().rss
    return None


def read(device: torch.device) -> Reading:
    from_torch = from_device = None
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        from_torch, from_device = torch.cuda.memory_allocated(device), total - free
    elif device.type == "mps":
        from_torch, from_device = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
    return {"torch_bytes": from_torch, "device_bytes": from_device, "process_bytes": _process_bytes()}


class Peak:
    """torch tracks its own peak on CUDA. The other figures are the largest seen at a sample."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        self.highest = read(device)

    def sample(self) -> None:
        for source, value in read(self.device).items():
            self.highest[source] = None if value is None else max(value, self.highest[source] or 0)

    def result(self) -> Reading:
        self.sample()
        tracked = {"torch_bytes": torch.cuda.max_memory_allocated(self.device)} if self.device.type == "cuda" else {}
        return self.highest | tracked
