"""Makes edits in a workflow as the editor saves it. All else stays as it was: layout, notes, groups, subgraphs."""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from . import editor_widgets as widgets
from .editor_graph import INPUTS, Link, Node, read_graph, read_link, subgraphs_of
from .edits import Edit, Insert, SetValue, output_for
from .errors import UserError
from .graph import Prompt, Socket
from .node_inputs import inputs_of

Saved = dict[str, Any]  # a node, a socket, a subgraph or the root
_SIZE, _GAP = (340, 240), 50  # room for a lever with its status lines, and for its title bar


def _pair(value: Any) -> tuple[float, float]:
    """An older editor saved [x, y] as {"0": x, "1": y}."""
    x, y = [*value.values()][:2] if isinstance(value, dict) else (value or (0, 0))[:2]
    return x, y


def _free_place(graph: Saved, near: Saved) -> list[float]:
    boxes = [(*_pair(node.get("pos")), *_pair(node.get("size"))) for node in graph["nodes"]]
    (x, y), (width, height) = _pair(near.get("pos")), _SIZE
    x -= width + _GAP

    def is_free(left: float, top: float) -> bool:
        return all(
            left + width + _GAP <= a or a + w + _GAP <= left or top + height + _GAP <= b or b + h + _GAP <= top
            for a, b, w, h in boxes
        )

    steps = sorted(itertools.product(range(-20, 21), repeat=2), key=lambda step: step[0] ** 2 + step[1] ** 2)
    places = ([x + 2 * _GAP * across, y + 2 * _GAP * down] for across, down in steps)
    return next((place for place in places if is_free(*place)), [x, min(box[1] for box in boxes) - height - _GAP])


def _highest(values: Iterable[Any]) -> int:
    return max((int(value) for value in values if str(value).isdecimal()), default=0)


