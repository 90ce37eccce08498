"""A workflow as the editor saves it, and where each of its links really leads.

Links are followed through subgraphs, bypassed nodes, primitives, and the nodes that only the editor knows."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from . import editor_widgets as widgets
from .errors import UserError
from .files import Saved
from .node_inputs import inputs_of

MUTED, BYPASSED = 2, 4
MOST_NODES, DEEPEST = 100_000, 32
INPUTS, OUTPUTS = "-10", "-20"  # the ids of a subgraph's two sides
EXPORT = "Open the workflow in ComfyUI, and choose File > Export (API)."

# Virtual nodes, which the server is never sent: the editor's own, and those of KJNodes, Easy-Use and rgthree.
SETTERS = {"GetNode": "SetNode", "easy getNode": "easy setNode"}
WIRES = ("Reroute", "Reroute (rgthree)", *SETTERS.values())  # they hand on their one input
_SWITCHBOARDS = (
    "Fast Muter", "Fast Bypasser", "Fast Groups Muter", "Fast Groups Bypasser", "Fast Actions Button",
    "Mute / Bypass Relay", "Mute / Bypass Repeater", "Node Collector", "Random Unmuter",
)  # fmt: skip
_VIRTUAL = {"Note", "MarkdownNote", "PrimitiveNode", *WIRES, *SETTERS, *(f"{name} (rgthree)" for name in _SWITCHBOARDS)}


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


class _Step(NamedTuple):
    """A link that is still to be followed."""

    graph: Graph
    link: Link
    kind: str
    is_outside: bool = False  # of the subgraph in which the search began


def read_link(saved: Any) -> tuple[Any, Link]:
    keys = ("id", "origin_id", "origin_slot", "target_id", "target_slot")
    fields = [saved[key] for key in keys] if isinstance(saved, dict) else saved
    number, origin, origin_slot, target, target_slot = fields[:5]
    return number, Link(str(origin), int(origin_slot), str(target), int(target_slot))


def subgraphs_of(saved: Saved) -> Iterator[Saved]:
    for subgraph in (saved.get("definitions") or {}).get("subgraphs") or ():
        yield subgraph
        yield from subgraphs_of(subgraph)


def _fit(a: Any, b: Any) -> bool:
    ours, theirs = (set(str(kind or "*").lower().split(",")) for kind in (a, b))
    return bool(ours & theirs) or "*" in ours | theirs


class Document:
    """All of one workflow. `doubts` are what makes its values, but not its links, untrustworthy."""

    def __init__(self, saved: Saved, node_types: dict[str, Any]) -> None:
        self.node_types, self.subgraphs = node_types, {subgraph["id"]: subgraph for subgraph in subgraphs_of(saved)}
        self.links: dict[int, dict[Any, Link]] = {}  # for each saved graph, since a subgraph's uses share them
        self.nodes: dict[str, Node] = {}
        self.warnings: list[str] = []
        self.doubts: list[str] = []
        self._count = 0
        self._sources: dict[_Step, Source] = {}
        self.root = Graph(saved, self)

    def count(self, nodes: int, depth: int) -> None:
        self._count += nodes
        if depth > DEEPEST or self._count > MOST_NODES:
            raise UserError(f"The workflow has over {MOST_NODES} nodes, or subgraphs over {DEEPEST} deep.")

    def follow(self, at: _Step | Source) -> Source:
        passed = set()
        while isinstance(at, _Step):
            if at in passed:
                raise UserError("The workflow's links go round in a circle. Mend it in the editor.")
            passed.add(at)
            at = self._sources[at] if at in self._sources else at.graph.back(at)
        self._sources |= dict.fromkeys(passed, at)
        return at


class Graph:
    """The root, or one use of a subgraph."""

    def __init__(self, saved: Saved, document: Document, host: Node | None = None) -> None:
        self.saved, self.document, self.host = saved, document, host
        self.depth: int = host.graph.depth + 1 if host else 0
        document.count(len(saved["nodes"]), self.depth)
        if id(saved) not in document.links:
            document.links[id(saved)] = dict(map(read_link, filter(None, saved.get("links") or ())))
        self.links = document.links[id(saved)]
        self.nodes = {str(node["id"]): Node(node, self) for node in saved["nodes"]}
        self._add_broadcasts()

    def _add_broadcasts(self) -> None:
        """Anything Everywhere links inputs only as a prompt is queued, and lists those links in the saved workflow."""
        if (entries := (self.saved.get("extra") or {}).get("ue_links")) is None:
            for node in self.nodes.values():
                if " Everywhere" in node.type and node.is_active and any(map(node.link, node.sockets)):
                    said = f"The links of node {node.id} ({node.type}) were not saved with the workflow. {EXPORT}"
                    self.document.doubts.append(said)
        for entry in entries or ():
            sender, target = (self.nodes.get(str(entry[key])) for key in ("controller", "downstream"))
            if sender and sender.is_active and target:
                link = Link(str(entry["upstream"]), int(entry["upstream_slot"]), str(entry["downstream"]), -1)
                target.receive(int(entry["downstream_slot"]), entry.get("type"), link)

    @cached_property
    def setters(self) -> dict[tuple[str, str], Node]:
        """By type and name. Of two namesakes, the first counts."""
        nodes = (node for node in reversed(self.nodes.values()) if node.type in SETTERS.values() and node.first_value)
        return {(node.type, str(node.first_value)): node for node in nodes}

    @cached_property
    def ends(self) -> dict[int, Link]:
        return {link.target_slot: link for link in reversed(self.links.values()) if link.target == OUTPUTS}

    @cached_property
    def fed(self) -> dict[int, list[tuple[Node, str]]]:
        """The inputs inside a subgraph that each of its own inputs feeds."""
        found = defaultdict(list)
        for node in self.nodes.values():
            for name in node.sockets:
                if (link := node.link(name)) and link.origin == INPUTS:
                    found[link.origin_slot].append((node, name))
        return found

    def back(self, step: _Step) -> _Step | Source:
        """One node further from the input."""
        if step.link.origin == INPUTS and self.host:
            name = self.saved["inputs"][step.link.origin_slot]["name"]
            return self.host.step(name, None, True) or self.host.widget(name)
        origin = self.nodes.get(step.link.origin)
        return origin.output(step.link.origin_slot, step.kind, step.is_outside) if origin else None

    def active(self) -> Iterator[Node]:
        for node in self.nodes.values():
            if node.is_active and node.type not in _VIRTUAL:
                yield from node.inner.active() if node.inner else [node]


class Node:
    def __init__(self, saved: Saved, graph: Graph) -> None:
        self.saved, self.graph, self.type, self.mode = saved, graph, str(saved["type"]), saved.get("mode")
        self.id: str = f"{graph.host.id}:{saved['id']}" if graph.host else str(saved["id"])
        graph.document.nodes[self.id] = self
        self.sockets = {socket["name"]: socket for socket in saved.get("inputs") or ()}
        self.broadcasts: dict[str, Link] = {}
        self.declared = graph.document.node_types.get(self.type)
        subgraph = graph.document.subgraphs.get(self.type)
        self.inner: Graph | None = Graph(subgraph, graph.document, self) if subgraph else None

    @property
    def is_active(self) -> bool:
        return self.mode not in (MUTED, BYPASSED)

    @cached_property
    def widgets(self) -> widgets.Widgets:
        return widgets.restored(self.declared or {}, self.saved)

    @cached_property
    def first_value(self) -> Any:
        """A primitive's value, or the name of a Set or a Get."""
        return next(iter(widgets.restored({}, self.saved).left_over.values()), None)

    def link(self, name: str) -> Link | None:
        return self.graph.links.get(self.sockets.get(name, {}).get("link"))

    def feed(self, name: str) -> Link | None:
        """Its link, or else a broadcast. One also takes the place of a link that leads only to a muted node."""
        link, broadcast = self.link(name), self.broadcasts.get(name)
        kind = str(self.sockets.get(name, {}).get("type") or "*")
        if link and broadcast and self.graph.document.follow(_Step(self.graph, link, kind)) is None:
            return broadcast
        return link or broadcast

    def step(self, name: str, kind: Any, is_outside: bool) -> _Step | None:
        link, kind = self.feed(name), self.sockets.get(name, {}).get("type") if kind is None else kind
        return link and _Step(self.graph, link, str(kind or "*"), is_outside)

    def input(self, name: str) -> Source:
        return self.graph.document.follow(self.step(name, None, False))

    def receive(self, slot: int, kind: Any, link: Link) -> None:
        """`slot` counts every widget, and the editor may have saved only those that are linked."""
        saved = [(name, socket.get("type")) for name, socket in self.sockets.items()][slot : slot + 1]
        choices = [pair for pair in saved if not self.link(pair[0])] + self._slots()[slot : slot + 1]
        if name := next((name for name, takes in choices if _fit(takes, kind)), None):
            self.broadcasts[name] = link
        elif self.is_active:
            said = f"Node {self.id} ({self.type}) has no input for a link from Anything Everywhere. {EXPORT}"
            self.graph.document.doubts.append(said)

    def output(self, slot: int, kind: str, is_outside: bool) -> _Step | Source:
        if self.type == "PrimitiveNode":  # it writes into widgets, in any mode, but not through a subgraph's side
            return None if is_outside or not self.widgets.left_over else Value(self.first_value, True)
        if self.mode == MUTED:
            return None
        if self.mode == BYPASSED:
            name = self._passed_through(slot, kind)
            return None if name is None else self.step(name, None, is_outside)
        if self.inner:
            link = self.inner.ends.get(slot)
            return link and _Step(self.inner, link, kind, is_outside)
        if self.type in _VIRTUAL:
            wire = self.wire
            if wire is None and self.type in SETTERS and self.first_value:
                said = f"Node {self.id} gets {self.first_value}, which no node sets, and so gives nothing."
                self.graph.document.warnings.append(said)
            return wire.step(next(iter(wire.sockets), ""), kind, is_outside) if wire else None
        return [self.id, slot]

    @property
    def wire(self) -> Node | None:
        """The node whose input this one hands on. For a Get it is its Set, here or in an enclosing graph, and the
        editor does not ask whether that is muted."""
        graph = self.graph if self.type in SETTERS else None
        while graph:
            if setter := graph.setters.get((SETTERS[self.type], str(self.first_value))):
                return setter
            graph = graph.host.graph if graph.host else None
        return self if self.type in WIRES else None

    def _slots(self) -> list[tuple[str, Any]]:
        """Names and types, in the order that the editor gives them on loading: sockets, widgets, then the rest."""
        if self.inner:
            return [(slot["name"], slot["type"]) for slot in self.inner.saved.get("inputs") or ()]
        inputs = sorted(inputs_of(self.declared or {}), key=widgets.has_widget)
        kinds = {i.name: i.kind for i in inputs if not i.kind.startswith("COMFY_") or i.name in self.sockets}
        saved = {name: socket.get("type") for name, socket in self.sockets.items()}
        return list((kinds | saved).items())

    def _passed_through(self, slot: int, kind: str) -> str | None:
        slots, outputs = self._slots(), self.saved.get("outputs") or []
        gives = outputs[slot].get("type") if slot < len(outputs) else "*"
        if kind == "*":
            choices = slots[slot : slot + 1] or slots[:1]
        else:
            fitting = [pair for pair in slots if _fit(pair[1], gives) and _fit(pair[1], kind)]
            opposite = [pair for pair in slots[slot : slot + 1] if pair in fitting]
            choices = opposite + [pair for pair in slots if pair[1] == kind] + fitting
        return choices[0][0] if choices else None

    def widget(self, name: str) -> Value | None:
        if self.inner:
            return self._promoted.get(name)
        return Value(self.widgets.values[name][1]) if name in self.widgets.values else None

    @cached_property
    def inner_widgets(self) -> dict[str, Value]:
        assert self.inner
        shown: dict[str, Value] = {}
        for slot, input in enumerate(self.inner.saved.get("inputs") or ()):
            if inner := next(filter(None, (node.widget(name) for node, name in self.inner.fed[slot])), None):
                shown[input["name"]] = inner
        return shown

    def promoted_names(self) -> list[Any]:
        """The input that each of a subgraph node's listed values is for."""
        if proxies := (self.saved.get("properties") or {}).get("proxyWidgets"):
            return [name if str(node) == "-1" else None for node, name, *_ in proxies]
        return list(self.inner_widgets)

    @cached_property
    def _promoted(self) -> dict[str, Value]:
        """The widgets that a subgraph's node shows for its inputs."""
        if not isinstance(saved := self.saved.get(widgets.NAMED), dict):
            saved = dict(zip(self.promoted_names(), self.saved.get(widgets.LISTED) or [], strict=False))
        shown = self.inner_widgets
        return shown | {name: Value(value) for name, value in saved.items() if name in shown and value is not None}

    @property
    def is_decoration(self) -> bool:
        """A label or a bookmark, which some packs draw and the server does not know."""
        outputs = self.saved.get("outputs") or ()
        linked = any(s.get("link") is not None for s in self.sockets.values()) or any(o.get("links") for o in outputs)
        return self.declared is None and not linked
