"""What a prompt's nodes do, as far as their declared types tell: which sample, which run, and what depends on what.

No question here walks the graph more than once, and none recurses along links, since a chain can be thousands long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from .node_inputs import declared_inputs

Prompt = dict[str, Any]  # what the server is sent: nodes by id
Link = list[Any]  # a node's id, and which of its outputs

PROFILER = "DynoProfiler"
WATCHERS = (PROFILER, "DynoCapture", "DynoCalibrate")  # they pass a model on, and write a file for each run
SWITCH = "ComfySwitchNode"
_PRIMITIVES = ("PrimitiveInt", "PrimitiveBoolean")


class Socket(NamedTuple):
    node: str
    input: str


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], str)


def title_of(node: dict[str, Any]) -> str | None:
    return node["_meta"].get("title") if isinstance(node.get("_meta"), dict) else None


def _reached(start: Iterable[str], neighbours: Callable[[str], Iterable[str]], known: Collection[str] = ()) -> set[str]:
    found = set(waiting := [node for node in start if node not in known])
    while waiting:
        new = {node for node in neighbours(waiting.pop()) if node not in found and node not in known}
        found |= new
        waiting += new
    return found


class Graph:
    """It holds a copy of the prompt, which only `set_input` and `add` change."""

    def __init__(self, prompt: Prompt, node_types: dict[str, Any]) -> None:
        self.prompt: Prompt = {}
        self.node_types = node_types
        self._places: dict[str, int] = {}
        self._users: dict[str, dict[Socket, None]] = defaultdict(dict)
        self._takes: dict[str, dict[str, str]] = {}
        self._branches: dict[str, str | None] = {}
        for name, node in prompt.items():
            self.add(name, node)

    def copy(self) -> Graph:
        return Graph(self.prompt, self.node_types)

    def add(self, name: str, node: dict[str, Any]) -> None:
        self.prompt[name] = node | {"inputs": dict(node["inputs"])}
        self._places[name] = len(self._places)
        for input, value in node["inputs"].items():
            if is_link(value):
                self._users[value[0]][Socket(name, input)] = None

    def set_input(self, socket: Socket, value: Any) -> None:
        if is_link(old := self.value(socket)):
            del self._users[old[0]][socket]
        if is_link(value):
            self._users[value[0]][socket] = None
        else:
            self._branches.clear()
        self.prompt[socket.node]["inputs"][socket.input] = value

    def as_sent(self, nodes: Iterable[str]) -> Prompt:
        """The server fails on a node of an old type that has no `_meta`, as it swaps it for the new one."""
        return {node: {"_meta": {}} | self.prompt[node] for node in nodes}

    def kind(self, node: str) -> str:
        return self.prompt[node]["class_type"]

    def name(self, node: str) -> str:
        return f"{node} ({title_of(self.prompt[node]) or self.kind(node)})"

    def declared(self, node: str) -> dict[str, Any]:
        return self.node_types.get(self.kind(node), {})

    def is_stock(self, node: str) -> bool:
        return not str(self.declared(node).get("python_module")).startswith("custom_nodes")

    def gives(self, node: str) -> list[Any]:
        return self.declared(node).get("output", [])

    def takes(self, node: str) -> dict[str, str]:
        """The type of each input."""
        if node not in self._takes:
            inputs = declared_inputs(self.declared(node), self.prompt[node]["inputs"])
            self._takes[node] = {name: input.kind for name, input in inputs.items()}
        return self._takes[node]

    def value(self, socket: Socket) -> Any:
        return self.prompt[socket.node]["inputs"].get(socket.input)

    def links(self, node: str) -> dict[str, Link]:
        inputs = self.prompt[node]["inputs"]
        return {name: value for name, value in inputs.items() if is_link(value) and value[0] in self.prompt}

    def users(self, node: str) -> list[Socket]:
        return list(self._users.get(node, ()))

    def users_of(self, link: Link) -> list[Socket]:
        return [socket for socket in self.users(link[0]) if self.value(socket) == link]

    def of_kinds(self, kinds: Collection[str]) -> list[str]:
        return [node for node in self.prompt if self.kind(node) in kinds]

    def sockets(self, nodes: Iterable[str], kind: str) -> list[Socket]:
        """Their linked inputs of this type, in the prompt's order."""
        return [
            Socket(node, name)
            for node in sorted(nodes, key=self._places.__getitem__)
            for name in self.links(node)
            if self.takes(node).get(name) == kind
        ]

    def by_source(self, sockets: Iterable[Socket]) -> list[list[Socket]]:
        """Groups that one new node can serve."""
        groups = defaultdict(list)
        for socket in sockets:
            groups[tuple(self.value(socket))].append(socket)
        return list(groups.values())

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
        if self.kind(node) == SWITCH and node not in self._branches:
            self._branches[node] = None  # where it is asked again on the way, it hangs on itself
            if origin := self.origin(Socket(node, "switch")):
                self._branches[node] = "on_true" if self.value(origin) else "on_false"
        return self._branches.get(node)

    def _is_live(self, socket: Socket) -> bool:
        """The branch that a switch does not take never runs."""
        return (branch := self._branch(socket.node)) is None or socket.input in (branch, "switch")

    def live_links(self, node: str) -> dict[str, Link]:
        return {name: link for name, link in self.links(node).items() if self._is_live(Socket(node, name))}

    def upstream(self, nodes: Iterable[str], live: bool = True, known: Collection[str] = ()) -> set[str]:
        """With the nodes themselves. It does not go into those that are `known`."""
        links = self.live_links if live else self.links
        return _reached(nodes, lambda node: (link[0] for link in links(node).values()), known)

    def downstream(self, nodes: Iterable[str], known: Collection[str] = ()) -> set[str]:
        return _reached(nodes, lambda node: (user.node for user in self.users(node) if self._is_live(user)), known)

    def _carries(self, socket: Socket, kind: str) -> bool:
        is_switch = self.kind(socket.node) == SWITCH and socket.input != "switch"
        return self._is_live(socket) and (is_switch or self.takes(socket.node).get(socket.input) == kind)

    def after(self, nodes: Iterable[str], kind: str) -> set[str]:
        """These nodes, and all that their output of this type passes through or goes into."""
        return _reached(nodes, lambda node: (user.node for user in self.users(node) if self._carries(user, kind)))

    def before(self, sockets: Iterable[Socket], kind: str) -> set[str]:
        """The loaders and patches that make what these inputs get."""

        def sources(node: str) -> Iterable[str]:
            return (link[0] for name, link in self.links(node).items() if self._carries(Socket(node, name), kind))

        return _reached((self.value(socket)[0] for socket in sockets), sources)

    def outputs(self) -> list[str]:
        return [node for node in self.prompt if self.declared(node).get("output_node")]

    def runs_a_model(self, node: str) -> bool:
        """A sampler, the guider of a custom one, or a pack's node with a sampler inside, such as a detailer."""
        gives, takes = self.gives(node), self.takes(node)
        if "MODEL" not in takes.values() or "MODEL" in gives or self.kind(node).startswith("Dyno"):
            return False
        return "GUIDER" in gives or "sampler_name" in takes or ("LATENT" in gives and "CONDITIONING" not in gives)

    def model_sockets(self, among: Iterable[str]) -> list[Socket]:
        """Where models go in to be sampled: after their last patch."""
        return self.sockets(filter(self.runs_a_model, among), "MODEL")

    def lever_sockets(self, among: Iterable[str]) -> list[Socket]:
        """Those, but before any Profiler: it runs in every prompt, and so does each node after it."""
        found: dict[Socket, None] = {}
        for socket in self.model_sockets(among):
            for _ in self.prompt:
                if self.kind(source := self.value(socket)[0]) not in WATCHERS or "model" not in self.links(source):
                    break
                socket = Socket(source, "model")
            found[socket] = None
        return list(found)

    def decoder_sockets(self, nodes: Iterable[str]) -> list[Socket]:
        return self.sockets((node for node in nodes if "IMAGE" in self.gives(node)), "VAE")
