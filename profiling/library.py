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


class _Session:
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

    def call(self, network: str, *_: Any) -> AbstractContextManager[None]:
        if self.total is None:
            scheduler = self.pipeline.scheduler
            self.total = len(scheduler.timesteps) - (getattr(scheduler, "begin_index", None) or 0)
            self.recorder.start_loop(self.total)
        if self.done == self.total:
            raise RuntimeError("One profile holds one call of the pipeline. Open another for the next.")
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


@contextmanager
def profile(pipeline: Any, label: str = "", kernels: bool = False, path: str | Path | None = None) -> Iterator[Report]:
    """Gives a dictionary that holds the report once the block has ended. `path` also saves it."""
    session, status = _Session(pipeline, label, kernels), "failed"
    report: Report = {}
    start = now_ms(session.device)
    try:
        with ExitStack() as hooks:
            for name, network in session.networks.items():
                hooks.enter_context(_around(network, "forward", functools.partial(session.call, name)))
            hooks.enter_context(_around(pipeline.scheduler, "step", session.step))
            if hasattr(pipeline, "encode_prompt"):
                hooks.enter_context(
                    _around(
                        pipeline, "encode_prompt", functools.partial(session.node, "encode_prompt", "text_encoding")
                    )
                )
            if getattr(pipeline, "vae", None) is not None:
                hooks.enter_context(
                    _around(pipeline.vae, "decode", functools.partial(session.node, "vae", "vae_decode"))
                )
            yield report
        status = "success"
    finally:
        if session.total not in (None, session.done):
            session.recorder.end_loop(finished=status == "success")
        elapsed = now_ms(session.device) - start - session.recorder.capture_ms
        settings = {"model": type(session.network).__name__, "steps": session.total, "compiled": session.compiled}
        settings |= {"sampler": type(pipeline.scheduler).__name__, "batch": session.batch}
        trace_file = None if path is None else Path(path).with_suffix(".trace.json")
        run = session.recorder.result(status, settings, dtype=session.network.dtype, trace_file=trace_file)
        elapsed -= run["timing"]["capture_slowdown_ms"] or 0.0
        run |= {"nodes": list(session.nodes.values()), "prompt_id": str(uuid.uuid4())}
        if len(session.networks) > 1:
            _show_apart(run, session.called)
        # Nothing is loaded here: the time before the first step is text encoding, which has its own row.
        run["timing"] |= {
            "load_ms": None,
            "end_to_end_ms": elapsed,
            "images_per_second": 1e3 * session.batch / elapsed or None,
        }
        run["findings"] = diagnose(run, [])
        report |= new_report(environment.describe(session.device), [run], status)
        if path is not None:
            write_atomically(Path(path), to_json(report))
