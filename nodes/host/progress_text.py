"""A line of text on whichever node is running."""

from __future__ import annotations

import server
from comfy_execution.utils import get_executing_context


def show_progress(text: str) -> None:
    instance, context = getattr(server.PromptServer, "instance", None), get_executing_context()
    if instance and context:
        instance.send_progress_text(text, context.node_id, instance.client_id)
