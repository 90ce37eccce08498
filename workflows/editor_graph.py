"""Turns a workflow as the editor saves it into the prompt that the editor would queue.

Subgraphs are laid flat, and links are followed through bypassed nodes, reroutes and primitives. comfy-cli has a
converter, but it is private to that tool, under the GPL, and would bring its 23 dependencies.
`scripts/check_templates.py` holds this one to the frontend's own export."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from . import editor_widgets as widgets
from .errors import UserError
from .node_inputs import inputs_of

MUTED, BYPASSED = 2, 4
MOST_NODES, DEEPEST = 100_000, 32
INPUTS, OUTPUTS = "-10", "-20"  # the ids of a subgraph's two sides
_EDITORS_OWN = ("Note", "MarkdownNote", "Reroute", "PrimitiveNode", "SetNode", "GetNode")
_EXPORT = "Open the workflow in ComfyUI, and choose File > Export (API)."


class Value(NamedTuple):
    """What an input gets from a widget elsewhere."""

    value: Any
    from_primitive: bool = False


class Link(NamedTuple):
    origin: str
    origin_slot: int
    target: str
    target_slot: int


Source = list[Any] | Value | None  # a link as the server takes it, a value, or nothing


def read_link(saved: Any) -> tuple[Any, Link]:
    keys = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
    fields = [saved[key] for key in keys] if isinstance(saved, dict) else saved
    number, origin, origin_slot, target, target_slot = fields[:5]
    return number, Link(str(origin), int(origin_slot), str(target), int(target_slot))


def _fit(a: Any, b: Any) -> bool:
    ours, theirs = (set(str(kind or "*").lower().split(",")) for kind in (a, b))
    return bool(ours & theirs) or "*" in ours | theirs


class Graph:
    """The root, or one use of a subgraph."""

    def __init__(self, saved: dict[str, Any], library: Library, host: Node | None = None) -> None:
        self.saved, self.library, self.host = saved, library, host
        self.depth: int = host.graph.depth + 1 if host else 0
        library.count += len(saved["nodes"])
        if self.depth > DEEPEST or library.count > MOST_NODES:
            raise UserError(f"The workflow has over {MOST_NODES} nodes, or subgraphs over {DEEPEST} deep.")
        self.links = dict(map(read_link, filter(None, saved.get("links") or ())))
        self.nodes = {str(node["id"]): Node(node, self) for node in saved["nodes"]}

    def follow(self, link: Link | None, kind: Any) -> Source:
        if link is None:
            return None
        if link.origin == INPUTS and self.host:
            return self.host.passed_in(link.origin_slot)
        origin = self.nodes.get(link.origin)
        return origin.output(link.origin_slot, kind) if origin else None

    def active(self) -> Iterator[Node]:
        for node in self.nodes.values():
            if node.mode not in (MUTED, BYPASSED) and node.type not in _EDITORS_OWN:
                yield from node.inner.active() if node.inner else [node]


class Node:
    def __init__(self, saved: dict[str, Any], graph: Graph) -> None:
        self.saved, self.graph, self.type, self.mode = saved, graph, str(saved["type"]), saved.get("mode")
        self.id: str = f"{graph.host.id}:{saved['id']}" if graph.host else str(saved["id"])
        self.sockets = {socket["name"]: socket for socket in saved.get("inputs") or ()}
        self.declared = graph.library.node_types.get(self.type)
        subgraph = graph.library.subgraphs.get(self.type)
        self.inner: Graph | None = Graph(subgraph, graph.library, self) if subgraph else None

    @cached_property
    def _widgets(self) -> tuple[dict[str, Any], list[Any]]:
        return widgets.named_values(self.declared or {}, self.saved.get("widgets_values"))

    def input(self, name: str, kind: Any = None) -> Source:
        socket = self.sockets.get(name, {})
        return self.graph.follow(self.graph.links.get(socket.get("link")), kind or socket.get("type"))

    def output(self, slot: int, kind: Any) -> Source:
        if self.mode == MUTED:
            return None
        if self.type == "PrimitiveNode":
            return next((Value(value, True) for value in self.saved.get("widgets_values") or ()), None)
        if self.mode == BYPASSED:
            return self._passed_through(slot, kind)
        if self.inner:
            ends = (link for link in self.inner.links.values() if link[2:] == (OUTPUTS, slot))
            return self.inner.follow(next(ends, None), kind)
        if self.type == "GetNode":
            return self._setter().output(0, kind)
        if self.type in _EDITORS_OWN:
            return next((self.input(name, kind) for name in self.sockets), None)
        return [self.id, slot]

    def _setter(self) -> Node:
        """KJNodes' GetNode takes what the SetNode of its name was given, here or in an enclosing graph."""
        graph: Graph | None = self.graph
        while graph:
            for node in graph.nodes.values():
                if node.type == "SetNode" and node.saved["widgets_values"][0] == self.saved["widgets_values"][0]:
                    return node
            graph = graph.host.graph if graph.host else None
        raise UserError(f"Node {self.id} is a GetNode without a SetNode. Connect it in the editor.")

    def _slots(self) -> list[tuple[str, Any]]:
        """Names and types, in the order that the editor gives them on loading: sockets, widgets, then the rest."""
        if self.inner:
            return [(slot["name"], slot["type"]) for slot in self.inner.saved.get("inputs") or ()]
        inputs = sorted(inputs_of(self.declared or {}), key=widgets.has_widget)
        kinds = {i.name: i.kind for i in inputs if not i.kind.startswith("COMFY_") or i.name in self.sockets}
        saved = {name: socket.get("type") for name, socket in self.sockets.items()}
        return list((kinds | saved).items())

    def _passed_through(self, slot: int, kind: Any) -> Source:
        slots, outputs = self._slots(), self.saved.get("outputs") or []
        gives = outputs[slot].get("type") if slot < len(outputs) else "*"
        if kind in ("*", ""):
            choices = slots[slot : slot + 1] or slots[:1]
        else:
            fitting = [pair for pair in slots if _fit(pair[1], gives) and _fit(pair[1], kind)]
            opposite = [pair for pair in slots[slot : slot + 1] if pair in fitting]
            choices = opposite + [pair for pair in slots if pair[1] == kind] + fitting
        return self.input(choices[0][0]) if choices else None

    def _targets(self, slot: int) -> Iterator[tuple[Node, str]]:
        """The inputs inside this subgraph that one of its own inputs feeds."""
        assert self.inner
        for node in self.inner.nodes.values():
            for name, socket in node.sockets.items():
                if (link := self.inner.links.get(socket.get("link"))) and link[:2] == (INPUTS, slot):
                    yield node, name

    def widget(self, name: str) -> Value | None:
        if self.inner:
            return self._promoted.get(name)
        return Value(self._widgets[0][name][1]) if name in self._widgets[0] else None

    def _inner_widgets(self) -> dict[str, Value]:
        assert self.inner
        shown: dict[str, Value] = {}
        for slot, input in enumerate(self.inner.saved.get("inputs") or ()):
            if inner := next(filter(None, (node.widget(name) for node, name in self._targets(slot))), None):
                shown[input["name"]] = inner
        return shown

    def promoted_names(self) -> list[Any]:
        """The input that each of a subgraph node's saved values is for."""
        if proxies := (self.saved.get("properties") or {}).get("proxyWidgets"):
            return [name if str(node) == "-1" else None for node, name, *_ in proxies]
        return list(self._inner_widgets())

    @cached_property
    def _promoted(self) -> dict[str, Value]:
        """The widgets that a subgraph's node shows for its inputs."""
        shown, saved = (
            self._inner_widgets(),
            zip(self.promoted_names(), self.saved.get("widgets_values") or [], strict=False),
        )
        return shown | {name: Value(v) for name, v in saved if name in shown and v is not None}

    def passed_in(self, slot: int) -> Source:
        assert self.inner
        name = self.inner.saved["inputs"][slot]["name"]
        if self.sockets.get(name, {}).get("link") is None:
            return self.widget(name)
        source = self.input(name)
        return None if isinstance(source, Value) and source.from_primitive else source  # the editor's stop here too

    def _check(self, inputs: dict[str, Any]) -> None:
        assert self.declared
        values, left_over = self._widgets
        name = f"Node {self.id} ({self.type})"
        for input, value in values.values():
            if inputs[input.name] is value and not widgets.fits(input, value):
                raise UserError(f"{name} was saved with values that do not fit its input {input.name}. {_EXPORT}")
        if str(self.declared.get("python_module")).startswith("custom_nodes"):
            if any(isinstance(value, dict) and value for value in left_over):
                raise UserError(f"{name} has settings that only its pack's own script can read. {_EXPORT}")
            if any(value not in (None, "", "image") for value in left_over):
                self.graph.library.warnings.append(
                    f"{name} was saved with more values than it has inputs. If they matter: {_EXPORT}"
                )

    def as_prompt(self, strict: bool) -> dict[str, Any]:
        values = self._widgets[0]
        inputs = {name: widgets.as_sent(*widget) for name, widget in values.items()}
        if self.type == "CustomCombo":  # its index and its options are widgets that the editor adds
            options = self._widgets[1][1:]
            inputs["index"] = options.index(inputs["choice"]) if inputs["choice"] in options else -1
        for name in self.sockets:
            match self.input(name):
                case Value(value, True) if name in values:
                    inputs[name] = widgets.as_sent(values[name][0], value)
                case Value(value, False):
                    inputs[name] = widgets.wrapped(value)
                case list(link):
                    inputs[name] = link
        if self.declared and strict:
            self._check(inputs)
        title = self.saved.get("title") or (self.declared or {}).get("display_name") or self.type
        return {"inputs": inputs, "class_type": self.type, "_meta": {"title": title}}

    @property
    def is_decoration(self) -> bool:
        """A label, a bookmark or a switchboard, which some packs draw and the server does not know."""
        outputs = self.saved.get("outputs") or ()
        linked = any(s.get("link") is not None for s in self.sockets.values()) or any(o.get("links") for o in outputs)
        return self.declared is None and not linked


