"""The tuned workflow, in the form that it was given."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from functools import cache
from typing import Any

from .editor_edits import edited_workflow
from .editor_graph import to_prompt
from .edits import Edit, edited_prompt
from .errors import UserError
from .files import is_editors
from .graph import Graph, Prompt


def _fingerprint(graph: Graph) -> set[str]:
    """Equal for prompts that compute the same, whatever their nodes' ids."""

    @cache
    def digest(node: str) -> str:
        links = {name: [digest(source), slot] for name, (source, slot) in graph.live_links(node).items()}
        values = {name: value for name, value in graph.prompt[node]["inputs"].items() if name not in graph.links(node)}
        if graph.kind(node).startswith("Dyno"):  # the editor saves defaults too
            optional = graph.declared(node).get("input", {}).get("optional", {})
            values = {name: spec[1]["default"] for name, spec in optional.items() if "default" in spec[1]} | values
        values.pop("filename_prefix", None)  # it may hold the time
        return hashlib.sha256(json.dumps([graph.kind(node), links, values], sort_keys=True).encode()).hexdigest()

    return set(map(digest, graph.outputs()))


def with_edits(workflow: Prompt, edits: Sequence[Edit], node_types: dict[str, Any]) -> Prompt:
    """An editor's workflow is read back, since it must give the prompt that was measured."""
    if not is_editors(workflow):
        return edited_prompt(workflow, edits, node_types)
    edited = edited_workflow(workflow, edits, node_types)
    measured = edited_prompt(to_prompt(workflow, node_types, strict=False), edits, node_types)
    written = to_prompt(edited, node_types, strict=False)
    if _fingerprint(Graph(written, node_types)) != _fingerprint(Graph(measured, node_types)):
        raise UserError("it cannot be written into this workflow without changing something else")
    return edited
