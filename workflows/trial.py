"""The one trial, for tuning, calibrating and warming: the user's prompt on any seed, with a node of ours in place of
all that saves or costs."""

from __future__ import annotations

import re
import uuid
from collections.abc import Collection, Iterable
from typing import Any

from ..profiling.fairness import SEEDS
from .answers import failure
from .edits import Edit, edited
from .errors import UserError
from .graph import PROFILER, WATCHERS, Graph, Link, Prompt, Socket
from .speed_up import SAVE_IMAGE, require_samplers

TRIAL, TRIAL_ID = "DynoTuneTrial", "dyno_trial"
MOST_OUTPUTS = 100
IDENTICAL_DB = 999.0  # JSON has no infinity
NO_REFERENCE = "The original's outputs are gone from the server's temporary folder."
_COMPARABLE = ("IMAGE", "VIDEO", "AUDIO", "LATENT", "MASK")
_KEY = re.compile(r"api_?key|secret|(auth|access|api)_?token", re.IGNORECASE)


def _skip_pass_throughs(graph: Graph, kept: Collection[str]) -> Graph:
    """ComfyUI's saving nodes hand on what they saved. Another pack's might change it on the way."""
    for node in graph.prompt:
        is_stock_output = graph.declared(node).get("output_node") and graph.is_stock(node)
        if graph.kind(node) not in kept and (graph.kind(node) in (*WATCHERS, SAVE_IMAGE) or is_stock_output):
            for socket in graph.sockets([node], next(iter(graph.gives(node)), ""))[:1]:
                for user in graph.users_of([node, 0]):
                    graph.set_input(user, graph.value(socket))
    return graph


def problem_of(history: dict[str, Any]) -> str | None:
    problem = failure(history)
    return problem and problem.replace(f"Node {TRIAL_ID} ({TRIAL}) failed", "Its outputs cannot be compared")


def result_of(history: dict[str, Any]) -> dict[str, Any]:
    return history["outputs"][TRIAL_ID]["dyno_trial"][0]


class Trial:
    """`running` are the nodes that it runs, and `left_out` says what it does not."""

    def __init__(self, graph: Graph, keeps_profilers: bool = False) -> None:
        require_samplers(graph)
        self._kept = [PROFILER] * keeps_profilers
        self._given, self.graph = graph, (graph := _skip_pass_throughs(graph.copy(), self._kept))
        self._sampled = graph.downstream(socket.node for socket in graph.model_sockets(graph.prompt))
        self._unsafe = {node: why for node in graph.prompt if (why := self._side_effect(node))}
        self._ends = set(graph.outputs())
        self.outputs = self._compared()
        self.running = graph.upstream(link[0] for link in self.outputs)
        wanted = graph.upstream(self._ends)
        self.left_out = [
            f"Node {graph.name(node)} was not run, because {why}. What goes into it was compared."
            for node, why in self._unsafe.items()
            if node in wanted and node not in self._ends
        ]
        self._check(graph.upstream(socket.node for socket in graph.model_sockets(wanted)) | self.running)
        sampling = graph.model_sockets(self.running) + graph.sockets(self.running, "GUIDER")
        self.samplers = {socket.node for socket in sampling}
        # Not every seed: a new one for a node that rewrites the text would run it, and the text encoder, each time.
        noisy = [node for node in self.running if node in self.samplers or "NOISE" in graph.gives(node)]
        self.seeds = [Socket(node, name) for node in noisy for name in SEEDS if name in graph.prompt[node]["inputs"]]

    def _side_effect(self, node: str) -> str | None:
        graph = self.graph
        if graph.declared(node).get("api_node"):
            return "it is a paid API node"
        if any(_KEY.search(name) and value for name, value in graph.prompt[node]["inputs"].items()):
            return "it holds a key, and so calls a service"
        # Any other runs once, and then comes from ComfyUI's cache.
        repeats = node in self._sampled or graph.kind(node) in ("DynoTune", "DynoCompare")
        if graph.declared(node).get("output_node") and repeats and graph.kind(node) != "PreviewAny":
            return "it may save or send something each time"
        return None

    def _compared(self) -> list[Link]:
        """From each output node back to the first pictures, frames, sound or latents that are safe to make.
        A workflow with no such node ends at its samplers' latents."""
        graph, found = self.graph, dict[tuple[Any, ...], Link]()
        if not self._ends & self._sampled:
            latents = [node for node in graph.prompt if node in self._sampled and graph.gives(node)[:1] == ["LATENT"]]
            return [[node, 0] for node in latents if {"model", "guider"} & graph.links(node).keys()]
        after_unsafe = graph.downstream(self._unsafe.keys() & self._sampled)
        seen = set(waiting := graph.outputs())
        for node in waiting:
            for name, link in graph.live_links(node).items():
                if link[0] not in self._sampled:
                    continue
                kinds = (graph.takes(node).get(name), *graph.gives(link[0])[link[1] : link[1] + 1])
                if link[0] not in after_unsafe and any(kind in _COMPARABLE for kind in kinds):
                    found.setdefault(tuple(link), link)
                elif link[0] not in seen:
                    seen.add(link[0])
                    waiting.append(link[0])
        return list(found.values())

    def _check(self, needed: set[str]) -> None:
        for node, why in self._unsafe.items():
            if node in needed:
                raise UserError(
                    f"Dyno would run node {self.graph.name(node)} again and again, and {why}. "
                    "Bypass it, or run it once and put its result in its place, as with Load Image."
                )
        if not 0 < len(self.outputs) <= MOST_OUTPUTS:
            raise UserError(
                f"The workflow saves or previews {len(self.outputs)} results of its samplers. "
                f"Dyno compares 1 to {MOST_OUTPUTS}: connect Save Image or its like, or mute some."
            )

    def prompt(self, edits: Iterable[Edit] = (), seed: int = 0, more: Prompt | None = None, **inputs: Any) -> Prompt:
        """Seed 0 is the workflow's own. `more` are nodes that the edits link to, and `inputs` are our node's."""
        graph = _skip_pass_throughs(edited(self._given, edits), self._kept)
        for name, node in (more or {}).items():
            graph.add(name, node)
        for socket in self.seeds if seed else ():
            own = graph.value(socket)
            graph.set_input(socket, ((own if isinstance(own, int) else 0) + seed) % 2**31)
        # ComfyUI counts an input that no node declares in its cache key, so these run again, as does all after them.
        mark = uuid.uuid4().hex
        for node in self.samplers:
            graph.set_input(Socket(node, TRIAL_ID), mark)
        outputs = {f"outputs.output{n}": link for n, link in enumerate(self.outputs)}
        needed = sorted(graph.upstream((link[0] for link in self.outputs), live=False))
        return graph.as_sent(needed) | {TRIAL_ID: {"class_type": TRIAL, "inputs": outputs | inputs}}

    def unsaved(self) -> Prompt:
        """Its outputs are made, and then dropped."""
        return self.prompt(reference="", original=False, lpips=False, previews=False)

    def times(self, ms_by_node: dict[str, float]) -> tuple[float, float]:
        """Of all that a new seed runs again, and of the samplers alone. Whatever else ran was not in the cache."""
        again = sum(ms for node, ms in ms_by_node.items() if node in self._sampled)
        return again, sum(ms for node, ms in ms_by_node.items() if node in self.samplers)
