"""Searches for the quickest levers that keep the picture. Lossless levers are added one after another, since
their gains multiply; a cache's threshold is bisected, since quality falls as it rises.

A machine's speed drifts while it searches. So settings are ranked by their share of the baseline's time,
worked out from runs that took turns, or from steps of one run."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import comfy.utils

from ....profiling.report import Run
from ...levers.cache.first_block import obstacle
from ...levers.presets import Levers
from ..sampling_setup import Setup
from .comparing import can_interleave, in_turns
from .trials import Trial

THRESHOLDS = (0.02, 0.04, 0.08, 0.16, 0.32)
SEEDS = 3  # to search on, and as many again to confirm on
WORTH_KEEPING = 0.97  # a lever must bring the time down to this share
# Seeds differ by 5 dB and more, so a handful that clear the floor do not show that the next one will.
MARGIN = 3.0  # standard deviations between their mean and the floor
WELL_CLEAR_DB = 20.0  # higher above the floor than this, differences say nothing about the risk
_USUAL_TRIALS = 10


@dataclass(frozen=True)
class Limits:
    min_psnr: float = 30.0
    max_memory_gib: float = 0.0  # 0 for any
    time_budget_s: float = 600.0


def other_compute(model: Any) -> str | None:
    """The compute mode that would take other paths than the model does now, if there is one."""
    engine = getattr(model.model, "dyno_engine", None)
    if engine is None:
        return None
    now = engine.bind(model).paths
    return next((mode for mode in ("fast", "exact") if engine.bind(Levers(mode).applied_to(model)).paths != now), None)


def cache_methods(model: Any) -> list[str]:
    return ["forecast"] if obstacle(model.get_model_object("diffusion_model")) else ["forecast", "first_block"]


def _share(trial: Trial, other: Trial) -> float:
    """Of the other's time, over the seeds that both ran last."""
    pairs = zip(trial.times[-SEEDS:], other.times[-SEEDS:], strict=True)
    return statistics.median(ours / theirs for ours, theirs in pairs)


def _share_left_by_cache(run: Run) -> float:
    whole = [step["ms"] for step in run["steps"] if not any(decision["skipped"] for decision in step["cache"])]
    if not whole or not (each := statistics.median(whole)):
        return 1.0
    return (len(whole) + (sum(step["ms"] for step in run["steps"]) - sum(whole)) / each) / len(run["steps"])


