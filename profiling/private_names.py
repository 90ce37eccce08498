"""The private names of torch and diffusers that measuring needs.

All others are in nodes/host. These cannot be, since the library is used without ComfyUI."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor


def dynamo_record(name: str) -> Any:
    """One of Dynamo's tables. If it was never imported, nothing has been compiled."""
    return getattr(sys.modules.get("torch._dynamo.utils"), name, {})


def compile_seconds() -> list[float]:
    return dynamo_record("compilation_time_metrics").get("_compile.compile_inner", [])


def is_compiled(module: object) -> bool:
    return hasattr(module, "_orig_mod")


def has_profiler() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def keep_gpu_busy(cycles: int) -> None:
    if hasattr(torch.cuda, "_sleep"):
        torch.cuda._sleep(cycles)


def fp8_product(a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale, scale, out_dtype=torch.bfloat16, use_fast_accum=True)


def int8_product(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a, b)


def execution_device(pipeline: object) -> Any:
    """Where a diffusers pipeline computes, which is not where offloaded weights lie."""
    return getattr(pipeline, "_execution_device", None)
