"""`dyno run --queue`: keeps every server's queue filled, and measures what its clients would see."""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..profiling.summary_stats import percentile
from ..workflows.answers import failure
from ..workflows.errors import UserError
from ..workflows.graph import Prompt
from ..workflows.profiled import repeated
from ..workflows.trial import TRIAL_ID, result_of
from . import likeness
from .client import Client, new_session
from .runner import Sweep, prepare
from .schedule import Server
from .signals import finish_all
from .text import duration, table

MOST_QUEUED = 256
LEAST_PROMPTS, TURNS = 20, 4  # by default. Each place in a queue is filled at least this often


class _Done(NamedTuple):
    server: str
    sent: float
    ended: float
    pictures: int


def _pictures(history: dict[str, Any]) -> int:
    """A preview counts only where nothing is saved."""
    if TRIAL_ID in history["outputs"]:
        return int(result_of(history)["pictures"])
    kinds = [file["type"] for _, file in likeness.output_files(history)]
    return kinds.count("output") or len(kinds)


@dataclass
class _Load:
    """One variant's prompts. That of a server which fails goes to another, and the server gets no more."""

    prompt: Prompt
    servers: list[Server]
    problems: list[str]
    waiting: int
    under_way: int = 0
    requeued: int = 0
    done: list[_Done] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    async def send(self, server: Server) -> _Done | None:
        prompt, sent = repeated(self.prompt, server.node_types), time.perf_counter()
        try:
            if problem := failure(history := await server.client.run(prompt)):
                raise UserError(f"{server.client.url}: {problem}")
        except UserError as fault:
            if server in self.servers:
                self.servers.remove(server)
                self.problems.append(str(fault))
            return None
        return _Done(server.client.url, sent, time.perf_counter(), _pictures(history))

    async def fill_one_place(self, server: Server) -> None:
        while server in self.servers and (self.waiting or self.under_way):
            if not self.waiting:  # another server may yet hand one back
                self.changed.clear()
                await self.changed.wait()
                continue
            self.waiting, self.under_way = self.waiting - 1, self.under_way + 1
            try:
                if done := await self.send(server):
                    self.done.append(done)
                else:
                    self.waiting, self.requeued = self.waiting + 1, self.requeued + 1
            finally:
                self.under_way -= 1
                self.changed.set()

    def figures(self, urls: list[str]) -> dict[str, Any]:
        seconds = max(each.ended for each in self.done) - min(each.sent for each in self.done)
        latencies = [1e3 * (each.ended - each.sent) for each in self.done]
        counts = {url: sum(each.server == url for each in self.done) for url in urls}
        return {
            "prompts": len(self.done),
            "requeued": self.requeued,
            "seconds": seconds,
            "prompts_per_minute": 60 * len(self.done) / seconds,
            "pictures_per_minute": 60 * sum(each.pictures for each in self.done) / seconds,
            "median_latency_ms": percentile(latencies, 0.5),
            "p95_latency_ms": percentile(latencies, 0.95),
            "servers": [{"url": url, "prompts": n, "share": n / len(self.done)} for url, n in counts.items()],
        }


async def measure(sweep: Sweep, queue: int, rows: list[dict[str, Any]]) -> None:
    """Adds a row for each variant, also for one that is cut short."""
    async with new_session() as session:
        servers, variants = await prepare(sweep, [Client(address, session) for address in sweep.servers])
        urls = [server.client.url for server in servers]
        prompts = sweep.repeats or max(LEAST_PROMPTS, TURNS * queue * len(servers))
        for name, prompt in variants:
            load = _Load(prompt, servers, sweep.problems, prompts)
            try:
                await finish_all(load.send(server) for server in servers)  # the warm-up
                await finish_all(load.fill_one_place(server) for _ in range(queue) for server in servers)
            finally:
                rows += [{"variant": name, "queue": queue} | load.figures(urls)] if load.done else []


def as_text(rows: list[dict[str, Any]]) -> str:
    def one(row: dict[str, Any]) -> str:
        again = f", of which {row['requeued']} were sent again" * bool(row["requeued"])
        lines = [
            ("prompts", f"{row['prompts']} in {row['seconds']:.1f} s{again}, {row['queue']} queued on each server"),
            ("a minute", f"{row['prompts_per_minute']:.1f} prompts, {row['pictures_per_minute']:.1f} pictures"),
            ("latency", f"median {duration(row['median_latency_ms'])}, p95 {duration(row['p95_latency_ms'])}"),
            *((each["url"], f"{each['prompts']} prompts, {each['share']:.0%}") for each in row["servers"]),
        ]
        return "\n".join([table([[row["variant"] or "Throughput"]]), table(lines, "  ")])

    return "\n\n".join(map(one, rows))
