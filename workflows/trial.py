"""The prompt of one trial: the user's own, on any seed, with one node of ours in place of all that saves or costs."""

from __future__ import annotations

import re
import uuid
from typing import Any

from .edits import Edit, edited_prompt
from .errors import UserError
from .graph import Graph, Link, Prompt, Socket
from .rewiring import SEEDS, relinked, reseeded

TRIAL, TRIAL_ID = "DynoTuneTrial", "dyno_trial"
MOST_OUTPUTS = 100
NO_REFERENCE = "The original's outputs are gone from the server's temporary folder."
_COMPARABLE = ("IMAGE", "VIDEO", "AUDIO", "LATENT", "MASK")
_WATCHERS = ("DynoProfiler", "DynoCapture", "DynoCalibrate")  # they pass a model on, and write a file for each run
_KEY = re.compile(r"api_?key|secret|(auth|access|api)_?token", re.IGNORECASE)


def _is_stock(graph: Graph, node: str) -> bool:
    return not str(graph.declared(node).get("python_module")).startswith("custom_nodes")


def _without_pass_throughs(graph: Graph) -> Graph:
    """ComfyUI's saving nodes hand on what they saved. Another pack's might change it on the way."""
    prompt = graph.prompt
    for node in prompt:
        if graph.kind(node) in _WATCHERS or (graph.declared(node).get("output_node") and _is_stock(graph, node)):
            for socket in graph.sockets([node], next(iter(graph.gives(node)), ""))[:1]:
                prompt = relinked(prompt, [node, 0], prompt[node]["inputs"][socket.input])
    return Graph(prompt, graph.node_types)


class TrialPrompt:
    def __init__(self, prompt: Prompt, node_types: dict[str, Any]) -> None:
        self.prompt, self.node_types = prompt, node_types
        self.graph = graph = _without_pass_throughs(Graph(prompt, node_types))
        self._sampled = graph.downstream(socket.node for socket in graph.model_sockets(prompt))
        if not self._sampled:
            raise UserError("The workflow has no sampler with a model, so there is nothing to tune.")
        self._unsafe = {node: why for node in prompt if (why := self._side_effect(node))}
        self._after_unsafe = graph.downstream(self._unsafe.keys() & self._sampled)
        self.outputs = self._compared()
        self.running = graph.upstream(graph.value(socket)[0] for socket in self.outputs)
        self.left_out = [
            f"Node {graph.name(node)} was not run, because {why}. What goes into it was compared."
            for node, why in self._unsafe.items()
            if node in graph.upstream(graph.outputs()) and node not in graph.outputs()
        ]
        self._check()
        self.samplers = [
            socket.node for socket in graph.model_sockets(self.running) + graph.sockets(self.running, "GUIDER")
        ]
        # Not every seed: a new one for a node that rewrites the text would run it, and the text encoder, each time.
        noisy = [node for node in self.running if node in self.samplers or "NOISE" in graph.gives(node)]
        self.seeded = [node for node in noisy if prompt[node]["inputs"].keys() & SEEDS]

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

    def _compared(self) -> list[Socket]:
        """From each output node back to the first pictures, frames, sound or latents that are safe to make."""
        graph, found = self.graph, dict[tuple[Any, ...], Socket]()
        waiting = graph.outputs()
        for node in waiting:
            takes = graph.takes(node)
            for name, link in graph.live_links(node).items():
                if link[0] not in self._sampled:
                    continue
                kinds = (takes.get(name), *graph.gives(link[0])[link[1] : link[1] + 1])
                if link[0] not in self._after_unsafe and any(kind in _COMPARABLE for kind in kinds):
                    found.setdefault(tuple(link), Socket(node, name))
                elif link[0] not in waiting:
                    waiting.append(link[0])
        return list(found.values())

    def _check(self) -> None:
        graph = self.graph
        needed = graph.upstream(s.node for s in graph.model_sockets(graph.upstream(graph.outputs()))) | self.running
        for node, why in self._unsafe.items():
            if node in needed:
                raise UserError(
                    f"Tuning would run node {graph.name(node)} dozens of times, and {why}. "
                    "Bypass it, or run it once and put its result in its place, as with Load Image."
                )
        if not 0 < len(self.outputs) <= MOST_OUTPUTS:
            raise UserError(
                f"The workflow saves or previews {len(self.outputs)} results of its samplers. "
                f"Tuning compares 1 to {MOST_OUTPUTS}: connect Save Image or its like, or mute some."
            )

    def of(self, edits: list[Edit], seed: int, **trial_inputs: Any) -> Prompt:
        """Seed 0 is the workflow's own."""
        prompt = edited_prompt(self.graph.prompt, edits, self.node_types)
        links: list[Link] = [self.graph.value(socket) for socket in self.outputs]
        prompt = {node: prompt[node] for node in Graph(prompt, {}).upstream((link[0] for link in links), live=False)}
        if seed:
            prompt |= reseeded({node: prompt[node] for node in self.seeded}, seed)
        # ComfyUI counts an input that no node declares in its cache key, so these run again, as does all after them.
        mark = uuid.uuid4().hex
        for node in self.samplers:
            prompt[node]["inputs"][TRIAL_ID] = mark
        inputs = {f"outputs.output{n}": link for n, link in enumerate(links)} | trial_inputs
        return dict(sorted(prompt.items())) | {TRIAL_ID: {"class_type": TRIAL, "inputs": inputs}}

    def times(self, ms_by_node: dict[str, float]) -> tuple[float, float]:
        """Of all that a new seed runs again, and of the samplers alone. Whatever else ran was not in the cache."""
        again = sum(ms for node, ms in ms_by_node.items() if node in self._sampled)
        return again, sum(ms for node, ms in ms_by_node.items() if node in self.samplers)
