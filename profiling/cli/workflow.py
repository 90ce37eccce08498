"""Workflows: reading one, and making it a prompt that is measured."""

from __future__ import annotations

import copy
import uuid
from pathlib import Path
from typing import Any

from ..prompt_marker import MARKER
from .editor_graph import to_prompt
from .errors import UserError
from .files import read_json

PROFILER = "DynoProfiler"
Workflow = dict[str, Any]


def is_editors(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("nodes"), list)


def read_workflow(path: Path) -> Workflow:
    """One that the editor saved stays as it is, until `as_prompt` has a server's node types to read it by."""
    return checked_workflow(read_json(path), path)


def checked_workflow(content: Any, path: Path | str) -> Workflow:
    if isinstance(content, dict) and isinstance(content.get("prompt"), dict) and "class_type" not in content["prompt"]:
        content = content["prompt"]
    if is_editors(content):
        if not content["nodes"]:
            raise UserError(f"{path} has no nodes. Save the workflow again.")
        return content
    nodes = content.values() if isinstance(content, dict) else ()
    if not nodes or not all(isinstance(n, dict) and isinstance(n.get("inputs", {}), dict) for n in nodes):
        raise UserError(f"{path} is not a ComfyUI workflow. Save one with File > Export or Export (API).")
    for node_id, node in content.items():
        if not isinstance(node.get("class_type"), str):
            raise UserError(
                f"Node {node_id} of {path} has no type: its pack was missing when it was exported. "
                "Install it, and export again."
            )
        # Left by an earlier run, these would have the server skip nodes, or run them again.
        node.setdefault("inputs", {}).pop(MARKER, None)
        node.pop("is_changed", None)
    return content


def as_prompt(workflow: Workflow, node_types: dict[str, Any], url: str) -> Workflow:
    prompt = to_prompt(workflow, node_types) if is_editors(workflow) else workflow
    if missing := sorted(({node["class_type"] for node in prompt.values()} | {PROFILER}) - node_types.keys()):
        pack = "ComfyUI-Dyno" if all(name.startswith("Dyno") for name in missing) else "the pack that has it"
        raise UserError(f"The server at {url} has no node {', '.join(missing)}. Install {pack}, and restart it.")
    return prompt


def title_of(node: dict[str, Any]) -> str | None:
    return node["_meta"].get("title") if isinstance(node.get("_meta"), dict) else None


def _source(node: dict[str, Any], workflow: Workflow) -> str | None:
    link = node["inputs"].get("model")
    return link[0] if isinstance(link, list) and link and link[0] in workflow else None


def _is_profiled(node: dict[str, Any], workflow: Workflow) -> bool:
    for _ in workflow:  # at most this many links, even in a graph with a loop
        if (source := _source(node, workflow)) is None:
            return False
        if (node := workflow[source])["class_type"] == PROFILER:
            return True
    return False


def with_profilers(workflow: Workflow, node_types: dict[str, Any], kernels: bool = False) -> Workflow:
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


def _sources(node: dict[str, Any], workflow: Workflow) -> set[str]:
    links = (value for value in node["inputs"].values() if isinstance(value, list) and value)
    return {link[0] for link in links if isinstance(link[0], str) and link[0] in workflow}


def _loading(workflow: Workflow, node_types: dict[str, Any]) -> set[str]:
    """The nodes that give a model, and all that they depend on."""

    def gives_model(node: dict[str, Any]) -> bool:
        gives = map(str, node_types.get(node["class_type"], {}).get("output", ()))
        return any("MODEL" in kind or kind in ("CLIP", "VAE", "CLIP_VISION", "CONTROL_NET") for kind in gives)

    found = {i for i, node in workflow.items() if gives_model(node) or node["class_type"].endswith("Loader")}
    while more := {source for i in found for source in _sources(workflow[i], workflow)} - found:
        found |= more
    return found


def marked(workflow: Workflow, node_types: dict[str, Any], cold: bool = False) -> Workflow:
    """Marks what must run again, where the server's cache would leave nothing to measure.

    That is a Profiler and what follows it, as after a change of seed. Without one it is all but the loaders."""
    used = {source for node in workflow.values() for source in _sources(node, workflow)}
    profilers = {node_id for node_id in used if workflow[node_id]["class_type"] == PROFILER}
    again = (
        workflow.keys() if cold else profilers or workflow.keys() - _loading(workflow, node_types) or workflow.keys()
    )
    mark = {MARKER: uuid.uuid4().hex}
    return {i: node | {"inputs": node["inputs"] | mark} if i in again else node for i, node in workflow.items()}
