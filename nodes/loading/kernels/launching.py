"""Launches Triton kernels with less Python. A model that is not compiled launches several hundred in a step,
and each time Triton would work out again which compiled variant fits the arguments."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import triton
from torch import Tensor

_MOST_REMEMBERED = 4096
# Before 3.3 a compiled kernel took other arguments than its source.
_CAN_RELAUNCH = tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 3) and not torch.version.hip

_launchers: dict[Hashable, Any] = {}


def launch(
    kernel: Any,
    grid: tuple[int, int, int],
    tensors: tuple[Tensor | None, ...],
    values: tuple[Hashable, ...],
    warps: int = 4,
    stages: int = 3,
) -> None:
    """`kernel[grid](*tensors, *values)`. The first tensor is the output."""
    device = tensors[0].get_device()  # type: ignore[union-attr]
    # A variant depends on no more than this.
    key: list[Hashable] = [id(kernel), grid, values, warps, stages]
    addresses: list[int | None] = []
    for tensor in tensors:
        addresses.append(address := None if tensor is None else tensor.data_ptr())
        key.append(None if tensor is None else (tensor.dtype, tensor.get_device(), address % 16))  # type: ignore[operator]
    if (launcher := _launchers.get(variant := tuple(key))) and device == torch._C._cuda_getDevice():
        return launcher(*addresses, *values, stream=torch._C._cuda_getCurrentRawStream(device))
    with torch.cuda.device(device):  # Triton launches on the current device, wherever its tensors are
        compiled = kernel[grid](*tensors, *values, num_warps=warps, num_stages=stages)
        if _CAN_RELAUNCH and compiled is not None and device >= 0:
            if len(_launchers) >= _MOST_REMEMBERED:
                _launchers.clear()
            _launchers[variant] = compiled[grid]
