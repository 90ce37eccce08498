"""What several subcommands take, and the types of their values."""

from __future__ import annotations

import argparse
import math
import re
from contextlib import suppress
from pathlib import Path

from ..tuning.levers import LEVERS
from .address import Address, parse_address

DEFAULT_SERVER = "http://127.0.0.1:8188"
WORKFLOW_FORMS = "as the editor saves or exports it, or a PNG that ComfyUI wrote"


def positive(value: str) -> float:
    with suppress(ValueError):
        if 0 < (number := float(value)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"write {value} as a plain number above 0")


def levers(value: str) -> list[str]:
    if unknown := set(names := [name.strip() for name in value.split(",")]) - set(LEVERS):
        raise argparse.ArgumentTypeError(f"{min(unknown)} is not one of {', '.join(LEVERS)}")
    return names


def gibibytes(value: str) -> float:
    if value == "card":
        return -1.0
    with suppress(ValueError):
        if 0 < (size := float(value.lower().removesuffix("gib"))) <= 1024:
            return size
    raise argparse.ArgumentTypeError(f"write {value} as a number of GiB up to 1024, such as 11.5, or as card")


def count(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not a whole number from 1 up")
    return int(value)


def percentage(value: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?%|[1-9]\d*(\.\d+)?|0", value):  # 0.05 could mean either of two things
        raise argparse.ArgumentTypeError(f"write {value} as a percentage, such as 5%")
    return float(value.rstrip("%")) / 100


def decibels(value: str) -> float:
    with suppress(ValueError):
        if 0 <= (level := float(value.lower().removesuffix("db"))) <= math.inf:
            return level
    raise argparse.ArgumentTypeError(f"write {value} as a number of decibels, such as 35")


def add_header(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--header", action="append", default=[], metavar='"NAME: VALUE"', help="send this with every request"
    )


def add_json(command: argparse.ArgumentParser, what: str) -> None:
    command.add_argument("--json", metavar="FILE", help=f"write {what}; - is the standard output")


def add_set(command: argparse.ArgumentParser, help: str) -> None:
    command.add_argument("--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help=help)


def add_server(command: argparse.ArgumentParser) -> None:
    command.add_argument("--server", metavar="URL", default=DEFAULT_SERVER, help=f"default {DEFAULT_SERVER}")
    add_header(command)


def add_servers(command: argparse.ArgumentParser, purpose: str) -> None:
    command.add_argument(
        "--server", action="append", metavar="URL", help=f"default {DEFAULT_SERVER}; repeat it to {purpose}"
    )
    add_header(command)


def add_workflow_and_servers(command: argparse.ArgumentParser, shared: str) -> None:
    command.add_argument("workflow", type=Path, help=WORKFLOW_FORMS)
    add_servers(command, f"share {shared}")


def servers(arguments: argparse.Namespace) -> list[Address]:
    return list(dict.fromkeys(parse_address(url, arguments.header) for url in arguments.server or [DEFAULT_SERVER]))
