"""Profile ComfyUI workflows from a script.

Exit codes: 0 done, 1 a gate failed, 2 bad input or a failed run, 3 too noisy to tell (with --fail-noisy)."""

from __future__ import annotations

import argparse
import asyncio
import io
import math
import re
import sys
from collections.abc import Callable, Coroutine, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from ..profiling.difference import MARGIN
from ..profiling.report import Report, to_json
from ..tuning.levers import LEVERS
from ..tuning.limits import Limits
from ..workflows.errors import UserError, unforeseen, without_secrets
from ..workflows.files import read_workflow
from . import compare, destinations, doctor, gates, html, quantise, runner, signals, sweep_table, text, tune
from .address import parse_address
from .destinations import Destination
from .local_server import PACK, LocalServer, device_flags
from .reports import read_report

DEFAULT_SERVER = "http://127.0.0.1:8188"
DEMO = Path(__file__).with_name("demo_prompt.json")
DEMO_COMPARISON = Path(__file__).with_name("demo_comparison.json")
_CANCELLED = "Cancelled. Other people's prompts were left alone."


def _write(job: runner.Job, report: Report, files: dict[str, Destination], streams: bool) -> None:
    forms: dict[str, Callable[[Report], str]] = {
        "json": to_json,
        "html": html.page,
        "csv": lambda report: sweep_table.as_csv(report, job.variants),
    }
    for form, destination in files.items():
        try:
            if destination.is_stream == streams:
                destination.write(forms[form](report))
        except UserError as problem:
            job.problems.append(str(problem))


async def _ends_unstopped(work: Coroutine[Any, Any, None], stops: list[None]) -> bool:
    running = asyncio.ensure_future(work)
    while not running.done() and not stops:
        await asyncio.wait([running], timeout=0.1)
    was_stopped = running.cancel()
    with suppress(asyncio.CancelledError):
        await running
    return not was_stopped


def _profile(job: runner.Job, files: dict[str, Destination], summary: Callable[..., str] = text.summary) -> int:
    stops: list[None] = []
    # A second signal, which a shell or a CI job often sends, must not cut short the cancelling or the files.
    with signals.on_stop(lambda: stops.append(None)):
        if not asyncio.run(_ends_unstopped(runner.run(job), stops)):
            job.problems.insert(0, _CANCELLED)
        if job.runs:
            _write(job, report := job.report(), files, streams=False)
    if job.runs:
        _write(job, report, files, streams=True)
        table = sweep_table.as_text(report, job.variants) if len(job.variants) > 1 else None
        taken = any(destination.path is None for destination in files.values())
        print(summary(report, table), file=sys.stderr if taken else sys.stdout)
    if job.problems:
        raise UserError("\n".join(dict.fromkeys(job.problems)))
    return 0


def _run(arguments: argparse.Namespace) -> int:
    servers = [parse_address(url, arguments.header) for url in arguments.server or [DEFAULT_SERVER]]
    workflow = read_workflow(arguments.workflow)
    files = destinations.check({form: getattr(arguments, form) for form in ("json", "html", "csv")}, arguments.workflow)
    job = runner.Job(
        workflow, servers, arguments.set, arguments.runs, arguments.kernels, arguments.cold, "json" in files
    )
    return _profile(job, files)


def _demo(arguments: argparse.Namespace) -> int:
    with ExitStack() as stack:
        url = arguments.server
        if url is None:
            print("Starting ComfyUI...", file=sys.stderr)
            base = arguments.folder.resolve()
            url = stack.enter_context(LocalServer(base, device_flags())).url
        address = parse_address(url, arguments.header)
        _profile(runner.Job(read_workflow(DEMO), [address]), {}, text.demo_summary)
        _profile(runner.Job(read_workflow(DEMO_COMPARISON), [address]), {}, text.demo_summary)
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


def _compare(arguments: argparse.Namespace) -> int:
    old, new = read_report(arguments.old), read_report(arguments.new)
    limits = gates.Limits(arguments.fail_slower, arguments.fail_memory, arguments.min_psnr, arguments.fail_noisy)
    if limits.fail_noisy and limits.slower is limits.memory is None:
        raise UserError("--fail-noisy needs a limit to judge by. Add --fail-slower or --fail-memory.")
    found = compare.compare(old, new, *(MARGIN if limit is None else limit for limit in (limits.slower, limits.memory)))
    print(compare.describe(found), flush=True)
    return gates.exit_code(found, limits, finished=new.get("status", "success") == "success")


