"""The edits that tuning and wiring make. They name nodes as a prompt does, and apply to either form of workflow."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .graph import Graph, Socket
from .node_inputs import inputs_of


@dataclass(frozen=True)
class SetValue:
    socket: Socket
    value: Any


@dataclass(frozen=True)
class Insert:
    """A new node, put into links. Each of its inputs takes what some sockets took, and they take its output."""

    kind: str
    sockets: dict[str, list[Socket]]  # by the new node's input, the main one first
    values: Mapping[str, Any] = field(default_factory=dict)
    bystanders: Collection[Socket] = ()  # these may take its output too, where they share a reroute with the others


@dataclass(frozen=True)
class Wake:
    """Ends a node's bypass. Only the editor's form has bypassed nodes."""

    node: str


@dataclass(frozen=True)
class Swap:
    """Makes a node one of another type, which has the same inputs and outputs."""

    node: str
    kind: str


Edit = SetValue | Insert | Wake | Swap


def output_for(node_type: dict[str, Any], input: str) -> int:
    """Each lever gives back the types that it takes."""
    return node_type["output"].index(next(each.kind for each in inputs_of(node_type) if each.name == input))


def edited(graph: Graph, edits: Iterable[Edit]) -> Graph:
    graph = graph.copy()
    unused = (name for n in itertools.count(1) if (name := f"dyno_{n}") not in graph.prompt)
    for edit in edits:
        if isinstance(edit, SetValue):
            graph.set_input(edit.socket, edit.value)
        elif isinstance(edit, Swap):
            graph.prompt[edit.node] = graph.prompt[edit.node] | {"class_type": edit.kind}
        elif isinstance(edit, Insert):
            new, node_type, inputs = next(unused), graph.node_types[edit.kind], dict(edit.values)
            for name, sockets in edit.sockets.items():
                inputs[name], output = graph.value(sockets[0]), output_for(node_type, name)
                for socket in sockets:
                    graph.set_input(socket, [new, output])
            title = node_type.get("display_name")
            graph.add(new, {"inputs": inputs, "class_type": edit.kind, "_meta": {"title": title}})
    return graph
