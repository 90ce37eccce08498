"""`dyno demo`: profiles the demo model, and then speeds it up."""

from __future__ import annotations

import argparse
import asyncio
import sys
from contextlib import ExitStack, redirect_stdout, suppress
from pathlib import Path
from typing import Any

from ..workflows.files import read_workflow
from . import destinations, options, runner, text
from .address import parse_address
from .local_server import PACK, LocalServer, device_flags
from .run import profile

DEMO = Path(__file__).with_name("demo_prompt.json")
DEMO_COMPARISON = Path(__file__).with_name("demo_comparison.json")


def main(arguments: argparse.Namespace) -> int:
    with ExitStack() as stack:
        destinations.check({"json": arguments.json})
        url = arguments.server
        if url is None:
            print("Starting ComfyUI...", file=sys.stderr)
            base = arguments.folder.resolve()
            url = stack.enter_context(LocalServer(base, device_flags())).url
        address = parse_address(url, arguments.header)
        with destinations.json_result(arguments.json) as result:
            profile(plain := runner.Sweep(read_workflow(DEMO), [address]), {}, text.demo_summary)
            profile(compared := runner.Sweep(read_workflow(DEMO_COMPARISON), [address]), {}, text.demo_summary)
            result |= plain.report() | {"results": compared.results}
        if arguments.json == "-":
            stack.enter_context(redirect_stdout(sys.stderr))
        workflow = PACK / "example_workflows" / "Demo.json"
        if arguments.server is None:
            print(f"\nThe pictures and the reports are in {base / 'output'}")
        if arguments.serve or arguments.server:
            print(f"Open {address.url} in a browser, drop {workflow} on the page, and press Run.", flush=True)
        else:
            print(
                f"To see the charts in a browser, run this command again with --serve, and drop {workflow} on the page."
            )
        if arguments.serve and arguments.server is None:
            print("Ctrl-C stops the server.", flush=True)
            with suppress(KeyboardInterrupt):
                asyncio.run(asyncio.Event().wait())
    return 0


def add_to(commands: Any) -> None:
    command = commands.add_parser("demo", help="profile the demo model, then speed it up")
    command.add_argument("--server", metavar="URL", help="use this running server instead of starting one")
    command.add_argument("--serve", action="store_true", help="keep the server running, for the browser")
    command.add_argument("--folder", type=Path, default=Path("dyno-demo"), help="where the server keeps its files")
    options.add_header(command)
    options.add_json(command, "the report")
    command.set_defaults(command=main)
