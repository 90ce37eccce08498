"""Compares two reports: each sampler's steps, the whole prompt, its peak memory and its outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..profiling.difference import ENOUGH_RUNS, MARGIN, Difference, judge, judge_steps
from ..profiling.fairness import Change, differences, has_inputs, workflow_changes
from ..profiling.report import Report
from ..workflows.errors import UserError
from . import likeness
from .groups import Group, figure_at, pair_up, prompt_groups, sampler_groups
from .text import duration, printable, size, table

MOST_NODES = 5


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


class NodeTime(NamedTuple):
    name: str
    old_ms: float  # 0 where it did not run
    new_ms: float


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
    knows_the_workflows: bool = False
    unlike_repeats: list[str] = field(default_factory=list)  # how the runs of one report, under one label, differ
    slower_nodes: list[NodeTime] = field(default_factory=list)  # the worst first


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


def likeness_of(name: str, old: list[dict[str, Any]], new: list[dict[str, Any]]) -> list[Likeness]:
    if len(old) != len(new):
        return [Likeness(_named(name, f"{len(old)} outputs, now {len(new)}"), None)]
    return [
        Likeness(
            _named(name, f"output {i} (node {b['node']})"), likeness.psnr(a, b) if a["shape"] == b["shape"] else None
        )
        for i, (a, b) in enumerate(zip(old, new, strict=True), 1)
    ]


def _node_times(group: Group) -> dict[str, tuple[str, float]]:
    """By id: its title, and its mean time over the prompts."""
    found: dict[str, tuple[str, float]] = {}
    prompts = group.nodes
    for node in (node for nodes in prompts for node in nodes):
        before = found.get(key := str(node.get("id")), ("", 0.0))[1]
        found[key] = str(node.get("title")), before + (figure_at(node, "ms") or 0.0) / len(prompts)
    return found


def _compare_workflows(found: Comparison, pairs: list[tuple[str, Group, Group]]) -> list[Change]:
    changes = []
    found.knows_the_workflows = bool(pairs) and all(has_inputs(g.nodes[-1]) for pair in pairs for g in pair[1:])
    for name, before, after in pairs:
        name *= len(pairs) > 1
        changes += (own := workflow_changes(before.nodes[-1], after.nodes[-1]))
        found.changes += [(f"{name or 'Workflow'}:", change.text) for change in own]
        for group in (before, after):
            within = (change for nodes in group.nodes[:-1] for change in workflow_changes(nodes, group.nodes[-1]))
            found.unlike_repeats += [change.text for change in within if not change.is_seed]
        old = _node_times(before)
        for key, (title, ms) in _node_times(after).items():
            found.slower_nodes.append(NodeTime(_named(name, f"{title} #{key}"), old.get(key, ("", 0.0))[1], ms))
    worst_first = sorted(found.slower_nodes, key=lambda node: node.old_ms - node.new_ms)[:MOST_NODES]
    least = max([1.0, *((node.new_ms - node.old_ms) / 10 for node in worst_first)])
    found.slower_nodes = [node for node in worst_first if node.new_ms - node.old_ms >= least]
    return changes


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
    widgets = _compare_workflows(found, prompt_pairs)
    for name, before, after in sampler_pairs:
        found.times.append(Row(_named(name, "step"), judge_steps(before.timed, after.timed, margin)))
        was, now = (group.last.get("settings") or {} for group in (before, after))
        found.changes += [(f"{name or 'run'}:", change) for change in differences(was, now, widgets)]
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
        if before.outputs and after.outputs:
            found.outputs += likeness_of(name, before.outputs, after.outputs)
        else:
            found.without_outputs.append(name)
    if not found.memory:
        found.memory = [row for pair in sampler_pairs for row in _memory(*pair, "peak", memory_margin)]
    if found.mixes_cold_and_warm:
        found.remarks.append("Only one report was made with --cold, so the whole prompt is not judged.")
    elif not prompt_pairs or judged_whole < len(prompt_pairs):
        why = "there are fewer than three runs" if prompt_pairs else "a report is from an older Dyno, or from Compare"
        found.remarks.append(f"Judged on the steps only, not on the whole prompt, where {why}. Use --runs 3 or more.")
    if found.unlike_repeats:
        found.remarks.append(printable(f"The runs of one report are not alike: {found.unlike_repeats[0]}."))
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
    if found.knows_the_workflows:
        parts.append(table(notes) or "The environment, the settings and the workflow are the same.")
    else:
        parts += [table(notes) or "No recorded setting differs.", "A report does not say what its workflow was."]
    return "\n\n".join(filter(None, parts))


def as_data(found: Comparison) -> dict[str, Any]:
    def one(row: Row) -> dict[str, Any]:
        seen = row.difference
        interval = seen.interval and [100 * (end - 1) for end in seen.interval]
        figures = {"old": seen.old, "new": seen.new, "change_percent": 100 * (seen.ratio - 1)}
        return {"name": row.name, **figures, "interval_percent": interval, "verdict": seen.verdict}

    return {
        "times_ms": list(map(one, found.times)),
        "memory_bytes": list(map(one, found.memory)),
        "outputs": [{"name": o.name, "psnr": o.psnr, "identical": o.psnr == math.inf} for o in found.outputs],
        "slower_nodes": [node._asdict() for node in found.slower_nodes],
        "changes": [" ".join(change) for change in found.changes],
        "in_one_report_only": found.alone,
        "remarks": found.remarks,
    }
