"""Memory for what a layer needs only while it runs. Under ComfyUI's default allocator, making and freeing
those tensors in every layer costs as much Python time as all the rest of the layer."""

from __future__ import annotations

import math
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..blocks import unrecorded_allocations

MOST_BYTES = 96 << 20  # for one purpose. A larger tensor takes so long to fill that Python's time is hidden


class _Kept(threading.local):
    def __init__(self) -> None:
        self.reusing = False
        self.buffers: dict[Hashable, Tensor] = {}
        self.views: dict[Hashable, Tensor] = {}


_kept = _Kept()


def _release() -> None:
    _kept.buffers.clear()
    _kept.views.clear()


@contextmanager
def reused(on: bool = True) -> Iterator[None]:
    before, _kept.reusing = _kept.reusing, on
    try:
        yield
    finally:
        _kept.reusing = before
        _release()


def _queue(device: torch.device) -> Hashable | None:
    """Work in one queue runs in order, so it can share memory. A CUDA graph has to own what it uses."""
    if device.type != "cuda":
        return 0 if device.type == "cpu" else None
    return None if torch._C._cuda_isCurrentStreamCapturing() else torch._C._cuda_getCurrentRawStream(device.index)


def borrowed(purpose: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """An uninitialised tensor. Inside `reused`, the next one for the same purpose overwrites it."""
    if not _kept.reusing or (queue := _queue(device)) is None:
        return torch.empty(shape, dtype=dtype, device=device)
    owner = purpose, device, queue
    if (view := _kept.views.get((owner, shape, dtype))) is None:
        if (size := math.prod(shape) * dtype.itemsize) > MOST_BYTES:
            return torch.empty(shape, dtype=dtype, device=device)
        if owner not in _kept.buffers or len(_kept.buffers[owner]) < size:
            _kept.views.clear()
            _kept.buffers.pop(owner, None)
            with unrecorded_allocations():
                _kept.buffers[owner] = torch.empty(size, dtype=torch.uint8, device=device)
        view = _kept.views[owner, shape, dtype] = _kept.buffers[owner][:size].view(dtype).view(shape)
    return view
