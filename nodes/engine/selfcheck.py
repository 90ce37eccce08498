"""The trials with which a matmul proves itself, on one of the network's real layers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...profiling.timers import time_calls
from ..kernels import dequantise, quantise
from ..kernels.backends import REFERENCE, Backend
from ..kernels.packed_weight import LowRank, PackedWeight
from ..kernels.selfcheck import MAX_KERNEL_ERROR, TOKENS, Trial, Verdict, random_source, self_check
from . import four_bit, matmul
from .matmul import Matmul

MAX_FAST_ERROR = 0.05
# Against the same arithmetic. Rounding to 16 bits first moves one code in a hundred by a whole step, which is 3%.
MAX_FOUR_BIT_ERROR = 0.05
COMPARED_ROWS = 256  # plenty to judge an error by, and need little memory


def _trial(sample: Sample, candidate: Matmul, baseline: Matmul, tokens: int) -> Trial:
    """It is timed beside the baseline, and held to it unless it multiplies in four bits."""
    weight = replace(sample.load(), input_scale=None)  # a calibrated scale would not suit this input
    dtype = sample.dtype
    random, (rows, cols) = random_source(weight.device, dtype), weight.shape
    x, down, up = random(tokens, cols), random(16, cols), random(rows, 16)
    scale = matmul.weight_scale(weight, candidate, dtype)

    def run(path: Matmul, x: Tensor, lora: LowRank | None = None) -> Tensor:
        return matmul.linear(x, weight, None, path, scale, lora)

    def reference(x: Tensor, lora: LowRank | None = None) -> Tensor:
        if candidate.precision != "4bit":
            return run(baseline, x, lora)
        branch = lora and (x @ lora[0].T, lora[1])
        return four_bit.linear(x, weight, None, branch, four_bit.VENDORS[candidate.vendor].reference, REFERENCE)

    few = x[:COMPARED_ROWS]
    expected = reference(few)
    # A LoRA takes other code. This one changes the output by about a quarter.
    lora = down * cols**-0.5, up * (expected.float().std() / 16).to(dtype)
    results = [(run(candidate, few), expected)]
    if sample.with_lora:
        results.append((run(candidate, few, lora), expected := reference(few, lora)))
        if candidate.precision == "fp8" and not weight.rotation:  # as compiled code calls it
            codes = quantise.quantise_rows(few, quantise.FP8)
            results.append((matmul.linear_quantised(codes, weight, None, candidate, scale, dtype, lora), expected))
    return Trial(results, partial(run, candidate, x), partial(run, baseline, x))


class Sample(NamedTuple):
    """A layer that stands for all of its kind."""

    load: Callable[[], PackedWeight]
    device: torch.device
    dtype: torch.dtype
    kind: Hashable
    with_lora: bool = True  # its kernels take seconds to compile, so a model without one is spared them


def check_backend(sample: Sample, backend: Callable[[], Backend]) -> Verdict:
    """Triton's `exact` against PyTorch's, with few tokens, so that unpacking is what is timed. It also shows that
    Triton can still build and launch here, which no version number tells, so every process launches it once."""

    def trial() -> Trial:
        return _trial(sample, Matmul("exact", backend()), Matmul(), 16)

    def unpack() -> Tensor:
        return dequantise.dense(sample.load(), sample.dtype, backend().dequantise_into)

    return self_check("exact (Triton)", trial, MAX_KERNEL_ERROR, sample.device, sample[2:], still_runs=unpack)


def check_precision(sample: Sample, path: Matmul) -> Verdict:
    """A low-precision matmul beside `exact`."""

    def trial() -> Trial:
        tokens = TOKENS if sample.device.type == "cuda" else COMPARED_ROWS
        return _trial(sample, path, Matmul("exact", path.backend), tokens)

    bound = MAX_FOUR_BIT_ERROR if path.precision == "4bit" else MAX_FAST_ERROR
    return self_check(path.name, trial, bound, sample.device, (*sample[2:], path.backend.name))


def time_against_dense(weight: PackedWeight, path: Matmul, dtype: torch.dtype) -> tuple[float, float]:
    x = torch.randn((TOKENS, weight.shape[1]), generator=torch.Generator().manual_seed(0)).to(weight.device, dtype)
    ours = partial(matmul.linear, x, weight, None, path, matmul.weight_scale(weight, path, dtype))
    dense = partial(torch.nn.functional.linear, x, dequantise.dense(weight, dtype))
    return time_calls(ours, weight.device), time_calls(dense, weight.device)
