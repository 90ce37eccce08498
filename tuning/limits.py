"""What one run measured, and whether runs keep to the user's limits."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..profiling.difference import student_t
from ..workflows.trial import IDENTICAL_DB

WELL_CLEAR_DB = 20.0  # higher above the floor than this, differences say nothing about the risk


@dataclass(frozen=True)
class Run:
    """Its figures are those of its worst picture, frame, sound or latent."""

    seed: int
    psnr: float = 0.0
    lpips: float | None = None
    peak_bytes: int = 0
    ms: float | None = None
    sampling_ms: float | None = None
    problem: str | None = None
    previews: Sequence[dict[str, Any]] = ()
    original_ms: float | None = None  # of the original beside it. None for a warm-up
    original_sampling_ms: float | None = None
    original_id: str = ""  # the same for runs that share an original

    @property
    def is_timed(self) -> bool:
        return self.original_ms is not None


def deviations_needed(seeds: int) -> float:
    """Between the mean and a limit, for 99 further seeds in 100 to keep it, were the scores normal."""
    return student_t(seeds - 1).far_bound * math.sqrt(1 + 1 / seeds)


def _clears(scores: Sequence[float], floor: float, deviations: float) -> bool:
    return statistics.fmean(scores) - deviations * statistics.stdev(scores) >= floor


@dataclass(frozen=True)
class Limits:
    min_psnr: float = 35.0
    max_lpips: float | None = None
    max_memory_gib: float | None = None
    budget_s: float | None = None

    def unlike(self, run: Run) -> str | None:
        if run.problem:
            return run.problem
        if run.psnr < min(self.min_psnr, IDENTICAL_DB):
            return "Its worst seed is under the floor."
        if self.max_lpips is not None and (run.lpips or 0.0) > self.max_lpips:
            return "Its worst LPIPS is over the limit."
        return None

    def broken_by(self, run: Run) -> str | None:
        # A warm-up's peak holds loading, compiling and self-checks.
        if not self.unlike(run) and run.is_timed and run.peak_bytes > (self.max_memory_gib or math.inf) * 2**30:
            return "Its peak memory is over the limit."
        return self.unlike(run)

    def is_well_clear(self, runs: Sequence[Run]) -> bool:
        lpips = math.inf if self.max_lpips is None else self.max_lpips / 10
        floor = min(self.min_psnr + WELL_CLEAR_DB, IDENTICAL_DB)
        return all(run.psnr >= floor and (run.lpips or 0.0) <= lpips for run in runs)

    def are_clear_by(self, runs: Sequence[Run], deviations: float) -> bool:
        """Seeds differ by 5 dB and more, so a handful that clear the floor do not show that the next one will."""
        if self.is_well_clear(runs):
            return True
        if not _clears([min(run.psnr, self.min_psnr + WELL_CLEAR_DB) for run in runs], self.min_psnr, deviations):
            return False
        if not (limit := self.max_lpips):
            return True
        return _clears([-math.log(max(run.lpips or 0.0, limit / 10)) for run in runs], -math.log(limit), deviations)
