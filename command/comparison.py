"""Compares two reports: each sampler's steps, the whole prompt, its peak memory and its outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..profiling.difference import ENOUGH_RUNS, MARGIN, Difference, judge, judge_steps
from ..profiling.fairness import differences
from ..profiling.report import Report
from ..workflows.errors import UserError
from . import likeness
from .groups import Group, pair_up, prompt_groups, sampler_groups
from .text import duration, size, table


class Row(NamedTuple):
    name: str
    difference: Difference


class Likeness(NamedTuple):
    name: str
    psnr: float | None  # None: of another size

    def __str__(self) -> str:
        return (
            "of another size" if self.psnr is None else "identical" if self.psnr == math.inf else f"{self.psnr:.1f} dB"
        )


@dataclass
class Comparison:
    times: list[Row] = field(default_factory=list)
    memory: list[Row] = field(default_factory=list)
    outputs: list[Likeness] = field(default_factory=list)
    alone: list[str] = field(default_factory=list)
    without_outputs: list[str] = field(default_factory=list)
    mixes_cold_and_warm: bool = False
    remarks: list[str] = field(default_factory=list)
    changes: list[tuple[str, str]] = field(default_factory=list)


def _named(*parts: str) -> str:
    return ": ".join(filter(None, parts))


def _memory(name: str, old: Group, new: Group, scope: str, margin: float) -> list[Row]:
    rows = {}
    for source in ("torch", "device", "process"):
        before, after = (group.figures("memory", scope, f"{source}_bytes") for group in (old, new))
        if before and after:
            found = judge(before, after, margin)
            # A peak hardly varies, so a single one is taken at its word.
            found = found if found.error is not None else replace(found, error=0.0, count=2)
            rows[source] = Row(_named(name, f"peak memory ({source})"), found)
    # Beside a GPU, the process's memory is mostly files that the system may drop at any time.
    return [row for source, row in rows.items() if source != "process"] or list(rows.values())


def _outputs(group: Group) -> list[dict[str, Any]]:
    return next((run["outputs"] for runs in reversed(group.repeats) for run in runs if run.get("outputs")), [])


def _likeness(name: str, old: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[Likeness]:
    if len(old) != len(new):
        return [Likeness(_named(name, f"{len(old)} outputs, now {len(new)}"), None)]
    return [
        Likeness(
            _named(name, f"output {i} (node {b['node']})"), likeness.psnr(a, b) if a["shape"] == b["shape"] else None
        )
        for i, (a, b) in enumerate(zip(old, new, strict=True), 1)
    ]


def compare(old: Report, new: Report, margin: float = MARGIN, memory_margin: float = MARGIN) -> Comparison:
    samplers = [[group for group in sampler_groups(report) if group.timed] for report in (old, new)]
    prompts = [prompt_groups(report) for report in (old, new)]
    for side, own_samplers, own_prompts in zip(("old", "new"), samplers, prompts, strict=True):
        if not own_samplers and not own_prompts:
            raise UserError(f"The {side} report has no finished run that can be timed, so there is nothing to compare.")
    sampler_pairs, alone = pair_up(*samplers)
    prompt_pairs, prompts_alone = pair_up(*prompts) if all(prompts) else ([], [])
    if not sampler_pairs and not prompt_pairs:
        raise UserError("The two reports have no label in common. Run the same workflow with the same --set for both.")
    found = Comparison(alone=alone or prompts_alone)
    found.changes += [("Environment:", change) for change in differences(old["environment"], new["environment"])]
    for name, before, after in sampler_pairs:
        found.times.append(Row(_named(name, "step"), judge_steps(before.timed, after.timed, margin)))
        settings = (group.last.get("settings") or {} for group in (before, after))
        found.changes += [(f"{name or 'run'}:", change) for change in differences(*settings)]
    judged_whole = 0
    for name, before, after in prompt_pairs:
        name *= len(prompt_pairs) > 1
        times = [group.figures("timing", "end_to_end_ms") for group in (before, after)]
        if bool(before.last.get("cold")) != bool(after.last.get("cold")):
            found.mixes_cold_and_warm = True
        elif min(map(len, times)) >= ENOUGH_RUNS:
            found.times.append(Row(_named(name, "whole prompt"), judge(times[0], times[1], margin)))
            judged_whole += 1
        found.memory += _memory(name, before, after, "prompt_peak", memory_margin)
        if _outputs(before) and _outputs(after):
            found.outputs += _likeness(name, _outputs(before), _outputs(after))
        else:
            found.without_outputs.append(name)
    if not found.memory:
        found.memory = [row for pair in sampler_pairs for row in _memory(*pair, "peak", memory_margin)]
    if found.mixes_cold_and_warm:
        found.remarks.append("Only one report was made with --cold, so the whole prompt is not judged.")
    elif not prompt_pairs or judged_whole < len(prompt_pairs):
        why = "there are fewer than three runs" if prompt_pairs else "a report is from an older Dyno, or from Compare"
        found.remarks.append(f"Judged on the steps only, not on the whole prompt, where {why}. Use --runs 3 or more.")
    if any(row.difference.by_steps for row in found.times):
        found.remarks.append("The steps of single runs do not show how much one run differs from the next.")
    return found


def describe(found: Comparison) -> str:
    def line(row: Row, show: Any) -> tuple[str, ...]:
        seen = row.difference
        interval = (
            "{:+.1%} to {:+.1%}".format(*(end - 1 for end in seen.interval)) if seen.error and seen.interval else ""
        )
        verdict = {"slower": "more", "faster": "less"}.get(str(seen), seen) if show is size else seen
        return row.name, show(seen.old), show(seen.new), f"{seen.ratio - 1:+.1%}", interval, str(verdict)

    lines: list[tuple[str, ...]] = [("", "old", "new", "change", "97% interval", "")]
    lines += [line(row, duration) for row in found.times] + [line(row, size) for row in found.memory]
    notes = found.changes + [("In one report only:", name) for name in found.alone]
    parts = [table(lines), table([(f"{output.name}:", output) for output in found.outputs]), "\n".join(found.remarks)]
    return "\n\n".join([*filter(None, parts), table(notes) or "The environment and the settings are the same."])
