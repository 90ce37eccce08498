"""Records one sampling run. Whoever owns the sampler tells it where loops, calls and steps begin and end."""

from __future__ import annotations

import datetime
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import torch

from . import memory
from .compile_watch import CompileWatch, compile_ms
from .kernel_capture.capture import Capture
from .report import Run
from .summary_stats import steady, step_statistics
from .timers import Mark, Stopwatch, now_ms

Span = tuple[Mark, Mark]


@dataclass
class _Step:
    spans: list[Span] = field(default_factory=list)
    calls: list[Span] = field(default_factory=list)
    cache: list[dict[str, Any]] = field(default_factory=list)
    compile_ms: float = 0.0
    captured: bool = False

    @property
    def cached(self) -> bool:
        return bool(self.cache) and all(decision["skipped"] for decision in self.cache)


def timestamp() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")


def new_run(label: str, started_at: str, status: str, settings: dict[str, Any], steps: list[dict[str, Any]]) -> Run:
    """With every key that the format requires, and null for what the steps do not tell."""
    statistics = step_statistics(steps)
    times = ("load_ms", "sampling_ms", "between_steps_ms", "capture_ms", "end_to_end_ms", "images_per_second")
    rate = 1e3 / statistics["mean_ms"] if statistics["mean_ms"] else None
    return {
        "label": label,
        "started_at": started_at,
        "status": status,
        "settings": settings,
        "steps": steps,
        "statistics": statistics,
        "timing": dict.fromkeys(times) | {"steps_per_second": rate},
        "nodes": [],
        "memory": {"after_load": None, "peak": None},
        "compile": None,
        "kernels": None,
        "findings": [],
    }


