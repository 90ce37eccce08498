"""One compiled function, shared by every block of a kind and kept for as long as the server runs."""

from __future__ import annotations

import logging
import types
import zlib
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from typing import Any

import comfy.model_management
import torch

from ....profiling.compile_watch import compile_ms
from ...blocks.arguments import OPTIONS, Arguments, copied_call, outer_tensors
from ...engine import workspace
from ...host import dynamo_notes
from ...host.allocator import is_recording
from ...host.faults import causes, is_out_of_memory, is_passing
from ...host.progress_text import show_progress
from ...host.torch_internals import inductor_compile
from ...host.triton_capture import launcher_options
from ...kernels.selfcheck import Verdict, store_in_use
from .fusion import rewrite
from .kept.traces import FreshTrace, KeptTraces
from .opaque_layers import opaque_layers
from .speedup import Speedup, size_of, time_speedup
from .token_axes import Axes, Lengths, call_tensors, marked, token_axes

MOST_KNOWN_SHAPES = 1024


@dataclass(frozen=True)
class CompileSettings:
    scope: str = "blocks"  # or model
    dynamic: bool = False
    coordinate_descent: bool = False
    max_autotune: bool = False
    # These change no compiled code.
    cuda_graphs: bool = field(default=True, repr=False)
    only_if_quicker: bool = field(default=False, repr=False)


