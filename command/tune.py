"""`dyno tune`: searches for a workflow's quickest settings on one server or several, and writes what it found."""

from __future__ import annotations

import argparse
import asyncio
import itertools
import json
import sys
import time
from pathlib import Path
from typing import Any

from ..profiling.report import to_json
from ..tuning.checkpoint import Checkpoint, may_hold_progress
from ..tuning.levers import LEVERS
from ..tuning.limits import Limits
from ..tuning.outcome import UNFINISHED
from ..tuning.tuner import Tuner
from ..workflows.errors import UserError
from ..workflows.files import Saved, read_workflow
from ..workflows.trial import TRIAL
from . import destinations, html, options, signals, text
from .client import Client, new_session
from .destinations import Destination

Files = dict[str, Destination]  # by option
NOT_FINISHED = 3


def _check_files(arguments: argparse.Namespace) -> Files:
    path = arguments.workflow
    named = Path("workflow") if str(path) == "-" else path
    usual = named.with_name(f"{named.stem}.tuned.json")
    out = destinations.check({"out": arguments.out or str(usual)}, path)["out"]
    page = arguments.html or str((usual if out.is_stream else out.path or usual).with_suffix(".html"))
    return destinations.check({"out": arguments.out or str(usual), "html": page, "json": arguments.json}, path)


def _progress_file(files: Files) -> Path | None:
    """Beside the first of the results that is a plain file, under a name that no other file has."""
    taken = [file.path for file in files.values() if file.path and not file.is_stream]
    if not taken:
        return None
    paths = (taken[0].with_name(f"{taken[0].stem}{f'.{n}' if n else ''}.progress") for n in itertools.count())
    return next(path for path in paths if may_hold_progress(path) and path.resolve() not in map(Path.resolve, taken))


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


def _write(files: Files, name: str, tuned: Saved | None, outcome: dict[str, Any]) -> None:
    said = sys.stderr if any(file.path is None for file in files.values()) else sys.stdout
    cost = f"Tuning took {outcome['prompts']} runs and {outcome['seconds']:.0f} s."
    lines = map(text.printable, [outcome["conclusion"], *outcome["left_out"], cost])
    print("", _table(outcome["rows"]), outcome["caveat"], "", *lines, sep="\n", file=said, flush=True)
    contents = {
        "out": tuned and json.dumps(tuned, indent=2) + "\n",
        "html": html.tuning_page(outcome | {"name": name}),
        "json": to_json({key: value for key, value in outcome.items() if key != "outputs"}),
    }
    for option, file in files.items():
        if content := contents[option]:
            file.write(content)
            if file.path:
                print(text.printable(f"Wrote {file.path}"), file=said)
    if tuned is None and (old := files["out"].path) and old.is_file():
        text.warn(f"{old} is from an earlier tuning, and was left as it is.")


async def _tune(arguments: argparse.Namespace, outcome: dict[str, Any]) -> None:
    started, servers = time.monotonic(), options.servers(arguments)
    limits = Limits(arguments.min_psnr, arguments.max_lpips, arguments.max_memory, arguments.budget)
    saved, files = read_workflow(arguments.workflow), _check_files(arguments)
    checkpoint = Checkpoint(_progress_file(files))

    def say(doing: str) -> None:
        minutes, seconds = divmod(int(time.monotonic() - started), 60)
        print(text.printable(f"{minutes}:{seconds:02} {doing}"), file=sys.stderr, flush=True)

    async with new_session() as session:
        clients, node_types, gpu = await _servers([Client(address, session) for address in servers])
        try:
            tuner = Tuner(clients[0].opened(saved, node_types), limits, arguments.without)
        except UserError as problem:
            raise UserError(f"{arguments.workflow}: {problem}") from None
        try:
            outcome |= await tuner.run(clients, checkpoint, say, gpu)
        except (asyncio.CancelledError, UserError):
            for client in (client for client in clients if client.may_be_running):
                text.warn(f"{client.url} did not answer, so our prompt may still be running there.")
            if checkpoint.runs and checkpoint.path:
                say(f"The same command goes on from the {len(checkpoint.runs)} runs in {checkpoint.path}.")
            raise
    _write(files, arguments.workflow.name, tuner.tuned, outcome)
    if checkpoint.path and not outcome["budget_ran_out"]:
        checkpoint.path.unlink(missing_ok=True)
    elif checkpoint.path and checkpoint.runs:
        say(f"The same command goes on from the runs in {checkpoint.path}.")


def main(arguments: argparse.Namespace) -> int:
    stops, outcome = list[None](), dict[str, Any]()
    with signals.on_stop(lambda: stops.append(None)):
        if not signals.ends_unstopped(_tune(arguments, outcome), stops):
            raise UserError(signals.CANCELLED)
    return NOT_FINISHED if outcome["status"] == UNFINISHED else 0


def add_to(commands: Any) -> None:
    command = commands.add_parser("tune", help="find a workflow's quickest settings that keep its outputs")
    options.add_workflow_and_servers(command, "the runs")
    command.add_argument("--out", metavar="FILE", help="the tuned workflow; default NAME.tuned.json beside yours")
    command.add_argument("--html", metavar="FILE", help="the page; default beside the tuned workflow")
    options.add_json(command, "the outcome")
    command.add_argument(
        "--min-psnr",
        type=options.decibels,
        default=Limits.min_psnr,
        metavar="DB",
        help="of every output; default %(default)g",
    )
    command.add_argument("--max-lpips", type=options.positive, metavar="X", help="of pictures; the server needs lpips")
    command.add_argument("--max-memory", type=options.positive, metavar="GIB", help="the prompt's peak")
    command.add_argument(
        "--budget", type=options.positive, metavar="SECONDS", help="for the whole search; default no limit"
    )
    command.add_argument(
        "--without",
        type=options.levers,
        action="extend",
        default=[],
        metavar="LEVERS",
        help=f"any of {','.join(LEVERS)}",
    )
    command.set_defaults(command=main)
