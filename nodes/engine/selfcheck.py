"""A fast path proves itself on this machine before it is used: on a real layer, it has to agree with
the reference and be quicker. That is what makes paths for GPUs that we have never run on safe to ship."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...profiling.quality import relative_error
from ...profiling.timers import time_calls
from ..kernels import dequantise
from ..kernels.backends import REFERENCE
from ..kernels.packed_weight import LowRank, PackedWeight
from ..kernels.selfcheck import MAX_KERNEL_ERROR, TOKENS, random_source, reason_of
from . import matmul
from .matmul import Matmul

MAX_FAST_ERROR = 0.05
_COMPARED = 256  # rows are plenty to judge an error by, and need little memory


@dataclass(frozen=True)
class Verdict:
    path: str
    problem: str | None = None
    error: float | None = None
    ms: float | None = None
    baseline_ms: float | None = None
    lasting: bool = True  # False if another try could end otherwise

    @property
    def slower(self) -> bool:
        return self.ms is not None and self.baseline_ms is not None and self.ms >= self.baseline_ms


def _judge(
    name: str, set_up: Callable[[], tuple[PackedWeight, Matmul, Matmul]], tokens: int, bound: float, dtype: Any
) -> Verdict:
    try:
        weight, candidate, baseline = set_up()
        weight = replace(weight, input_scale=None)  # a calibrated scale would not suit this input
        random, (rows, cols) = random_source(weight.device, dtype), weight.shape
        x, down, up = random(tokens, cols), random(16, cols), random(rows, 16)
        scale = matmul.weight_scale(weight, candidate, dtype)

        def run(path: Matmul, x: Tensor, lora: LowRank | None = None) -> Tensor:
            return matmul.linear(x, weight, None, path, scale, lora)

        few = x[:_COMPARED]
        expected = run(baseline, few)
        # A LoRA takes other code. This one changes the output by about a quarter.
        lora = down * cols**-0.5, up * (expected.float().std() / 16).to(dtype)
        error = max(
            relative_error(run(candidate, few), expected),
            relative_error(run(candidate, few, lora), run(baseline, few, lora)),
        )
        if error > bound:
            return Verdict(name, f"its result was off by {error:.1%}, and the limit is {bound:.0%}", min(error, 1e9))
        # Launching takes longer than a narrow layer runs, and varies. Under compile it costs nothing.
        calls = (partial(run, path, x) for path in (candidate, baseline))
        ms, baseline_ms = (time_calls(call, weight.device, device_only=True) for call in calls)
        return Verdict(name, None, error, ms, baseline_ms)
    except Exception as fault:  # whatever a driver, a compiler or a missing package can raise
        return Verdict(name, reason_of(fault), lasting=not isinstance(fault, comfy.model_management.OOM_EXCEPTION))


def check_kernels(load: Callable[[], PackedWeight], kernels: Callable[[], Any], dtype: torch.dtype) -> Verdict:
    """Triton's `exact` against PyTorch's, with few tokens, so that unpacking is what is timed."""
    return _judge("exact (Triton)", lambda: (load(), Matmul("exact", kernels()), Matmul()), 16, MAX_KERNEL_ERROR, dtype)


def check_product(load: Callable[[], PackedWeight], path: Matmul, dtype: torch.dtype) -> Verdict:
    """A low-precision product against `exact`."""
    tokens = _COMPARED if path.backend is REFERENCE else TOKENS
    return _judge(path.name, lambda: (load(), path, Matmul("exact", path.backend)), tokens, MAX_FAST_ERROR, dtype)


def time_against_dense(weight: PackedWeight, path: Matmul, dtype: torch.dtype) -> tuple[float, float]:
    x = torch.randn((TOKENS, weight.shape[1]), generator=torch.Generator().manual_seed(0)).to(weight.device, dtype)
    ours = partial(matmul.linear, x, weight, None, path, matmul.weight_scale(weight, path, dtype))
    dense = partial(torch.nn.functional.linear, x, dequantise.dense(weight, dtype))
    return time_calls(ours, weight.device), time_calls(dense, weight.device)
