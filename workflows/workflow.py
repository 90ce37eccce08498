"""The one model of a workflow: read once, edited as a graph any number of times, and written once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .editor_graph import to_prompt
from .edits import Edit
from .errors import UserError
from .files import Saved, is_editors
from .graph import PROFILER, Graph, Prompt
from .writing import with_edits


class Workflow:
    """`graph` is what it queues, and `warnings` are what a user should hear about how it was read.

    `exported` is the editor's own prompt for it, which knows other packs' widgets. Unless it is `strict`, only its
    links can be trusted."""

    def __init__(
        self, saved: Saved, node_types: dict[str, Any], exported: Prompt | None = None, strict: bool = True
    ) -> None:
        self.saved = saved
        self.warnings: list[str] = []
        prompt = exported or to_prompt(saved, node_types, strict, self.warnings) if is_editors(saved) else saved
        self.graph = Graph(prompt, node_types)

    def require_nodes(self, url: str) -> None:
        if missing := sorted({PROFILER, *map(self.graph.kind, self.graph.prompt)} - self.graph.node_types.keys()):
            pack = "ComfyUI-Dyno" if all(name.startswith("Dyno") for name in missing) else "the pack that has it"
            raise UserError(f"The server at {url} has no node {', '.join(missing)}. Install {pack}, and restart it.")

    def written(self, edits: Sequence[Edit]) -> Saved:
        """With these edits, in the form that it was given. A UserError says why that cannot be done."""
        return with_edits(self.saved, edits, self.graph.node_types)
