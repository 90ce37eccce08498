"""`dyno compare`: compares two reports, and gates on the difference."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..profiling.difference import MARGIN
from ..workflows.errors import UserError
from . import comparison, destinations, gates, options
from .reports import read_report


def main(arguments: argparse.Namespace) -> int:
    old, new = read_report(arguments.old), read_report(arguments.new)
    limits = gates.Limits(
        arguments.fail_slower, arguments.fail_memory, arguments.min_psnr, arguments.fail_noisy is not False
    )
    if arguments.fail_noisy and limits.slower is limits.memory is None:
        raise UserError("--fail-noisy needs a limit to judge by. Add --fail-slower or --fail-memory.")
    with destinations.json_result(arguments.json, arguments.old, arguments.new) as result:
        found = comparison.compare(
            old, new, *(MARGIN if limit is None else limit for limit in (limits.slower, limits.memory))
        )
        print(comparison.describe(found), flush=True)
        result |= {"exit_code": gates.CANNOT_JUDGE} | comparison.as_data(found)
        code = result["exit_code"] = gates.exit_code(found, limits, finished=new.get("status", "success") == "success")
    return code


def add_to(commands: Any) -> None:
    command = commands.add_parser("compare", help="compare two reports")
    command.add_argument("old", type=Path)
    command.add_argument("new", type=Path)
    command.add_argument(
        "--fail-slower",
        type=options.percentage,
        metavar="5%",
        help="exit 1 if a step or the whole prompt is slower by over this",
    )
    command.add_argument(
        "--fail-memory", type=options.percentage, metavar="5%", help="exit 1 if peak memory grew by over this"
    )
    command.add_argument(
        "--min-psnr", type=options.decibels, metavar="DB", help="exit 1 if a picture or video is less alike"
    )
    command.add_argument(
        "--fail-noisy",
        action=argparse.BooleanOptionalAction,
        help="exit 3 where it is too noisy to tell, as by default, or 0",
    )
    options.add_json(command, "the comparison")
    command.set_defaults(command=main)