class _Editor:
    def __init__(self, workflow: Prompt, node_types: dict[str, Any]) -> None:
        self.root, self.node_types = copy.deepcopy(workflow), node_types
        self.graphs = [self.root, *subgraphs_of(self.root)]
        states = [graph.get("state") or {} for graph in self.graphs]
        # The editor numbers nodes and links across all subgraphs.
        self.last_node = _highest(
            [self.root.get("last_node_id"), *(state.get("lastNodeId") for state in states)]
            + [node["id"] for graph in self.graphs for node in graph["nodes"]]
        )
        self.last_link = _highest(
            [self.root.get("last_link_id"), *(state.get("lastLinkId") for state in states)]
            + [read_link(link)[0] for graph in self.graphs for link in graph.get("links") or () if link]
        )
        self.done: set[tuple[int, str, str]] = set()  # a subgraph that is used twice is edited once

    def _nodes(self) -> dict[str, Node]:
        return {node.id: node for node in read_graph(self.root, self.node_types).active()}

    def _set_widget(self, node: Node, name: str, value: Any) -> None:
        saved = node.saved.get("widgets_values") or []
        if isinstance(saved, dict):
            saved[name] = value
            return
        # Inputs that are newer than the workflow are at the end, and have their defaults.
        named = [value for _, value in widgets.named_values(node.declared or {}, saved)[0].values()]
        saved, mark = [*saved, *named[len(saved) :]], object()
        for place in range(len(saved)):
            before, after = saved[:place], saved[place + 1 :]
            if widgets.named_values(node.declared or {}, [*before, mark, *after])[0].get(name, [0, 0])[1] is mark:
                node.saved["widgets_values"] = [*before, value, *after]
                return
        raise UserError(f"Node {node.id} does not keep its {name} where Dyno can set it. Set it to {value} yourself.")

    def _set(self, node: Node, name: str, value: Any) -> bool:
        """Wherever the editor takes it from: a primitive, a subgraph's own widget, or the node. False if nowhere."""
        source, link = node, node.graph.links.get(node.sockets.get(name, {}).get("link"))
        while link and (source := node.graph.nodes.get(link.origin, node)).type == "Reroute":
            link = node.graph.links.get(next(iter(source.sockets.values())).get("link"))
        if link and link.origin == INPUTS and (host := node.graph.host):
            if self._set(host, node.graph.saved["inputs"][link.origin_slot]["name"], value):
                return True
        elif link and source.type == "PrimitiveNode":
            source.saved["widgets_values"][0] = value
        if node.inner is None:
            self._set_widget(node, name, value)
            return True
        saved = node.saved.get("widgets_values") or []
        for place, (promoted, old) in enumerate(zip(node.promoted_names(), saved, strict=False)):
            if promoted == name and old is not None:
                saved[place] = value
                return True
        return False

    def set_value(self, edit: SetValue) -> None:
        self._set(self._nodes()[edit.socket.node], edit.socket.input, edit.value)

    def _lists_of_links(self, graph: Saved, link: Link) -> list[tuple[Saved, str]]:
        """Where the link's origin names it, then where reroutes do."""
        if link.origin == INPUTS:
            origin = graph["inputs"][link.origin_slot], "linkIds"
        else:
            node = next(node for node in graph["nodes"] if str(node["id"]) == link.origin)
            origin = node["outputs"][link.origin_slot], "links"
        reroutes = graph.get("reroutes") or (graph.get("extra") or {}).get("reroutes") or ()
        return [origin, *((reroute, "linkIds") for reroute in reroutes)]

    def _unlink(self, graph: Saved, number: Any, link: Link) -> None:
        graph["links"] = [saved for saved in graph["links"] if saved and read_link(saved)[0] != number]
        for holder, key in self._lists_of_links(graph, link):
            holder[key] = [other for other in holder.get(key) or () if other != number]
        if extensions := (graph.get("extra") or {}).get("linkExtensions"):
            extensions[:] = [extension for extension in extensions if extension["id"] != number]

    def _divert(self, new: Saved, name: str, users: list[tuple[Node, str]]) -> None:
        """The first user's link now ends at the new node, and so keeps its reroutes."""
        graph, slot = users[0][0].graph.saved, [socket["name"] for socket in new["inputs"]].index(name)
        output = output_for(self.node_types[new["type"]], name)
        new["inputs"][slot]["link"] = kept = users[0][0].sockets[users[0][1]]["link"]
        saved = next(saved for saved in graph["links"] if saved and read_link(saved)[0] == kept)
        is_list = isinstance(saved, list)
        saved[3 if is_list else "target_id"], saved[4 if is_list else "target_slot"] = new["id"], slot
        for node, input in users:
            socket = node.sockets[input]
            if socket["link"] != kept:
                self._unlink(graph, socket["link"], node.graph.links[socket["link"]])
            socket["link"] = self.last_link = self.last_link + 1
            link = {"id": self.last_link, "origin_id": new["id"], "origin_slot": output, "target_id": node.saved["id"]}
            link |= {"target_slot": list(node.sockets).index(input), "type": new["outputs"][output]["type"]}
            graph["links"].append(list(link.values()) if is_list else link)
            new["outputs"][output]["links"].append(self.last_link)

    def _add_node(self, edit: Insert, near: Node) -> Saved:
        node_type, graph = self.node_types[edit.kind], near.graph.saved
        self.last_node += 1
        values = widgets.named_values(node_type, edit.values)[0]
        names = node_type.get("output_name") or node_type["output"]
        new = {"id": self.last_node, "type": edit.kind, "pos": _free_place(graph, near.saved), "size": [_SIZE[0], 80]}
        new |= {"flags": {}, "order": 0, "mode": 0, "properties": {"Node name for S&R": edit.kind}}
        new["inputs"] = [
            {"name": i.name, "type": i.kind, "link": None} for i in inputs_of(node_type) if not widgets.has_widget(i)
        ]
        new["outputs"] = [{"name": n, "type": t, "links": []} for n, t in zip(names, node_type["output"], strict=True)]
        new["widgets_values"] = [value for _, value in values.values()]
        graph["nodes"].append(new)
        return new

    def insert(self, edit: Insert) -> None:
        nodes = self._nodes()

        def by_origin(sockets: list[Socket]) -> list[list[tuple[Node, str]]]:
            """One value may come by two ways, which differ once the user wakes a bypassed LoRA on one of them."""
            groups = defaultdict(list)
            for node, input in ((nodes[socket.node], socket.input) for socket in sockets):
                if (key := (id(node.saved), input, edit.kind)) not in self.done:
                    self.done.add(key)
                    groups[node.graph.links[node.sockets[input]["link"]][:2]].append((node, input))
            return list(groups.values())

        (main, sockets), *others = edit.sockets.items()
        for users in by_origin(sockets):
            new = self._add_node(edit, users[0][0])
            self._divert(new, main, users)
            for name, more in others:
                for group in by_origin(more)[:1]:
                    self._divert(new, name, group)

    def finished(self) -> Prompt:
        if "last_node_id" in self.root:
            self.root |= {"last_node_id": self.last_node, "last_link_id": self.last_link}
        for state in filter(None, (graph.get("state") for graph in self.graphs)):
            state |= {"lastNodeId": self.last_node, "lastLinkId": self.last_link}
        return self.root


def edited_workflow(workflow: Prompt, edits: Iterable[Edit], node_types: dict[str, Any]) -> Prompt:
    try:
        editor = _Editor(workflow, node_types)
        for edit in edits:
            editor.set_value(edit) if isinstance(edit, SetValue) else editor.insert(edit)
        return editor.finished()
    except (LookupError, TypeError, ValueError, AttributeError, StopIteration) as fault:
        raise UserError(
            f"The workflow cannot be edited ({type(fault).__name__}: {fault}). If a sampler is in a group node, "
            "convert that to a subgraph. Otherwise save the workflow again in the editor."
        ) from None
