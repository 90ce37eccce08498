"""Searches for the quickest levers that keep the picture. Lossless levers are tried one after another, since
their gains multiply; a cache's threshold is bisected, since quality falls as it rises."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import comfy.utils

from ..levers.families import family_of
from ..levers.presets import Levers
from .sampling_setup import Setup
from .trials import Trial

THRESHOLDS = (0.02, 0.04, 0.08, 0.16, 0.32)
SEARCH_SEEDS, CONFIRMING_SEEDS = 3, 3
WORTH_KEEPING = 0.97  # a lever must bring the time down to this share
_MOST_TRIALS = 11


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
    return ["forecast", *(["first_block"] if family_of(model.get_model_object("diffusion_model")) else [])]


class Tuner:
    def __init__(self, model: Any, setup: Setup, vae: Any, limits: Limits) -> None:
        self.model, self.setup, self.vae, self.limits = model, setup, vae, limits
        self.trials: dict[Levers, Trial] = {}
        self.deadline = time.monotonic() + limits.time_budget_s
        self.out_of_time = False
        self.progress = comfy.utils.ProgressBar(_MOST_TRIALS)

    @property
    def baseline(self) -> Trial:
        return self.trials[Levers()]

    def measure(self, levers: Levers) -> Trial:
        trial = self.trials[levers] = Trial(str(levers), self.model, self.setup)
        try:
            trial.model = levers.applied_to(self.model)
        except (ValueError, RuntimeError) as refusal:
            trial.problem = str(refusal)
        trial.sample(None, timed=False)
        for seed in range(self.setup.seed, self.setup.seed + SEARCH_SEEDS):
            trial.sample(self.vae, seed)
        self.progress.update(1)
        return trial

    def objection(self, trial: Trial) -> str | None:
        if trial.problem:
            return trial.problem
        if (worst := trial.worst_psnr(self.baseline)) < self.limits.min_psnr:
            return f"Its worst picture, at {worst:.1f} dB, is under the floor."
        if 0 < self.limits.max_memory_gib * 2**30 < (trial.peak_bytes or trial.model.model_size()):
            return "It is over the memory limit."
        return None

    def _try(self, levers: Levers) -> Trial | None:
        self.out_of_time |= time.monotonic() > self.deadline
        return None if self.out_of_time else self.measure(levers)

    def _search(self) -> None:
        best, compute = Levers(), other_compute(self.model)
        changes: list[dict[str, Any]] = [
            {"attention": True},
            *([{"compute": compute}] if compute else []),
            {"compile": True},
        ]
        for change in changes:
            trial = self._try(replace(best, **change))
            if trial and not self.objection(trial) and trial.ms < WORTH_KEEPING * self.trials[best].ms:
                best = replace(best, **change)
        for method in cache_methods(self.model):
            low, high = 0, len(THRESHOLDS) - 1
            while low <= high and (
                trial := self._try(replace(best, cache=method, threshold=THRESHOLDS[middle := (low + high) // 2]))
            ):
                low, high = (low, middle - 1) if self.objection(trial) else (middle + 1, high)

    def confirm(self, trial: Trial) -> bool:
        """On seeds that the search has not seen."""
        first = self.setup.seed + SEARCH_SEEDS
        for each in (self.baseline, trial):
            if first not in each.pictures:
                each.sample(None, timed=False)  # going back to it may load it again
                for seed in range(first, first + CONFIRMING_SEEDS):
                    each.sample(self.vae, seed)
        return not self.baseline.problem and not self.objection(trial)

    def contenders(self) -> Iterator[Levers]:
        for levers, trial in sorted(self.trials.items(), key=lambda item: math.inf if item[1].problem else item[1].ms):
            if not self.objection(trial) and trial.ms < WORTH_KEEPING * self.baseline.ms:
                yield levers

    def run(self) -> Levers:
        if problem := self.measure(Levers()).problem:
            raise ValueError(f"The model fails before any lever is applied. {problem}")
        self._search()
        for levers in self.contenders():
            trial = self.trials[levers]
            if self.confirm(trial) and trial.row(self.baseline)["verdict"] == "faster":
                return levers
        return Levers()

    def conclusion(self, winner: Levers) -> str:
        late = " The time budget ran out before the search did." if self.out_of_time else ""
        if winner == Levers():
            over = f" {objection}" if (objection := self.objection(self.baseline)) else ""
            return f"Nothing beat the baseline within the limits, so the model is unchanged.{over}{late}"
        trial = self.trials[winner]
        quality = (
            "the same pictures"
            if (worst := trial.worst_psnr(self.baseline)) == math.inf
            else f"{worst:.1f} dB at worst"
        )
        return (
            f"Best: {winner}, {self.baseline.ms / trial.ms:.2f} times as fast, with "
            f"{quality}, confirmed on {CONFIRMING_SEEDS} new seeds.{late}"
        )
