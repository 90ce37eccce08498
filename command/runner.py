"""Runs a workflow's variants on one server or several, and gathers the runs into one report."""

from __future__ import annotations

import asyncio
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ..profiling.report import Report, Run, new_report, without_repeated_nodes
from ..workflows.answers import failure
from ..workflows.errors import ServerLost, UserError, unforeseen
from ..workflows.files import Saved
from ..workflows.graph import Graph, Prompt, title_of
from ..workflows.profiled import marked, with_profilers
from ..workflows.trial import Trial
from . import likeness
from .address import Address
from .client import Client, new_session, report_files
from .schedule import Schedule, Server, Variant
from .settings import parse_setting, variants_of
from .text import printable, warn

_RESULTS = ("comparison", "layer_bench")
_IDLE_SECONDS = 0.1


@dataclass
class Sweep:
    """Fills as it goes, so that what has finished is kept whatever happens next."""

    workflow: Saved
    servers: Sequence[Address]
    settings: Sequence[str] = ()
    repeats: int | None = None  # None: one run, and no warm-up
    kernels: bool = False
    cold: bool = False
    sketch_outputs: bool = False  # a sweep does so anyway
    saves: bool = True
    runs: list[Run] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    machines: dict[str, dict[str, Any]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    variants: list[str] = field(default_factory=list)
    fetched: set[tuple[str, str]] = field(default_factory=set)  # a cached node names the same file again

    @property
    def last(self) -> int:
        return self.repeats or 1

    def report(self) -> Report:
        runs = sorted(self.runs, key=lambda run: run["started_at"])
        status = "failed" if self.problems else "success"
        more = {"machines": self.machines} | ({"results": self.results} if self.results else {})
        return new_report(next(iter(self.machines.values()), {}), runs, status, **more)


def _show(text: str, step: int, total: int) -> None:
    if sys.stderr.isatty():
        print(f"\r{text}: step {step} of {total}\033[K", end="\n" * (step == total), file=sys.stderr, flush=True)
    elif step == total:
        print(f"{text}: {total} steps", file=sys.stderr, flush=True)


async def _queue(sweep: Sweep, server: Server, variant: Variant, number: int) -> dict[str, Any]:
    """Run 0 is the warm-up."""
    # Only the last run is captured, since a capture can slow down what follows it.
    prompt = with_profilers(variant.workflow, server.node_types, sweep.kernels and number == sweep.last)
    text = printable(", ".join(filter(None, (variant.name, f"run {number} of {sweep.last}" if number else "warm-up"))))
    if sweep.cold and number:
        await server.client.unload()
    return await server.client.run(marked(prompt, server.node_types, sweep.cold), lambda *at: _show(text, *at))


async def _sketches(client: Client, history: dict[str, Any]) -> list[dict[str, Any]]:
    sketches = []
    for node, file in likeness.output_files(history):
        try:
            sketch = await asyncio.to_thread(likeness.describe, file["filename"], await client.download(file))
        except Exception as fault:  # each decoder has faults of its own, and none may cost the timings
            warn(f"{file['filename']} could not be read, so its likeness cannot be judged: {fault}")
            return []
        sketches.append({"node": node} | sketch)
    return sketches


def _origin(node_id: str, variant: Variant) -> dict[str, str]:
    node = variant.workflow.get(node_id, {"class_type": "Node"})  # not there if another node made it
    label = ", ".join(filter(None, (f"{title_of(node) or node['class_type']} {node_id}", variant.name)))
    return {"label": label, "node": node_id, "variant": variant.name}


async def _measure(sweep: Sweep, server: Server, variant: Variant, number: int) -> None:
    client, history = server.client, await _queue(sweep, server, variant, number)
    problem = failure(history)
    try:
        files = [(node, file, await client.report(file)) for node, file in report_files(history)]
        if not problem and not any(report["runs"] for *_, report in files):
            files.append(("", {"filename": history["prompt_id"]}, await client.unsampled_report(history)))
    except UserError:
        if not problem:
            raise
        files = []
    runs: list[Run] = []
    for node, file, report in files:
        sweep.machines[client.url] = report["environment"]
        if (client.url, file["filename"]) not in sweep.fetched:
            sweep.fetched.add((client.url, file["filename"]))
            runs += report["runs"]
            sweep.results += [_origin(node, variant) | {key: report[key]} for key in _RESULTS if key in report]
    runs = without_repeated_nodes(sorted(runs, key=lambda run: run["started_at"]))
    for run in runs:
        run["label"] = ", ".join(filter(None, (run["label"], variant.name)))
        run |= {"machine": client.url, "variant": variant.name, "cold": sweep.cold}
    sweep.runs += runs
    if problem:
        raise UserError(problem)
    if (sweep.sketch_outputs or len(sweep.variants) > 1) and runs and number == sweep.last:
        runs[-1]["outputs"] = await _sketches(client, history)


async def _warm_up(sweep: Sweep, server: Server, variant: Variant) -> None:
    """Given up once other servers have taken every run."""
    warming = asyncio.ensure_future(_queue(sweep, server, variant, 0))
    try:
        while not warming.done() and variant.waiting:
            await asyncio.wait([warming], timeout=_IDLE_SECONDS)
        if warming.done() and (problem := failure(warming.result())):
            raise UserError(problem)
    finally:
        warming.cancel()
        await asyncio.gather(warming, return_exceptions=True)


async def _work_on(sweep: Sweep, server: Server, variant: Variant) -> None:
    try:
        if sweep.repeats:
            await _warm_up(sweep, server, variant)
    except UserError as problem:
        if isinstance(problem, ServerLost) or variant.working == {server}:
            raise
        variant.failed_on.add(server)  # it may lack a model that the others have
        return warn(f"{server.client.url} takes no runs{variant.name and ' of '}{variant.name}: {problem}")
    while variant.waiting:
        number = variant.waiting.popleft()
        try:
            await _measure(sweep, server, variant, number)
        except ServerLost:
            variant.waiting.appendleft(number)  # for another server
            raise


async def _work(sweep: Sweep, schedule: Schedule, server: Server) -> None:
    while server in schedule.servers and schedule.is_busy:
        if (variant := schedule.take(server)) is None:
            await asyncio.sleep(_IDLE_SECONDS)
            continue
        try:
            await _work_on(sweep, server, variant)
        except ServerLost as problem:
            sweep.problems.append(str(problem))
            schedule.servers.remove(server)
        except Exception as fault:
            said = str(fault) if isinstance(fault, UserError) else unforeseen(fault)
            sweep.problems.append(f"{variant.name}: {said}" if variant.name else said)
            variant.waiting.clear()
        finally:
            variant.working.discard(server)


async def _connect(sweep: Sweep, client: Client) -> tuple[Server, Prompt] | None:
    try:
        node_types = await client.node_types()
        return Server(client, node_types, await client.gpu()), client.opened(sweep.workflow, node_types).graph.prompt
    except UserError as problem:
        sweep.problems.append(str(problem))
        return None


async def prepare(sweep: Sweep, clients: Sequence[Client]) -> tuple[list[Server], list[tuple[str, Prompt]]]:
    """The servers that answer, and each variant with its name."""
    if not (reached := list(filter(None, await asyncio.gather(*(_connect(sweep, client) for client in clients))))):
        return [], []
    first, workflow = reached[0]
    settings = [parse_setting(text, workflow, first.node_types) for text in sweep.settings]
    variants = list(variants_of(workflow, settings))
    if not sweep.saves:
        variants = [
            (name, Trial(Graph(each, first.node_types), keeps_profilers=True).unsaved()) for name, each in variants
        ]
    sweep.variants = [name for name, _ in variants]
    return [server for server, _ in reached], variants


async def run(sweep: Sweep) -> None:
    async with new_session() as session:
        servers, variants = await prepare(sweep, clients := [Client(address, session) for address in sweep.servers])
        schedule = Schedule([Variant(*variant, deque(range(1, sweep.last + 1))) for variant in variants], list(servers))
        try:
            # With return_exceptions, a stop waits until each server's prompt has been cancelled.
            await asyncio.gather(*(_work(sweep, schedule, server) for server in servers), return_exceptions=True)
        except asyncio.CancelledError:
            sweep.problems += [
                f"{client.url} did not answer, so our prompt may still be running there."
                for client in clients
                if client.may_be_running
            ]
            raise
