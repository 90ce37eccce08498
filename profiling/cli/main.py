"""Profile ComfyUI workflows from a script. Exit codes: 0 done, 1 a gate failed, 2 bad input or a failed run."""

from __future__ import annotations

import argparse
import asyncio
import io
import re
import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from ..report import to_json, write_atomically
from . import compare, html, runner, text
from .errors import UserError
from .files import read_report
from .local_server import PACK, LocalServer, device_flags
from .workflow import read_workflow

DEFAULT_SERVER = "http://127.0.0.1:8188"
DEMO = Path(__file__).with_name("demo_prompt.json")


def _write(path: Path, content: str) -> None:
    try:
        write_atomically(path, content)
    except OSError as fault:
        raise UserError(f"{path} cannot be written: {fault.strerror}. Choose another place.") from None


def _profile(job: runner.Job, json_file: Path | None, html_file: Path | None) -> int:
    for path in filter(None, (json_file, html_file)):
        if path.is_dir():  # say so now, not after an hour of runs
            raise UserError(f"{path} is a folder. Name a file.")
    try:
        asyncio.run(runner.run(job))
    except KeyboardInterrupt:
        job.problems.append("Cancelled. Other people's prompts were left alone.")
    if job.runs:
        report = job.report()
        print(text.summary(report))
        if json_file:
            _write(json_file, to_json(report))
        if html_file:
            _write(html_file, html.page(report))
    if job.problems:
        raise UserError("\n".join(dict.fromkeys(job.problems)))
    return 0


def _run(arguments: argparse.Namespace) -> int:
    job = runner.Job(
        read_workflow(arguments.workflow),
        arguments.server or [DEFAULT_SERVER],
        arguments.set,
        arguments.runs,
        arguments.kernels,
    )
    return _profile(job, arguments.json, arguments.html)


def _demo(arguments: argparse.Namespace) -> int:
    with ExitStack() as stack:
        url = arguments.server
        if url is None:
            print("Starting ComfyUI...", file=sys.stderr)
            base = arguments.folder.resolve()
            url = stack.enter_context(LocalServer(base, device_flags())).url
        _profile(runner.Job(read_workflow(DEMO), [url]), None, None)
        workflow = PACK / "example_workflows" / "Demo.json"
        if arguments.server is None:
            print(f"\nThe picture and the report are in {base / 'output'}")
        if arguments.serve or arguments.server:
            print(f"Open {url} in a browser, drop {workflow} on the page, and press Run.", flush=True)
        else:
            print(
                f"To see the charts in a browser, run this command again with --serve, and drop {workflow} on the page."
            )
        if arguments.serve and arguments.server is None:
            print("Ctrl-C stops the server.", flush=True)
            with suppress(KeyboardInterrupt):
                asyncio.run(asyncio.Event().wait())
    return 0


def _compare(arguments: argparse.Namespace) -> int:
    old, new = read_report(arguments.old), read_report(arguments.new)
    rows, alone = compare.compare(old, new)
    print(compare.describe(old, new, rows, alone))
    if arguments.fail_slower is None:
        return 0
    if slower := [row for row in rows if row.slower_than(arguments.fail_slower)]:
        print(
            f"\nSlower by more than {arguments.fail_slower * 100:g}%: "
            f"{text.printable(', '.join(row.name for row in slower))}"
        )
        return 1
    if alone or any(row.low is None for row in rows) or new.get("status", "success") != "success":
        raise UserError(
            "The gate cannot pass: some runs are missing, unfinished or too short. Repeat them with --runs 3."
        )
    return 0


def _count(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not a whole number from 1 up")
    return int(value)


def _percentage(value: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?%|[1-9]\d*(\.\d+)?|0", value):  # 0.05 could mean either of two things
        raise argparse.ArgumentTypeError(f"write {value} as a percentage, such as 5%")
    return float(value.rstrip("%")) / 100


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dyno", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="sample the demo model with the Profiler")
    demo.add_argument("--server", metavar="URL", help="use this running server instead of starting one")
    demo.add_argument("--serve", action="store_true", help="keep the server running, for the browser")
    demo.add_argument("--folder", type=Path, default=Path("dyno-demo"), help="where the server keeps its files")
    demo.set_defaults(command=_demo)

    run = commands.add_parser("run", help="profile a workflow")
    run.add_argument("workflow", type=Path, help="saved with Export (API), or a PNG that ComfyUI wrote")
    run.add_argument(
        "--server", action="append", metavar="URL", help=f"default {DEFAULT_SERVER}; repeat it to share a sweep"
    )
    run.add_argument("--json", type=Path, metavar="FILE", help="write the report")
    run.add_argument("--html", type=Path, metavar="FILE", help="write one page with the charts")
    run.add_argument("--runs", type=_count, metavar="N", help="one warm-up, then N measured runs")
    run.add_argument(
        "--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help="repeat an input to sweep it"
    )
    run.add_argument("--kernels", action="store_true", help="capture kernels in the last run")
    run.set_defaults(command=_run)

    pair = commands.add_parser("compare", help="compare two reports")
    pair.add_argument("old", type=Path)
    pair.add_argument("new", type=Path)
    pair.add_argument(
        "--fail-slower", type=_percentage, metavar="5%", help="exit 1 for a slow-down over this and outside the noise"
    )
    pair.set_defaults(command=_compare)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a label that the console cannot show is no reason to fail
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.command(arguments))
    except UserError as problem:
        print(f"dyno: {problem}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
