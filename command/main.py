"""Speed up, warm, profile, tune and quantise ComfyUI workflows from a script.

Exit codes: 0 done, 1 a gate or a readiness check failed, 2 bad input or a failed run,
3 no answer yet: a gate is too noisy to tell, or a tuning's budget was too small."""

from __future__ import annotations

import argparse
import io
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..profiling.version import VERSION
from ..workflows.errors import UserError, unforeseen, without_secrets
from . import compare, demo, doctor, quantize, run, signals, speedup, text, tune, warm


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A word that went astray may be a password, or half of a header that was not quoted."""
        if message.startswith("unrecognized arguments"):
            options = re.findall(r"(?<= )--[a-z-]+(?=[ =]|$)", message)
            message = f"unrecognized arguments: {' '.join(options) or '(not shown). Quote a value that holds spaces'}"
        super().error(without_secrets(re.sub(r"(invalid choice): .* (\(choose)", r"\1 \2", message)))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dyno", description=__doc__)
    parser.add_argument("--version", action="version", version=f"dyno {VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for subcommand in (demo, speedup, warm, run, compare, tune, quantize, doctor):
        subcommand.add_to(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a label that the console cannot show is no reason to fail
    arguments = _parser().parse_args(argv)
    try:
        with signals.on_stop(signals.interrupt):
            return int(arguments.command(arguments))
    except UserError as problem:
        said = str(problem)
    except KeyboardInterrupt:
        said = "Cancelled."
    except Exception as fault:
        said = unforeseen(fault)
    print("dyno:", "\n".join(map(text.printable, without_secrets(said).splitlines())), file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
