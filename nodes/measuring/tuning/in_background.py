"""A tuning that the editor has asked for. It runs in the server, and so outlasts the page."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from typing import Any

from ....tuning import outcome
from ....tuning.checkpoint import Checkpoint, Files
from ....tuning.tuner import Tuner
from ....workflows.errors import UserError, unforeseen, without_secrets
from ....workflows.graph import Graph, Prompt
from ...host import own_queue
from . import files, references


class _OwnQueue:
    def __init__(self, instance: Any, node_types: dict[str, Any]) -> None:
        self.instance, self.node_types = instance, node_types

    async def run(self, prompt: Prompt) -> dict[str, Any]:
        return await own_queue.run_prompt(self.instance, prompt)

    async def files_of(self, prompt: Prompt) -> Files:
        return await asyncio.to_thread(files.files_of, Graph(prompt, self.node_types))

    async def unload(self) -> None:
        await own_queue.empty_cache(self.instance)

    async def forget_prompt(self, prompt_id: str) -> None:
        self.instance.prompt_queue.delete_history_item(prompt_id)

    async def forget_references(self, session: str) -> None:
        await asyncio.to_thread(references.forget, session)


class BackgroundTuning:
    def __init__(self, instance: Any, tuner: Tuner, earlier: BackgroundTuning | None) -> None:
        self.id, self.tuner, self.started = uuid.uuid4().hex, tuner, time.monotonic()
        self.doing = "Starting"
        self.end: dict[str, Any] = {"state": "cancelled"}
        self.checkpoint: Checkpoint = earlier.checkpoint if earlier and earlier.is_unfinished else Checkpoint()
        self.task = asyncio.ensure_future(self._run(instance))

    @property
    def is_unfinished(self) -> bool:
        return self.end["state"] != "done" or self.end["outcome"]["budget_ran_out"]

    def _say(self, doing: str) -> None:
        self.doing = doing

    async def _run(self, instance: Any) -> None:
        try:
            queue = _OwnQueue(instance, self.tuner.workflow.node_types)
            found = await self.tuner.run([queue], self.checkpoint, self._say)
            self.end = {"state": "done", "outcome": found, "workflow": self.tuner.tuned}
        except UserError as problem:
            self.end = {"state": "failed", "problem": without_secrets(str(problem))}
        except Exception as fault:
            logging.exception("Dyno could not tune a workflow")
            self.end = {"state": "failed", "problem": without_secrets(unforeseen(fault))}

    def describe(self) -> dict[str, Any]:
        if self.task.done():
            return self.end
        search = self.tuner.search
        rows, runs = (outcome.rows(search), search.bench.runs) if search else ([], 0)
        progress = {"doing": self.doing, "runs": runs, "seconds": time.monotonic() - self.started}
        limits = {"min_psnr": self.tuner.limits.min_psnr, "budget_s": self.tuner.limits.budget_s}
        return {"state": "running", "rows": rows} | limits | progress
