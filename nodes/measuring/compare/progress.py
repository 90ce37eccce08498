"""Tells the host's progress bar, and the node's own panel, how far a long measurement has come."""

from __future__ import annotations

from collections.abc import Sequence

import comfy.utils
import server
from comfy_execution.utils import get_executing_context


class Progress:
    def __init__(self, expected_runs: int) -> None:
        self.expected_runs, self.runs = expected_runs, 0
        self.bar = comfy.utils.ProgressBar(expected_runs)

    def next_run(self, text: str, tried: Sequence[str] = ()) -> None:
        """A search may take more runs than expected. The bar then slows down, and is never full before the end."""
        total = max(self.expected_runs, self.runs + 1)
        self.bar.update_absolute(self.runs, total)
        instance, context = getattr(server.PromptServer, "instance", None), get_executing_context()
        if instance and instance.client_id and context:
            news = {"text": text, "share": self.runs / total, "tried": list(tried)}
            place = {"prompt_id": context.prompt_id, "node": context.node_id}
            instance.send_sync("dyno_progress", place | news, instance.client_id)
        self.runs += 1
