"""The one rule for "is it different?". It has three answers: differs, the same within a margin, too noisy to tell.

Times are compared by their logarithms, with Student's t. They differ when a 97% interval of their ratio leaves out 1.
They are the same when two one-sided tests at 95% put the ratio inside the margin. With five runs a side and 3% noise,
a 95% interval would call one equal pair in twenty different, and a 99% one would miss one 10% change in ten.

web/charts holds a port of this file, and a test that the two agree.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Verdict = Literal["slower", "faster", "same", "noisy"]

MARGIN = 0.10
SMALLEST = 0.01  # two copies of one model can differ by this much for good, through where their weights lie in memory
ENOUGH_RUNS = 3  # with fewer, the steps have to stand in for runs
MOST_RUNS = 100  # all that Dyno Compare takes
TOO_BUSY = "the machine is too busy for more runs to settle it. Close other programs"
# Student's t from this many degrees of freedom: for a two-sided 97% interval, and one-sided bounds of 95% and 99%.
_T = (
    (1, 21.205, 6.314, 31.821),
    (2, 5.643, 2.920, 6.965),
    (3, 3.896, 2.353, 4.541),
    (4, 3.298, 2.132, 3.747),
    (5, 3.003, 2.015, 3.365),
    (6, 2.829, 1.943, 3.143),
    (8, 2.634, 1.860, 2.896),
    (10, 2.527, 1.812, 2.764),
    (14, 2.415, 1.761, 2.624),
    (20, 2.336, 1.725, 2.528),
    (30, 2.278, 1.697, 2.457),
    (60, 2.223, 1.671, 2.390),
)


class Quantiles(NamedTuple):
    interval: float
    bound: float
    far_bound: float


def student_t(freedom: int) -> Quantiles:
    return Quantiles(*next(row[1:] for row in reversed(_T) if freedom >= row[0]))


@dataclass(frozen=True)
class Difference:
    """The new time against the old. `error` is the standard error of the ratio's logarithm, if it is known."""

    old: float
    new: float
    error: float | None
    count: int  # samples on the side that has fewer
    margin: float = MARGIN
    by_steps: bool = False
    in_pairs: bool = False

    @property
    def _t(self) -> Quantiles:
        return student_t((self.count - 1) * (1 if self.in_pairs else 2))

    @property
    def ratio(self) -> float:
        return self.new / self.old

    def _reach(self, which: int) -> float:
        return math.inf if self.error is None else math.exp(min(20.0, self._t[which] * self.error))

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.error is None else (self.ratio / self._reach(0), self.ratio * self._reach(0))

    @property
    def verdict(self) -> Verdict:
        apart = max(self.ratio, 1 / self.ratio)
        if apart > max(self._reach(0), 1 + SMALLEST):
            return "slower" if self.ratio > 1 else "faster"
        return "same" if apart * self._reach(1) <= 1 + max(self.margin, SMALLEST) else "noisy"

    def exceeds_margin(self) -> bool | None:
        """A gate's question: is it slower by more than the margin? None where it is too noisy to tell."""
        if self.ratio > max(1 + self.margin, self._reach(0)):
            return True
        return False if self.ratio * self._reach(1) <= 1 + max(self.margin, SMALLEST) else None

    def runs_to_settle(self, gate: bool = False) -> int:
        """Runs a side that would very likely give an answer, if the noise stays as it was."""
        if self.error is None or self.by_steps:  # steps say nothing of the noise between runs
            return 5
        change, margin = math.log(self.ratio), math.log1p(max(self.margin, SMALLEST))
        # A change that was seen through noise is likely to be smaller than it looked.
        gap = margin - change if gate and change < margin else max(margin, abs(change) - self.error)
        # With today's t, which allows for the noise itself being known from few runs.
        runs = math.ceil(self.count * (sum(self._t[:2]) * self.error / gap) ** 2)
        return max(runs, self.count + 1)

    def advice(self, gate: bool = False) -> str:
        runs = self.runs_to_settle(gate)
        return TOO_BUSY if runs > MOST_RUNS else f"{runs} runs of each would settle it"

    def __str__(self) -> str:
        if self.verdict == "same":
            return f"the same within {100 * max(self.margin, SMALLEST):g}%"
        if self.verdict == "noisy":
            return f"too noisy to tell: {self.advice()}"
        return self.verdict


def judge(old: Sequence[float], new: Sequence[float], margin: float = MARGIN, by_steps: bool = False) -> Difference:
    """Each sample is one run's time. Neither side may be empty."""
    logs = [[math.log(max(ms, 1e-9)) for ms in samples] for samples in (old, new)]
    count = min(len(old), len(new))
    error = math.sqrt(sum(statistics.variance(side) / len(side) for side in logs)) if count > 1 else None
    before, after = (math.exp(statistics.fmean(side)) for side in logs)
    return Difference(before, after, error, count, margin, by_steps)


def judge_pairs(pairs: Sequence[tuple[float, float]]) -> Difference:
    """Of an old and a new time that were taken together. The machine may have had another speed for the next pair."""
    logs = [math.log(new / old) for old, new in pairs]
    error = statistics.stdev(logs) / math.sqrt(len(logs)) if len(logs) > 1 else None
    old, new = map(statistics.geometric_mean, zip(*pairs, strict=True))
    return Difference(old, new, error, len(pairs), in_pairs=True)


def timed_steps(run: dict[str, Any]) -> list[dict[str, Any]]:
    return [step for step in run["steps"] if not step.get("first") and not step.get("captured")]


def _pooled_steps(runs: Sequence[dict[str, Any]]) -> list[float]:
    """Cached and computed steps differ by design. So the computed ones show the noise, scaled to the mean of all."""
    steps = [step for run in runs for step in timed_steps(run)]
    every = [max(step["ms"], 1e-9) for step in steps]
    computed = [ms for ms, step in zip(every, steps, strict=True) if not step.get("cached")] or every
    scale = statistics.fmean(every) / statistics.fmean(computed)
    return [ms * scale for ms in computed]


def judge_steps(old: Sequence[dict[str, Any]], new: Sequence[dict[str, Any]], margin: float = MARGIN) -> Difference:
    """The time of a step, in a report's runs of one sampler. Each run needs a timed step.

    Steps of one run share its luck, so where there are enough runs each is one sample."""
    if min(len(old), len(new)) < ENOUGH_RUNS:
        return judge(_pooled_steps(old), _pooled_steps(new), margin, by_steps=True)
    before, after = ([statistics.fmean(step["ms"] for step in timed_steps(run)) for run in runs] for runs in (old, new))
    return judge(before, after, margin)
