"""What a prompt's nodes do, as far as their declared types tell: which sample, which run, and what depends on what."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .node_inputs import declared_inputs

Prompt = dict[str, Any]  # what the server is sent: nodes by id
Link = list[Any]  # a node's id, and which of its outputs
PROFILER = "DynoProfiler"
SWITCH = "ComfySwitchNode"
_PRIMITIVES = ("PrimitiveInt", "PrimitiveBoolean")


class Socket(NamedTuple):
    node: str
    input: str


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def title_of(node: dict[str, Any]) -> str | None:
    return node["_meta"].get("title") if isinstance(node.get("_meta"), dict) else None


def _reached(start: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found = set(waiting := list(start))
    while waiting:
        new = set(neighbours(waiting.pop())) - found
        found |= new
        waiting += new
    return found


@dataclass(frozen=True)
class Graph:
    prompt: Prompt
    node_types: dict[str, Any]

    def kind(self, node: str) -> str:
        return self.prompt[node]["class_type"]

    def name(self, node: str) -> str:
        return f"{node} ({title_of(self.prompt[node]) or self.kind(node)})"

    def declared(self, node: str) -> dict[str, Any]:
        return self.node_types.get(self.kind(node), {})

    def gives(self, node: str) -> list[Any]:
        return self.declared(node).get("output", [])

    def takes(self, node: str) -> dict[str, str]:
        """The type of each input."""
        inputs = declared_inputs(self.declared(node), self.prompt[node]["inputs"])
        return {name: input.kind for name, input in inputs.items()}

    def value(self, socket: Socket) -> Any:
        return self.prompt[socket.node]["inputs"].get(socket.input)

    def links(self, node: str) -> dict[str, Link]:
        inputs = self.prompt[node]["inputs"]
        return {name: value for name, value in inputs.items() if is_link(value) and value[0] in self.prompt}

    def sockets(self, nodes: Iterable[str], kind: str) -> list[Socket]:
        """Their linked inputs of this type, in the prompt's order."""
        wanted = set(nodes)
        return [
            Socket(node, name)
            for node in self.prompt
            if node in wanted
            for name in self.links(node)
            if self.takes(node).get(name) == kind
        ]

    def origin(self, socket: Socket) -> Socket | None:
        """Where this input's value is typed in, behind any primitives and switches. None if a node computes it."""
        for _ in self.prompt:  # at most this many links, even in a graph with a loop
            if (link := self.links(socket.node).get(socket.input)) is None:
                return socket
            if self.kind(link[0]) in _PRIMITIVES:
                socket = Socket(link[0], "value")
            elif branch := self._branch(link[0]):
                socket = Socket(link[0], branch)
            else:
                break
        return None

    def _branch(self, node: str) -> str | None:
        if self.kind(node) != SWITCH or (origin := self.origin(Socket(node, "switch"))) is None:
            return None
        return "on_true" if self.value(origin) else "on_false"

    def live_links(self, node: str) -> dict[str, Link]:
        """Without the branch that a switch does not take, which never runs."""
        branch = self._branch(node)
        return {name: link for name, link in self.links(node).items() if not branch or name in (branch, "switch")}

    def upstream(self, nodes: Iterable[str], live: bool = True) -> set[str]:
        """With the nodes themselves."""
        links = self.live_links if live else self.links
        return _reached(nodes, lambda node: (link[0] for link in links(node).values()))

    def downstream(self, nodes: Iterable[str]) -> set[str]:
        """With the nodes themselves."""
        users = defaultdict(list)
        for node in self.prompt:
            for link in self.live_links(node).values():
                users[link[0]].append(node)
        return _reached(nodes, users.__getitem__)

    def outputs(self) -> list[str]:
        return [node for node in self.prompt if self.declared(node).get("output_node")]

    def _runs_its_model(self, node: str) -> bool:
        """A sampler, the guider of a custom one, or a pack's node with a sampler inside, such as a detailer."""
        gives, takes = self.gives(node), self.takes(node)
        if "MODEL" not in takes.values() or "MODEL" in gives or self.kind(node).startswith("Dyno"):
            return False
        return "GUIDER" in gives or "sampler_name" in takes or ("LATENT" in gives and "CONDITIONING" not in gives)

    def model_sockets(self, among: Iterable[str]) -> list[Socket]:
        """Where models go in to be sampled: after their last patch."""
        return self.sockets(filter(self._runs_its_model, among), "MODEL")

    def model_chain(self, socket: Socket) -> set[str]:
        """The loaders and patches that make this input's model."""

        def models(node: str) -> Iterable[str]:
            takes, links = self.takes(node), self.live_links(node)
            passes_on = self.kind(node) == SWITCH
            return (link[0] for name, link in links.items() if takes.get(name) == "MODEL" or passes_on)

        return _reached([self.value(socket)[0]], models)
