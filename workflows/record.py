"""What a report keeps of each node's inputs: enough to tell that two runs were unlike, and nothing that is private."""

from __future__ import annotations

import hashlib
import json
import re
from typing import Any

from ..profiling.fairness import SEEDS
from .graph import PROFILER, Graph, Link, is_link
from .node_inputs import DYNAMIC_COMBO, declared_inputs

SECRET = re.compile(r"api_?key|password|secret|(auth|access|api)_?token|(^|[_.])(key|token)$", re.IGNORECASE)
_MARKS = "dyno_"  # inputs that make a node run again


def _digest(value: Any) -> str:
    """So short that thousands of texts share it, and none can be found from it."""
    return "text #" + hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:4]


def _source(graph: Graph, link: Link) -> Link:
    """Behind any Profilers, which change nothing."""
    for _ in graph.prompt:
        if link[0] not in graph.prompt or graph.kind(link[0]) != PROFILER or "model" not in graph.links(link[0]):
            break
        link = graph.links(link[0])["model"]
    return link


def recorded_inputs(graph: Graph, node: str) -> dict[str, Any]:
    """By each widget's label: a number, a switch or a choice as it is, a link as the prompt has it, and typed text as a
    digest."""
    values, found = graph.prompt[node]["inputs"], {}
    declared, feeds = declared_inputs(graph.declared(node), values), {user.input for user in graph.users(node)}
    for name, value in values.items():
        # A file's prefix may hold the time.
        if name.startswith(_MARKS) or name == "filename_prefix" or any(map(SECRET.search, (name, *feeds))):
            continue
        input = declared.get(name)
        label = str(input and input.options.get("display_name") or name)
        if feeds and feeds <= set(SEEDS) and name == "value":  # a primitive
            label = SEEDS[0]
        is_choice = input and input.kind in ("COMBO", DYNAMIC_COMBO) and value in input.choices
        is_plain = value is None or isinstance(value, int | float) or (is_choice and isinstance(value, str))
        found[name if label in found else label] = (
            _source(graph, value) if is_link(value) else value if is_plain else _digest(value)
        )
    return found
