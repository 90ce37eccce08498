"""One tuning of one workflow, for the command and the editor alike."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence
from typing import Any

from ..workflows.errors import UserError
from ..workflows.graph import Graph, Prompt
from ..workflows.trial import TRIAL_ID, TrialPrompt
from ..workflows.writing import with_edits
from . import outcome
from .bench import Bench, Queue
from .checkpoint import Checkpoint
from .levers import ORIGINAL, Ladder, Menu
from .limits import Limits
from .search import Search


class Tuner:
    """`workflow` is what the user gave, and `prompt` what it queues. Making one runs nothing."""

    def __init__(
        self, workflow: Prompt, prompt: Prompt, node_types: dict[str, Any], limits: Limits,
        without: Collection[str] = (),
    ) -> None:  # fmt: skip
        self.workflow, self.node_types, self.limits = workflow, node_types, limits
        self.trial = TrialPrompt(prompt, node_types)
        menu = Menu(Graph(prompt, node_types), self.trial.running, without)
        self.left_out = self.trial.left_out + [f"Not tried: {reason}" for reason in menu.left_out]
        self.ladders = list(filter(self._can_be_written, menu.ladders))
        if not self.ladders:
            raise UserError(" ".join(["No lever is left to try.", *dict.fromkeys(self.left_out)]))
        self.search: Search | None = None
        self.tuned: Prompt | None = None

    def _can_be_written(self, ladder: Ladder) -> bool:
        try:
            with_edits(self.workflow, ladder[0].edits, self.node_types)
        except UserError as why:
            self.left_out.append(f"Not tried: {ladder[0].lever}: {str(why).rstrip('.')}.")
            return False
        return True

    def subject(self) -> object:
        """All that the runs' figures depend on, but the machine."""
        nodes = self.trial.of([], 0).items()
        inputs = {i: [n["class_type"], n["inputs"] | {TRIAL_ID: None}] for i, n in nodes}
        return inputs, self.limits.max_lpips is None

    async def run(self, queues: Sequence[Queue], checkpoint: Checkpoint, say: Callable[[str], None]) -> dict[str, Any]:
        started, bench = time.monotonic(), Bench(self.trial, queues, self.limits, checkpoint, say)
        self.search = Search(bench, self.ladders, self.limits, say)
        try:
            winner = await self.search.run()
        finally:
            await bench.close()
        if winner != ORIGINAL:
            self.tuned = with_edits(self.workflow, winner.edits, self.node_types)
        cost = {"prompts": bench.prompts, "seconds": time.monotonic() - started}
        return outcome.describe(self.search, winner, self.left_out, bool(self.trial.seeded)) | cost
