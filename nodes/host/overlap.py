"""Lets Python queue a step while the GPU is still at the last one.

The host keeps the conditioning in main memory and copies it to the GPU in every model call. A copy of
that size waits for the queue to empty, and the GPU then idles until Python has caught up. Here it is made once a run.
"""

from __future__ import annotations

from typing import Any

import torch
from comfy import conds
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from .wrappers import set_wrapper, wrap_model_calls

KEY = "dyno.overlap"
MOST_BYTES = 256 << 20  # the host has not allowed for them. More comes with steps so long that a copy is nothing

# The host moves these to the GPU itself. Another pack's kind could be meant for the CPU.
_MOVED = (conds.CONDRegular, conds.CONDCrossAttn, conds.CONDNoiseShape, conds.CONDList)


def _parts(cond: Any) -> list[Any]:
    return cond.cond if isinstance(cond.cond, list) else [cond.cond]


def _move_conditioning(entries: list[dict[str, Any]], device: torch.device) -> None:
    """All or none, since the host batches only what is on one device."""
    found = [cond for entry in entries for cond in entry["model_conds"].values() if type(cond) in _MOVED]
    parts = {id(part): part for cond in found for part in _parts(cond)}
    if any(type(part) is not Tensor for part in parts.values()) or sum(p.nbytes for p in parts.values()) > MOST_BYTES:
        return
    there = {key: part.to(device) for key, part in parts.items()}

    def moved(cond: Any) -> Any:
        if type(cond) not in _MOVED:
            return cond
        tensors = [there[id(part)] for part in _parts(cond)]
        return type(cond)(tensors if isinstance(cond.cond, list) else tensors[0])

    for entry in entries:
        entry["model_conds"] = {name: moved(cond) for name, cond in entry["model_conds"].items()}


def _one_call_ahead(device: torch.device) -> Any:
    """Further ahead, the progress bar would be wrong and a cancel would come late."""
    ends: list[torch.cuda.Event] = []

    def call(executor: Any, *args: Any, **kwargs: Any) -> Any:
        result = executor(*args, **kwargs)
        ends.append(torch.cuda.current_stream(device).record_event())
        if len(ends) > 1:
            ends.pop(0).synchronize()
        return result

    return call


def _sample(executor: Any, guider: Any, sigmas: Any, extra_args: dict[str, Any], *rest: Any, **more: Any) -> Any:
    device = guider.model_patcher.load_device
    if device.type == "cuda" and "multigpu_clones" not in extra_args["model_options"]:
        _move_conditioning([entry for entries in guider.conds.values() for entry in entries or ()], device)
        wrap_model_calls(extra_args, KEY, _one_call_ahead(device))
    return executor(guider, sigmas, extra_args, *rest, **more)


def overlap_steps(patcher: Any) -> None:
    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, _sample)
