"""The GPU's pools of working memory. Under cudaMallocAsync, ComfyUI's default, the driver keeps one of its own for
CUDA graphs, which torch neither counts nor empties."""

from __future__ import annotations

import ctypes
import functools
import os

import torch

_RESERVED_NOW = 2  # CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def is_recording() -> bool:
    """Whether this thread's launches are going into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


def driver_version(device: torch.device) -> str | None:
    """The newest CUDA that NVIDIA's driver supports."""
    if not has_graphs(device):
        return None
    _driver().cuDriverGetVersion(ctypes.byref(version := ctypes.c_int()))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def graph_pool_bytes(device: torch.device) -> int:
    size = ctypes.c_uint64()
    if has_graphs(device):
        _driver().cuDeviceGetGraphMemAttribute(device.index or 0, _RESERVED_NOW, ctypes.byref(size))
    return size.value


def used_and_held(device: torch.device) -> tuple[int, int]:
    """A pool keeps what it has once needed, so the second is a peak, and reading it disturbs nobody's counters."""
    if device.type != "cuda":
        return 0, 0
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    used, held = (stats[kind]["all"]["current"] for kind in ("allocated_bytes", "reserved_bytes"))
    return used, held + graph_pool_bytes(device)


def give_back_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    if has_graphs(device):
        _driver().cuDeviceGraphMemTrim(device.index or 0)