def _call(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def generate_code(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    return inductor_compile(graph, inputs, options | launcher_options())


def _summary(fault: Exception) -> str:
    inner = getattr(fault, "inner_exception", None) or fault
    lines = [line.strip() for line in str(inner).splitlines() if line.strip()]
    return f"{type(inner).__name__}: {' '.join(lines[:2])[:400]}"


class CompiledKind:
    def __init__(self, name: str, identity: str, settings: CompileSettings) -> None:
        self.name, self.identity, self.settings = name, identity, settings
        self.title = f"{name}_{zlib.crc32(identity.encode()):08x}"
        self.axes: dict[tuple[int, ...], Axes] = {}  # by the ranks of a call's tensors
        self.shapes: list[torch.Size] = []  # of the last call that ended
        self.known_shapes: set[tuple[torch.Size, ...]] = set()
        self.is_compiling = False
        self.total_ms, self.traces_made = 0.0, 0
        self.speedup: Speedup | None = None
        self.no_room_to_time = self.said_slower = False
        self.failure: str | None = None
        self.failed_in_passing = False
        self.refusals: dict[str, Verdict] = {}  # of fused kernels that failed their self-check
        self.has_run = False
        self.has_breaks = False
        self.reads_options = False  # a tensor in `transformer_options`
        self.kept: KeptTraces | None = None  # None where nothing is kept on disk
        self._fresh: FreshTrace | None = None  # between its tracing and the end of its first call

    @property
    def deserves_another_try(self) -> bool:
        return self.failed_in_passing or not all(verdict.lasting for verdict in self.refusals.values())

    def is_slower_at(self, size: int) -> bool:
        return self.speedup is not None and self.speedup.most_ms < 0 and self.speedup.holds_for(size)

    def _stage(self, doing: str) -> None:
        """torch cannot be stopped inside a stage, so Cancel is heard between them."""
        comfy.model_management.throw_exception_if_processing_interrupted()
        self.is_compiling = True
        show_progress(f"Dyno Compile: {doing} {self.name}")

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        if is_recording():
            raise RuntimeError("Nothing can be compiled while a CUDA graph is recorded.")
        self._stage("checking kernels for")
        self.traces_made += 1
        sources = (str(node.target) for node in graph.graph.find_nodes(op="placeholder"))
        self.reads_options |= any(OPTIONS in source for source in sources)
        self.has_breaks |= getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False)
        options = {
            "coordinate_descent_tuning": self.settings.coordinate_descent,
            "max_autotune": self.settings.max_autotune,
        }
        if rewrite(graph, self.refusals, may_be_final=not any(options.values())):
            function = graph.forward
        else:
            self._stage("generating code for")
            with dynamo_notes.bundling_generated_code() if self.kept else nullcontext():
                function = generate_code(graph, inputs, {name: True for name, on in options.items() if on})
        if self.kept and not (self.has_breaks or self.reads_options or self.refusals):
            with suppress(AttributeError):  # a torch whose private names have changed
                self._fresh = FreshTrace(graph, function)
                return self._fresh.run
        return function

    def _note_guards(self, guards: list[Any]) -> list[bool]:
        if self._fresh:
            with suppress(AttributeError, KeyError):
                self._fresh.notes.take_guards(guards)
        return [True] * len(guards)

    @cached_property
    def _function(self) -> Callable[..., Any]:
        # Dynamo keeps its graphs, its limits and what it has learnt about shapes by code object.
        own = types.FunctionType(_call.__code__.replace(co_name=self.title), _call.__globals__, self.title)
        options: Any = {"guard_filter_fn": self._note_guards} if self.kept else None
        # With None, whatever is not marked is static until it first changes.
        return torch.compile(own, dynamic=self.settings.dynamic or None, backend=self._backend, options=options)

    def _compiled(self, axes: Axes, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        with opaque_layers(module):
            if self.kept and (run := self.kept.for_call({"module": module, "args": args, "kwargs": kwargs})):
                return run()
            args, kwargs = marked((args, kwargs), axes)
            try:
                result = self._function(module, *args, **kwargs)
                if self.kept and self._fresh and not self.has_breaks:
                    self.kept.keep(self._fresh, {"module": module, "args": args, "kwargs": kwargs}, result)
                return result
            finally:
                if self._fresh:
                    self._fresh.first_call, self._fresh.is_watching, self._fresh = None, False, None

    def _time(self, module: Any, compiled: Callable[..., Any], arguments: Arguments) -> None:
        store, device, key = store_in_use(), outer_tensors(arguments)[0].device, ("speed-up", self.identity)
        if store and (stored := store.get(device, key)) and Speedup(**stored).holds_for(size_of(arguments)):
            self.speedup = Speedup(**stored)
            return
        args, kwargs = copied_call(module, arguments)
        try:
            compiled(module, *args, **kwargs)
            del args, kwargs  # the timing sets the run's peak of memory
            self._stage("timing")
            with workspace.reused(False):  # it would add to the run's peak, and compiled layers have no use for it
                self.speedup = time_speedup(module, partial(compiled, module), arguments)
            if store:
                store.put(device, key, asdict(self.speedup))
        except comfy.model_management.OOM_EXCEPTION:
            self.no_room_to_time = True  # the real call needs less

    def __call__(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], recompiles: list[str], time_it: bool,
        lengths: Lengths | None = None, is_slower: Callable[[], bool] = bool,
    ) -> Any:  # fmt: skip
        """`time_it` allows extra calls of the module, on copies of its arguments. `is_slower` is asked after those."""
        if self.failure:
            return module(*args, **kwargs)
        tensors = call_tensors((*args, *kwargs.values()))
        shapes, ranks = [tensor.shape for tensor in tensors], tuple(tensor.ndim for tensor in tensors)
        if not self.axes and tensors and dynamo_notes.can_keep_traces() and (store := store_in_use()):
            self.kept = KeptTraces(store, self.identity, tensors[0].device)
        if ranks not in self.axes:  # once, since other marks would be another graph
            self.axes[ranks] = token_axes(tensors, lengths or Lengths())
        compiled, before, untouched = partial(self._compiled, self.axes[ranks]), compile_ms(), (args, kwargs)
        try:
            if not self.has_run:
                self._stage("loading" if self.kept and self.kept.traces else "tracing")
            if time_it and self.speedup is None and not self.no_room_to_time:
                self._time(module, compiled, untouched)
                if is_slower():
                    return module(*args, **kwargs)
            if tuple(shapes) not in self.known_shapes:  # it may fail when the block has already changed its inputs
                untouched = copied_call(module, untouched)
            result = compiled(module, *args, **kwargs)
            if self.has_run and shapes != self.shapes and compile_ms() > before:
                old, new = ([list(shape) for shape in call] for call in (self.shapes, shapes))
                recompiles.append(f"{self.name}: its inputs changed from {old} to {new}")
            self.has_run, self.shapes = True, shapes
            if len(self.known_shapes) >= MOST_KNOWN_SHAPES:
                self.known_shapes.clear()
            self.known_shapes.add(tuple(shapes))
            return result
        except Exception as fault:  # torch raises any kind, from its tracer, its compilers and the code that they wrote
            if is_out_of_memory(fault):
                raise next(filter(comfy.model_management.is_oom, causes(fault))) from None
            if is_recording():  # the block has run compiled before, so only the recording is at fault
                raise
            failure, passing = _summary(fault), is_passing(fault)
        finally:
            self.total_ms += compile_ms() - before
            if self.is_compiling:
                self.is_compiling = False
                show_progress(f"Dyno Compile: {self.name} took {(compile_ms() - before) / 1e3:.0f} s")
        result = module(*untouched[0], **untouched[1])  # if this raises too, compiling was not to blame
        for own, copy in zip(tensors, call_tensors((*untouched[0], *untouched[1].values())), strict=True):
            if own is not copy and 0 not in own.stride():
                own.copy_(copy)  # the block may have worked in place
        self.failure, self.failed_in_passing = failure, passing
        logging.warning("Dyno Compile: %s could not be compiled, and runs as it is. %s", self.name, failure)
        return result
