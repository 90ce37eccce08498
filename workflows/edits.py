"""The two edits that tuning and wiring make. They name nodes as a prompt does, and apply to either form of workflow."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from .graph import Graph, Prompt, Socket


@dataclass(frozen=True)
class SetValue:
    socket: Socket
    value: Any


@dataclass(frozen=True)
class Insert:
    """A new node, put into links. Each of its inputs takes what some sockets took, and they take its output."""

    kind: str
    sockets: dict[str, list[Socket]]  # by the new node's input, the main one first
    values: dict[str, Any] = field(default_factory=dict)


Edit = SetValue | Insert


def scope(node: str) -> str:
    """The use of a subgraph that the node is in."""
    return node.rpartition(":")[0]


def by_source(graph: Graph, sockets: Iterable[Socket]) -> list[list[Socket]]:
    """Groups that one new node can serve."""
    groups = defaultdict(list)
    for socket in sockets:
        groups[(scope(socket.node), *graph.value(socket))].append(socket)
    return list(groups.values())


def output_for(node_type: dict[str, Any], input: str) -> int:
    """Each lever gives back the types that it takes."""
    declared = node_type["input"].get("required", {}) | node_type["input"].get("optional", {})
    return node_type["output"].index(declared[input][0])


def edited_prompt(prompt: Prompt, edits: Iterable[Edit], node_types: dict[str, Any]) -> Prompt:
    prompt = {i: node | {"inputs": dict(node["inputs"])} for i, node in prompt.items()}
    unused = (name for n in itertools.count(1) if (name := f"dyno_{n}") not in prompt)
    for edit in edits:
        if isinstance(edit, SetValue):
            prompt[edit.socket.node]["inputs"][edit.socket.input] = edit.value
            continue
        new, node_type, inputs = next(unused), node_types[edit.kind], dict(edit.values)
        for name, sockets in edit.sockets.items():
            for node, input in sockets:
                inputs[name] = prompt[node]["inputs"][input]
                prompt[node]["inputs"][input] = [new, output_for(node_type, name)]
        prompt[new] = {"inputs": inputs, "class_type": edit.kind, "_meta": {"title": node_type.get("display_name")}}
    return prompt
