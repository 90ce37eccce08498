"""Steers the system's cache of a model's file, from threads: weights are read into it before the host asks for them,
and dropped from it afterwards."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import psutil
from torch import Tensor

from .mapped_files import file_slice_of
from .quantised_tensors import codes_of

_PIECE = 8 << 20  # it takes four of the reader's eight threads, so the host's own reads do not queue behind it
_LEAST_DROPPED = 1 << 20  # a smaller weight frees next to nothing, and would cost a seek
OTHER_BYTES = 3 << 29  # the libraries' code, and what a prompt allocates on its way


def room() -> int:
    """The cache may take all memory that is available."""
    return int(psutil.virtual_memory().available)


def can_hold(weight_bytes: int) -> bool:
    return weight_bytes + OTHER_BYTES <= room()


@functools.cache
def _thread(job: str) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, f"Dyno's {job}")


@functools.cache
def _scratch() -> Any:
    """Only the host's reader takes the handles that its loaders keep. Any thread may read, but only the host's may
    make a buffer."""
    from comfy_aimdo.host_buffer import HostBuffer

    buffer = HostBuffer(0, 0, _PIECE, mark_cold=False)
    buffer.extend(_PIECE, register=False)
    return buffer


def _in_files(weights: Iterable[Tensor]) -> list[Tensor]:
    """A thread is given the tensors and not their places, since they keep their files open."""
    return [codes for codes in map(codes_of, weights) if file_slice_of(codes)]


def _read(tensors: list[Tensor], scratch: Any) -> None:
    for place in map(file_slice_of, tensors):
        for done in range(0, place.size, _PIECE):
            scratch.read_file_slice(place.file_ref, place.offset + done, min(_PIECE, place.size - done))


def warm_in_background(weights: Iterable[Tensor]) -> Future[None]:
    """Nothing need wait for it, or ask how it ended: a file that cannot be read fails the host's own read too."""
    tensors = _in_files(weights)
    return _thread("read-ahead").submit(_read, tensors, _scratch() if tensors else None)


def _drop(tensors: list[Tensor], warming: Future[None] | None) -> None:
    wait([warming] if warming and not warming.cancelled() else [])
    for place in map(file_slice_of, tensors):
        if place.size >= _LEAST_DROPPED:
            descriptor = place.file_ref if isinstance(place.file_ref, int) else place.file_ref.fileno()
            os.posix_fadvise(descriptor, place.offset, place.size, os.POSIX_FADV_DONTNEED)


def drop_in_background(weights: Iterable[Tensor], warming: Future[None] | None) -> Future[None]:
    """Linux prefers what has been read twice, so it would keep the weights that have just been used, and drop those
    that wait for their turn. Windows has no such call."""
    return _thread("drop-behind").submit(_drop, _in_files(weights) if hasattr(os, "posix_fadvise") else [], warming)
