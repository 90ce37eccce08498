"""A graph that runs as it is, as a list of its operations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ....host.torch_internals import OPERATORS
from .expressions import Unsupported

_HOMES = {"operator": operator, "torch": torch, "functional": torch.nn.functional, "tensors": torch.functional}


def _target(node: Node) -> str:
    if isinstance(target := node.target, str):
        return target
    if isinstance(target, OPERATORS):
        return f"torch.ops.{target}"
    for home, module in _HOMES.items():
        if getattr(module, name := getattr(target, "__name__", ""), None) is target:
            return f"{home}.{name}"
    raise Unsupported(f"a call of {target}")


def _written(value: Any, places: dict[Node, int]) -> Any:
    if isinstance(value, Node):
        return {"node": places[value]}
    if isinstance(value, slice):
        return {"slice": _written([value.start, value.stop, value.step], places)}
    if isinstance(value, tuple):
        return {"tuple": _written(list(value), places)}
    if isinstance(value, list):
        return [_written(member, places) for member in value]
    if isinstance(value, (torch.dtype, torch.device)):
        return {type(value).__name__: str(value).removeprefix("torch.")}
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise Unsupported(f"an argument of type {type(value).__name__}")


def _read(value: Any, nodes: list[Node]) -> Any:
    match value:
        case {"node": place}:
            return nodes[place]
        case {"slice": parts}:
            return slice(*_read(parts, nodes))
        case {"tuple": members}:
            return tuple(_read(members, nodes))
        case {"dtype": name}:
            return getattr(torch, name)
        case {"device": name}:
            return torch.device(name)
        case list():
            return [_read(member, nodes) for member in value]
    return value


def as_data(module: GraphModule) -> list[Any]:
    """Raises `Unsupported`."""
    places = {node: place for place, node in enumerate(module.graph.nodes)}
    if any(node.op in ("get_attr", "call_module") for node in places):
        raise Unsupported("a graph that holds tensors of its own")
    return [
        [node.op, _target(node), _written(node.args, places), {k: _written(v, places) for k, v in node.kwargs.items()}]
        for node in places
    ]


def from_data(operations: list[Any]) -> Callable[..., Any]:
    graph, nodes = Graph(), list[Node]()
    for kind, target, args, kwargs in operations:
        if kind == "call_function":
            home, *names = target.split(".")
            target = functools.reduce(getattr, names, _HOMES[home])
        nodes.append(
            graph.create_node(kind, target, _read(args, nodes), {k: _read(v, nodes) for k, v in kwargs.items()})
        )
    return GraphModule(torch.nn.Module(), graph).forward
