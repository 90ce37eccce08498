"""Lets Triton kernels be recorded in a CUDA graph under cudaMallocAsync, ComfyUI's default allocator.

There, a tensor that is made while recording has an address and no memory yet. Triton's launcher and
Inductor's both ask the driver about each tensor, and refuse such a one. They take a plain address on trust.
"""

from __future__ import annotations

import importlib
import importlib.util
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from typing import Any

import torch

_STATIC_LAUNCHER = "torch._inductor.runtime.static_triton_launcher"


def launcher_options() -> dict[str, bool]:
    """For Inductor. torch 2.8 to 2.10 have an earlier static launcher, which is not the one that is swapped here.
    On Windows, that of 2.8 and 2.9 also reads a stream as 32 bits, and overflows on any but the default one."""
    has_the_switch = hasattr(importlib.import_module("torch._inductor.config"), "use_static_cuda_launcher")
    is_earlier = has_the_switch and importlib.util.find_spec(_STATIC_LAUNCHER) is None
    return {"use_static_cuda_launcher": False} if is_earlier else {}


def _addresses(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments)


@contextmanager
def _replaced(owner: type, name: str, value: Any) -> Iterator[None]:
    before = inspect.getattr_static(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _triton() -> Any:
    launcher = importlib.import_module("triton.backends.nvidia.driver").CudaLauncher
    launch = launcher.__call__
    return _replaced(launcher, "__call__", lambda self, *args, **more: launch(self, *_addresses(args), **more))


def _inductor() -> Any:
    kernel = importlib.import_module(_STATIC_LAUNCHER).StaticallyLaunchedCudaKernel
    launch: Any = torch._C._StaticCudaLauncher._launch_kernel
    by_address = SimpleNamespace(
        _launch_kernel=lambda *args: launch(*(_addresses(a) if type(a) is tuple else a for a in args))
    )
    return _replaced(kernel, "C_impl", property(lambda _: by_address))


@contextmanager
def launching_by_address() -> Iterator[None]:
    """With versions that are laid out otherwise, recording raises, and blocks are called as usual."""
    with ExitStack() as stack:
        for replace in (_triton, _inductor) if torch.cuda.get_allocator_backend() != "native" else ():
            with suppress(ImportError, AttributeError):
                stack.enter_context(replace())
        yield
