"""A fast path proves itself on this machine before it is used: on a real layer, it has to agree with
the reference and be quicker. That is what makes paths for GPUs that we have never run on safe to ship."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...profiling.quality import relative_error
from ...profiling.timers import time_calls

MAX_KERNEL_ERROR = 0.01  # a few roundings to bfloat16
TOKENS = 4096  # a picture of 1024 x 1024


def reason_of(fault: Exception) -> str:
    last_line = (str(fault).strip().splitlines() or [""])[-1]
    return f"it raised {type(fault).__name__}: {last_line[:300]}"


def random_source(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)  # never the sampler's generator
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype)


def objection(ours: Callable[[], Any], plain: Callable[[], Any], bound: float, device: torch.device) -> str | None:
    """Why a fused kernel must not be used here, or None."""

    def values(result: Any) -> Tensor:
        return result if isinstance(result, Tensor) else result[0].float() * result[1][:, None]

    try:
        if (error := relative_error(values(ours()), values(plain()))) > bound:
            return f"its result was off by {error:.1%}"
        ms, plain_ms = (time_calls(call, device, device_only=True) for call in (ours, plain))
        return None if ms < plain_ms else f"it took {ms:.3f} ms where the plain code took {plain_ms:.3f}"
    except Exception as fault:  # whatever a driver, a compiler or a missing package can raise
        return reason_of(fault)
