"""A search as plain data, for the terminal, the page and the editor."""

from __future__ import annotations

import statistics
from typing import Any

from ..profiling.difference import judge
from .levers import ORIGINAL, Setting
from .limits import IDENTICAL_DB
from .search import Search, Trial


def row(search: Search, trial: Trial, winner: Setting | None = None) -> dict[str, Any]:
    """Its quality is that of its worst seed."""
    runs = [run for run in trial.runs if not run.problem]
    psnr = min((run.psnr for run in runs), default=None)
    found: dict[str, Any] = {"label": str(trial.setting), "winner": trial.setting == winner, "problem": trial.rejection}
    found |= {"psnr": psnr, "identical": psnr == IDENTICAL_DB, "seeds": len({run.seed for run in runs})}
    found["lpips"] = max((run.lpips for run in runs if run.lpips is not None), default=None)
    found |= dict.fromkeys(("ms", "speedup", "speedup_interval", "sampling_speedup", "peak_bytes"))
    if timed := [run for run in runs if run.ms is not None]:
        whole = trial.against(search.original)
        theirs, ours = ([run.sampling_ms or 0.0 for run in side if run.ms] for side in trial.sides(search.original))
        sampling = judge(theirs, ours)
        found |= {"ms": whole.new, "speedup": 1 / whole.ratio, "sampling_speedup": 1 / sampling.ratio}
        found["peak_bytes"] = max(run.peak_bytes for run in timed)
        if whole.interval and trial is not search.original:
            found["speedup_interval"] = [1 / end for end in reversed(whole.interval)]
    return found


def rows(search: Search, winner: Setting | None = None) -> list[dict[str, Any]]:
    return [row(search, trial, winner) for trial in search.trials.values() if trial.runs]


def _conclusion(search: Search, winner: Setting, has_seeds: bool) -> str:
    if winner == ORIGINAL:
        if not search.out_of_time:
            return "Nothing that was tried is quicker within the limits, so the workflow is unchanged."
        each_s = statistics.median(run.ms for run in search.original.runs if run.ms is not None) / 1e3
        return f"The time budget ran out before a setting was shown to help. One run takes {each_s:.1f} s."
    trial = search.trials[winner]
    found = row(search, trial)
    quality = "identical outputs" if found["identical"] else f"{found['psnr']:.1f} dB at worst"
    checked = (
        f"on {len(trial.unseen)} seeds that the search did not use" if has_seeds else "on its one input: it has no seed"
    )
    return (
        f"Best: {winner}. It is {found['speedup']:.2f} times as fast, and its sampling {found['sampling_speedup']:.2f} "
        f"times, with {quality}. It was checked {checked}."
    )


def _side_by_side(search: Search, winner: Setting) -> list[dict[str, Any]]:
    """The winner's outputs, or else those of the last setting that came as far as unseen seeds."""
    checked = [trial for trial in search.trials.values() if trial.unseen and trial.unseen[0][1].previews]
    if (shown := next((t for t in checked if t.setting == winner), checked[-1] if checked else None)) is None:
        return []
    pairs = zip(*(run.previews for run in shown.unseen[0]), strict=False)
    return [{"label": str(shown.setting), "original": theirs, "tuned": ours} for theirs, ours in pairs]


def describe(search: Search, winner: Setting, left_out: list[str], has_seeds: bool) -> dict[str, Any]:
    late = ", ".join(dict.fromkeys(search.out_of_time))
    return {
        "conclusion": _conclusion(search, winner, has_seeds),
        "helps": winner != ORIGINAL,
        "min_psnr": search.limits.min_psnr,
        "rows": rows(search, winner),
        "caveat": "A winner is timed in turns with the original. Other rows may hold the drift of a busy machine.",
        "outputs": _side_by_side(search, winner),
        "left_out": [*left_out, *([f"The time budget left no room for: {late}."] if late else [])],
    }
