"""Where Dyno Speed Up goes: after each model's last patch, with the VAE and the text encoder that belong to it."""

from __future__ import annotations

from typing import Any

from .editor_edits import edited_workflow
from .editor_graph import to_prompt
from .edits import Insert, by_source, edited_prompt, scope
from .errors import UserError
from .graph import Graph, Prompt, Socket

SPEED_UP = "DynoSpeedUp"


def _companions(graph: Graph, models: list[Socket], nodes: set[str], kind: str) -> list[Socket]:
    """Of these nodes' inputs, the largest group with one source that can pass through the same node as the model."""
    needed_by_model = graph.upstream([graph.value(models[0])[0]], live=False)  # they would close a loop
    sockets = [
        socket
        for socket in graph.sockets(nodes - needed_by_model, kind)
        if scope(socket.node) == scope(models[0].node)
        and graph.kind(graph.value(socket)[0]) not in (SPEED_UP, "DynoFastVAE")
    ]
    return max(by_source(graph, sockets), key=len, default=[])


def speed_up_edits(graph: Graph) -> list[Insert]:
    if not (sockets := graph.model_sockets(graph.prompt)):
        raise UserError("No sampler in this workflow has a model. Connect one, or unmute it.")
    bare = [socket for socket in sockets if SPEED_UP not in map(graph.kind, graph.model_chain(socket))]
    running, edits = graph.upstream(graph.outputs()), []
    # A model that no output needs must not take the text encoder, or each encoding would load it.
    for models in sorted(by_source(graph, bare), key=lambda group: not any(s.node in running for s in group)):
        samplers, wired = [socket.node for socket in models], {"model": models}
        if running.intersection(samplers):
            decoders = {node for node in graph.downstream(samplers) if "IMAGE" in graph.gives(node)}
            encoders = {node for node in graph.upstream(samplers) if "CONDITIONING" in graph.gives(node)}
            wired["vae"] = _companions(graph, models, decoders, "VAE")
            wired["clip"] = _companions(graph, models, encoders, "CLIP")
        edits.append(Insert(SPEED_UP, {name: found for name, found in wired.items() if found}))
        graph = Graph(edited_prompt(graph.prompt, edits[-1:], graph.node_types), graph.node_types)
    return edits


def sped_up(workflow: Prompt, node_types: dict[str, Any]) -> Prompt:
    """Of a workflow as the editor saves it. Only its links matter, so it may hold nodes that the server lacks."""
    edits = speed_up_edits(Graph(to_prompt(workflow, node_types, strict=False), node_types))
    if not edits:
        raise UserError("Every sampler's model already passes through Dyno Speed Up.")
    return edited_workflow(workflow, edits, node_types)
