"""Runs trials on one server or several. A seed stays on one server, which keeps the original's outputs for it."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from ..workflows.answers import failure
from ..workflows.errors import ServerLost, UserError, without_secrets
from ..workflows.graph import Prompt
from ..workflows.trial import NO_REFERENCE, TRIAL, TRIAL_ID, TrialPrompt
from .checkpoint import Checkpoint
from .levers import ORIGINAL, Setting
from .limits import Limits, Run


class Queue(Protocol):
    async def run(self, workflow: Prompt) -> dict[str, Any]:
        """Gives the prompt's entry in the history. When it is cancelled, so is the prompt."""

    async def forget_prompt(self, prompt_id: str) -> None: ...

    async def forget_references(self, session: str) -> None: ...


@dataclass(frozen=True)
class Request:
    setting: Setting
    seed: int
    previews: bool = False


@dataclass(eq=False)
class _Server:
    queue: Queue
    references: set[int] = field(default_factory=set)
    warm: set[Setting] = field(default_factory=set)
    loaded: Setting | None = None


class Bench:
    def __init__(
        self, trial: TrialPrompt, queues: Sequence[Queue], limits: Limits, checkpoint: Checkpoint,
        warn: Callable[[str], None],
    ) -> None:  # fmt: skip
        self.trial, self.limits, self.checkpoint, self.warn = trial, limits, checkpoint, warn
        self.servers = [_Server(queue) for queue in queues]
        self.session, self.prompts = uuid.uuid4().hex, 0
        self._asked: Counter[str] = Counter()

    @property
    def width(self) -> int:
        return len(self.servers)

    async def _once(self, server: _Server, request: Request) -> Run:
        setting, seed = request.setting, request.seed
        # Levers compile and check themselves in their first run, and other products may load other weights.
        network, weights = setting.only(lambda c: not c.skips), setting.only(lambda c: c.lever == "products")
        is_warm, server.loaded = network in server.warm and server.loaded == weights, None
        options = {"original": setting == ORIGINAL, "lpips": self.limits.max_lpips is not None}
        prompt = self.trial.of(
            setting.edits, seed, reference=f"{self.session}-{seed}", previews=request.previews, **options
        )
        history = await server.queue.run(prompt)
        self.prompts += 1
        await server.queue.forget_prompt(history["prompt_id"])
        if problem := failure(history):
            if any(kind == "execution_interrupted" for kind, _ in history["status"]["messages"]):
                raise UserError(problem)
            if NO_REFERENCE in problem:  # no fault of this setting's
                raise UserError(f"{NO_REFERENCE} Was it restarted? Tune again, to go on from here.")
            problem = problem.replace(f"Node {TRIAL_ID} ({TRIAL}) failed", "Its outputs cannot be compared")
            if setting == ORIGINAL:
                raise UserError(f"The workflow fails with no lever. {problem}")
            return Run(seed, problem=without_secrets(problem)[:300])
        server.warm.add(network)
        server.loaded = weights
        (found,) = history["outputs"][TRIAL_ID]["dyno_trial"]
        run = Run(seed, found["psnr"], found["lpips"], found["peak_bytes"], previews=found["previews"])
        ms, sampling_ms = self.trial.times(found["ms"])
        return replace(run, ms=ms, sampling_ms=sampling_ms) if is_warm else run

    def _is_enough(self, run: Run) -> bool:
        """A warm-up that breaks a limit needs no time."""
        return run.ms is not None or bool(self.limits.unlike(run))

    async def _measure(self, server: _Server, request: Request) -> Run:
        if request.setting != ORIGINAL and request.seed not in server.references:
            await self._once(server, Request(ORIGINAL, request.seed))
        while not self._is_enough(run := await self._once(server, request)):
            pass
        server.references.add(request.seed)
        return run

    async def _work(self, server: _Server, tasks: list[tuple[str, Request]], done: dict[str, Run]) -> None:
        try:
            for key, request in tasks:
                done[key] = await self._measure(server, request)
                self.checkpoint.add(key, done[key])
        except ServerLost as problem:
            self.servers.remove(server)
            if not self.servers:
                raise
            self.warn(f"{problem} The other servers take its runs.")

    async def run(self, requests: Sequence[Request]) -> list[Run]:
        """Each server keeps their order."""
        tasks, done = {}, {}
        for request in requests:
            self._asked[name := f"{request.setting}, seed {request.seed}"] += 1
            tasks[key := f"{name}, run {self._asked[name]}"] = request
            if (earlier := self.checkpoint.runs.get(key)) and self._is_enough(earlier):
                done[key] = earlier
        while left := [task for task in tasks.items() if task[0] not in done]:
            shares = [[task for task in left if task[1].seed % self.width == n] for n in range(self.width)]
            working = [
                asyncio.ensure_future(self._work(*pair, done)) for pair in zip(self.servers, shares, strict=True)
            ]
            try:
                await asyncio.wait(working, return_when=asyncio.FIRST_EXCEPTION)
            finally:  # each server's prompt is cancelled before a fault goes further
                for work in working:
                    work.cancel()
                ends = await asyncio.gather(*working, return_exceptions=True)
            if fault := next((end for end in ends if isinstance(end, Exception)), None):
                raise fault
        return [done[key] for key in tasks]

    async def close(self) -> None:
        """A server that does not answer empties its temporary folder when it next starts."""
        with contextlib.suppress(asyncio.TimeoutError):
            forgetting = (server.queue.forget_references(self.session) for server in self.servers)
            await asyncio.wait_for(asyncio.gather(*forgetting, return_exceptions=True), 3)
