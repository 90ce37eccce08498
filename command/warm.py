"""`dyno warm`: runs workflows, without saving, until the server has nothing left to compile or check."""

from __future__ import annotations

import argparse
import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..workflows.errors import ServerLost, UserError
from ..workflows.files import Saved, read_workflow
from ..workflows.graph import Graph, Prompt
from ..workflows.profiled import repeated
from ..workflows.trial import Trial, problem_of, result_of
from . import destinations, options, signals, text
from .address import Address
from .client import Client, new_session
from .connection import Refused
from .gates import FAILED, PASSED
from .settings import NoSuchNode, parse_setting, variants_of

LEAST_RUNS, MOST_RUNS = 2, 6  # the second records what the first has only called
_PAUSE_SECONDS = 0.5


async def _when_it_answers(client: Client, seconds: float) -> dict[str, Any]:
    """Its node types."""
    deadline, said = time.monotonic() + seconds, f"{client.url} did not answer."
    while (left := deadline - time.monotonic()) > 0:
        try:
            return await asyncio.wait_for(client.node_types(), left)
        except Refused:
            raise
        except ServerLost as problem:
            said = str(problem)
            await asyncio.sleep(_PAUSE_SECONDS)
        except asyncio.TimeoutError:
            break
    raise UserError(f"{said} Dyno waited {seconds:g} s; --wait allows longer.")


def _jobs(
    client: Client, workflows: dict[Path, Saved], settings: Sequence[str], node_types: dict[str, Any]
) -> list[tuple[str, str, Prompt]]:
    """Each workflow's variants. A setting is for the workflows that have its node."""
    jobs, misses = [], {setting: list[UserError]() for setting in settings}
    for path, saved in workflows.items():
        try:
            prompt, own = client.opened(saved, node_types).graph.prompt, []
            for setting in misses:
                try:
                    own.append(parse_setting(setting, prompt, node_types))
                except NoSuchNode as problem:
                    misses[setting].append(problem)
            for name, variant in variants_of(prompt, own):
                jobs.append((str(path), name, Trial(Graph(variant, node_types)).unsaved()))
        except UserError as problem:
            raise UserError(f"{path}: {problem}") from None
    if unused := next((problems for problems in misses.values() if len(problems) == len(workflows)), None):
        raise unused[0]
    return jobs


async def _run_until_ready(client: Client, name: str, prompt: Prompt, node_types: dict[str, Any]) -> dict[str, Any]:
    runs: list[dict[str, Any]] = []
    while True:
        started, history = time.monotonic(), await client.run(repeated(prompt, node_types, with_encoders=True))
        if problem := problem_of(history):
            raise UserError(f"{name}: {problem}")
        await client.forget_prompt(history["prompt_id"])
        work = {key: result_of(history)[key] for key in ("compiled", "checked")}
        runs.append({"ms": (ms := 1e3 * (time.monotonic() - started))} | work)
        said = f"{name}, run {len(runs)}: {text.duration(ms)}, {work['compiled']} compiled, {work['checked']} checked"
        print(text.printable(said), flush=True)
        if (is_ready := len(runs) >= LEAST_RUNS and not any(work.values())) or len(runs) == MOST_RUNS:
            return {"ready": is_ready, "runs": runs}


async def _warm(
    addresses: list[Address], workflows: dict[Path, Saved], arguments: argparse.Namespace, done: list[dict[str, Any]]
) -> None:
    async def one(client: Client) -> None:
        node_types = await _when_it_answers(client, arguments.wait)
        for path, variant, prompt in _jobs(client, workflows, arguments.set, node_types):
            name = ", ".join(filter(None, (client.url * (len(addresses) > 1), path, variant)))
            found = await _run_until_ready(client, name, prompt, node_types)
            done.append({"server": client.url, "workflow": path, "variant": variant} | found)

    async with new_session() as session:
        await signals.finish_all(one(Client(address, session)) for address in addresses)


def main(arguments: argparse.Namespace) -> int:
    addresses, workflows = options.servers(arguments), {path: read_workflow(path) for path in arguments.workflow}
    stops, done = list[None](), list[dict[str, Any]]()
    with destinations.json_result(arguments.json, *workflows) as result, signals.on_stop(lambda: stops.append(None)):
        result |= {"ready": False, "warmed": done}
        if not signals.ends_unstopped(_warm(addresses, workflows, arguments, done), stops):
            raise UserError(signals.CANCELLED)
        result["ready"] = all(each["ready"] for each in done)
        busy = f"Not ready: it still compiles or checks after {MOST_RUNS} runs. `dyno run` on that workflow says why."
        print("Ready." if result["ready"] else busy)
    return PASSED if result["ready"] else FAILED


def add_to(commands: Any) -> None:
    command = commands.add_parser("warm", help="compile and check all that some workflows need, and save nothing")
    command.add_argument("workflow", type=Path, nargs="+", help=options.WORKFLOW_FORMS)
    options.add_servers(command, "warm each")
    options.add_set(command, "repeat an input to warm each value, such as each size")
    command.add_argument(
        "--wait", type=options.positive, default=300.0, metavar="SECONDS", help="for the server; default %(default)g"
    )
    options.add_json(command, "each run")
    command.set_defaults(command=main)
