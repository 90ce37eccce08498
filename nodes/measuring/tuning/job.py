"""A tuning that the editor has asked for. It runs in the server, and so outlasts the page."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from typing import Any

from ....tuning import outcome
from ....tuning.checkpoint import Checkpoint
from ....tuning.tuner import Tuner
from ....workflows.errors import UserError, unforeseen, without_secrets
from ....workflows.graph import Prompt
from ...host.own_queue import run_prompt
from . import references


class _OwnQueue:
    def __init__(self, instance: Any) -> None:
        self.instance = instance

    async def run(self, workflow: Prompt) -> dict[str, Any]:
        return await run_prompt(self.instance, workflow)

    async def forget_prompt(self, prompt_id: str) -> None:
        self.instance.prompt_queue.delete_history_item(prompt_id)

    async def forget_references(self, session: str) -> None:
        await asyncio.to_thread(references.forget, session)


class Job:
    def __init__(self, instance: Any, tuner: Tuner, earlier: Job | None) -> None:
        self.id, self.tuner, self.started = uuid.uuid4().hex, tuner, time.monotonic()
        self.doing = "Starting"
        self.end: dict[str, Any] = {"state": "cancelled"}
        self.checkpoint = Checkpoint()
        if earlier and earlier.is_unfinished and earlier.tuner.subject() == tuner.subject():
            self.checkpoint = earlier.checkpoint
        self.task = asyncio.ensure_future(self._run(instance))

    @property
    def is_unfinished(self) -> bool:
        return self.end["state"] != "done" or bool(self.tuner.search and self.tuner.search.out_of_time)

    def _say(self, doing: str) -> None:
        self.doing = doing

    async def _run(self, instance: Any) -> None:
        try:
            found = await self.tuner.run([_OwnQueue(instance)], self.checkpoint, self._say)
            self.end = {"state": "done", "outcome": found, "workflow": self.tuner.tuned}
        except UserError as problem:
            self.end = {"state": "failed", "problem": without_secrets(str(problem))}
        except Exception as fault:
            logging.exception("Dyno could not tune a workflow")
            self.end = {"state": "failed", "problem": without_secrets(unforeseen(fault))}

    def describe(self) -> dict[str, Any]:
        if self.task.done():
            return self.end
        rows = outcome.rows(self.tuner.search) if self.tuner.search else []
        progress = {"doing": self.doing, "runs": len(self.checkpoint.runs), "seconds": time.monotonic() - self.started}
        return {"state": "running", "rows": rows, "min_psnr": self.tuner.limits.min_psnr} | progress
