"""A machine with little main memory, made by holding the rest of a large one's. It needs Linux."""

from __future__ import annotations

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from rig import GIB, GPU, Contender
from torch import Tensor

from comfyui_dyno.nodes.host.transfers import touched_bytes

SYSTEM = 2 * GIB  # what an operating system would take of it
_PIECE = GIB // 4


def disk_gib_s(path: Path) -> float:
    """The file has to be on the disk already."""
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        start, piece = time.perf_counter(), bytearray(16 << 20)
        while file.readinto(piece):
            pass
        return file.tell() / GIB / (time.perf_counter() - start)


class MainMemory:
    def __init__(self, gib: int) -> None:
        self.size, self.held = gib * GIB, list[Tensor]()
        # bench_nodes tells a server so, since ComfyUI works out its reserves from the total.
        self.environment = {"BENCH_MAIN_MEMORY": str(self.size)}

    def leave_for(self, contender: Contender) -> None:
        """One that has run nothing yet. The model files have to be on a disk, or they would come on top."""
        spare = psutil.virtual_memory().available + contender.own_bytes() + SYSTEM - self.size
        with ThreadPoolExecutor() as threads:
            self.held += threads.map(touched_bytes, [_PIECE] * (spare // _PIECE) * GPU)

    def close(self) -> None:
        self.held = []
