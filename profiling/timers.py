"""Clocks that wait for the device. A GPU call returns long before its work is done."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch


def synchronise(device: torch.device) -> None:
    if device.type != "cpu" and (backend := getattr(torch, device.type, None)) and hasattr(backend, "synchronize"):
        backend.synchronize(*(() if device.type == "mps" else (device,)))


def now_ms(device: torch.device) -> float:
    """The time at which everything queued so far had finished."""
    synchronise(device)
    return time.perf_counter() * 1e3


def time_calls(call: Callable[[], object], device: torch.device, rounds: int = 3, calls: int = 4) -> float:
    """Milliseconds a call, in the best of a few warm rounds. Calls run back to back, as they do in a model."""
    call()
    best = float("inf")
    for _ in range(rounds):
        start = now_ms(device)
        for _ in range(calls):
            call()
        best = min(best, (now_ms(device) - start) / calls)
    return best
