"""Where a new node goes among reroutes, Set and Get nodes and subgraphs' inputs, which only hand a value on.

From each real output those form a tree. One new node serves all of it, and is put as near the root as the other
branches allow, so that the user's wires go on carrying the value."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from .editor_graph import BYPASSED, INPUTS, MUTED, OUTPUTS, Document, Graph, Link, Node
from .graph import Socket


class Plug(NamedTuple):
    """An input. That of a subgraph's own output, or of a node that we have added, has no node."""

    node: Node | None
    name: str = ""


class Output(NamedTuple):
    graph: Graph
    node: str
    slot: int


Branch = Plug | Output  # a wire's input, or at the root a real output


def link_of(plug: Plug) -> Link | None:
    return plug.node.feed(plug.name) if plug.node else None


def _parent(graph: Graph, link: Link) -> Branch:
    """A bypassed LoRA is a real node: the ways with it and without differ once the user wakes it."""
    if link.origin == INPUTS and graph.host:
        return Plug(graph.host, graph.saved["inputs"][link.origin_slot]["name"])
    origin = graph.nodes.get(link.origin)
    if origin and origin.mode != MUTED and (wire := origin.wire) and wire.sockets:
        return Plug(wire, next(iter(wire.sockets)))
    return Output(graph, link.origin, link.origin_slot)


class Wires:
    def __init__(self, document: Document) -> None:
        self._parents: dict[Plug, Branch] = {}
        self._children: dict[Branch, dict[Plug, None]] = defaultdict(dict)
        for node in document.nodes.values():
            for name in node.sockets | node.broadcasts:
                self.update(Plug(node, name))
            for link in node.inner.links.values() if node.inner else ():
                if link.target == OUTPUTS and node.inner:
                    self.add_foreign(node.inner, link)

    def update(self, plug: Plug) -> None:
        if (old := self._parents.pop(plug, None)) is not None:
            del self._children[old][plug]
        if plug.node and (link := link_of(plug)):
            parent = self._parents[plug] = _parent(plug.node.graph, link)
            self._children[parent][plug] = None

    def add_foreign(self, graph: Graph, link: Link) -> None:
        self._children[_parent(graph, link)][Plug(None)] = None

    def _roots(self, plugs: Iterable[Plug]) -> list[Branch]:
        roots, seen = [], set()
        for at in list[Branch](plugs):
            while at not in seen:
                seen.add(at)
                if isinstance(at, Plug) and at in self._parents:
                    at = self._parents[at]
                else:
                    roots.append(at)
        return roots

    def cuts(self, wanted: list[Plug], bystanders: Collection[Socket], kind: str) -> list[list[Plug]]:
        """Inputs whose links can be diverted to serve all that are wanted. One new node serves each group."""

        def may_come_along(plug: Plug) -> bool:
            if (node := plug.node) is None:
                return False
            if node.wire or (node.inner and node.is_active):
                return True
            # Woken, a bypassed patch would come after the new node.
            hands_on = node.mode == BYPASSED and any(o.get("type") == kind for o in node.saved.get("outputs") or ())
            return Socket(node.id, plug.name) in bystanders if node.is_active else not hands_on

        groups, ends = defaultdict(list), set(wanted)
        for root in self._roots(wanted):
            tree = list(self._children[root])
            for plug in tree:
                tree += self._children.get(plug, ())
            is_free: dict[Plug, bool] = {}  # all that hangs on it may take the new node's output
            is_needed: dict[Plug, bool] = {}
            for plug in reversed(tree):
                children = self._children.get(plug, ())
                is_free[plug] = plug in ends or (may_come_along(plug) and all(map(is_free.__getitem__, children)))
                is_needed[plug] = plug in ends or any(map(is_needed.__getitem__, children))
            for plug in tree:
                above = self._parents.get(plug)
                if (
                    plug.node
                    and is_free[plug]
                    and is_needed[plug]
                    and not (isinstance(above, Plug) and is_free.get(above))
                ):
                    groups[root, plug.node.graph].append(plug)
        return list(groups.values())