def _doctor(arguments: argparse.Namespace) -> int:
    address = parse_address(arguments.server, arguments.header)
    print("Checking the server's machine. The first time, that takes a minute or two.", file=sys.stderr)
    print("\n".join(map(text.printable, asyncio.run(doctor.examine(address)).splitlines())))
    return 0


def _quantize(arguments: argparse.Namespace) -> int:
    address, path = parse_address(arguments.server, arguments.header), arguments.calibrate
    job = quantise.Job(
        arguments.model, address, arguments.format, arguments.size, arguments.out, path and read_workflow(path)
    )
    quantise.check_out(job, path)
    asyncio.run(quantise.run(job))
    return 0


def _tune(arguments: argparse.Namespace) -> int:
    servers = [parse_address(url, arguments.header) for url in arguments.server or [DEFAULT_SERVER]]
    path, stops = arguments.workflow, list[None]()
    limits = Limits(arguments.min_psnr, arguments.max_lpips, arguments.max_memory, arguments.budget)
    workflow, files = read_workflow(path), tune.check_files(path, arguments.out, arguments.html)
    job = tune.Job(path, workflow, servers, limits, arguments.without, files)
    with signals.on_stop(lambda: stops.append(None)):
        if not asyncio.run(_ends_unstopped(tune.run(job), stops)):
            raise UserError(_CANCELLED)
    return 0


def _positive(value: str) -> float:
    with suppress(ValueError):
        if 0 < (number := float(value)) < math.inf:
            return number
    raise argparse.ArgumentTypeError(f"write {value} as a plain number above 0")


def _levers(value: str) -> list[str]:
    if unknown := set(names := [name.strip() for name in value.split(",")]) - set(LEVERS):
        raise argparse.ArgumentTypeError(f"{min(unknown)} is not one of {', '.join(LEVERS)}")
    return names


def _gibibytes(value: str) -> float:
    if value == "card":
        return -1.0
    with suppress(ValueError):
        if 0 < (size := float(value.lower().removesuffix("gib"))) <= 1024:
            return size
    raise argparse.ArgumentTypeError(f"write {value} as a number of GiB up to 1024, such as 11.5, or as card")


def _count(value: str) -> int:
    if not value.isdecimal() or int(value) < 1:
        raise argparse.ArgumentTypeError(f"{value} is not a whole number from 1 up")
    return int(value)


def _percentage(value: str) -> float:
    if not re.fullmatch(r"\d+(\.\d+)?%|[1-9]\d*(\.\d+)?|0", value):  # 0.05 could mean either of two things
        raise argparse.ArgumentTypeError(f"write {value} as a percentage, such as 5%")
    return float(value.rstrip("%")) / 100


def _decibels(value: str) -> float:
    with suppress(ValueError):
        if 0 <= (level := float(value.lower().removesuffix("db"))) <= math.inf:
            return level
    raise argparse.ArgumentTypeError(f"write {value} as a number of decibels, such as 35")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """A word that went astray may be a password, or half of a header that was not quoted."""
        if message.startswith("unrecognized arguments"):
            options = re.findall(r"(?<= )--[a-z-]+(?=[ =]|$)", message)
            message = f"unrecognized arguments: {' '.join(options) or '(not shown). Quote a value that holds spaces'}"
        super().error(without_secrets(re.sub(r"(invalid choice): .* (\(choose)", r"\1 \2", message)))


