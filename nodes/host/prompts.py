"""Which prompt is running."""

from __future__ import annotations

from comfy_execution.utils import get_executing_context


def current_prompt() -> str | None:
    """Its id, or None outside a server."""
    context = get_executing_context()
    return context.prompt_id if context else None
