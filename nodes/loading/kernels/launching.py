"""Launches Triton kernels with less Python. A model that is not compiled launches several hundred in a step,
and each time Triton would work out again which compiled variant fits the arguments."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
import triton
from torch import Tensor

_MOST_REMEMBERED = 4096
# The versions in which we know how a compiled kernel is called. Others take Triton's own way.
_CAN_RELAUNCH = triton.__version__.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"]) and not torch.version.hip

_variants: dict[Hashable, Any] = {}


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
    key: list[Hashable] = [id(kernel), values, warps, stages]
    addresses: list[int | None] = []
    for tensor in tensors:
        addresses.append(address := None if tensor is None else tensor.data_ptr())
        key.append(None if tensor is None else (tensor.dtype, tensor.get_device(), address % 16))  # type: ignore[operator]
    if (known := _variants.get(variant := tuple(key))) and device == torch._C._cuda_getDevice():
        stream, no_hooks = torch._C._cuda_getCurrentRawStream(device), (None, None, None)
        return known.run(*grid, stream, known.function, known.packed_metadata, *no_hooks, *addresses, *values)
    with torch.cuda.device(device):  # Triton launches on the current device, wherever its tensors are
        compiled = kernel[grid](*tensors, *values, num_warps=warps, num_stages=stages)
    if _CAN_RELAUNCH and device >= 0:
        if len(_variants) >= _MOST_REMEMBERED:
            _variants.clear()
        _variants[variant] = compiled
