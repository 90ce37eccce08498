"""Makes a prompt one that is measured: with a Profiler before each sampler, and marked to run again."""

from __future__ import annotations

import uuid
from typing import Any

from ..profiling.prompt_marker import MARKER
from .graph import PROFILER, Graph, Prompt, Socket, title_of

_AGAIN = "dyno_again"


def with_profilers(prompt: Prompt, node_types: dict[str, Any], kernels: bool = False) -> Prompt:
    """Puts a Profiler before each sampler, or guider of a custom sampler, that has none."""
    graph = Graph(prompt, node_types)
    profiled = graph.after(graph.of_kinds([PROFILER]), "MODEL")
    for name, node in prompt.items():
        gives = graph.gives(name)
        samples = "GUIDER" in gives or ("LATENT" in gives and "MODEL" not in gives and "CONDITIONING" not in gives)
        if samples and (model := graph.links(name).get("model")) and model[0] not in profiled:
            inputs = {"model": model, "label": f"{title_of(node) or node['class_type']} {name}"}
            graph.add(f"dyno_{name}", {"class_type": PROFILER, "inputs": inputs})
            graph.set_input(Socket(name, "model"), [f"dyno_{name}", 0])
    for name in graph.of_kinds([PROFILER]) if kernels else ():
        graph.set_input(Socket(name, "kernels"), True)
    return graph.prompt


def _loading(graph: Graph) -> set[str]:
    """The nodes that give a model, and all that they depend on."""

    def loads(node: str) -> bool:
        gives = map(str, graph.gives(node))
        models = any("MODEL" in kind or kind in ("CLIP", "VAE", "CLIP_VISION", "CONTROL_NET") for kind in gives)
        return models or graph.kind(node).endswith("Loader")

    return graph.upstream(filter(loads, graph.prompt), live=False)


def marked(prompt: Prompt, node_types: dict[str, Any], cold: bool = False) -> Prompt:
    """Marks what must run again, where the server's cache would leave nothing to measure.

    That is a Profiler and what follows it, as after a change of seed. Without one it is all but the loaders."""
    graph, mark = Graph(prompt, node_types), uuid.uuid4().hex
    profilers = set(filter(graph.users, graph.of_kinds([PROFILER])))
    for node in prompt if cold else profilers or prompt.keys() - _loading(graph) or prompt:
        graph.set_input(Socket(node, MARKER), mark)
    return graph.as_sent(prompt)


def repeated(prompt: Prompt, node_types: dict[str, Any], with_encoders: bool = False) -> Prompt:
    """As `marked`, but nothing is measured on the server. `with_encoders` also repeats what a text encoder or a VAE
    does before the samplers."""
    graph, mark = Graph(prompt, node_types), uuid.uuid4().hex
    working = prompt.keys() - _loading(graph)
    again = {socket.node for socket in graph.model_sockets(prompt)} or working or set(prompt)
    for kind in ("CLIP", "VAE") if with_encoders else ():
        again |= {socket.node for socket in graph.sockets(working, kind)}
    for node in again:
        graph.set_input(Socket(node, _AGAIN), mark)
    return graph.as_sent(prompt)
