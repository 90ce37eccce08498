"""Tells the host's progress bar, and the node's own panel, how far a long measurement has come."""

from __future__ import annotations

from collections.abc import Sequence

import comfy.utils
import server
from comfy_execution.utils import get_executing_context


class Progress:
    def __init__(self, expected_runs: int) -> None:
        self.expected_runs, self.runs = expected_runs, 0
        self.bar = comfy.utils.ProgressBar(100)

    def next_run(self, text: str, tried: Sequence[str] = (), of_the_budget: float = 0.0) -> None:
        """A search ends with its runs or with its time, so the bar shows whichever is further on. It may take more
        runs than expected. The bar then slows down, and is never full before the end."""
        share = min(0.99, max(self.runs / max(self.expected_runs, self.runs + 1), of_the_budget))
        self.bar.update_absolute(round(100 * share))
        instance, context = getattr(server.PromptServer, "instance", None), get_executing_context()
        if instance and instance.client_id and context:
            news = {"text": text, "share": share, "tried": list(tried)}
            place = {"prompt_id": context.prompt_id, "node": context.node_id}
            instance.send_sync("dyno_progress", place | news, instance.client_id)
        self.runs += 1
