"""Profile a diffusers pipeline, without ComfyUI.

with profile(pipeline, kernels=True) as report:
    pipeline(...)
print(report["runs"][0]["statistics"]["median_ms"])
"""

from __future__ import annotations

import functools
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from . import environment
from .findings import diagnose
from .kernel_capture.capture import Capture, annotating, annotating_layers
from .private_names import execution_device, is_compiled
from .recorder import Recorder
from .report import Report, Run, new_report, to_json, write_atomically
from .summary_stats import step_statistics
from .timers import now_ms


@contextmanager
def _around(owner: Any, method: str, context: Callable[..., AbstractContextManager[Any]]) -> Iterator[None]:
    original, own = getattr(owner, method), vars(owner).get(method)

    @functools.wraps(original)  # pipelines inspect signatures
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        with context(*args):
            return original(*args, **kwargs)

    setattr(owner, method, wrapped)
    try:
        yield
    finally:
        setattr(owner, method, own) if own else delattr(owner, method)


def _networks(pipeline: Any) -> dict[str, Any]:
    """Wan 2.2 hands over from `transformer` to `transformer_2` half way, and either may be missing."""
    others = sorted(name for name in vars(pipeline) if re.fullmatch(r"(\w+_)?(transformer|unet)(_\d+)?", name))
    names: dict[Any, str] = {}  # one network under two names is timed once
    for name in ("transformer", "unet", *others):
        if isinstance(network := getattr(pipeline, name, None), torch.nn.Module):
            names.setdefault(network, name)
    return {name: network for network, name in names.items()}


def _show_apart(run: Run, called: list[set[str]]) -> None:
    steps: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for step, networks in zip(run["steps"], called, strict=False):
        step["network"] = " + ".join(sorted(networks))
        step["first"] = not steps[step["network"]]  # each warms up, and may be moved to the device
        steps[step["network"]].append(step)
    run["statistics"] = step_statistics(run["steps"])
    run["timing"]["steps_per_second"] = run["statistics"]["mean_ms"] and 1e3 / run["statistics"]["mean_ms"]
    run["networks"] = [{"name": name, "steps": len(own), **step_statistics(own)} for name, own in steps.items()]


class _Run:
    """One loop of steps, with what the pipeline does before and after it."""

    def __init__(self, pipeline: Any, label: str, kernels: bool) -> None:
        self.pipeline = pipeline
        self.networks = _networks(pipeline)
        if not self.networks or not hasattr(pipeline, "scheduler"):
            raise ValueError("This pipeline has no scheduler with a transformer or a unet, so it has no steps to time.")
        self.network = next(iter(self.networks.values()))
        self.called: list[set[str]] = [set()]  # the networks of each step
        self.device = torch.device(execution_device(pipeline) or self.network.device)
        self.compiled = any(is_compiled(network) for network in self.networks.values())
        self.recorder = Recorder(label, self.device, Capture(self.device, self._labels) if kernels else None)
        self.total: int | None = None
        self.done = self.batch = 0
        self.nodes: dict[str, dict[str, Any]] = {}
        self.start = now_ms(self.device)

    @contextmanager
    def _labels(self) -> Iterator[None]:
        with ExitStack() as labels:
            for network in () if self.compiled else self.networks.values():
                labels.enter_context(annotating_layers(network))
                for name, blocks in network.named_children():
                    for i, block in enumerate(blocks if isinstance(blocks, torch.nn.ModuleList) else ()):
                        labels.enter_context(
                            annotating(block, functools.partial(lambda n, _: ("block", n), f"{name}.{i}"))
                        )
            yield

    def call(self, network: str) -> AbstractContextManager[None]:
        if self.total is None:
            scheduler = self.pipeline.scheduler
            self.total = len(scheduler.timesteps) - (getattr(scheduler, "begin_index", None) or 0)
            self.recorder.start_loop(self.total)
        self.called[-1].add(network)
        return self.recorder.model_call()

    @contextmanager
    def step(self, *args: Any) -> Iterator[None]:
        yield
        self.done, self.batch = self.done + 1, len(args[0]) if args else 0
        self.called.append(set())
        with self.recorder.step_ended((self.total or 0) - self.done):
            pass
        if self.done == self.total:
            self.recorder.end_loop(finished=True)

    @contextmanager
    def node(self, name: str, kind: str, *_: Any) -> Iterator[None]:
        start = now_ms(self.device)
        yield
        row = self.nodes.setdefault(
            name, {"id": name, "type": name, "title": name, "kind": kind, "status": "ran", "ms": 0.0}
        )
        row["ms"] += now_ms(self.device) - start

    def result(self, status: str, trace_file: Path | None) -> Run:
        if self.total not in (None, self.done):
            self.recorder.end_loop(finished=status == "success")
        elapsed = now_ms(self.device) - self.start - self.recorder.capture_ms
        settings = {"model": type(self.network).__name__, "steps": self.total, "compiled": self.compiled}
        settings |= {"sampler": type(self.pipeline.scheduler).__name__, "batch": self.batch}
        run = self.recorder.result(status, settings, dtype=self.network.dtype, trace_file=trace_file)
        elapsed -= run["timing"]["capture_slowdown_ms"] or 0.0
        run |= {"nodes": list(self.nodes.values()), "prompt_id": str(uuid.uuid4())}
        if len(self.networks) > 1:
            _show_apart(run, self.called)
        # Nothing is loaded here: the time before the first step is text encoding, which has its own row.
        rate = 1e3 * self.batch / elapsed or None
        run["timing"] |= {"load_ms": None, "end_to_end_ms": elapsed, "images_per_second": rate}
        return run | {"findings": diagnose(run, [])}


