"""Launches Triton kernels with less Python. A model that is not compiled launches several hundred in a step,
and each time Triton would work out again which compiled variant fits the arguments."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..host.torch_internals import current_device, current_stream

_MOST_REMEMBERED = 4096
_COMPILERS = 8  # threads. About a quarter of a compile is Python, and the rest runs beside it
# What `_by_address` passes to a compiled kernel, as Triton names it from 3.7 on.
_ARGUMENTS = [
    "self", "gridX", "gridY", "gridZ", "stream", "function",
    "kernel_metadata", "launch_metadata", "launch_enter_hook", "launch_exit_hook", "args",
]  # fmt: skip

ByAddress = Callable[[int, Iterable[Any]], None]  # takes a stream, and an address for each tensor

_variants: dict[Hashable, Any] = {}
# While one is set, it is handed each launch, and starts it.
listener: ContextVar[Callable[[Launch], None] | None] = ContextVar("listener", default=None)


@cache
def can_relaunch() -> bool:
    """Whether we know how this Triton calls a compiled kernel. If not, each launch takes Triton's own way. It goes by
    the launcher's arguments, so a new release that keeps them needs no change here. 3.6 takes them without names."""
    if torch.version.hip:
        return False
    launcher = importlib.import_module("triton.backends.nvidia.driver").CudaLauncher
    is_known = list(inspect.signature(launcher.__call__).parameters) == _ARGUMENTS
    return is_known or importlib.import_module("triton").__version__.startswith("3.6.")


def _by_address(compiled: Any, grid: tuple[int, ...], values: tuple[Hashable, ...]) -> ByAddress:
    run, kernel = compiled.run, (compiled.function, compiled.packed_metadata, None, None, None)  # and no hooks
    return lambda stream, addresses: run(*grid, stream, *kernel, *addresses, *values)


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, int, int]
    tensors: tuple[Tensor | None, ...]  # the first is the output
    values: tuple[Hashable, ...]
    warps: int
    stages: int

    def start(self) -> ByAddress | None:
        """Gives a quicker way, if there is one, to repeat it on tensors of the same types and alignment."""
        kernel, grid, tensors, values, warps, stages = self
        device = tensors[0].get_device()  # type: ignore[union-attr]
        # A variant depends on no more than this.
        key: list[Hashable] = [id(kernel), values, warps, stages]
        addresses: list[int | None] = []
        for tensor in tensors:
            addresses.append(address := None if tensor is None else tensor.data_ptr())
            key.append(None if tensor is None else (tensor.dtype, tensor.get_device(), address % 16))  # type: ignore[operator]
        if (compiled := _variants.get(variant := tuple(key))) and device == current_device():
            again = _by_address(compiled, grid, values)
            again(current_stream(device), addresses)
            return again
        with torch.cuda.device(device):  # Triton launches on the current device, wherever its tensors are
            compiled = kernel[grid](*tensors, *values, num_warps=warps, num_stages=stages)
        if device < 0 or not can_relaunch():
            return None
        if len(_variants) >= _MOST_REMEMBERED:
            _variants.clear()
        _variants[variant] = compiled
        return _by_address(compiled, grid, values)


def launch(
    kernel: Any,
    grid: tuple[int, int, int],
    tensors: tuple[Tensor | None, ...],
    values: tuple[Hashable, ...],
    warps: int = 4,
    stages: int = 3,
) -> None:
    """`kernel[grid](*tensors, *values)`."""
    (listener.get() or Launch.start)(Launch(kernel, grid, tensors, values, warps, stages))


def _compile(launch: Launch) -> object:
    """Its launcher too, which takes a C compiler."""
    kernel, grid, tensors, values, warps, stages = launch
    with torch.cuda.device(tensors[0].device):  # type: ignore[union-attr]
        return kernel.run(*tensors, *values, grid=grid, warmup=True, num_warps=warps, num_stages=stages).run


@contextmanager
def only_compiling() -> Iterator[None]:
    """No launch starts, and so every result is rubbish. A kernel that fails here fails again when it is launched."""
    seen: set[Hashable] = set()

    def send(launch: Launch) -> None:
        # Stand-ins, or every unpacked matrix would be kept until the last kernel is compiled.
        tensors = tuple(None if tensor is None else tensor.new_empty(1) for tensor in launch.tensors)
        if (key := (id(launch.kernel), launch.values, *(getattr(t, "dtype", None) for t in tensors))) not in seen:
            seen.add(key)
            importlib.import_module("triton").runtime.driver.active.get_current_target()  # sets Triton up, once
            pool.submit(_compile, launch._replace(tensors=tensors))

    with ThreadPoolExecutor(_COMPILERS) as pool:
        token = listener.set(send)
        try:
            yield
        finally:
            listener.reset(token)
