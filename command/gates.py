"""Holds a comparison to its limits. A gate never passes on what it cannot judge."""

from __future__ import annotations

from dataclasses import dataclass

from ..workflows.errors import UserError
from .comparison import Comparison, Row
from .text import duration, printable, warn

PASSED, FAILED, CANNOT_JUDGE, TOO_NOISY = 0, 1, 2, 3


@dataclass(frozen=True)
class Limits:
    slower: float | None = None
    memory: float | None = None
    psnr: float | None = None
    fail_noisy: bool = True


def _over(rows: list[Row]) -> list[str]:
    return [row.name for row in rows if row.difference.exceeds_margin()]


def _unjudged(found: Comparison, limits: Limits, finished: bool) -> str | None:
    too_short = not found.times or any(row.difference.error is None for row in found.times)
    if found.alone or not finished or (limits.slower is not None and too_short and not found.mixes_cold_and_warm):
        return "some runs are missing, unfinished or too short. Repeat them with --runs 3."
    if found.unlike_repeats:
        return "runs that are not alike share a label. Give each workflow a label, or a report, of its own."
    if limits.slower is not None and found.mixes_cold_and_warm:
        return "only one report was made with --cold. Make both in the same way."
    if limits.memory is not None and not found.memory:
        return "the reports have no figure for memory in common. Make both with dyno run, on one kind of device."
    if limits.psnr is not None and (found.without_outputs or not found.outputs):
        return (
            "a report has no picture or video. Make both with this Dyno's `dyno run --json`, and save or preview one."
        )
    return None


def exit_code(found: Comparison, limits: Limits, finished: bool) -> int:
    if limits.slower is limits.memory is limits.psnr is None:
        return PASSED
    times, memory = found.times * (limits.slower is not None), found.memory * (limits.memory is not None)
    unlike = [o.name for o in found.outputs if limits.psnr is not None and (o.psnr is None or o.psnr < limits.psnr)]
    failures = [
        (f"Slower by more than {100 * (limits.slower or 0):g}%", _over(times)),
        (f"More memory by over {100 * (limits.memory or 0):g}%", _over(memory)),
        (f"Less alike than {limits.psnr or 0:g} dB", unlike),
    ]
    if said := [printable(f"{what}: {'; '.join(names)}") for what, names in failures if names]:
        nodes = [f"{name}, {duration(old)} to {duration(new)}" for name, old, new in found.slower_nodes]
        said += [printable(f"The time went to: {'; '.join(nodes)}")] if nodes and _over(times) else []
        print("", *said, sep="\n")
        return FAILED
    if reason := _unjudged(found, limits, finished):
        raise UserError(f"The gate cannot pass: {reason}")
    noisy = [row for row in times + memory if row.difference.exceeds_margin() is None]
    for name, seen in noisy:
        question = f"whether {seen.ratio - 1:+.1%} is within {100 * seen.margin:g}%"
        warn(f"{name}: too noisy to tell {question}: {seen.advice(gate=True)}.")
    return TOO_NOISY if noisy and limits.fail_noisy else PASSED
