"""`dyno speedup`: the menu's *Speed up this workflow*, for scripts."""

from __future__ import annotations

import argparse
import asyncio
import json
import sys
from pathlib import Path
from typing import Any

from ..tuning.levers import QUALITIES
from ..workflows.errors import UserError
from ..workflows.files import read_workflow
from ..workflows.speed_up import SPEED_UP, NothingToDo, at_quality, sped_up
from ..workflows.workflow import Workflow
from . import destinations, options, text
from .address import Address, parse_address
from .client import Client, new_session


async def _node_types(address: Address) -> dict[str, Any]:
    async with new_session() as session:
        if SPEED_UP not in (node_types := await (client := Client(address, session)).node_types()):
            raise UserError(f"The server at {client.url} has no Dyno Speed Up. Install ComfyUI-Dyno there.")
        return node_types


def _changes(old: Workflow, new: Workflow) -> list[dict[str, Any]]:
    def described(workflow: Workflow, node: str) -> dict[str, Any]:
        kind, inputs = workflow.graph.kind(node), workflow.graph.prompt[node]["inputs"]
        return {
            "node": node,
            "type": kind,
            "quality": inputs.get("quality", QUALITIES[0]) if kind == SPEED_UP else None,
        }

    before = {node: described(old, node) for node in old.graph.prompt}
    after = (described(new, node) for node in new.graph.prompt)
    return [now | {"added": now["node"] not in before} for now in after if now != before.get(now["node"])]


def main(arguments: argparse.Namespace) -> int:
    path, address = arguments.workflow, parse_address(arguments.server, arguments.header)
    out = arguments.out or ("-" if str(path) == "-" else str(path.with_name(f"{path.stem}.fast.json")))
    saved, file = read_workflow(path), destinations.check({"out": out, "json": arguments.json}, path)["out"]
    workflow = Workflow(saved, asyncio.run(_node_types(address)), strict=False)
    try:
        fast, notes = sped_up(workflow)
    except NothingToDo as why:  # so that a script can be run twice
        fast, notes = workflow, [str(why)]
    fast = at_quality(fast, arguments.quality) if arguments.quality else fast
    file.write(json.dumps(fast.saved, indent=2) + "\n")
    with destinations.json_result(arguments.json, path) as result:
        result |= {"out": out, "changes": (changes := _changes(workflow, fast)), "notes": notes}
        said = [
            f"Node {each['node']} is {'a new' if each['added'] else 'now a'} {each['type']}"
            + (f", at {each['quality']}." if each["quality"] else ".")
            for each in changes
        ]
        lines = map(text.printable, [*said, *notes, *([f"Wrote {file.path}"] if file.path else [])])
        print(*lines, sep="\n", file=sys.stdout if file.path else sys.stderr)
    return 0


def add_to(commands: Any) -> None:
    command = commands.add_parser("speedup", help="put Dyno Speed Up and Dyno Save Image into a workflow")
    command.add_argument("workflow", type=Path, help=options.WORKFLOW_FORMS)
    command.add_argument("--quality", choices=QUALITIES, help=f"of each Dyno Speed Up; a new one has {QUALITIES[0]}")
    command.add_argument("--out", metavar="FILE", help="default NAME.fast.json beside yours; - is the standard output")
    options.add_server(command)
    options.add_json(command, "what was changed")
    command.set_defaults(command=main)
