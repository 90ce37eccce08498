"""`dyno doctor`: has a server run the Dyno Doctor node, since only the server knows what its own Python can do."""

from __future__ import annotations

import argparse
import asyncio
import sys
from typing import Any

from ..profiling.fast_paths import FAST_PATHS, parse_names, why_not_working
from ..workflows.answers import failure
from ..workflows.errors import UserError
from . import destinations, options, text
from .address import Address, parse_address
from .client import Client, new_session
from .gates import FAILED, PASSED

NODE = "DynoDoctor"


def _names(value: str) -> list[str]:
    try:
        if names := parse_names(value):
            return names
    except ValueError as fault:
        raise argparse.ArgumentTypeError(str(fault)) from None
    raise argparse.ArgumentTypeError(f"name some of {', '.join(FAST_PATHS)}")


async def _examine(address: Address, only: list[str], forget: bool) -> tuple[str, dict[str, Any]]:
    """The table as text, and as data."""
    async with new_session() as session:
        client = Client(address, session)
        if NODE not in await client.node_types():
            raise UserError(
                f"The server at {client.url} has no Dyno Doctor node. Install or update ComfyUI-Dyno there. "
                "If it is there, the server's log says why it did not load."
            )
        history = await client.run({"1": {"class_type": NODE, "inputs": {"only": ",".join(only), "forget": forget}}})
    match history["outputs"]:
        case {"1": {"text": [str(table)], "dyno_doctor": [dict(found)]}}:
            return table, found
    raise UserError(failure(history) or f"The server at {client.url} has an older Dyno. Update ComfyUI-Dyno there.")


def main(arguments: argparse.Namespace) -> int:
    address = parse_address(arguments.server, arguments.header)
    with destinations.json_result(arguments.json) as result:
        print("Checking the server's machine. The first time, that takes a minute or two.", file=sys.stderr)
        table, found = asyncio.run(_examine(address, arguments.require, arguments.forget))
        missing = {name: why for name in arguments.require if (why := why_not_working(name, found["rows"]))}
        result |= found | {"required": {name: name not in missing for name in arguments.require}}
        said = [f"\n{name} is required, and does not work: {why}." for name, why in missing.items()]
        print("\n".join(map(text.printable, "\n".join([table, *said]).splitlines())))
    return FAILED if missing else PASSED


def add_to(commands: Any) -> None:
    command = commands.add_parser("doctor", help="check and time each fast path, for a bug report or a readiness check")
    options.add_server(command)
    command.add_argument(
        "--require",
        type=_names,
        action="extend",
        default=[],
        metavar="NAMES",
        help=f"check only these, and exit 1 unless they work: any of {', '.join(FAST_PATHS)}",
    )
    command.add_argument("--forget", action="store_true", help="drop the server's verdicts, so that it checks again")
    options.add_json(command, "the table")
    command.set_defaults(command=main)
