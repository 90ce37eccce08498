"""A job as one table, with a row for each variant and sampler: as text, and as CSV."""

from __future__ import annotations

import csv
import io
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..profiling.difference import ENOUGH_RUNS, judge, judge_steps, timed_steps
from ..profiling.report import Report
from .comparison import likeness_of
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
    change_percent: float | None = None  # against the first variant, as are the verdict and the likeness
    verdict: str = ""
    resident_bytes: float | None = None  # these three where blocks were streamed
    streamed_bytes: float | None = None
    link_wait_ms: float | None = None
    pictures_per_second: float | None = None
    likeness: str = ""
    psnr_db: float | None = None
    server: str = ""


def _variant(group: Group) -> str:
    return group.last.get("variant") or ""


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _streaming(group: Group) -> dict[str, Any]:
    each = [facts for runs in group.repeats for run in runs if (facts := run["memory"].get("streaming"))]
    waits = [facts["wait_ms"] for facts in each if facts.get("wait_ms") is not None]
    held = {key: each[-1][key] for key in ("resident_bytes", "streamed_bytes")} if each else {}
    return held | {"link_wait_ms": _mean(waits)}


def _step_ms(group: Group) -> float | None:
    return _mean([step["ms"] for run in group.timed for step in timed_steps(run)])


def _against(first: Group, group: Group) -> dict[str, Any]:
    """By the runs on servers that ran both. Two servers differ by more than many a lever gains."""
    if not (shared := set(first.servers) & set(group.servers)):
        return {"verdict": "on another server"}
    first, group = first.on(shared), group.on(shared)
    times = [each.figures("timing", "end_to_end_ms") for each in (first, group)]
    if first.timed and group.timed and min(map(len, times)) < ENOUGH_RUNS:
        judged_on, found, (old, new) = "step", judge_steps(first.timed, group.timed), map(_step_ms, (first, group))
    elif all(times):
        judged_on, found, (old, new) = "whole prompt", judge(times[0], times[1]), map(_mean, times)
    else:
        return {}
    return {"judged_on": judged_on, "change_percent": old and new and 100 * (new / old - 1), "verdict": str(found)}


def _likeness(report: Report, order: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Of each later variant's least alike output."""
    outputs = {_variant(group): group.outputs for group in prompt_groups(report) if group.outputs}
    found = {}
    for variant in (variant for variant in order[1:] if variant in outputs and order[0] in outputs):
        worst = min(likeness_of("", outputs[order[0]], outputs[variant]), key=lambda each: each.psnr or 0)
        found[variant] = {"likeness": str(worst), "psnr_db": worst.psnr}
    return found


def _rows(report: Report, order: Sequence[str]) -> list[tuple[str, Row]]:
    groups = sampler_groups(report) or prompt_groups(report)
    groups.sort(key=lambda group: order.index(_variant(group)))
    rows, likeness = list[Row](), _likeness(report, order)
    firsts: dict[tuple[str, str], Group] = {}
    for group in groups:
        label = group.label.removesuffix(_variant(group)).removesuffix(", ")
        peaks = (group.figures("memory", "prompt_peak", f"{source}_bytes") for source in ("device", "process"))
        rates = group.figures("timing", "images_per_second")
        row = Row(
            group.label,
            _variant(group),
            group.title,
            group.gpu,
            len(group.repeats),
            sum(len(run["steps"]) for run in group.repeats[-1]) or None,
            _step_ms(group),
            _mean(group.figures("timing", "end_to_end_ms")),
            max(next(filter(None, peaks), ()), default=None),
            **_streaming(group),
            **likeness.get(_variant(group), {}),
            pictures_per_second=statistics.harmonic_mean(rates) if rates else None,
            server=" ".join(group.servers),
        )
        first = firsts.setdefault((label, group.sampler), group)
        if first is not group:
            row = row._replace(**_against(first, group))
        rows.append(row)
    return list(zip(names(groups), rows, strict=True))


def as_text(report: Report, order: Sequence[str]) -> str:
    def change(row: Row) -> str:
        return (
            row.verdict if row.change_percent is None else f"{row.judged_on} {row.change_percent:+.1f}%, {row.verdict}"
        )

    def streamed(row: Row) -> list[str]:
        if row.streamed_bytes is None:
            return ["all", "", ""]
        return [size(row.resident_bytes), size(row.streamed_bytes), duration(row.link_wait_ms)]

    rows = _rows(report, order)
    streams, alike = (any(getattr(row, name) for _, row in rows) for name in ("streamed_bytes", "likeness"))
    several = len({row.server for _, row in rows}) > 1
    titles = ["", "runs", "steps", "mean step", "whole prompt", "pictures/s", "peak memory"]
    titles += ["resident", "streamed", "link wait"] * streams + ["server"] * several + ["likeness"] * alike
    lines: list[Sequence[object]] = [[*titles, "against the first"]]
    for name, row in rows:
        rate = f"{row.pictures_per_second:.3g}" if row.pictures_per_second else ""
        figures = [duration(row.mean_step_ms), duration(row.prompt_ms), rate, size(row.peak_bytes)]
        more = streamed(row) * streams + [row.server] * several + [row.likeness] * alike
        lines.append([name, row.runs, row.steps or 0, *figures, *more, change(row)])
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