class _Profile:
    """A run is always open, so that a loop of the user's own over the pipeline's parts is timed too."""

    def __init__(self, pipeline: Any, label: str, kernels: bool, path: Path | None) -> None:
        self.pipeline, self.label, self.kernels, self.path = pipeline, label, kernels, path
        self.runs: list[Run] = []
        self._hooks = ExitStack()
        self._open()

    def _open(self) -> None:
        """The hooks are set anew, since the user may have changed a part between two calls."""
        self.run = run = _Run(pipeline := self.pipeline, self.label, self.kernels)
        hooks: list[tuple[Any, str, Any]] = [
            (network, "forward", functools.partial(self._network, name)) for name, network in run.networks.items()
        ]
        hooks.append((pipeline.scheduler, "step", lambda *args: self.run.step(*args)))
        if hasattr(pipeline, "encode_prompt"):
            hooks.append((pipeline, "encode_prompt", functools.partial(run.node, "encode_prompt", "text_encoding")))
        if getattr(pipeline, "vae", None) is not None:
            hooks.append((pipeline.vae, "decode", functools.partial(run.node, "vae", "vae_decode")))
        for hook in hooks:
            self._hooks.enter_context(_around(*hook))

    def close(self, status: str, even_if_empty: bool = False) -> None:
        self._hooks.close()
        if even_if_empty or self.run.total is not None:
            trace_file = self.path and self.path.with_suffix(f".trace{len(self.runs) or ''}.json")
            self.runs.append(self.run.result(status, trace_file))

    def _next(self, status: str) -> None:
        self.close(status)
        self._open()

    def _network(self, name: str, *_: Any) -> AbstractContextManager[None]:
        if self.run.done == self.run.total:  # a second loop
            self._next("success")
        return self.run.call(name)

    @contextmanager
    def each_call_a_run(self) -> Iterator[None]:
        """Python looks `__call__` up on the class, which other pipelines share."""
        own = type(self.pipeline)

        @functools.wraps(own.__call__)
        def call(pipeline: Any, *args: Any, **kwargs: Any) -> Any:
            self._next("success")
            status = "failed"
            try:
                result, status = own.__call__(pipeline, *args, **kwargs), "success"
                return result
            finally:
                self._next(status)

        self.pipeline.__class__ = type(own.__name__, (own,), {"__call__": call, "__module__": own.__module__})
        try:
            yield
        finally:
            self.pipeline.__class__ = own


@contextmanager
def profile(pipeline: Any, label: str = "", kernels: bool = False, path: str | Path | None = None) -> Iterator[Report]:
    """Gives a dictionary that holds the report once the block has ended, with a run for each call of the pipeline.
    `path` also saves it."""
    profiled, status = _Profile(pipeline, label, kernels, None if path is None else Path(path)), "failed"
    report: Report = {}
    try:
        with profiled.each_call_a_run():
            yield report
        status = "success"
    finally:
        profiled.close(status, even_if_empty=not profiled.runs)
        report |= new_report(environment.describe(profiled.run.device), profiled.runs, status)
        if path is not None:
            write_atomically(Path(path), to_json(report))
