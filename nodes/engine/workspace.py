"""Memory for what a layer needs only while it runs. Under ComfyUI's default allocator, making and freeing
it in every layer costs as much Python time as a launch."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

MOST_BYTES = 96 << 20  # more takes so long to fill that Python's time is hidden


class _Kept(threading.local):
    def __init__(self) -> None:
        self.reusing = False
        self.buffers: dict[Hashable, Tensor] = {}


_kept = _Kept()


@contextmanager
def reused(on: bool = True) -> Iterator[None]:
    before, _kept.reusing = _kept.reusing, on
    try:
        yield
    finally:
        _kept.reusing = before
        _kept.buffers.clear()


def borrowed(size: int, device: torch.device, stream: int) -> Tensor:
    """At least `size` uninitialised bytes. Inside `reused`, the next borrower on that stream overwrites them."""
    if not _kept.reusing or size > MOST_BYTES:
        return torch.empty(size, dtype=torch.uint8, device=device)
    if (owner := (device, stream)) not in _kept.buffers or _kept.buffers[owner].numel() < size:
        _kept.buffers.pop(owner, None)
        _kept.buffers[owner] = torch.empty(size, dtype=torch.uint8, device=device)
    return _kept.buffers[owner]
