"""A search as plain data, for the terminal, the page, the editor and scripts.

Every word about a setting is worked out here from the figures of its row, so the two cannot disagree."""

from __future__ import annotations

import math
import statistics
from typing import Any

from ..profiling.difference import judge_pairs
from ..workflows.trial import IDENTICAL_DB
from .evidence import FEWEST_PAIRS, WORTH_KEEPING, Evidence
from .search import MOST_UNSEEN, Search
from .setting import ORIGINAL, Setting

TUNED, NOTHING_HELPS, UNFINISHED = "tuned", "nothing_helps", "unfinished"
_CAVEAT = "Each run is timed against an original just before it. A row's time is that share of the original's mean."


def _why_not(search: Search, found: Evidence, winner: Setting | None) -> str | None:
    """Only a setting that breaks a limit, or that looks quicker than the winner, needs a reason."""
    if broken := found.broken(search.limits):
        return broken
    if found.is_idle:
        return "What it adds did not act."
    if found.varies and found.setting != winner:
        return "Its seeds keep to the limits, but vary so much that others may not."
    best = search.tried[winner].share if winner and winner != ORIGINAL else 1.0
    if winner is None or found.share >= best:
        return None
    if found.share >= WORTH_KEEPING * best:
        return f"Its lead is under {1 - WORTH_KEEPING:.0%}."
    if search.is_cut_short and not found.is_passed_over:
        return "The time ran out before its lead was checked."
    return "Its lead is within the noise."


def row(search: Search, found: Evidence, winner: Setting | None = None) -> dict[str, Any]:
    """Its quality is that of its worst seed."""
    runs, is_original = [run for run in found.runs if not run.problem], found.setting == ORIGINAL
    psnr = min((run.psnr for run in runs), default=None)
    figures: dict[str, Any] = {"label": str(found.setting), "winner": found.setting == winner and not is_original}
    figures["problem"] = None if is_original else _why_not(search, found, winner)
    figures |= {"psnr": psnr, "identical": psnr == IDENTICAL_DB, "seeds": len(found.by_seed)}
    figures["lpips"] = max((run.lpips for run in runs if run.lpips is not None), default=None)
    figures |= dict.fromkeys(("ms", "speedup", "speedup_interval", "sampling_speedup", "peak_bytes"))
    originals = {run.original_ms for each in (found, *search.tried.values()) for run in each.runs if run.original_ms}
    originals |= {run.original_ms for run in search.bench.originals if run.original_ms}
    pairs = found.pairs()
    if originals and (is_original or pairs):
        figures |= {"ms": statistics.geometric_mean(originals) * found.share, "speedup": 1 / found.share}
        figures["sampling_speedup"] = 1 / judge_pairs(found.pairs(sampling=True) or [(1.0, 1.0)]).ratio
        figures["peak_bytes"] = max((run.peak_bytes for run in runs if run.is_timed), default=None)
        # The interval of two pairs is too wide to say anything.
        if not is_original and len(pairs) >= FEWEST_PAIRS and (interval := judge_pairs(pairs).interval):
            figures["speedup_interval"] = [1 / end for end in reversed(interval)]
    return figures


def rows(search: Search, winner: Setting | None = None) -> list[dict[str, Any]]:
    every = [Evidence(ORIGINAL, search.bench.originals), *search.tried.values()]
    return [row(search, found, winner) for found in every if found.runs]


def _certainty(search: Search, found: Evidence) -> str:
    seeds, gains = len(found.by_seed), sorted(1 / share for share in found.shares)
    speed = (
        "It was timed once"
        if len(gains) == 1
        else f"Its {len(gains)} timings ran from {gains[0]:.2f} to {gains[-1]:.2f}"
    )
    if not search.menu.has_seeds:
        return f"{speed}. The workflow has no seed, so it was checked on its one input."
    checked = f"{speed}, and it kept the limits on all {seeds} seeds"
    if found.setting.is_exact:
        return f"{checked}. It changes only rounding."
    if search.is_sure(found):
        return f"{checked}, with a margin that few other seeds will miss."
    return (
        f"{checked}. That is not sure: about 1 seed in {seeds + 1} will be worse than the worst of those. "
        f"The whole check takes {MOST_UNSEEN - search.unseen(found)} more seeds."
        if search.unseen(found) < MOST_UNSEEN
        else f"{checked}, but they vary so much that others may not."
    )


def _conclusion(search: Search, winner: Setting) -> str:
    if winner != ORIGINAL:
        figures = row(search, found := search.tried[winner])
        quality = "identical outputs" if figures["identical"] else f"{figures['psnr']:.1f} dB at worst"
        return (
            f"Best: {winner}. It is {figures['speedup']:.2f} times as fast, and its sampling "
            f"{figures['sampling_speedup']:.2f} times, with {quality}. {_certainty(search, found)}"
        )
    if not search.is_cut_short:
        return "Nothing that was tried is quicker within the limits, so the workflow is unchanged."
    each_s = (search.bench.originals[-1].ms or 0) / 1e3
    return (
        "Not finished: the time budget ran out before a setting was shown to help. "
        f"A run took {each_s:.1f} s, and a budget of {useful_budget_s(search)} s would do."
    )


def useful_budget_s(search: Search) -> int:
    """A budget that was large enough and still ran out is doubled."""
    given = search.limits.budget_s or 0
    return math.ceil(search.useful_budget_s if search.useful_budget_s > 1.5 * given else 2 * given)


def _side_by_side(search: Search, winner: Setting) -> list[dict[str, Any]]:
    """The winner's outputs, or else those of the last setting that was checked."""
    shown = {each.setting: run.previews for each in search.tried.values() for run in each.runs if run.previews}
    setting = winner if winner != ORIGINAL else next(reversed(shown), ORIGINAL)
    return [{"label": str(setting), **pair} for pair in shown.get(setting, ())]


def _untried(search: Search) -> list[str]:
    measured = {choice.label for setting in search.tried for choice in setting.choices}
    labels = dict.fromkeys(c.label for setting in search.untried for c in setting.choices if c.label not in measured)
    return [f"The time budget left no room for: {', '.join(labels)}."] if labels and search.is_cut_short else []


def describe(search: Search, winner: Setting) -> dict[str, Any]:
    status = TUNED if winner != ORIGINAL else UNFINISHED if search.is_cut_short else NOTHING_HELPS
    return {
        "status": status,
        "sure": search.is_sure(search.tried[winner]) if status == TUNED else status == NOTHING_HELPS,
        "budget_ran_out": search.is_cut_short,
        "useful_budget_s": useful_budget_s(search) if status == UNFINISHED else None,
        "conclusion": _conclusion(search, winner),
        "min_psnr": search.limits.min_psnr,
        "rows": rows(search, winner),
        "caveat": _CAVEAT,
        "outputs": _side_by_side(search, winner),
        "left_out": [*search.menu.left_out, *_untried(search)],
        "prompts": search.bench.runs,
        "seconds": search.clock() - search.started,
    }