def _add_header(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--header", action="append", default=[], metavar='"NAME: VALUE"', help="send this with every request"
    )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="dyno", description=__doc__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="profile the demo model, then speed it up")
    demo.add_argument("--server", metavar="URL", help="use this running server instead of starting one")
    demo.add_argument("--serve", action="store_true", help="keep the server running, for the browser")
    demo.add_argument("--folder", type=Path, default=Path("dyno-demo"), help="where the server keeps its files")
    _add_header(demo)
    demo.set_defaults(command=_demo)

    run = commands.add_parser("run", help="profile a workflow")
    run.add_argument("workflow", type=Path, help="as the editor saves or exports it, or a PNG that ComfyUI wrote")
    run.add_argument(
        "--server", action="append", metavar="URL", help=f"default {DEFAULT_SERVER}; repeat it to share a sweep"
    )
    _add_header(run)
    run.add_argument("--json", metavar="FILE", help="write the report; - is the standard output")
    run.add_argument("--html", metavar="FILE", help="write one page with the charts")
    run.add_argument("--csv", metavar="FILE", help="write a row for each variant and sampler")
    run.add_argument("--runs", type=_count, metavar="N", help="one warm-up, then N measured runs")
    run.add_argument(
        "--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help="repeat an input to sweep it"
    )
    run.add_argument("--kernels", action="store_true", help="capture kernels in the last run")
    run.add_argument("--cold", action="store_true", help="unload the server's models, and run every node, each time")
    run.set_defaults(command=_run)

    pair = commands.add_parser("compare", help="compare two reports")
    pair.add_argument("old", type=Path)
    pair.add_argument("new", type=Path)
    pair.add_argument(
        "--fail-slower",
        type=_percentage,
        metavar="5%",
        help="exit 1 if a step or the whole prompt is slower by over this",
    )
    pair.add_argument("--fail-memory", type=_percentage, metavar="5%", help="exit 1 if peak memory grew by over this")
    pair.add_argument("--min-psnr", type=_decibels, metavar="DB", help="exit 1 if a picture or video is less alike")
    pair.add_argument("--fail-noisy", action="store_true", help="exit 3, not 0, where it is too noisy to tell")
    pair.set_defaults(command=_compare)

    search = commands.add_parser("tune", help="find a workflow's quickest settings that keep its outputs")
    search.add_argument("workflow", type=Path, help="as the editor saves or exports it, or a PNG that ComfyUI wrote")
    search.add_argument(
        "--server", action="append", metavar="URL", help=f"default {DEFAULT_SERVER}; repeat it to share the runs"
    )
    _add_header(search)
    search.add_argument("--out", metavar="FILE", help="the tuned workflow; default NAME.tuned.json beside yours")
    search.add_argument("--html", metavar="FILE", help="the page; default beside the tuned workflow")
    search.add_argument(
        "--min-psnr", type=_decibels, default=Limits.min_psnr, metavar="DB", help="of every output; default %(default)g"
    )
    search.add_argument("--max-lpips", type=_positive, metavar="X", help="of pictures; the server needs lpips")
    search.add_argument("--max-memory", type=_positive, metavar="GIB", help="the prompt's peak")
    search.add_argument("--budget", type=_positive, metavar="SECONDS", help="for the whole search; default no limit")
    search.add_argument(
        "--without", type=_levers, action="extend", default=[], metavar="LEVERS", help=f"any of {','.join(LEVERS)}"
    )
    search.set_defaults(command=_tune)

    make = commands.add_parser("quantize", help="make a quantised file of a model")
    make.add_argument("model", metavar="MODEL", help="a file in the server's diffusion_models or checkpoints")
    make.add_argument("--server", metavar="URL", default=DEFAULT_SERVER, help=f"default {DEFAULT_SERVER}")
    _add_header(make)
    make.add_argument("--out", type=Path, metavar="FILE", help="copy it here from the server's output folder")
    make.add_argument("--format", choices=quantise.FORMATS, default="gguf", help="gguf is Q4_K, unless there is a size")
    make.add_argument("--size", type=_gibibytes, default=0.0, metavar="GIB", help="at most; card fits the server's GPU")
    make.add_argument("--calibrate", type=Path, metavar="WORKFLOW", help="one that you use this model in")
    make.set_defaults(command=_quantize)

    check = commands.add_parser("doctor", help="check and time each fast path, for a bug report")
    check.add_argument("--server", metavar="URL", default=DEFAULT_SERVER, help=f"default {DEFAULT_SERVER}")
    _add_header(check)
    check.set_defaults(command=_doctor)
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
