"""`dyno tune`: searches for a workflow's quickest settings on one server or several, and writes what it found."""

from __future__ import annotations

import asyncio
import json
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..tuning.checkpoint import Checkpoint
from ..tuning.limits import Limits
from ..tuning.tuner import Tuner
from ..workflows.errors import UserError
from ..workflows.graph import Prompt
from ..workflows.trial import TRIAL
from . import destinations, html, text
from .address import Address
from .client import Client, new_session
from .destinations import Destination


@dataclass
class Job:
    path: Path
    workflow: Prompt
    servers: Sequence[Address]
    limits: Limits
    without: Collection[str]
    files: dict[str, Destination]

    @property
    def progress_file(self) -> Path | None:
        """Beside the first of the results that is a plain file."""
        file = next((file.path for file in self.files.values() if file.path and not file.is_stream), None)
        return file and file.with_name(f"{file.stem}.progress")


def check_files(path: Path, out: str | None, page: str | None) -> dict[str, Destination]:
    named = Path("workflow") if str(path) == "-" else path
    usual = named.with_name(f"{named.stem}.tuned.json")
    files = destinations.check({"out": out or str(usual)}, path)
    beside = usual if files["out"].is_stream else files["out"].path or usual
    return destinations.check({"out": out or str(usual), "html": page or str(beside.with_suffix(".html"))}, path)


def _table(rows: list[dict[str, Any]]) -> str:
    lines = [("", "time", "speed-up", "worst PSNR", "LPIPS" * any(r["lpips"] is not None for r in rows), "seeds", "")]
    for row in rows:
        psnr = "identical" if row["identical"] else "" if row["psnr"] is None else f"{row['psnr']:.1f} dB"
        speed = (text.duration(row["ms"]), f"{row['speedup']:.2f}x") if row["ms"] else ("", "")
        lpips = "" if row["lpips"] is None else f"{row['lpips']:.4f}"
        lines.append(
            (f"{'*' if row['winner'] else ' '} {row['label']}", *speed, psnr, lpips, row["seeds"], row["problem"] or "")
        )
    return text.table(lines)


async def _servers(clients: list[Client]) -> tuple[list[Client], dict[str, Any], str]:
    """Those that answer and have the first one's kind of GPU, with its nodes and that kind."""

    async def ask(client: Client) -> tuple[dict[str, Any], str] | UserError:
        try:
            if TRIAL not in (node_types := await client.node_types()):
                raise UserError(f"The server at {client.url} cannot tune. Install or update ComfyUI-Dyno there.")
            return node_types, await client.gpu()
        except UserError as problem:
            return problem

    answers = dict(zip(clients, await asyncio.gather(*map(ask, clients)), strict=True))
    ready = {client: answer for client, answer in answers.items() if not isinstance(answer, UserError)}
    if not ready:
        raise UserError("\n".join(map(str, answers.values())))
    node_types, gpu = next(iter(ready.values()))
    for client, answer in answers.items():
        if isinstance(answer, UserError):
            text.warn(str(answer))
        elif answer[1] != gpu:
            text.warn(f"{client.url} takes no runs: what is quickest on its {answer[1]} says little about a {gpu}.")
    return [client for client, answer in ready.items() if answer[1] == gpu], node_types, gpu


def _write(job: Job, tuner: Tuner, outcome: dict[str, Any]) -> None:
    taken = any(file.path is None for file in job.files.values())
    said = sys.stderr if taken else sys.stdout
    lines = [
        outcome["conclusion"],
        *outcome["left_out"],
        f"Tuning took {outcome['prompts']} runs and {outcome['seconds']:.0f} s.",
    ]
    print(
        "", _table(outcome["rows"]), outcome["caveat"], "", *map(text.printable, lines), sep="\n", file=said, flush=True
    )
    contents = {"html": html.tuning_page(outcome | {"name": job.path.name})}
    if tuner.tuned is not None:
        contents = {"out": json.dumps(tuner.tuned, indent=2) + "\n"} | contents
    for option, content in contents.items():
        job.files[option].write(content)
        if path := job.files[option].path:
            print(text.printable(f"Wrote {path}"), file=said)
    if tuner.tuned is None and (old := job.files["out"].path) and old.is_file():
        text.warn(f"{old} is from an earlier tuning, and was left as it is.")


async def run(job: Job) -> None:
    started = time.monotonic()

    def say(doing: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - started), 60)
        print(text.printable(f"{minutes}:{seconds:02} {doing}"), file=sys.stderr, flush=True)

    async with new_session() as session:
        clients, node_types, gpu = await _servers([Client(address, session) for address in dict.fromkeys(job.servers)])
        try:
            prompt = clients[0].opened(job.workflow, node_types).graph.prompt
            tuner = Tuner(job.workflow, prompt, node_types, job.limits, job.without)
        except UserError as problem:
            raise UserError(f"{job.path}: {problem}") from None
        checkpoint = Checkpoint(job.progress_file, [tuner.subject(), gpu])
        if checkpoint.runs:
            say(f"Resuming with {len(checkpoint.runs)} runs from {checkpoint.path}. Delete it to start afresh.")
        try:
            outcome = await tuner.run(clients, checkpoint, say)
        except (asyncio.CancelledError, UserError):
            for client in (client for client in clients if client.may_be_running):
                text.warn(f"{client.url} did not answer, so our prompt may still be running there.")
            if checkpoint.runs and checkpoint.path:
                say(f"The same command goes on from the {len(checkpoint.runs)} runs in {checkpoint.path}.")
            raise
    _write(job, tuner, outcome)
    if checkpoint.path and tuner.search and tuner.search.out_of_time:
        say(f"With a larger --budget, the same command goes on from the runs in {checkpoint.path}.")
    elif checkpoint.path:
        checkpoint.path.unlink(missing_ok=True)
