"""A job as one table, with a row for each variant and sampler: as text, and as CSV."""

from __future__ import annotations

import csv
import io
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..profiling.difference import ENOUGH_RUNS, judge, judge_steps, timed_steps
from ..profiling.report import Report
from .groups import Group, names, prompt_groups, sampler_groups
from .text import duration, printable, size, table


class Row(NamedTuple):
    label: str
    variant: str
    sampler: str
    gpu: str
    runs: int
    steps: int | None
    mean_step_ms: float | None
    prompt_ms: float | None
    peak_bytes: float | None
    judged_on: str = ""
    change: float | None = None  # as a ratio to the first variant
    verdict: str = ""
    resident_bytes: float | None = None  # these three where blocks were streamed
    streamed_bytes: float | None = None
    link_wait_ms: float | None = None


def _variant(group: Group) -> str:
    return group.last.get("variant") or ""


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _streaming(group: Group) -> dict[str, Any]:
    each = [facts for runs in group.repeats for run in runs if (facts := run["memory"].get("streaming"))]
    waits = [facts["wait_ms"] for facts in each if facts.get("wait_ms") is not None]
    held = {key: each[-1][key] for key in ("resident_bytes", "streamed_bytes")} if each else {}
    return held | {"link_wait_ms": _mean(waits)}


def _against(first: Group, group: Group) -> dict[str, Any]:
    times = [each.figures("timing", "end_to_end_ms") for each in (first, group)]
    if first.timed and group.timed and min(map(len, times)) < ENOUGH_RUNS:
        judged_on, found = "step", judge_steps(first.timed, group.timed)
    elif all(times):
        judged_on, found = "whole prompt", judge(*times)  # type: ignore[arg-type]
    else:
        return {}
    return {"judged_on": judged_on, "change": found.ratio, "verdict": str(found)}


def _rows(report: Report, order: Sequence[str]) -> list[tuple[str, Row]]:
    groups = sampler_groups(report) or prompt_groups(report)
    groups.sort(key=lambda group: order.index(_variant(group)))
    rows: list[Row] = []
    firsts: dict[tuple[str, str], Group] = {}
    for group in groups:
        label = group.label.removesuffix(_variant(group)).removesuffix(", ")
        peaks = (group.figures("memory", "prompt_peak", f"{source}_bytes") for source in ("device", "process"))
        row = Row(
            group.label,
            _variant(group),
            group.title,
            group.gpu,
            len(group.repeats),
            sum(len(run["steps"]) for run in group.repeats[-1]) or None,
            _mean([step["ms"] for run in group.timed for step in timed_steps(run)]),
            _mean(group.figures("timing", "end_to_end_ms")),
            max(next(filter(None, peaks), ()), default=None),
            **_streaming(group),
        )
        first = firsts.setdefault((label, group.sampler), group)
        if first is not group:
            row = row._replace(**_against(first, group) if first.gpu == group.gpu else {"verdict": "on another GPU"})
        rows.append(row)
    return list(zip(names(groups), rows, strict=True))


def as_text(report: Report, order: Sequence[str]) -> str:
    def change(row: Row) -> str:
        return row.verdict if row.change is None else f"{row.judged_on} {row.change - 1:+.1%}, {row.verdict}"

    def streamed(row: Row) -> list[str]:
        if row.streamed_bytes is None:
            return ["all", "", ""]
        return [size(row.resident_bytes), size(row.streamed_bytes), duration(row.link_wait_ms)]

    rows = _rows(report, order)
    streams = any(row.streamed_bytes for _, row in rows)
    titles = ["", "runs", "steps", "mean step", "whole prompt", "peak memory"]
    lines: list[Sequence[object]] = [titles + ["resident", "streamed", "link wait"] * streams + ["against the first"]]
    for name, row in rows:
        figures = [duration(row.mean_step_ms), duration(row.prompt_ms), size(row.peak_bytes), *streamed(row) * streams]
        lines.append([name, row.runs, row.steps or 0, *figures, change(row)])
    return table(lines)


def _cell(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, quoted or not. An apostrophe keeps it text."""
    if not isinstance(value, str):
        return round(value, 4) if isinstance(value, float) else value
    return "'" * printable(value).lstrip().startswith(("=", "+", "-", "@")) + printable(value)


def as_csv(report: Report, order: Sequence[str]) -> str:
    text = io.StringIO()
    rows = [Row._fields, *(map(_cell, row) for _, row in _rows(report, order))]
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(rows)
    return text.getvalue()