class Recorder:
    def __init__(self, label: str, device: torch.device, capture: Capture | None = None) -> None:
        self.label, self.device, self.capture = label, device, capture
        self._started_at = timestamp()
        self._after_capture = Capture.ever_ran
        self._watch, self._compiles, self._peak = Stopwatch(device), CompileWatch(), memory.Peak(device)
        self._steps: list[_Step] = []
        self._current = _Step()
        self._previews: list[Span] = []
        self._loaded: memory.Reading | None = None
        self._load_ms: float | None = None
        self._loop_ms: float | None = None
        self.capture_ms = 0.0
        self._created = now_ms(device)

    def _resume(self) -> None:
        self._compiled_before, self._since = compile_ms(), self._watch.mark()

    def _pause(self) -> Mark:
        mark = self._watch.mark()
        self._current.spans.append((self._since, mark))
        self._current.compile_ms += compile_ms() - self._compiled_before
        return mark

    def _switch_capture(self, on: bool) -> None:
        if self.capture is not None and (on or self.capture.active):
            start = now_ms(self.device)
            self.capture.start() if on else self.capture.stop()
            self._current.captured = self.capture.active
            self.capture_ms += time.perf_counter() * 1e3 - start

    def start_loop(self, steps: int, captured_step: int | None = None) -> None:
        """The last step is captured unless another is named, so that the profiler disturbs none that is timed.
        If a cache skips that one, the next is captured in its place."""
        self._captured_step = captured_step
        self._loaded = memory.read(self.device)
        self._loop_started = now_ms(self.device)
        self._load_ms = self._loop_started - self._created
        self._switch_capture(steps == 1)
        self._resume()

    @contextmanager
    def model_call(self) -> Iterator[None]:
        start = self._watch.mark()
        yield
        self._current.calls.append((start, self._watch.mark()))

    def note_cache(self, decisions: list[dict[str, Any]]) -> None:
        self._current.cache += decisions

    @contextmanager
    def step_ended(self, steps_left: int) -> Iterator[None]:
        """What runs inside is the host's preview, which belongs to no step."""
        ended = self._pause()
        self._steps.append(self._current)
        self._current = _Step()
        if self.capture is not None and self.capture.active:
            self._switch_capture(False)
            ended = self._watch.mark()
        self._peak.sample()
        try:
            yield
        finally:
            self._previews.append((ended, self._watch.mark()))
            self._resume()
        due = steps_left == 1 if self._captured_step is None else len(self._steps) == self._captured_step
        was_skipped = steps_left > 0 and self._steps[-1].captured and self._steps[-1].cached
        if self.capture is not None and (was_skipped or (due and self.capture.problem)):
            self._after_capture |= steps_left > 1
            self._switch_capture(True)
            self._resume()

    def end_loop(self, finished: bool) -> None:
        """Samplers report a step before their last arithmetic, and some before their last model call."""
        try:
            self._pause()
        finally:
            if self.capture is not None and self.capture.active and not finished:
                self.capture.problem = "The run stopped during the capture."
            rest = self._current.captured
            self._switch_capture(False)
            self._current.captured = rest
        self._loop_ms = now_ms(self.device) - self._loop_started - self.capture_ms
        tail = self._current
        if finished and self._steps and not (tail.captured and tail.calls):
            last = self._steps[-1]
            last.spans += tail.spans
            last.calls += tail.calls
            last.cache += tail.cache
            last.compile_ms += tail.compile_ms
        elif finished and tail.calls:
            self._steps.append(tail)

    def _described(self, index: int, step: _Step) -> dict[str, Any]:
        return {
            "ms": sum(self._watch.between(*span) for span in step.spans),
            "model_calls": len(step.calls),
            "calls_ms": [self._watch.between(*span) for span in step.calls],
            "cached": step.cached,
            "first": index == 0,
            "captured": step.captured,
            "compile_ms": step.compile_ms,
            "cache": step.cache,
        }

    def result(self, status: str, settings: dict[str, Any], **capture_options: Any) -> Run:
        steps = [self._described(index, step) for index, step in enumerate(self._steps)]
        peak, compiles = self._peak.result(), self._compiles.result()
        kernels = None
        if self.capture is not None:
            start = now_ms(self.device)
            kernels = self.capture.result(**capture_options)
            kernels["step_ms"] = next((step["ms"] for step in reversed(steps) if step["captured"]), None)
            _qualify(kernels, steps)
            self.capture_ms += now_ms(self.device) - start
        run = new_run(self.label, self._started_at, status, settings | {"after_capture": self._after_capture}, steps)
        run["timing"] |= {
            "load_ms": self._load_ms,
            "sampling_ms": self._loop_ms,
            "between_steps_ms": sum(self._watch.between(*span) for span in self._previews) if steps else None,
            "capture_ms": self.capture_ms if self.capture else None,
            "capture_slowdown_ms": _slowdown(steps),
        }
        return run | {"memory": {"after_load": self._loaded, "peak": peak}, "compile": compiles, "kernels": kernels}


def _slowdown(steps: list[dict[str, Any]]) -> float | None:
    """How much longer the captured step took than the last timed ones, which ran the same network."""
    captured = next((step for step in steps if step["captured"] and not step["first"] and not step["cached"]), None)
    usual = [step["ms"] for step in steady(steps) if not step["cached"]][-3:]
    return max(0.0, captured["ms"] - captured["compile_ms"] - median(usual)) if captured and usual else None


def cost_of_capture(run: Run) -> float:
    """What a prompt would not have spent without it."""
    return (run["timing"]["capture_ms"] or 0.0) + (run["timing"]["capture_slowdown_ms"] or 0.0)


def _qualify(kernels: dict[str, Any], steps: list[dict[str, Any]]) -> None:
    step = next((step for step in reversed(steps) if step["captured"]), None)
    if step is None or kernels["status"] != "complete":
        return
    doubts = {
        "was the first, which includes warming up. Sample two steps or more": step["first"],
        "was skipped by a cache. End the cache's range earlier": step["cached"],
        "included compiling. Queue it again": step["compile_ms"] > 0,
    }
    if doubt := next((text for text, holds in doubts.items() if holds), None):
        kernels |= {"status": "partial", "reason": f"The captured step {doubt}."}
