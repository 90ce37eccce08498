"""Has the system read weights from their file into its cache, on a thread, before the host asks for them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from torch import Tensor

from .quantised_tensors import codes_of

_PLACE = "_comfy_tensor_file_slice"
_PIECE = 8 << 20  # it takes four of the reader's eight threads, so the host's own reads do not queue behind it


@functools.cache
def _reader() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "Dyno's read-ahead")


@functools.cache
def _scratch() -> Any:
    """Only the host's reader takes the handles that its loaders keep. Any thread may read, but only the host's may
    make a buffer."""
    from comfy_aimdo.host_buffer import HostBuffer

    buffer = HostBuffer(0, 0, _PIECE, mark_cold=False)
    buffer.extend(_PIECE, register=False)
    return buffer


def _read(tensors: list[Tensor], scratch: Any) -> None:
    for tensor in tensors:  # which keep their files open
        place = getattr(tensor.untyped_storage(), _PLACE)
        for done in range(0, place.size, _PIECE):
            scratch.read_file_slice(place.file_ref, place.offset + done, min(_PIECE, place.size - done))


def warm_in_background(weights: Iterable[Tensor]) -> Future[None]:
    """Nothing need wait for it, or ask how it ended: a file that cannot be read fails the host's own read too."""
    tensors = [codes for codes in map(codes_of, weights) if hasattr(codes.untyped_storage(), _PLACE)]
    return _reader().submit(_read, tensors, _scratch() if tensors else None)
