"""Where Dyno Speed Up goes: after each model's last patch, with the VAE and the text encoder that belong to it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .edits import Insert, SetValue, Swap, Wake
from .errors import UserError
from .graph import Graph, Socket, is_link
from .node_inputs import inputs_of
from .workflow import Workflow

SPEED_UP, FAST_VAE, SAVE_IMAGE = "DynoSpeedUp", "DynoFastVAE", "DynoSaveImage"


class NothingToDo(UserError):
    pass


def without_lever(graph: Graph, sockets: Iterable[Socket], levers: Iterable[str], kind: str) -> list[Socket]:
    """Those whose value has passed through none of these nodes."""
    served = graph.after(levers, kind)
    return [socket for socket in sockets if graph.value(socket)[0] not in served]


def bare_decoders(graph: Graph, among: Iterable[str]) -> list[Socket]:
    return without_lever(graph, graph.decoder_sockets(among), graph.of_kinds((SPEED_UP, FAST_VAE)), "VAE")


def _bare_models(graph: Graph) -> list[Socket]:
    return without_lever(graph, graph.lever_sockets(graph.prompt), graph.of_kinds([SPEED_UP]), "MODEL")


def samplers_out_of_reach(graph: Graph) -> list[str]:
    """Why, for each node that seems to sample and takes no lever."""
    found = []
    for node in graph.prompt:
        kind, links = graph.takes(node).get("model"), graph.links(node)
        if not graph.declared(node):
            if "sampl" in graph.kind(node).lower() or {"model", "latent_image"} <= links.keys():
                found.append(f"The server lacks node {graph.name(node)}. Install its pack, and restart ComfyUI.")
        elif "model" in links and kind != "MODEL" and ("LATENT" in graph.gives(node) or "Sampler" in graph.kind(node)):
            found.append(
                f"Node {graph.name(node)} samples a {kind}, its pack's own kind of model, which no lever of Dyno's "
                "can take. Load the model with ComfyUI's own loaders or Dyno's, and sample it with a KSampler."
            )
    return found


def require_samplers(graph: Graph) -> None:
    if graph.model_sockets(graph.prompt):
        return
    if reasons := samplers_out_of_reach(graph):
        raise UserError(reasons[0])
    if loose := next(filter(graph.runs_a_model, graph.prompt), None):
        raise UserError(f"Node {graph.name(loose)} gets no model. Connect one, or unmute the node that gives it.")
    if missing := sorted({graph.kind(node) for node in graph.prompt if not graph.declared(node)}):
        raise UserError(f"The server lacks {', '.join(missing)}, and no other node samples. Install their packs.")
    if paid := next((node for node in graph.prompt if graph.declared(node).get("api_node")), None):
        raise UserError(f"Node {graph.name(paid)} runs on a service's machines, and no node samples on this one.")
    raise UserError("The workflow has no sampler, or it is muted or bypassed, so there is nothing to speed up.")


def _woken(workflow: Workflow) -> list[Wake]:
    """A bypassed Speed Up that a sampler's model passes through does what a new one would."""
    sleeping = [node for node, kind in workflow.bypassed.items() if kind == SPEED_UP]
    graph = workflow.edited(list(map(Wake, sleeping))).graph
    bare = [socket for socket in _bare_models(workflow.graph) if socket.input in graph.links(socket.node)]
    passed = graph.before(bare, "MODEL")
    return [Wake(node) for node in sleeping if node in passed]


def _speed_ups(graph: Graph) -> list[Insert]:
    groups, running = graph.by_source(_bare_models(graph)), graph.upstream(graph.outputs())
    givers = [node for node in graph.prompt if {"MODEL", "VAE", "CLIP"} & set(map(str, graph.gives(node)))]
    # Fed by a Speed Up, these could close a loop.
    early = graph.upstream([*givers, *(graph.value(models[0])[0] for models in groups)], live=False)
    bystanders = {
        socket
        for kind in ("MODEL", "VAE", "CLIP")
        for socket in graph.sockets(graph.prompt.keys() - early, kind)
        if graph.gives(socket.node)
    }
    levers, after, before, edits = graph.of_kinds([SPEED_UP]), set[str](), set[str](), []
    fast_vaes, fast_clips = graph.after([*levers, *graph.of_kinds([FAST_VAE])], "VAE"), graph.after(levers, "CLIP")

    def largest(sockets: list[Socket], served: set[str]) -> list[Socket]:
        free = [socket for socket in sockets if socket.node not in early and graph.value(socket)[0] not in served]
        return max(graph.by_source(free), key=len, default=[])

    for models in groups:
        wired = {"model": models}
        # A model that no output needs must not take the text encoder, or each encoding would load it.
        if users := [socket.node for socket in models if socket.node in running]:
            samplers = [node for node in graph.after(users, "MODEL") if graph.runs_a_model(node)]
            later, earlier = graph.downstream(samplers, after), graph.upstream(samplers, known=before)
            after |= later
            before |= earlier
            encoders = [node for node in earlier if "CONDITIONING" in graph.gives(node)]
            wired["vae"] = largest(graph.decoder_sockets(later), fast_vaes)
            wired["clip"] = largest(graph.sockets(encoders, "CLIP"), fast_clips)
        edits.append(Insert(SPEED_UP, {name: found for name, found in wired.items() if found}, {}, bystanders))
    return edits


def _fast_vaes(graph: Graph) -> list[Insert]:
    """For decoders that no Speed Up can serve: those of a second VAE, or in another subgraph."""
    sampled = graph.downstream(socket.node for socket in graph.model_sockets(graph.prompt))
    return [Insert(FAST_VAE, {"vae": group}) for group in graph.by_source(bare_decoders(graph, sampled))]


def _quick_saves(graph: Graph) -> list[Swap]:
    """Not if this ComfyUI's Save Image has gained an input, or another pack has taken its name."""

    def form(node_type: dict[str, Any]) -> list[Any]:
        return [[(each.name, each.kind) for each in inputs_of(node_type)], list(node_type.get("output", ()))]

    ours = form(graph.node_types.get(SAVE_IMAGE, {}))
    stock = [node for node in graph.of_kinds(["SaveImage"]) if graph.is_stock(node)]
    return [Swap(node, SAVE_IMAGE) for node in stock if form(graph.declared(node)) == ours]


def at_quality(workflow: Workflow, quality: str) -> Workflow:
    """Of each Dyno Speed Up in it."""
    graph, sockets = workflow.graph, [Socket(node, "quality") for node in workflow.graph.of_kinds([SPEED_UP])]
    if linked := next((socket for socket in sockets if is_link(graph.value(socket))), None):
        raise UserError(f"Node {graph.name(linked.node)} gets its quality from another node. Set it there.")
    return workflow.edited([SetValue(socket, quality) for socket in sockets if graph.value(socket) != quality])


def sped_up(workflow: Workflow) -> tuple[Workflow, list[str]]:
    """With what to tell the user. Only its links matter, so it may hold nodes that the server lacks."""
    require_samplers(workflow.graph)
    result = workflow.edited(woken := _woken(workflow))
    result = result.edited(_speed_ups(result.graph))
    result = result.edited([*_fast_vaes(result.graph), *_quick_saves(result.graph)])
    notes = samplers_out_of_reach(workflow.graph)[:1]
    if result is workflow:
        raise NothingToDo(" ".join(["Every sampler's model already passes through Dyno Speed Up.", *notes]))
    return result, [*(["A Dyno Speed Up that was bypassed is on again."] if woken else []), *notes]
