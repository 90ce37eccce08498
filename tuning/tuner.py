"""One tuning of one workflow through servers' queues, for the command and the editor alike."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

from ..workflows.answers import was_cancelled
from ..workflows.errors import UserError, without_secrets
from ..workflows.files import Saved
from ..workflows.graph import Prompt
from ..workflows.speed_up import samplers_out_of_reach
from ..workflows.trial import MOST_OUTPUTS, NO_REFERENCE, TRIAL_ID, Trial, problem_of, result_of
from ..workflows.workflow import Workflow
from . import outcome
from .bench import Bench
from .checkpoint import Checkpoint, Files
from .limits import Limits, Run
from .offers import Offers
from .search import Search
from .setting import ORIGINAL, Menu, Setting


class Queue(Protocol):
    async def run(self, prompt: Prompt) -> dict[str, Any]:
        """Gives the prompt's entry in the history. When it is cancelled, so is the prompt."""

    async def files_of(self, prompt: Prompt) -> Files: ...

    async def unload(self) -> None: ...

    async def forget_prompt(self, prompt_id: str) -> None: ...

    async def forget_references(self, session: str) -> None: ...


class TrialServer:
    """Runs settings as trials of the workflow, through one queue."""

    def __init__(self, tuner: Tuner, queue: Queue) -> None:
        self.tuner, self.queue = tuner, queue

    async def run(self, setting: Setting, seed: int, previews: bool) -> Run:
        tuner, offers = self.tuner, self.tuner.offers
        if refusal := await asyncio.to_thread(tuner.refusal, setting):
            return Run(seed, problem=refusal)
        inputs: dict[str, Any] = {"reference": f"{tuner.session}-{seed}", "original": setting == ORIGINAL}
        inputs |= {"previews": previews, "lpips": tuner.limits.max_lpips is not None}
        examined = {} if offers.obstacles else offers.to_examine()
        for kind, links in examined.items():
            inputs |= {f"{kind}.{kind[:-1]}{n}": link for n, link in enumerate(list(links.values())[:MOST_OUTPUTS])}
        history = await self.queue.run(tuner.trial.prompt(offers.edits(setting), seed, **inputs))
        await self.queue.forget_prompt(history["prompt_id"])
        if problem := problem_of(history):
            if was_cancelled(history):
                raise UserError(problem)
            if NO_REFERENCE in problem:  # no fault of this setting's
                raise UserError(f"{NO_REFERENCE} Was it restarted? Tune again, to go on from here.")
            return Run(seed, problem=without_secrets(problem)[:300])
        found = result_of(history)
        for kind, links in examined.items():
            offers.obstacles[kind] = dict(zip(links, found[kind], strict=False))
        ms, sampling_ms = tuner.trial.times(found["ms"])
        return Run(seed, found["psnr"], found["lpips"], found["peak_bytes"], ms, sampling_ms, None, found["previews"])


class Tuner:
    """Making one runs nothing."""

    def __init__(self, workflow: Workflow, limits: Limits, without: Collection[str] = ()) -> None:
        self.workflow, self.limits, self.session = workflow, limits, uuid.uuid4().hex
        self.trial = Trial(workflow.graph)
        self.offers = Offers(workflow.graph, self.trial.running, without)
        if not (menu := self.menu()).ladders and not menu.speed_ups:
            raise UserError(" ".join(["No lever is left to try.", *menu.left_out]))
        self.search: Search | None = None
        self.tuned: Saved | None = None
        self._refusals: dict[Setting, str | None] = {ORIGINAL: None}

    def menu(self) -> Menu:
        menu = self.offers.menu(bool(self.trial.seeds))
        menu.left_out[:0] = [*self.trial.left_out, *samplers_out_of_reach(self.workflow.graph)[:1]]
        return menu

    def refusal(self, setting: Setting) -> str | None:
        """A setting that could not be written is not worth a run."""
        if setting not in self._refusals:
            try:
                self.workflow.written(self.offers.edits(setting))
                self._refusals[setting] = None
            except UserError as why:
                self._refusals[setting] = str(why)
        return self._refusals[setting]

    async def _resume(self, queues: Sequence[Queue], checkpoint: Checkpoint, machine: str) -> str | None:
        prompt = self.trial.prompt()
        inputs = {name: [node["class_type"], node["inputs"] | {TRIAL_ID: None}] for name, node in prompt.items()}
        if checkpoint.open([(inputs, self.limits.max_lpips is None), machine], await queues[0].files_of(prompt)):
            # ComfyUI's cache knows a model by its name, and would go on giving the old one.
            await asyncio.gather(*(queue.unload() for queue in queues), return_exceptions=True)
            return "A model or an input file has changed, so the earlier runs are not used."
        return f"Resuming with {len(checkpoint.runs)} earlier runs." if checkpoint.runs else None

    async def run(
        self, queues: Sequence[Queue], checkpoint: Checkpoint, say: Callable[[str], None], machine: str = ""
    ) -> dict[str, Any]:
        if resumed := await self._resume(queues, checkpoint, machine):
            say(resumed)
        bench = Bench([TrialServer(self, queue) for queue in queues], self.limits, checkpoint, say)
        self.search = Search(bench, self.menu, self.limits, say)
        try:
            winner = await self.search.run()
        finally:
            # A server that does not answer empties its temporary folder when it next starts.
            with contextlib.suppress(asyncio.TimeoutError):
                forgetting = (queue.forget_references(self.session) for queue in queues)
                await asyncio.wait_for(asyncio.gather(*forgetting, return_exceptions=True), 3)
        if winner != ORIGINAL:
            self.tuned = self.workflow.written(self.offers.edits(winner))
        return outcome.describe(self.search, winner)
