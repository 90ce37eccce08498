"""Runs torch.profiler over one stretch of work. A capture that fails must never cost the picture."""

from __future__ import annotations

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from .. import stages
from ..private_names import has_profiler
from ..report import write_atomically
from ..timers import synchronise
from . import ceilings, kernel_table, trace


def annotate(name: str, *details: object) -> AbstractContextManager[Any]:
    return record_function(trace.LABEL + "|".join(map(str, (name, *details))))


@contextmanager
def annotating(module: torch.nn.Module, label: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> Iterator[None]:
    """Labels each call of a module. `label` is given the call's arguments."""
    open_labels = ExitStack()
    before = module.register_forward_pre_hook(
        lambda _, args: open_labels.enter_context(annotate(*label(args))) and None
    )
    after = module.register_forward_hook(lambda *_: open_labels.close())
    with before, after, open_labels:
        yield


@contextmanager
def annotating_layers(network: torch.nn.Module) -> Iterator[None]:
    """Labels every linear layer, whichever pack made it. Not for compiled code, which hooks would break."""

    def label(name: str, layer: Any) -> Callable[[tuple[Any, ...]], tuple[object, ...]]:
        kind, cols = stages.kind_of_layer(name), layer.in_features
        return lambda args: ("layer", kind, args[0].numel() // cols if args else 0, cols, layer.out_features)

    with ExitStack() as hooks:
        for name, module in network.named_modules():
            if hasattr(module, "in_features") and hasattr(module, "out_features") and not any(module.children()):
                hooks.enter_context(annotating(module, label(name, module)))
        yield


class Capture:
    running = False  # torch has one profiler for the whole process
    ever_ran = False  # and it can leave launches slower afterwards

    def __init__(self, device: torch.device, labels: Callable[[], AbstractContextManager[Any]] = ExitStack) -> None:
        self.device, self._labels = device, labels
        self._open, self._profiler = ExitStack(), None
        self.active = False
        self.problem: str | None = "The run ended before its last step, which is the one that is captured."

    def start(self) -> None:
        if Capture.running or has_profiler():
            self.problem = "Another profiler was capturing. Turn kernels on in one Profiler only."
            return
        on_gpu = self.device.type == "cuda"
        if not on_gpu and self.device.type != "cpu":
            self.problem = f"torch cannot capture kernels on {self.device.type}."
            return
        synchronise(self.device)
        try:
            activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
            self._profiler = self._open.enter_context(torch.profiler.profile(activities=activities, record_shapes=True))
            Capture.running = Capture.ever_ran = self.active = True
            self._open.enter_context(self._labels())
            self._open.enter_context(stages.watching(annotate))
            self._open.enter_context(annotate("step"))
            self.problem = None
        except Exception as fault:
            self.stop()
            self.problem = f"torch's profiler did not start: {fault}"

    def stop(self) -> None:
        try:
            try:
                synchronise(self.device)
            finally:
                self._open.close()
        except Exception as fault:
            self.problem = f"torch's profiler did not stop cleanly: {fault}"
        if self.active:
            Capture.running = self.active = False

    @contextmanager
    def around(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    def _read_trace(self) -> bytes:
        assert self._profiler is not None
        with tempfile.TemporaryDirectory() as folder:
            self._profiler.export_chrome_trace(str(Path(folder, "trace.json")))
            return Path(folder, "trace.json").read_bytes()

    def names_under(self, label: str) -> dict[str, list[str]]:
        """For each detail of a label, the kernels or operators that ran under it, longest first."""
        if self.problem:
            return {}
        parsed = trace.parse(self._read_trace())
        times: dict[str, Counter[str]] = defaultdict(Counter)
        for work in trace.device_work(parsed)[0] if self.device.type == "cuda" else trace.operator_work(parsed):
            if found := work.label(label):
                times[found[1][0]][work.name[: kernel_table.LONGEST_NAME]] += round(work.duration)
        return {detail: [name for name, _ in names.most_common(4)] for detail, names in times.items()}

    def result(self, dtype: torch.dtype, patched: bool = False, trace_file: Path | None = None) -> dict[str, Any]:
        if self.problem:
            return kernel_table.unavailable(self.problem)
        dense = str(dtype).removeprefix("torch.")
        try:
            parsed = trace.parse(self._read_trace())
            table = kernel_table.summarise(parsed, self.device.type == "cuda", dense, patched)
            if trace_file is not None and table["rows"]:
                with suppress(OSError):  # the table is worth having without its trace
                    write_atomically(trace_file, json.dumps(parsed))
                    table["trace_file"] = trace_file.name
        except Exception as fault:
            return kernel_table.unavailable(f"The trace could not be read: {type(fault).__name__}: {fault}")
        for product in table.get("products", ()):
            product["ceiling_tops"] = ceilings.matmul_ceiling(self.device, product["precision"])
            product["dense_ceiling_tops"] = ceilings.matmul_ceiling(self.device, dense)
            product["fast_ceiling_tops"] = ceilings.fast_ceiling(self.device)
        for shape in table.get("attention", ()):
            best = ceilings.best_attention(self.device, dtype, shape["q"], shape["k"]) or {}
            shape |= {"best_backend": best.get("backend"), "best_ms": best["ms"] * shape["calls"] if best else None}
        return table
