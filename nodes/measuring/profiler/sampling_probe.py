"""Connects a `Recorder` to one sampling run of the host, through the patcher's wrappers."""

from __future__ import annotations

import math
import uuid
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import comfy.model_management
from comfy.patcher_extension import WrappersMP

from ....profiling.finding import Finding
from ....profiling.kernel_capture.capture import Capture, annotating_layers
from ....profiling.recorder import Recorder
from ....profiling.report import Run
from ...host import facts as host_facts
from ...host.journal import Journal
from ...host.wrappers import options_of, wrap_model_calls
from . import stock_cache
from .labels import labelled

DISTURBED = 1.25

# A graph break is counted only as it is compiled, but costs in every later run.
_graph_breaks: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


def _step_to_capture(cache: dict[str, Any] | None, steps: int) -> int | None:
    """Under Dyno Cache, the last from which a computed step is sure to come. None is the last of all."""
    if not cache or not cache["threshold"] or cache["end_percent"] < 1:
        return None
    return max(1, steps - 1 - (cache["max_skips"] or steps))


class _Probe:
    def __init__(self, guider: Any, label: str, kernels: bool) -> None:
        self.patcher, self.key = guider.model_patcher, f"dyno.profiler.{uuid.uuid4().hex}"
        self.capture = Capture(self.patcher.load_device, self._layer_labels) if kernels else None
        self.recorder = Recorder(label, self.patcher.load_device, self.capture)
        self.journal = getattr(self.patcher.model, "dyno_journal", None) or Journal()
        self.settings: dict[str, Any] = {"cfg": getattr(guider, "cfg", None)}

    @property
    def compiled(self) -> bool:
        return "compile" in self.journal.settings or host_facts.compile_wrapper(self.patcher) is not None

    def _layer_labels(self) -> Any:
        return ExitStack() if self.compiled else annotating_layers(self.patcher.model.diffusion_model)

    def _timed_call(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        seen = len(self.journal.events)
        with self.recorder.model_call():
            result = executor(*args, **kwargs)
        self.recorder.note_cache(self.journal.events[seen:])
        return result

    def _labelled_call(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if self.capture is None or not self.capture.active:
            return executor(*args, **kwargs)
        scope = self.journal.settings.get("compile", {}).get("scope")
        with labelled(executor.class_obj.diffusion_model, options_of(args, kwargs), scope, self.compiled):
            return executor(*args, **kwargs)

    def loop(
        self,
        executor: Any,
        guider: Any,
        sigmas: Any,
        extra_args: Any,
        callback: Any,
        noise: Any,
        *rest: Any,
        **more: Any,
    ) -> Any:
        def step_ended(step: int, denoised: Any, latent: Any, total: int, *others: Any, **named: Any) -> Any:
            with self.recorder.step_ended(total - step - 1):
                return callback(step, denoised, latent, total, *others, **named) if callback else None

        sampler = getattr(executor.class_obj, "sampler_function", type(executor.class_obj))
        self.settings |= {
            "sampler": getattr(sampler, "__name__", "custom").removeprefix("sample_"),
            "steps": max(0, len(sigmas) - 1),
            "seed": extra_args.get("seed"),
            "latent_shape": list(noise.shape),
            "batch": len(noise),
        }
        wrap_model_calls(extra_args, self.key, self._timed_call, outermost=True)
        wrap_model_calls(extra_args, f"{self.key}.labels", self._labelled_call)
        captured_step = _step_to_capture(self.journal.settings.get("cache"), len(sigmas) - 1)
        if (cache := stock_cache.of(guider)) is not None:
            self.settings["stock_cache"] = {"name": cache.name, "threshold": cache.reuse_threshold}
            stock_cache.watch(guider, self.key, self.recorder.note_cache)
            if self.capture is not None and stock_cache.may_skip_last_step(cache, sigmas):
                captured_step = stock_cache.LAST_SURE_STEP
        self.recorder.start_loop(len(sigmas) - 1, captured_step)
        finished = False
        try:
            result = executor(guider, sigmas, extra_args, step_ended, noise, *rest, **more)
            finished = True
            return result
        finally:
            self.recorder.end_loop(finished)

    def _compile_section(self, run: Run) -> dict[str, Any] | None:
        section, ours = run["compile"], self.journal.compile
        if not self.compiled and not section["graphs"]:
            return None
        if owner := ours.get("owner") or host_facts.compile_wrapper(self.patcher):
            section["graph_breaks"] = _graph_breaks[owner] = sorted(
                {*_graph_breaks.get(owner, ()), *section["graph_breaks"]}
            )
        section["recompiles"] += ours.get("recompiles", [])
        section["fallbacks"] += ours.get("fallbacks", [])
        step_ms, total = run["statistics"]["computed_median_ms"], ours.get("total_ms")
        # Blocks that were timed as slower than the steps that hold them were timed while something else ran.
        disturbed = step_ms is not None and ours.get("timed_ms", 0) > DISTURBED * step_ms * len(run["steps"])
        saved, most = (None if disturbed else ours.get(key) for key in ("saved_ms", "most_saved_ms"))
        repay = math.ceil(total / saved) * self.settings.get("batch", 1) if saved and saved > 0 and total else None
        section["replayed_blocks"] = ours.get("replayed_blocks")
        return section | {
            "remedy": ours.get("remedy"),
            "total_ms": total,
            "saved_ms_per_run": saved,
            "most_saved_ms_per_run": most,
            "images_to_repay": repay,
        }

    def result(self, status: str, trace_file: Path | None) -> Run:
        settings = (
            host_facts.describe_model(self.patcher)
            | self.settings
            | self.journal.settings
            | {"compiled": self.compiled}
        )
        dtype = self.patcher.model.get_dtype_inference()
        run = self.recorder.result(
            status, settings, dtype=dtype, patched=bool(self.patcher.patches), trace_file=trace_file
        )
        run["compile"] = self._compile_section(run)
        run["memory"]["weights_on_device_bytes"] = self.patcher.loaded_size()
        if self.journal.streaming is not None:
            run["memory"]["streaming"] = dict(self.journal.streaming)
        return run


def watch_sampling(
    patcher: Any,
    label: str,
    kernels: bool,
    trace_file: Callable[[], Path | None],
    done: Callable[[Run, list[Finding]], None],
) -> None:
    """Calls `done` after each sampling run of this patcher or its clones, however the run ends."""

    def outer_sample(executor: Any, *args: Any, **kwargs: Any) -> Any:
        guider = executor.class_obj
        probe, model, status = _Probe(guider, label, kernels), guider.model_patcher.model, "failed"
        enclosing, model.dyno_journal = getattr(model, "dyno_journal", None), probe.journal
        # Innermost, so that what levers do before and after the loop is in no step.
        guider.model_options["transformer_options"]["wrappers"].setdefault(WrappersMP.SAMPLER_SAMPLE, {})[probe.key] = [
            probe.loop
        ]
        try:
            result = executor(*args, **kwargs)
            status = "success"
            return result
        except comfy.model_management.InterruptProcessingException:
            status = "cancelled"
            raise
        finally:
            model.dyno_journal = enclosing
            done(probe.result(status, trace_file()), probe.journal.findings)

    patcher.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "dyno.profiler", outer_sample)
