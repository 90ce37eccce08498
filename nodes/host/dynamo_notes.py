"""What Dynamo knows of the call that it has just traced, put into plain data. None of it has a public name.

A call's arguments are `L`, and modules are `G`: an expression such as `L['module'].eps` leads to one value."""

from __future__ import annotations

import builtins
import importlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch

_BUNDLES = "torch._functorch._aot_autograd.aot_autograd_result"


class Guard(NamedTuple):
    """One thing that the trace took for granted."""

    kind: str
    expression: str  # empty for the state of torch itself
    detail: Any = None  # a key or a name, another expression, a tensor's layout, or conditions on sizes


def _expression(source: Any) -> str:
    return source.name() if callable(source.name) else source.name


@dataclass
class Notes:
    inputs: list[str]  # where each of the graph's comes from
    has_side_effects: bool  # outside its tensors, as on a dictionary that it was given
    scope: dict[str, Any]
    layouts: dict[Any, Any]
    guards: list[Guard] = field(default_factory=list)

    def module_name(self, key: str) -> str:
        """Of `G[key]`, which is a module or the names in one."""
        found = self.scope[key]
        return (found if isinstance(found, ModuleType) else importlib.import_module(found["__name__"])).__name__

    def is_module(self, key: str) -> bool:
        return isinstance(self.scope[key], ModuleType) and self.scope[key] is not builtins

    def _detail(self, kind: str, guard: Any) -> Any:
        options = getattr(guard.create_fn, "keywords", {})
        if kind == "SHAPE_ENV":
            return list(guard.code_list or ())
        if kind == "TENSOR_MATCH":  # None where a size or a stride is free
            layout = self.layouts[guard.originating_source]
            return [[n if isinstance(n, int) else None for n in layout[part]] for part in ("size", "stride")]
        if kind == "DUPLICATE_INPUT":
            return _expression(options["source_b"])
        return options.get("key", options.get("attr"))

    def take_guards(self, entries: Sequence[Any]) -> None:
        """From a `guard_filter_fn`."""
        self.guards = [
            Guard(entry.guard_type, entry.orig_guard.name, self._detail(entry.guard_type, entry.orig_guard))
            for entry in entries
        ]


def notes_on_this_trace() -> Notes:
    """From a back end."""
    output = importlib.import_module("torch._dynamo.symbolic_convert").InstructionTranslator.current_tx().output
    changed = (type(value.mutation_type).__name__ for value in output.side_effects._get_modified_vars())
    return Notes(
        [_expression(argument.source) for argument in output.graphargs],
        any(not kind.endswith("New") for kind in changed),
        output.global_scope,
        output.input_source_to_sizes_strides,
    )


def can_keep_traces() -> bool:
    return torch.__version__ >= "2.10"


def torch_state() -> list[Any]:
    """What every trace takes for granted."""
    matmul = torch.backends.cuda.matmul
    return [
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        *(torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind)) for kind in ("cuda", "cpu")),
        torch.are_deterministic_algorithms_enabled(),
        str(torch.get_default_dtype()),
        matmul.allow_tf32,
        matmul.allow_fp16_accumulation,
        torch._C._len_torch_function_stack() + torch._C._len_torch_dispatch_stack(),
    ]


@contextmanager
def bundling_generated_code() -> Iterator[None]:
    """Inductor's result then holds all that it needs to be loaded again."""
    with importlib.import_module("torch._functorch.config").patch(bundled_autograd_cache=True):
        yield


def generated_code_as_bytes(function: Any) -> bytes:
    with bundling_generated_code():
        return pickle.dumps(function.serialize())


def generated_code_from(kept: bytes) -> Callable[..., Any]:
    """Only for what Dyno has put in its own cache folder."""
    with bundling_generated_code():
        return importlib.import_module(_BUNDLES).deserialize_bundled_cache_entry(pickle.loads(kept))