class Tuner:
    def __init__(self, model: Any, setup: Setup, vae: Any, limits: Limits) -> None:
        self.model, self.setup, self.vae, self.limits = model, setup, vae, limits
        self.trials: dict[Levers, Trial] = {}
        self.shares = {Levers(): 1.0}  # of the baseline's time
        self.deadline = time.monotonic() + limits.time_budget_s
        self.out_of_time = False
        self.progress = comfy.utils.ProgressBar(_USUAL_TRIALS)

    @property
    def baseline(self) -> Trial:
        return self.trials[Levers()]

    def _need_baseline(self) -> None:
        if self.baseline.problem:
            raise ValueError(f"The model fails without any lever, so there is nothing to tune. {self.baseline.problem}")

    def _new_trial(self, levers: Levers) -> Trial:
        trial = Trial(str(levers), self.model, self.setup)
        try:
            trial.model = levers.applied_to(self.model)
        except (ValueError, RuntimeError) as refusal:
            trial.problem = str(refusal)
        return trial

    def measure(self, *settings: Levers) -> None:
        """Those that are new, in turns, for as long as the time budget lasts."""
        new = {levers: self._new_trial(levers) for levers in settings if levers not in self.trials}
        interleaved = len(new) > 1 and can_interleave(list(new.values()))
        for levers, turn in in_turns(list(new), SEEDS + 1, interleaved):
            if turn == 0:
                self.out_of_time |= bool(self.trials) and time.monotonic() > self.deadline
                if not self.out_of_time:
                    self.trials[levers] = new[levers]
                    new[levers].sample(None, timed=False)
                    self.progress.update(1)
            elif levers in self.trials:
                new[levers].sample(self.vae, self.setup.seed + turn - 1)

    def objection(self, trial: Trial) -> str | None:
        if trial.problem:
            return trial.problem
        floor = self.limits.min_psnr
        scores = [min(score, floor + WELL_CLEAR_DB) for score in trial.psnrs(self.baseline)]
        if min(scores) < floor:
            return f"Its worst picture, at {min(scores):.1f} dB, is under the floor."
        if statistics.fmean(scores) - MARGIN * statistics.stdev(scores) < floor:
            return f"Its worst picture has {min(scores):.1f} dB, but seeds vary so much that others may miss the floor."
        if 0 < self.limits.max_memory_gib * 2**30 < (trial.peak_bytes or trial.model.model_size()):
            return "It is over the memory limit."
        return None

    def _passes(self, levers: Levers) -> bool:
        self.measure(levers)
        return levers in self.trials and not self.objection(self.trials[levers])

    def _quicker_of(self, best: Levers, candidate: Levers) -> Levers:
        if not self._passes(candidate):
            return best
        share = _share(self.trials[candidate], self.trials[best])
        if share >= WORTH_KEEPING:
            return best
        self.shares[candidate] = self.shares[best] * share
        return candidate

    def _best_without_cache(self) -> Levers:
        attention, both = Levers(attention=True), Levers(attention=True, compile=True)
        self.measure(Levers(), attention, both)
        self._need_baseline()
        best = self._quicker_of(self._quicker_of(Levers(), attention), both)
        if not self._passes(attention) or _share(self.baseline, self.trials[attention]) < WORTH_KEEPING:
            best = self._quicker_of(best, Levers(compile=True))
        # Last, because without compile a quicker product often only leaves the GPU waiting for Python.
        compute = other_compute(self.model)
        return self._quicker_of(best, replace(best, compute=compute)) if compute else best

    def _cache_passes(self, levers: Levers) -> bool:
        if not self._passes(levers):
            return False
        share = statistics.median(map(_share_left_by_cache, self.trials[levers].runs))
        if share < WORTH_KEEPING:
            self.shares[levers] = self.shares[replace(levers, cache=None, threshold=0.0)] * share
        return True

    def _bisect(self, best: Levers, method: str) -> None:
        low, high = 0, len(THRESHOLDS) - 1
        while low <= high:
            middle = (low + high) // 2
            passes = self._cache_passes(replace(best, cache=method, threshold=THRESHOLDS[middle]))
            low, high = (middle + 1, high) if passes else (low, middle - 1)

    def confirm(self, trial: Trial) -> bool:
        """On seeds that the search has not seen."""
        first = self.setup.seed + SEEDS
        pair = [self.baseline, trial]
        interleaved = can_interleave(pair)
        for each, turn in in_turns(pair, SEEDS + 1, interleaved):
            if turn:
                each.sample(self.vae, first + turn - 1)
            elif not interleaved:  # going back to it may load it again
                each.sample(None, timed=False)
        self._need_baseline()
        return not self.objection(trial)

    def _contenders(self) -> Iterator[Levers]:
        """The quickest first. The caller may add more as it goes."""
        offered = {Levers()}
        while left := [levers for levers in self.shares if levers not in offered]:
            offered.add(quickest := min(left, key=self.shares.__getitem__))
            yield quickest

    def run(self) -> Levers:
        best = self._best_without_cache()
        for method in cache_methods(self.model):
            self._bisect(best, method)
        for levers in self._contenders():
            trial = self.trials[levers]
            if self.confirm(trial):
                if _share(trial, self.baseline) < WORTH_KEEPING:
                    return levers
            else:  # bisecting passed over the thresholds below one that seemed to hold
                for lower in reversed(THRESHOLDS):
                    if lower < levers.threshold and self._cache_passes(replace(levers, threshold=lower)):
                        break
        return Levers()

    def conclusion(self, winner: Levers) -> str:
        late = " The time budget ran out before the search did." if self.out_of_time else ""
        if winner == Levers():
            over = f" {objection}" if (objection := self.objection(self.baseline)) else ""
            return f"Nothing beat the baseline within the limits, so the model is unchanged.{over}{late}"
        row = self.trials[winner].row(self.baseline)
        quality = "the same pictures" if row["identical"] else f"{row['psnr']:.1f} dB at worst"
        doubt = "" if row["verdict"] == "faster" else " The timings were too noisy to be sure of that gain."
        return (
            f"Best: {winner}, {row['speedup']:.2f} times as fast, with {quality}, "
            f"confirmed on {SEEDS} new seeds.{doubt}{late}"
        )
