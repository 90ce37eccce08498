"""Makes edits in a workflow as the editor saves it. All else stays as it was: layout, notes, groups, subgraphs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from . import editor_widgets as widgets
from .editor_graph import INPUTS, Document, Graph, Link, Node, read_link, subgraphs_of
from .editor_layout import Layout, size_of
from .editor_wires import Plug, Wires, link_of
from .edits import Edit, Insert, SetValue, Swap, Wake, output_for
from .files import Saved
from .node_inputs import inputs_of

_ORIGIN = ("cnr_id", "ver")


def _highest(values: Iterable[Any]) -> int:
    return max((int(value) for value in values if str(value).isdecimal()), default=0)


class _Editor:
    """It reads a copy once, and keeps that reading in step with each edit."""

    def __init__(self, saved: Saved, node_types: dict[str, Any]) -> None:
        self.root, self.node_types = json.loads(json.dumps(saved)), node_types
        self.document = Document(self.root, node_types)
        self.wires = Wires(self.document)
        self.graphs = [self.root, *subgraphs_of(self.root)]
        self.layouts = {id(graph): Layout(graph) for graph in self.graphs}
        self.added: dict[str, Saved] = {}
        self.removed: set[tuple[int, Any]] = set()  # links, each with its saved graph
        self.done: set[tuple[int, str, str]] = set()  # a subgraph that is used twice is edited once
        self.saved_links = {
            (id(graph), read_link(link)[0]): link for graph in self.graphs for link in graph.get("links") or () if link
        }
        states = [graph.get("state") or {} for graph in self.graphs]
        # The editor numbers nodes and links across all subgraphs.
        self.last_node = _highest(
            [self.root.get("last_node_id"), *(state.get("lastNodeId") for state in states)]
            + [node["id"] for graph in self.graphs for node in graph["nodes"]]
        )
        self.last_link = _highest(
            [self.root.get("last_link_id"), *(state.get("lastLinkId") for state in states)]
            + [number for _, number in self.saved_links]
        )

    def _set(self, node: Node, name: str, value: Any) -> bool:
        """Wherever the editor takes it from: a primitive, a subgraph's own widget, or the node. False if nowhere."""
        source, link = node, node.link(name)
        while link and (source := source.graph.nodes.get(link.origin, source)).wire and link.origin != INPUTS:
            source = source.wire
            link = source.link(next(iter(source.sockets), ""))
        if link and link.origin == INPUTS and (host := source.graph.host):
            if self._set(host, source.graph.saved["inputs"][link.origin_slot]["name"], value):
                return True
        elif link and source.type == "PrimitiveNode":
            source.saved[widgets.LISTED][0] = value
            if named := source.saved.get(widgets.NAMED):
                named[next(iter(named))] = value
        if node.inner is None:
            widgets.write(node.declared or {}, node.saved, name, value)
            return True
        listed, named = node.saved.get(widgets.LISTED) or [], node.saved.get(widgets.NAMED)
        places = [n for n, shown in enumerate(node.promoted_names()[: len(listed)]) if shown == name]
        places = [place for place in places if listed[place] is not None]
        for place in places:
            listed[place] = value
        if isinstance(named, dict) and named.get(name) is not None:
            named[name] = value
            return True
        return bool(places) and named is None

    def _listing(self, graph: Graph, link: Link) -> list[Any]:
        """Where a link's origin names it."""
        if link.origin == INPUTS:
            holder, key = graph.saved["inputs"][link.origin_slot], "linkIds"
        else:
            origin = self.added.get(link.origin) or graph.nodes[link.origin].saved
            holder, key = origin["outputs"][link.origin_slot], "links"
        holder[key] = holder.get(key) or []
        return holder[key]

    def _link(self, graph: Graph, link: Link, kind: str) -> int:
        self.last_link = number = self.last_link + 1
        ends = [int(end) if re.fullmatch(r"-?[0-9]+", end) else end for end in (link.origin, link.target)]
        saved = {"id": number, "origin_id": ends[0], "origin_slot": link.origin_slot}
        saved |= {"target_id": ends[1], "target_slot": link.target_slot, "type": kind}
        links = graph.saved["links"] = graph.saved.get("links") or []
        links.append(saved if "state" in graph.saved or graph.host else list(saved.values()))
        self.saved_links[id(graph.saved), number], graph.links[number] = links[-1], link
        self._listing(graph, link).append(number)
        return number

    def _divert(self, new: Saved, name: str, plugs: list[Plug]) -> None:
        """The first one's link now ends at the new node, and so keeps its reroutes."""
        first, source = plugs[0].node, link_of(plugs[0])
        assert first and source
        graph, slot = first.graph, [socket["name"] for socket in new["inputs"]].index(name)
        output = output_for(self.node_types[new["type"]], name)
        kind, source = new["outputs"][output]["type"], source._replace(target=str(new["id"]), target_slot=slot)
        if first.link(plugs[0].name) == link_of(plugs[0]):
            saved = self.saved_links[id(graph.saved), kept := first.sockets[plugs[0].name]["link"]]
            keys = (3, 4) if isinstance(saved, list) else ("target_id", "target_slot")
            saved[keys[0]], saved[keys[1]], graph.links[kept] = new["id"], slot, source
        else:
            kept = self._link(graph, source, kind)
        new["inputs"][slot]["link"] = kept
        self.wires.add_foreign(graph, source)
        for plug in plugs:
            assert plug.node
            socket = plug.node.sockets[plug.name]
            if (old := plug.node.link(plug.name)) and socket["link"] != kept:
                self.removed.add((id(graph.saved), socket["link"]))
                listing = self._listing(graph, old)
                listing[:] = [number for number in listing if number != socket["link"]]
            target = str(plug.node.saved["id"]), plug.node.saved["inputs"].index(socket)
            socket["link"] = self._link(graph, Link(str(new["id"]), output, *target), kind)
            plug.node.broadcasts.pop(plug.name, None)
            self.wires.update(plug)

    def _add_node(self, edit: Insert, near: Node) -> Saved:
        node_type, graph = self.node_types[edit.kind], near.graph.saved
        self.last_node += 1
        names, size = node_type.get("output_name") or node_type["output"], size_of(edit.kind)
        new: Saved = {"id": self.last_node, "type": edit.kind, "pos": self.layouts[id(graph)].take(size, near.saved)}
        new |= {
            "size": list(size),
            "flags": {},
            "order": 0,
            "mode": 0,
            "properties": {"Node name for S&R": edit.kind},
        }
        if (graph.get("extra") or {}).get("ue_links"):  # or Anything Everywhere would feed its empty inputs
            new["properties"]["rejects_ue_links"] = True
        new["inputs"] = [
            {"name": i.name, "type": i.kind, "link": None} for i in inputs_of(node_type) if not widgets.has_widget(i)
        ]
        new["outputs"] = [{"name": n, "type": t, "links": []} for n, t in zip(names, node_type["output"], strict=True)]
        new[widgets.LISTED] = widgets.Widgets(node_type, dict(edit.values)).listed
        graph["nodes"].append(new)
        self.added[str(new["id"])] = new
        return new

    def _cuts(self, edit: Insert, name: str) -> list[list[Plug]]:
        node_type = self.node_types[edit.kind]
        wanted = [Plug(self.document.nodes[socket.node], socket.input) for socket in edit.sockets[name]]
        return self.wires.cuts(wanted, edit.bystanders, node_type["output"][output_for(node_type, name)])

    def _is_new(self, edit: Insert, plugs: list[Plug]) -> bool:
        keys = {(id(plug.node.saved), plug.name, edit.kind) for plug in plugs if plug.node} - self.done
        self.done |= keys
        return bool(keys)

    def _insert(self, edit: Insert) -> None:
        """The other inputs go through the first new node that is in their graph, if there is one."""
        main, *others = edit.sockets
        for plugs in self._cuts(edit, main):
            if not self._is_new(edit, plugs) or not (near := plugs[0].node):
                continue
            self._divert(new := self._add_node(edit, near), main, plugs)
            for name in list(others):
                here = (
                    group for group in self._cuts(edit, name) if group[0].node and group[0].node.graph is near.graph
                )
                if (group := max(here, key=len, default=None)) and self._is_new(edit, group):
                    self._divert(new, name, group)
                    others.remove(name)

    def apply(self, edit: Edit) -> None:
        match edit:
            case SetValue(socket, value):
                self._set(self.document.nodes[socket.node], socket.input, value)
            case Wake(node):
                self.document.nodes[node].saved["mode"] = 0
            case Swap(node, kind):
                saved = self.document.nodes[node].saved
                saved["type"] = kind
                # These name the pack that the node came from, and a manager would look for the new one there.
                saved["properties"] = {k: v for k, v in (saved.get("properties") or {}).items() if k not in _ORIGIN}
            case Insert():
                self._insert(edit)

    def finished(self) -> Saved:
        for graph in self.graphs:
            if gone := {number for owner, number in self.removed if owner == id(graph)}:
                graph["links"] = [link for link in graph["links"] if link and read_link(link)[0] not in gone]
                extra = graph.get("extra") or {}
                for reroute in graph.get("reroutes") or extra.get("reroutes") or ():
                    reroute["linkIds"] = [number for number in reroute.get("linkIds") or () if number not in gone]
                if extensions := extra.get("linkExtensions"):
                    extensions[:] = [extension for extension in extensions if extension["id"] not in gone]
            if state := graph.get("state"):
                state |= {"lastNodeId": self.last_node, "lastLinkId": self.last_link}
        if "last_node_id" in self.root:
            self.root |= {"last_node_id": self.last_node, "last_link_id": self.last_link}
        return self.root


def with_edits(saved: Saved, edits: Iterable[Edit], node_types: dict[str, Any]) -> Saved:
    editor = _Editor(saved, node_types)
    for edit in edits:
        editor.apply(edit)
    return editor.finished()
