"""API-format workflows: reading one, changing its inputs, and giving it Profilers."""

from __future__ import annotations

import copy
import itertools
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .errors import UserError
from .files import read_json

PROFILER = "DynoProfiler"
Workflow = dict[str, dict[str, Any]]


class Setting(NamedTuple):
    node: str
    input: str
    value: Any

    def __str__(self) -> str:
        return f"{self.node}.{self.input}={self.value}"


def read_workflow(path: Path) -> Workflow:
    content = read_json(path)
    if isinstance(content, dict) and isinstance(content.get("prompt"), dict) and "class_type" not in content["prompt"]:
        content = content["prompt"]
    if isinstance(content, dict) and isinstance(content.get("nodes"), list):
        raise UserError(f"{path} was saved for ComfyUI's editor. Open it there, and choose File > Export (API).")
    nodes = content.values() if isinstance(content, dict) else ()
    if not nodes or not all(isinstance(n, dict) and isinstance(n.get("inputs", {}), dict) for n in nodes):
        raise UserError(f"{path} is not a ComfyUI workflow. Save one with File > Export (API).")
    for node_id, node in content.items():
        if not isinstance(node.get("class_type"), str):
            raise UserError(
                f"Node {node_id} of {path} has no type: its pack was missing when it was exported. "
                "Install it, and export again."
            )
        node.setdefault("inputs", {})
        node.pop("is_changed", None)  # left by an earlier run, it would have the server skip nodes
    return content


def _title(node: dict[str, Any]) -> str | None:
    return node["_meta"].get("title") if isinstance(node.get("_meta"), dict) else None


def _declared(node: dict[str, Any], node_types: dict[str, Any]) -> dict[str, Any]:
    inputs = node_types.get(node["class_type"], {}).get("input", {})
    return inputs.get("required", {}) | inputs.get("optional", {})


def parse_setting(text: str, workflow: Workflow, node_types: dict[str, Any]) -> Setting:
    """NODE is an id, a title or a type. Titles and inputs can both hold dots, so every split is tried."""
    target, equals, value = text.partition("=")
    splits = [(target[:at], target[at + 1 :]) for at, character in enumerate(target) if character == "."]
    if not equals or not splits:
        raise UserError(f"--set {text} is not NODE.INPUT=VALUE. For example: --set KSampler.steps=8")
    for name, input in splits:
        ids = [name] if name in workflow else [i for i, n in workflow.items() if name in (_title(n), n["class_type"])]
        if len(ids) > 1:
            raise UserError(f"--set {text}: nodes {', '.join(ids)} are all called {name}. Use one of those ids.")
        if ids:
            declared = _declared(workflow[ids[0]], node_types)
            if input not in (known := declared.keys() | workflow[ids[0]]["inputs"].keys()):
                raise UserError(f"--set {text}: {name} has no input {input}. It has {', '.join(sorted(known))}.")
            return Setting(ids[0], input, value if declared.get(input, [None])[0] == "STRING" else _typed(value))
    nodes = ", ".join(f"{node_id} ({node['class_type']})" for node_id, node in workflow.items())
    raise UserError(f"--set {text}: the workflow has no node {splits[0][0]}. It has {nodes}.")


def _typed(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text


def sweep(workflow: Workflow, settings: Sequence[Setting]) -> Iterator[tuple[str, Workflow]]:
    """A variant for each combination of the inputs that were given several values, named after those."""
    choices: dict[tuple[str, str], list[Setting]] = {}
    for setting in settings:
        choices.setdefault(setting[:2], []).append(setting)
    for combination in itertools.product(*choices.values()):
        variant = copy.deepcopy(workflow)
        for setting in combination:
            variant[setting.node]["inputs"][setting.input] = setting.value
        yield ", ".join(str(setting) for setting in combination if len(choices[setting[:2]]) > 1), variant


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
            inputs = {"model": node["inputs"]["model"], "label": f"{_title(node) or node['class_type']} {node_id}"}
            workflow[f"dyno_{node_id}"] = {"class_type": PROFILER, "inputs": inputs}
            node["inputs"]["model"] = [f"dyno_{node_id}", 0]
    for node in workflow.values():
        if kernels and node["class_type"] == PROFILER:
            node["inputs"]["kernels"] = True
    return workflow
