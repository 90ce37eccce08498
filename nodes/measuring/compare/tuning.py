"""Searches for the quickest levers that keep the picture. Lossless levers are added one after another, since
their gains multiply; a cache's threshold is bisected, since quality falls as it rises.

A machine's speed drifts while it searches. So settings are ranked by their share of the baseline's time,
worked out from runs that took turns, or from steps of one run. That only orders the search: a setting wins by
new runs in turns with the baseline, which are also what its row of the table shows."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from ....profiling.report import Run
from ...levers.cache.first_block import obstacle
from ...levers.presets import Levers
from ..sampling_setup import Setup
from .comparing import can_interleave, in_turns
from .progress import Progress
from .trials import Trial

THRESHOLDS = (0.02, 0.04, 0.08, 0.16, 0.32)
LOSSY_ATTENTION = (("8bit", 0.05), ("sparse", 0.05), ("sparse", 0.1), ("sparse", 0.2))  # with max_error
SEEDS = 3  # to search on, and as many again to confirm on
WORTH_KEEPING = 0.97  # a lever must bring the time down to this share
# Seeds differ by 5 dB and more, so a handful that clear the floor do not show that the next one will.
MARGIN = 3.0  # standard deviations between their mean and the floor
WELL_CLEAR_DB = 20.0  # higher above the floor than this, differences say nothing about the risk
MOST_CONFIRMING_RUNS = 12  # a side, where fewer are too noisy to tell
_USUAL_RUNS = 12 * (SEEDS + 1)


@dataclass(frozen=True)
class Limits:
    min_psnr: float = 30.0
    max_memory_gib: float = 0.0  # 0 for any
    time_budget_s: float = 600.0
    lossy_attention: bool = False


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


def _so_far(trial: Trial) -> str:
    return trial.problem or f"{statistics.fmean(trial.times) / 1e3:.2f} s a run"


class Tuner:
    def __init__(self, model: Any, setup: Setup, vae: Any, limits: Limits) -> None:
        self.model, self.setup, self.vae, self.limits = model, setup, vae, limits
        self.trials: dict[Levers, Trial] = {}
        self.shares = {Levers(): 1.0}  # of the baseline's time
        self.deadline = time.monotonic() + limits.time_budget_s
        self.out_of_time = False
        self.progress = Progress(_USUAL_RUNS)

    @property
    def baseline(self) -> Trial:
        return self.trials[Levers()]

    def _need_baseline(self) -> None:
        if self.baseline.problem:
            raise ValueError(f"The model fails without any lever, so there is nothing to tune. {self.baseline.problem}")

    def _has_time(self) -> bool:
        self.out_of_time |= time.monotonic() > self.deadline
        return not self.out_of_time

    def _sample(self, doing: str, trial: Trial, vae: Any = None, seed: int | None = None, timed: bool = True) -> None:
        left = max(0.0, self.deadline - time.monotonic())
        tried = [f"{each.label}: {_so_far(each)}" for each in self.trials.values() if each.runs or each.problem]
        self.progress.next_run(f"{doing}. {left:.0f} s of the time budget are left.", tried)
        trial.sample(vae, seed, timed)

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
                if not self.trials or self._has_time():
                    self.trials[levers] = new[levers]
                    self._sample(f"Trying {levers}: warming up", new[levers], timed=False)
            elif levers in self.trials:
                self._sample(
                    f"Trying {levers}: seed {turn} of {SEEDS}", new[levers], self.vae, self.setup.seed + turn - 1
                )

    def rejection(self, trial: Trial) -> str | None:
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
        return levers in self.trials and not self.rejection(self.trials[levers])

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

    def _with_lossy_attention(self, best: Levers) -> Levers:
        """Ever looser, until the pictures suffer."""
        for backend, max_error in LOSSY_ATTENTION:
            candidate = replace(best, attention=True, backend=backend, max_error=max_error)
            if not self._passes(candidate):
                break
            best = self._quicker_of(best, candidate)
        return best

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

    def _take_turns(self, trial: Trial, rounds: int, vae: Any) -> None:
        pair = [self.baseline, trial]
        interleaved, doing = can_interleave(pair), f"Confirming {trial.label} against the baseline"
        for each, turn in in_turns(pair, rounds + 1, interleaved):
            if turn:
                self._sample(doing, each, vae, self.setup.seed + SEEDS + turn - 1)
            elif not interleaved:  # going back to it may load it again
                self._sample(doing, each, timed=False)
        self._need_baseline()
        theirs, ours = trial.in_turns or ([], [])
        trial.in_turns = theirs + self.baseline.times[-rounds:], ours + trial.times[-rounds:]

    def confirm(self, trial: Trial) -> bool:
        """Its pictures, on seeds that the search has not seen. A gain that is too noisy to tell gets more runs."""
        self._take_turns(trial, SEEDS, self.vae)
        while not self.rejection(trial):
            difference = trial.against(self.baseline)
            more = min(difference.runs_to_settle(), MOST_CONFIRMING_RUNS) - difference.count
            if difference.verdict != "noisy" or difference.ratio >= WORTH_KEEPING or not more or not self._has_time():
                return True
            self._take_turns(trial, more, None)
        return False

    def _beats(self, levers: Levers, leader: Levers) -> bool:
        """By the figures of the table."""
        if self.rejection(self.trials[levers]):
            return False
        ours, theirs = (self.trials[each].against(self.baseline) for each in (levers, leader))
        return ours.verdict == "faster" and ours.ratio < WORTH_KEEPING * theirs.ratio

    def _contenders(self) -> Iterator[Levers]:
        """The quickest first. The caller may add more as it goes."""
        offered = {Levers()}
        while left := [levers for levers in self.shares if levers not in offered]:
            offered.add(quickest := min(left, key=self.shares.__getitem__))
            yield quickest

    def _first_to_hold(self) -> Levers:
        for levers in self._contenders():
            if self.confirm(self.trials[levers]):
                if self._beats(levers, Levers()):
                    return levers
            else:  # bisecting passed over the thresholds below one that seemed to hold
                for lower in reversed(THRESHOLDS):
                    if lower < levers.threshold and self._cache_passes(replace(levers, threshold=lower)):
                        break
        return Levers()

    def _challenger(self, leader: Levers) -> Levers | None:
        """A setting that the search ranked lower, but whose row looks better than the leader's."""
        unconfirmed = (levers for levers, trial in self.trials.items() if not trial.in_turns)
        return next((levers for levers in unconfirmed if self._beats(levers, leader)), None)

    def run(self) -> Levers:
        best = self._best_without_cache()
        best = self._with_lossy_attention(best) if self.limits.lossy_attention else best
        for method in cache_methods(self.model):
            self._bisect(best, method)
        leader = self._first_to_hold()
        while (challenger := self._challenger(leader)) and self._has_time():
            if self.confirm(self.trials[challenger]) and self._beats(challenger, leader):
                leader = challenger
        return leader

    def _why_not(self, levers: Levers, winner: Levers) -> str | None:
        """Every row that looks better than the winner's has a reason."""
        trial = self.trials[levers]
        if (rejection := self.rejection(trial)) or levers in (winner, Levers()):
            return rejection
        ours, theirs = (each.against(self.baseline) for each in (trial, self.trials[winner]))
        if ours.ratio >= theirs.ratio and ours.new >= theirs.new:
            return None
        if self._beats(levers, winner):
            return "The time budget ran out before it could be confirmed."
        if ours.verdict != "faster":
            return "It was not shown to be quicker than the baseline."
        return f"Its speed-up is not {1 - WORTH_KEEPING:.0%} better than the winner's."

    def table(self, winner: Levers) -> list[dict[str, Any]]:
        return [
            trial.row(self.baseline) | {"problem": self._why_not(levers, winner)}
            for levers, trial in self.trials.items()
        ]

    def _unsettled(self) -> str:
        """The best gain that more runs might yet show."""
        fit = [(trial.against(self.baseline), trial) for trial in self.trials.values() if not self.rejection(trial)]
        noisy = [pair for pair in fit if pair[0].verdict == "noisy" and pair[0].ratio < WORTH_KEEPING]
        if not noisy:
            return ""
        difference, trial = min(noisy, key=lambda pair: pair[0].ratio)
        return f" The nearest, {trial.label}, measured {1 / difference.ratio:.2f}×, which is {difference}."

    def conclusion(self, winner: Levers) -> str:
        late = " The time budget ran out before the search did." if self.out_of_time else ""
        if winner == Levers():
            over = f" {rejection}" if (rejection := self.rejection(self.baseline)) else ""
            nothing = "Nothing beat the baseline within the limits, so the model is unchanged."
            return f"{nothing}{over}{self._unsettled()}{late}"
        row = self.trials[winner].row(self.baseline)
        quality = "the same pictures" if row["identical"] else f"{row['psnr']:.1f} dB at worst"
        return (
            f"Best: {winner}, {row['speedup']:.2f} times as fast, with {quality}, confirmed on {SEEDS} new seeds.{late}"
        )
