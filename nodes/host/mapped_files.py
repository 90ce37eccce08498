"""How the host wants a model file held in memory."""

from __future__ import annotations

import mmap
import threading
from collections.abc import Iterable
from typing import Any, BinaryIO

import comfy.memory_management
import comfy.model_management
import torch
from comfy.cli_args import args
from torch import Tensor

_SLICE = "_comfy_tensor_file_slice"


def mmap_is_disabled() -> bool:
    return bool(args.disable_mmap)


def mmap_access(disable_dynamic: bool) -> int:
    """Windows charges a copy-on-write view to the commit limit in full, so files are mapped read-only. But without
    dynamic VRAM the host pins offloaded weights where they lie, and CUDA refuses to pin read-only pages."""
    is_dynamic = comfy.memory_management.aimdo_enabled and not disable_dynamic
    return mmap.ACCESS_COPY if not is_dynamic and comfy.model_management.MAX_PINNED_MEMORY > 0 else mmap.ACCESS_READ


def mark_file_slices(tensors: Iterable[Tensor], memory: mmap.mmap, file: BinaryIO) -> None:
    """Dynamic VRAM then reads each from the file, as it does the host's own, and leaves the mapping's pages alone."""
    if not comfy.memory_management.aimdo_enabled:
        return  # the host would still follow a mark, into a library that it has not loaded
    start, lock = torch.frombuffer(memory, dtype=torch.uint8).data_ptr(), threading.Lock()
    for storage in (tensor.untyped_storage() for tensor in tensors):
        if 0 <= (offset := storage.data_ptr() - start) < len(memory):
            place = comfy.memory_management.TensorFileSlice(file, lock, offset, storage.nbytes())
            setattr(storage, _SLICE, place)


def file_slice_of(tensor: Tensor) -> Any:
    """Its file, offset and size, or None."""
    return getattr(tensor.untyped_storage(), _SLICE, None)
