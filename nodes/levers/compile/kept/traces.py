"""One kind of block's traces in the store. Whatever goes wrong here, the block is only traced again."""

from __future__ import annotations

import base64
import importlib
import logging
import random
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ....host import dynamo_notes
from ....host.faults import reason_of
from ....host.store import Store
from . import conditions, graph_data
from .expressions import MISSING, Expressions, Unsupported

MOST_TRACES = 8  # of one kind of block: each is for other sizes, levers or formats
_MODULE = re.compile(r"G\['([^']+)'\]")
_CONTAINERS = {"tuple": tuple, "list": list}

Call = dict[str, Any]  # the compiled function's arguments, by name


def _plain(values: list[Any]) -> list[Any]:
    return [None if value is MISSING else value for value in values]


class _Trace:
    def __init__(self, entry: dict[str, Any]) -> None:
        self.entry = entry
        found = {
            key: (importlib.import_module(conditions.local(name)), whole) for key, (name, whole) in entry["G"].items()
        }
        self.modules = {key: module if whole else vars(module) for key, (module, whole) in found.items()}
        self.of_modules = Expressions(entry["of_modules"], conditions.FUNCTIONS)
        self.of_call = Expressions([*entry["of_call"], *entry["inputs"]], conditions.FUNCTIONS)
        self.modules_agree: bool | None = None  # in this run

    def values(self, call: Call) -> list[list[Any]]:
        of_call = self.of_call(call, self.modules)[: len(self.entry["of_call"])]
        return [_plain(self.of_modules(call, self.modules)), _plain(of_call)]

    def inputs_for(self, call: Call) -> list[Any] | None:
        """None if the trace does not hold for this call."""
        of_modules, of_call = self.entry["values"]
        try:
            if self.modules_agree is None:
                self.modules_agree = _plain(self.of_modules(call, self.modules)) == of_modules
            found = self.of_call(call, self.modules)
        except Unsupported:
            return None
        return found[len(of_call) :] if self.modules_agree and _plain(found[: len(of_call)]) == of_call else None

    @cached_property
    def function(self) -> Callable[..., Any]:
        if "graph" in self.entry:
            return graph_data.from_data(self.entry["graph"])
        return dynamo_notes.generated_code_from(base64.b64decode(self.entry["generated"]))

    def __call__(self, inputs: list[Any]) -> Any:
        given = [*self.function(*inputs), *inputs]
        results = [None if place is None else given[place] for place in self.entry["results"]]
        return _CONTAINERS[kind](results) if (kind := self.entry["returns"]) in _CONTAINERS else results[0]


class FreshTrace:
    """Stands for a graph's function, and sees its first call, to learn how its results become the block's."""

    def __init__(self, graph: torch.fx.GraphModule, function: Callable[..., Any]) -> None:
        self.graph = graph if function == graph.forward else None
        self.function, self.notes = function, dynamo_notes.notes_on_this_trace()
        self.first_call: tuple[Sequence[Any], Sequence[Any]] | None = None
        self.is_watching = True

    def run(self, *inputs: Any) -> Any:
        results = self.function(*inputs)
        if self.is_watching:
            self.first_call, self.is_watching = (inputs, results), False
        return results

    def entry(self, call: Call, result: Any) -> dict[str, Any]:
        """Raises `Unsupported`."""
        notes = self.notes
        if self.first_call is None or notes.has_side_effects or not notes.guards:
            raise Unsupported("a block that changes more than tensors")
        inputs, results = self.first_call
        places = {id(value): place for place, value in reversed(list(enumerate([*results, *inputs])))}
        parts = result if type(result) in _CONTAINERS.values() else [result]
        if not all(part is None or (isinstance(part, Tensor) and id(part) in places) for part in parts):
            raise Unsupported("a result that is not the graph's")
        wanted = list(dict.fromkeys(conditions.conditions_of(notes.guards)))
        keys = set(_MODULE.findall(" ".join([*wanted, *notes.inputs])))
        entry = {
            "G": {key: [conditions.portable(notes.module_name(key)), notes.is_module(key)] for key in keys},
            "of_modules": [text for text in wanted if not re.search(r"\bL\b", text)],
            "of_call": [text for text in wanted if re.search(r"\bL\b", text)],
            "inputs": notes.inputs,
            "results": [None if part is None else places[id(part)] for part in parts],
            "returns": type(result).__name__,
        }
        conditions.look_at_classes_again()
        entry["values"] = (trace := _Trace(entry)).values(call)
        found = trace.inputs_for(call) or []
        if not all(a is b or (type(a) is int and a == b) for a, b in zip(found, inputs, strict=True)):
            raise Unsupported("an input that Dynamo has made")
        if self.graph is not None:
            return entry | {"graph": graph_data.as_data(self.graph)}
        return entry | {"generated": base64.b64encode(dynamo_notes.generated_code_as_bytes(self.function)).decode()}


class KeptTraces:
    def __init__(self, store: Store, identity: str, device: torch.device) -> None:
        self.store, self.device = store, device
        self.keys = [("trace", identity, number) for number in range(MOST_TRACES)]
        self.traces: dict[Any, _Trace] = {}
        for key in self.keys:
            if entry := store.get(device, key):
                try:
                    self.traces[key] = _Trace(entry)
                except ImportError:  # of a pack that has been removed
                    continue
        self.start_run()

    def start_run(self) -> None:
        conditions.look_at_classes_again()
        for trace in self.traces.values():
            trace.modules_agree = None

    def for_call(self, call: Call) -> Callable[[], Any] | None:
        for key, trace in list(self.traces.items()):
            if (inputs := trace.inputs_for(call)) is not None and self._loads(key):
                return partial(trace, inputs)
        return None

    def _loads(self, key: Any) -> bool:
        try:
            return self.traces[key].function is not None
        except Exception as fault:  # whatever torch raises for a damaged file of its own
            logging.debug("Dyno Compile could not load a kept trace: %s", reason_of(fault))
            del self.traces[key]
            return False

    def keep(self, fresh: FreshTrace, call: Call, result: Any) -> None:
        """For later processes. In this one Dynamo has it."""
        try:
            entry = fresh.entry(call, result)
        except Exception as fault:  # `Unsupported`, or a torch whose private names have changed
            return logging.debug("Dyno Compile keeps no trace of this block: %s", reason_of(fault))
        held = {key: self.store.get(self.device, key) for key in self.keys}
        stale = [key for key, other in held.items() if other is None or other["values"] == entry["values"]]
        self.store.put(self.device, stale[0] if stale else random.SystemRandom().choice(self.keys), entry)
