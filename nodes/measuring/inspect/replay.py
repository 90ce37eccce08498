"""Saves one call of a model, and plays it to another with no text encoder and no sampler."""

from __future__ import annotations

import itertools
import statistics
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.samplers
import torch
from comfy.patcher_extension import WrappersMP

from ....profiling.quality import relative_error
from ....profiling.timers import now_ms
from ...host.wrappers import options_of, wrap_model_calls
from ..sampling_setup import without_levers
from . import call_file

_KEPT_OPTIONS = ("cond_or_uncond", "sigmas", "sample_sigmas")


def _kind(model: Any) -> str:
    return type(model.diffusion_model).__name__


def capture_call(patcher: Any, path: Path, number: int) -> None:
    """The call of this number, counted from 1, goes to `path`."""

    def sample(executor: Any, guider: Any, sigmas: Any, extra_args: dict[str, Any], *rest: Any, **more: Any) -> Any:
        calls = itertools.count(1)

        def model_call(call: Any, *args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            if next(calls) == number and not path.exists():  # a later sampler must not replace it
                options = {key: value for key, value in options_of(args, kwargs).items() if key in _KEPT_OPTIONS}
                call_file.save(
                    path,
                    {
                        "model": _kind(call.class_obj),
                        "args": args[:5],
                        "kwargs": kwargs,
                        "options": options,
                        "output": output,
                    },
                )
            return output

        wrap_model_calls(extra_args, f"dyno.capture.{path.name}", model_call)
        result = executor(guider, sigmas, extra_args, *rest, **more)
        if not path.exists():
            raise ValueError(
                f"Call {number} was never computed: the run made {next(calls) - 1}. Lower Dyno Capture's call."
            )
        return result

    patcher.add_wrapper(WrappersMP.SAMPLER_SAMPLE, sample)


class _Replayer(comfy.samplers.Sampler):
    """Stands where a sampler would, so that the host loads the model and the levers apply."""

    def __init__(self, call: dict[str, Any], repeats: int) -> None:
        self.call, self.repeats = call, repeats
        self.times: list[float] = []

    def sample(
        self, guider: Any, sigmas: Any, extra_args: dict[str, Any], callback: Any, noise: Any, *_: Any, **__: Any
    ) -> Any:
        for _repeat in range(1 + self.repeats):
            comfy.model_management.throw_exception_if_processing_interrupted()
            options = extra_args["model_options"]["transformer_options"] | self.call["options"]
            start = now_ms(noise.device)
            self.output = guider.inner_model.apply_model(*self.call["args"], options, **self.call["kwargs"])
            self.times.append(now_ms(noise.device) - start)
        return noise


def replay(patcher: Any, path: Path, repeats: int) -> dict[str, Any]:
    call = call_file.load(path, patcher.load_device)
    unlike = (
        f'"{path.name}" was captured on another kind of model ({call["model"][:80]}). '
        "Replay it on a format of the same model."
    )
    if call["model"] != _kind(patcher.model):
        raise ValueError(unlike)
    x, replayer = call["args"][0], _Replayer(call, repeats)
    guider = comfy.samplers.CFGGuider(without_levers(patcher, keep_compile=True))
    guider.set_conds([], [])
    try:
        guider.sample(torch.zeros_like(x), torch.zeros_like(x), replayer, torch.tensor([1.0, 0.0]))
    except RuntimeError as fault:
        if isinstance(fault, comfy.model_management.OOM_EXCEPTION):
            raise
        raise ValueError(f"{unlike} It failed with: {fault}") from fault
    # What the network added. The input itself, which both answers hold, would hide the error late in a run.
    error = relative_error(replayer.output - x, call["output"] - x)
    first, *times = replayer.times
    gap = float((replayer.output - call["output"]).abs().max())
    return {
        "capture": path.name,
        "ms": statistics.median(times),
        "samples_ms": times,
        "first_ms": first,
        "relative_error": error,
        "max_error": gap,
    }