@dataclass
class Library:
    node_types: dict[str, Any]
    subgraphs: dict[str, Any]
    warnings: list[str] = field(default_factory=list)
    count: int = 0


def subgraphs_of(saved: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for subgraph in (saved.get("definitions") or {}).get("subgraphs") or ():
        yield subgraph
        yield from subgraphs_of(subgraph)


def read_graph(saved: dict[str, Any], node_types: dict[str, Any]) -> Graph:
    return Graph(saved, Library(node_types, {subgraph["id"]: subgraph for subgraph in subgraphs_of(saved)}))


def to_prompt(
    saved: dict[str, Any], node_types: dict[str, Any], strict: bool = True, warnings: list[str] | None = None
) -> dict[str, dict[str, Any]]:
    """Unless it is strict, only the links can be trusted."""
    try:
        graph = read_graph(saved, node_types)
        graph.library.warnings = [] if warnings is None else warnings
        nodes = [node for node in graph.active() if not node.is_decoration]
        if strict and (group := next((n for n in nodes if n.type.startswith(("workflow>", "workflow/"))), None)):
            raise UserError(f"Node {group.id} is a group node, which only the editor can unpack. {_EXPORT}")
        return {node.id: node.as_prompt(strict) for node in nodes}
    except RecursionError:
        raise UserError("The workflow's links go round in a circle. Mend it in the editor.") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as fault:
        raise UserError(f"The workflow is damaged ({type(fault).__name__}: {fault}). Save it again.") from None
