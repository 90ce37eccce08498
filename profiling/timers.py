"""Clocks that wait for the device. A GPU call returns long before its work is done."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

import torch

from .private_names import keep_gpu_busy


def synchronise(device: torch.device) -> None:
    if device.type != "cpu" and (backend := getattr(torch, device.type, None)) and hasattr(backend, "synchronize"):
        backend.synchronize(*(() if device.type == "mps" else (device,)))


def now_ms(device: torch.device) -> float:
    """The time at which everything queued so far had finished."""
    synchronise(device)
    return time.perf_counter() * 1e3


Mark = Any
_CYCLES_TO_QUEUE_A_CALL = 2_000_000  # about a millisecond


class Stopwatch:
    """Marks moments in the device's work. On CUDA a mark is an event in the stream, so that taking one
    does not drain the queue and slow down what is being measured. Elsewhere it waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def mark(self) -> Mark:
        if self.device.type != "cuda":
            return now_ms(self.device)
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def between(self, start: Mark, end: Mark) -> float:
        if self.device.type != "cuda":
            return end - start
        end.synchronize()
        return start.elapsed_time(end)


def time_calls(call: Callable[[], object], device: torch.device, calls: int = 12, device_only: bool = False) -> float:
    """Milliseconds of the quickest of some warm calls. They run back to back, as they do in a model, and are
    timed one by one, so that another program that takes turns on the GPU spoils only some of them.

    With `device_only` the GPU is held up until all are queued, so that Python's time does not count."""
    call()
    watch = Stopwatch(device)
    synchronise(device)
    if device_only and device.type == "cuda":
        keep_gpu_busy(calls * _CYCLES_TO_QUEUE_A_CALL)
    marks = [watch.mark()]
    for _ in range(calls):
        call()
        marks.append(watch.mark())
    return min(watch.between(*pair) for pair in itertools.pairwise(marks))
