"""Runs a workflow's variants on one server or several, and gathers the runs into one report."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..report import Report, Run, new_report, without_repeated_nodes
from .client import Client, ServerLost, failure, new_session
from .errors import UserError
from .workflow import Workflow, parse_setting, sweep, with_profilers


@dataclass
class Job:
    """Fills as it goes, so that what has finished is kept whatever happens next."""

    workflow: Workflow
    servers: Sequence[str]
    settings: Sequence[str] = ()
    repeats: int | None = None  # None: one run, and no warm-up
    kernels: bool = False
    runs: list[Run] = field(default_factory=list)
    machines: dict[str, dict[str, Any]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def report(self) -> Report:
        runs = sorted(self.runs, key=lambda run: run["started_at"])
        status = "failed" if self.problems else "success"
        return new_report(next(iter(self.machines.values()), {}), runs, status, machines=self.machines)


def _show(text: str, step: int, total: int) -> None:
    if sys.stderr.isatty():
        print(f"\r{text}: step {step} of {total}\033[K", end="\n" * (step == total), file=sys.stderr, flush=True)
    elif step == total:
        print(f"{text}: {total} steps", file=sys.stderr, flush=True)


async def _run_variant(job: Job, client: Client, name: str, workflow: Workflow, node_types: dict[str, Any]) -> None:
    last = job.repeats or 1
    for number in range(0 if job.repeats else 1, last + 1):
        # Only the last run is captured, since a capture can slow down what follows it.
        prompt = with_profilers(workflow, node_types, job.kernels and number == last)
        text = ", ".join(filter(None, (name, f"run {number} of {last}" if number else "warm-up")))
        history = await client.run(prompt, lambda step, total, text=text: _show(text, step, total))  # type: ignore[misc]
        reports = await client.reports(history)
        for report in reports:
            job.machines[client.url] = report["environment"]
        runs = sorted((run for report in reports for run in report["runs"]), key=lambda run: run["started_at"])
        for run in without_repeated_nodes(runs) if number else ():
            job.runs.append(run | {"label": ", ".join(filter(None, (run["label"], name))), "machine": client.url})
        if problem := failure(history):
            raise UserError(problem)
        if not runs:
            raise UserError(
                "Nothing was sampled, so there is nothing to profile. "
                "The workflow needs a sampler that leads to an output node."
            )


async def run(job: Job) -> None:
    async with new_session() as session:
        clients: dict[Client, dict[str, Any]] = {}
        for client in (Client(url, session) for url in dict.fromkeys(job.servers)):
            try:
                clients[client] = await client.node_types(job.workflow)
            except UserError as problem:
                job.problems.append(str(problem))
        if not clients:
            return
        settings = [parse_setting(text, job.workflow, next(iter(clients.values()))) for text in job.settings]
        waiting = deque(sweep(job.workflow, settings))

        async def work(client: Client) -> None:
            while waiting:
                name, variant = waiting.popleft()
                try:
                    await _run_variant(job, client, name, variant, clients[client])
                except ServerLost as problem:
                    job.problems.append(str(problem))
                    waiting.appendleft((name, variant))  # for another server
                    del clients[client]
                    return
                except UserError as problem:
                    job.problems.append(f"{name}: {problem}" if name else str(problem))

        while waiting and clients:
            await asyncio.gather(*map(work, list(clients)))
