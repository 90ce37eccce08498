"""Makes a prompt one that is measured: with a Profiler before each sampler, and marked to run again."""

from __future__ import annotations

import copy
import uuid
from typing import Any

from ..profiling.prompt_marker import MARKER
from .graph import PROFILER, Prompt, title_of


def _source(node: dict[str, Any], workflow: Prompt) -> str | None:
    link = node["inputs"].get("model")
    return link[0] if isinstance(link, list) and link and link[0] in workflow else None


def _is_profiled(node: dict[str, Any], workflow: Prompt) -> bool:
    for _ in workflow:  # at most this many links, even in a graph with a loop
        if (source := _source(node, workflow)) is None:
            return False
        if (node := workflow[source])["class_type"] == PROFILER:
            return True
    return False


def with_profilers(workflow: Prompt, node_types: dict[str, Any], kernels: bool = False) -> Prompt:
    """Puts a Profiler before each sampler, or guider of a custom sampler, that has none."""
    workflow = copy.deepcopy(workflow)
    for node_id, node in list(workflow.items()):
        gives = node_types.get(node["class_type"], {}).get("output", [])
        samples = "GUIDER" in gives or ("LATENT" in gives and "MODEL" not in gives and "CONDITIONING" not in gives)
        if samples and _source(node, workflow) and not _is_profiled(node, workflow):
            inputs = {"model": node["inputs"]["model"], "label": f"{title_of(node) or node['class_type']} {node_id}"}
            workflow[f"dyno_{node_id}"] = {"class_type": PROFILER, "inputs": inputs}
            node["inputs"]["model"] = [f"dyno_{node_id}", 0]
    for node in workflow.values():
        if kernels and node["class_type"] == PROFILER:
            node["inputs"]["kernels"] = True
    return workflow


def _sources(node: dict[str, Any], workflow: Prompt) -> set[str]:
    links = (value for value in node["inputs"].values() if isinstance(value, list) and value)
    return {link[0] for link in links if isinstance(link[0], str) and link[0] in workflow}


def _loading(workflow: Prompt, node_types: dict[str, Any]) -> set[str]:
    """The nodes that give a model, and all that they depend on."""

    def gives_model(node: dict[str, Any]) -> bool:
        gives = map(str, node_types.get(node["class_type"], {}).get("output", ()))
        return any("MODEL" in kind or kind in ("CLIP", "VAE", "CLIP_VISION", "CONTROL_NET") for kind in gives)

    found = {i for i, node in workflow.items() if gives_model(node) or node["class_type"].endswith("Loader")}
    while more := {source for i in found for source in _sources(workflow[i], workflow)} - found:
        found |= more
    return found


def marked(workflow: Prompt, node_types: dict[str, Any], cold: bool = False) -> Prompt:
    """Marks what must run again, where the server's cache would leave nothing to measure.

    That is a Profiler and what follows it, as after a change of seed. Without one it is all but the loaders."""
    used = {source for node in workflow.values() for source in _sources(node, workflow)}
    profilers = {node_id for node_id in used if workflow[node_id]["class_type"] == PROFILER}
    again = (
        workflow.keys() if cold else profilers or workflow.keys() - _loading(workflow, node_types) or workflow.keys()
    )
    mark = {MARKER: uuid.uuid4().hex}
    return {i: node | {"inputs": node["inputs"] | mark} if i in again else node for i, node in workflow.items()}
