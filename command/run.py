"""`dyno run`: profiles a workflow, and writes its report."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from typing import Any

from ..profiling.report import Report, to_json
from ..workflows.errors import UserError
from ..workflows.files import read_workflow
from . import destinations, html, options, runner, signals, sweep_table, text, throughput
from .destinations import Destination


def _write(sweep: runner.Sweep, report: Report, files: dict[str, Destination], streams: bool) -> None:
    forms: dict[str, Callable[[Report], str]] = {
        "json": to_json,
        "html": html.page,
        "csv": lambda report: sweep_table.as_csv(report, sweep.variants),
    }
    for form, destination in files.items():
        try:
            if destination.is_stream == streams:
                destination.write(forms[form](report))
        except UserError as problem:
            sweep.problems.append(str(problem))


def _exit_code(sweep: runner.Sweep) -> int:
    if sweep.problems:
        raise UserError("\n".join(dict.fromkeys(sweep.problems)))
    return 0


def profile(sweep: runner.Sweep, files: dict[str, Destination], summary: Callable[..., str] = text.summary) -> int:
    stops: list[None] = []
    # A second signal, which a shell or a CI sweep often sends, must not cut short the cancelling or the files.
    with signals.on_stop(lambda: stops.append(None)):
        if not signals.ends_unstopped(runner.run(sweep), stops):
            sweep.problems.insert(0, signals.CANCELLED)
        if sweep.runs:
            _write(sweep, report := sweep.report(), files, streams=False)
    if sweep.runs:
        _write(sweep, report, files, streams=True)
        table = sweep_table.as_text(report, sweep.variants) if len(sweep.variants) > 1 else None
        taken = any(destination.path is None for destination in files.values())
        print(summary(report, table), file=sys.stderr if taken else sys.stdout)
    return _exit_code(sweep)


def _load_test(sweep: runner.Sweep, arguments: argparse.Namespace) -> int:
    if other := next((name for name in ("html", "csv", "kernels", "cold") if getattr(arguments, name)), None):
        raise UserError(f"--queue profiles no prompt, so it cannot go with --{other}. Leave one of the two out.")
    if arguments.queue > throughput.MOST_QUEUED:
        raise UserError(f"--queue is at most {throughput.MOST_QUEUED}. Two keep a server busy.")
    stops, rows = list[None](), list[dict[str, Any]]()
    with (
        destinations.json_result(arguments.json, arguments.workflow) as result,
        signals.on_stop(lambda: stops.append(None)),
    ):
        if not signals.ends_unstopped(throughput.measure(sweep, arguments.queue, rows), stops):
            sweep.problems.insert(0, signals.CANCELLED)
        if rows:
            result |= {"status": "failed" if sweep.problems else "success", "throughput": rows}
            print(throughput.as_text(rows))
    return _exit_code(sweep)


def main(arguments: argparse.Namespace) -> int:
    servers = options.servers(arguments)
    workflow = read_workflow(arguments.workflow)
    files = destinations.check({form: getattr(arguments, form) for form in ("json", "html", "csv")}, arguments.workflow)
    sweep = runner.Sweep(
        workflow, servers, arguments.set, arguments.runs, arguments.kernels, arguments.cold, "json" in files,
        saves=not arguments.no_save,
    )  # fmt: skip
    return _load_test(sweep, arguments) if arguments.queue else profile(sweep, files)


def add_to(commands: Any) -> None:
    command = commands.add_parser("run", help="profile a workflow, or measure its throughput")
    options.add_workflow_and_servers(command, "the work")
    options.add_json(command, "the report")
    command.add_argument("--html", metavar="FILE", help="write one page with the charts")
    command.add_argument("--csv", metavar="FILE", help="write a row for each variant and sampler")
    command.add_argument("--runs", type=options.count, metavar="N", help="one warm-up, then N measured runs")
    options.add_set(command, "repeat an input to sweep it")
    command.add_argument("--kernels", action="store_true", help="capture kernels in the last run")
    command.add_argument(
        "--cold", action="store_true", help="unload the server's models, and run every node, each time"
    )
    command.add_argument(
        "--queue", type=options.count, metavar="N", help="keep N prompts queued on each server, and give the throughput"
    )
    command.add_argument("--no-save", action="store_true", help="make the pictures, but neither save nor preview them")
    command.set_defaults(command=main)
