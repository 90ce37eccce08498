"""Compares two reports, and decides whether a slow-down is real."""

from __future__ import annotations

import statistics
from collections import defaultdict
from typing import Any, NamedTuple

from ..fairness import differences
from ..report import Report, Run
from ..summary_stats import ratio_interval
from .errors import UserError
from .text import duration, table

Key = tuple[str, str]  # label and machine


class Row(NamedTuple):
    name: str
    old_ms: float
    new_ms: float
    ratio: float
    low: float | None
    high: float | None
    changes: list[str]

    def slower_than(self, limit: float) -> bool:
        return self.ratio > 1 + limit and self.low is not None and self.low > 1

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "too few steps to tell"
        return "slower" if self.low > 1 else "faster" if self.high < 1 else "no difference"


def _steady_ms(run: Run) -> list[float]:
    steady = (step for step in run["steps"] if not step.get("first") and not step.get("captured"))
    return [max(step["ms"], 1e-9) for step in steady]  # they are compared by their logarithms


def _groups(report: Report, side: str) -> dict[Key, list[Run]]:
    groups: dict[Key, list[Run]] = defaultdict(list)
    several = len(report.get("machines") or ()) > 1
    for run in report["runs"]:
        if run.get("status", "success") == "success" and _steady_ms(run):
            groups[str(run.get("label", "")), str(run.get("machine")) if several else ""].append(run)
    if not groups:
        raise UserError(
            f"The {side} report has no finished run with two steps or more, so there is nothing to compare."
        )
    return groups


def _samples(runs: list[Run], by_run: bool) -> list[float]:
    """Steps of one run share its luck, so where there are repeats each run is one sample."""
    if by_run:
        return [statistics.fmean(_steady_ms(run)) for run in runs]
    if any(step.get("cached") for run in runs for step in run["steps"]):
        # Cached and computed steps differ by design, so only the computed ones show the noise.
        every = [ms for run in runs for ms in _steady_ms(run)]
        computed = [
            ms for run in runs for ms in _steady_ms({"steps": [s for s in run["steps"] if not s.get("cached")]})
        ] or every
        return [ms * statistics.fmean(every) / statistics.fmean(computed) for ms in computed]
    return [ms for run in runs for ms in _steady_ms(run)]


def _row(key: Key, old: list[Run], new: list[Run]) -> Row:
    before, after = (_samples(runs, by_run=min(len(old), len(new)) >= 3) for runs in (old, new))
    changes = differences(old[-1].get("settings") or {}, new[-1].get("settings") or {})
    name = " on ".join(filter(None, key)) or "run"
    return Row(
        name,
        statistics.geometric_mean(before),
        statistics.geometric_mean(after),
        *ratio_interval(before, after),
        changes,
    )


def compare(old: Report, new: Report) -> tuple[list[Row], list[str]]:
    """A row for each label in both, and the labels in only one."""
    before, after = _groups(old, "old"), _groups(new, "new")
    if len(before) == len(after) == 1:  # whatever they are called
        before = dict(zip(after, before.values(), strict=True))
    if not before.keys() & after.keys():
        raise UserError("The two reports have no label in common. Run the same workflow with the same --set for both.")
    alone = [" on ".join(filter(None, key)) for key in sorted(before.keys() ^ after.keys())]
    return [_row(key, before[key], runs) for key, runs in after.items() if key in before], alone


def describe(old: Report, new: Report, rows: list[Row], alone: list[str]) -> str:
    def interval(row: Row) -> str:
        return "" if row.low is None or row.high is None else f"{row.low - 1:+.1%} to {row.high - 1:+.1%}"

    lines: list[Any] = [("", "old step", "new step", "change", "99% interval", "")]
    lines += [
        (r.name, duration(r.old_ms), duration(r.new_ms), f"{r.ratio - 1:+.1%}", interval(r), r.verdict) for r in rows
    ]
    notes = [("Environment:", change) for change in differences(old["environment"], new["environment"])]
    notes += [(f"{row.name}:", change) for row in rows for change in row.changes]
    notes += [("In one report only:", name) for name in alone]
    return "\n\n".join([table(lines), table(notes) if notes else "The environment and the settings are the same."])
