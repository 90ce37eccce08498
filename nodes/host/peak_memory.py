"""The most memory that one call holds at a time. torch's own figure has to be reset to learn that, which would spoil
the Profiler's, and it exists only on CUDA."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _Tally(TorchDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.held, self.peak = device, 0, 0

    def _storages(self, value: Any) -> dict[int, torch.UntypedStorage]:
        tensors = (leaf for leaf in tree_leaves(value) if type(leaf) in (torch.Tensor, torch.nn.Parameter))
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == self.device.type)
        return {storage._cdata: storage for storage in storages}

    def _add(self, size: int) -> None:
        self.held += size
        self.peak = max(self.peak, self.held)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        given = self._storages((args, kwargs))
        for key, storage in self._storages(result).items():
            if key not in given:  # or it is a view, or was written in place
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """Of the tensors that the call makes on the device. A library's own scratch space is not seen."""
    with _Tally(device) as tally:
        call()
    return tally.peak
