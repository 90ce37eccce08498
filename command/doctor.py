"""`dyno doctor`: has a server run the Dyno Doctor node, since only the server knows what its own Python can do."""

from __future__ import annotations

import argparse
import asyncio
import sys
from typing import Any

from ..workflows.answers import failure
from ..workflows.errors import UserError
from . import options, text
from .address import Address, parse_address
from .client import Client, new_session

NODE = "DynoDoctor"


async def examine(address: Address) -> str:
    async with new_session() as session:
        client = Client(address, session)
        if NODE not in await client.node_types():
            raise UserError(
                f"The server at {client.url} has no Dyno Doctor node. Install or update ComfyUI-Dyno there. "
                "If it is there, the server's log says why it did not load."
            )
        history = await client.run({"1": {"class_type": NODE, "inputs": {}}})
    match history["outputs"]:
        case {"1": {"text": [str(table)]}}:
            return table
    raise UserError(failure(history) or "The server ran Dyno Doctor and gave no table. Its log says why.")


def main(arguments: argparse.Namespace) -> int:
    address = parse_address(arguments.server, arguments.header)
    print("Checking the server's machine. The first time, that takes a minute or two.", file=sys.stderr)
    print("\n".join(map(text.printable, asyncio.run(examine(address)).splitlines())))
    return 0


def add_to(commands: Any) -> None:
    command = commands.add_parser("doctor", help="check and time each fast path, for a bug report")
    options.add_server(command)
    command.set_defaults(command=main)
