"""What one run measured, and whether runs keep to the user's limits."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

IDENTICAL_DB = 999.0  # JSON has no infinity
WELL_CLEAR_DB = 20.0  # higher above the floor than this, differences say nothing about the risk
# From this many seeds: Student's t for a one-sided 99% bound.
_T99 = ((2, 31.82), (3, 6.965), (4, 4.541), (5, 3.747), (6, 3.365), (8, 2.998), (10, 2.821), (12, 2.718), (16, 2.602))


@dataclass(frozen=True)
class Run:
    """Its figures are those of its worst picture, frame, sound or latent."""

    seed: int
    psnr: float = 0.0
    lpips: float | None = None
    peak_bytes: int = 0
    ms: float | None = None  # None for a warm-up
    sampling_ms: float | None = None
    problem: str | None = None
    previews: Sequence[dict[str, Any]] = ()


def deviations_needed(seeds: int) -> float:
    """Between the mean and a limit, for 99 further seeds in 100 to keep it, were the scores normal."""
    return next(t for since, t in reversed(_T99) if seeds >= since) * math.sqrt(1 + 1 / seeds)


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
            return f"A seed has {run.psnr:.1f} dB, under the floor."
        if self.max_lpips is not None and (run.lpips or 0.0) > self.max_lpips:
            return f"A seed has an LPIPS of {run.lpips:.3f}, over the limit."
        return None

    def broken_by(self, run: Run) -> str | None:
        # A warm-up's peak holds loading, compiling and self-checks.
        if not self.unlike(run) and run.ms is not None and run.peak_bytes > (self.max_memory_gib or math.inf) * 2**30:
            return f"It took {run.peak_bytes / 2**30:.2f} GiB, over the limit."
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
