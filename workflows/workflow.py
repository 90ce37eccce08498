"""The one model of a workflow: it is read once, its graph is edited any number of times, and it is written once."""

from __future__ import annotations

import graphlib
import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from .editor_edits import with_edits
from .editor_graph import BYPASSED, Document
from .editor_prompt import to_prompt
from .edits import Edit, edited
from .errors import UserError
from .files import Saved, is_editors
from .graph import PROFILER, Graph, Prompt
from .node_inputs import inputs_of

_NO_EDIT = (
    "The workflow cannot be edited ({}). If a sampler is in a group node, convert that to a subgraph. "
    "Otherwise save the workflow again in the editor."
)


@contextmanager
def _damage_as(message: str) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError, StopIteration) as fault:
        raise UserError(message.format(f"{type(fault).__name__}: {fault}")) from None


def _fingerprint(graph: Graph) -> set[str]:
    """Equal for prompts that compute the same, whatever their nodes' ids."""
    sources = {node: graph.live_links(node) for node in graph.upstream(graph.outputs())}
    order = graphlib.TopologicalSorter({node: [link[0] for link in links.values()] for node, links in sources.items()})
    digests: dict[str, str] = {}
    for node in order.static_order():
        links = {name: [digests[source], slot] for name, (source, slot) in sources[node].items()}
        linked = graph.links(node)
        values = {name: value for name, value in graph.prompt[node]["inputs"].items() if name not in linked}
        if graph.kind(node).startswith("Dyno"):  # the editor saves defaults too
            values = {
                i.name: i.options["default"] for i in inputs_of(graph.declared(node)) if "default" in i.options
            } | values
        values.pop("filename_prefix", None)  # it may hold the time
        digests[node] = hashlib.sha256(
            json.dumps([graph.kind(node), links, values], sort_keys=True).encode()
        ).hexdigest()
    return {digests[node] for node in graph.outputs()}


class Workflow:
    """`graph` is what it queues, and `warnings` are what a user should hear about how it was read.

    `exported` is the editor's own prompt for it, which knows other packs' widgets. Unless it is `strict`, a workflow
    is taken even where only its links can be trusted."""

    def __init__(
        self, saved: Saved, node_types: dict[str, Any], exported: Prompt | None = None, strict: bool = True
    ) -> None:
        self.saved, self.node_types = saved, node_types
        self.warnings: list[str] = []
        self.bypassed: dict[str, str] = {}  # each one's type, by its id
        if not is_editors(saved):
            self.graph = self._as_read = Graph(saved, node_types)
            return
        with _damage_as("The workflow is damaged ({}). Save it again."):
            document = Document(saved, node_types)
            self._as_read = Graph(to_prompt(document), node_types)
        self.bypassed = {name: node.type for name, node in document.nodes.items() if node.mode == BYPASSED}
        self.graph = Graph(exported, node_types) if exported else self._as_read
        if strict and not exported:
            if document.doubts:
                raise UserError(document.doubts[0])
            self.warnings = list(dict.fromkeys(document.warnings))

    def require_nodes(self, url: str) -> None:
        if missing := sorted({PROFILER, *map(self.graph.kind, self.graph.prompt)} - self.node_types.keys()):
            pack = "ComfyUI-Dyno" if all(name.startswith("Dyno") for name in missing) else "the pack that has it"
            raise UserError(f"The server at {url} has no node {', '.join(missing)}. Install {pack}, and restart it.")

    def edited(self, edits: Sequence[Edit]) -> Workflow:
        """In the form that it was given."""
        if not edits:
            return self
        with _damage_as(_NO_EDIT):
            is_prompt = not is_editors(self.saved)
            saved = edited(self.graph, edits).prompt if is_prompt else with_edits(self.saved, edits, self.node_types)
        return Workflow(saved, self.node_types, strict=False)

    def written(self, edits: Sequence[Edit]) -> Saved:
        """It is read back, since it must give the prompt that these edits of `graph` give, which was measured."""
        result = self.edited(edits)
        with _damage_as(_NO_EDIT):
            is_same = _fingerprint(result._as_read) == _fingerprint(edited(self._as_read, edits))
        if not is_same:
            raise UserError("It cannot be written into this workflow without changing something else.")
        return result.saved
