"""A line of text on whichever node is running."""

from __future__ import annotations

import server
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context


def _has_a_panel(node_id: str) -> bool:
    graph = get_progress_state().dynprompt
    return graph.has_node(node_id) and graph.get_node(node_id)["class_type"].startswith("Dyno")


def show_progress(text: str) -> None:
    """Not on Dyno's own nodes: the frontend leaves the text there, over their results."""
    instance, context = getattr(server.PromptServer, "instance", None), get_executing_context()
    if instance and context and not _has_a_panel(context.node_id):
        instance.send_progress_text(text, context.node_id, instance.client_id)
