"""The report of a prompt in which nothing was sampled: one run with its nodes and no steps."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import TYPE_CHECKING

from ....profiling.prompt_marker import report_name
from ....profiling.recorder import new_run
from ....profiling.report import Report, new_report, to_json, write_atomically
from ...host import outputs
from ...host.facts import describe_environment

if TYPE_CHECKING:
    from .node_clock import NodeClock


def save(path: Path, report: Report) -> None:
    try:
        write_atomically(path, to_json(report))
    except OSError as fault:  # a full disk must not cost the picture too
        logging.error("Dyno could not write %s: %s", path, fault)


def save_unsampled(clock: NodeClock) -> None:
    finished = clock.all_finished()
    run = new_run("", clock.started_at, "success" if finished else "failed", {}, [])
    run |= {"prompt_id": clock.prompt_id, "nodes": clock.rows()}
    run["timing"]["end_to_end_ms"] = clock.elapsed_ms()
    run["memory"]["peak"] = run["memory"]["prompt_peak"] = dict(clock.peak.highest)
    status = "success" if finished else "stopped"
    report = new_report(describe_environment(clock.device), [run], status, prompt_id=clock.prompt_id)
    save(outputs.folder() / report_name(clock.prompt_id), report)
