"""What the runs of one setting show."""

from __future__ import annotations

import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from ..profiling.difference import Difference, judge_pairs
from .limits import Limits, Run
from .setting import Setting

WORTH_KEEPING = 0.97  # a lever must bring the time down to this share
PLAIN_GAIN = 0.75  # more than a machine drifts between two runs
FEWEST_PAIRS = 3


@dataclass(eq=False)
class Evidence:
    setting: Setting
    runs: list[Run] = field(default_factory=list)
    checks: list[Run] = field(default_factory=list)  # those of its runs that were made once it led
    is_idle: bool = False  # its outputs are those of the setting that it was added to
    is_passed_over: bool = False  # it was not shown to be quicker than that one
    varies: bool = False  # so much that other seeds may break a limit

    @property
    def by_seed(self) -> dict[int, Run]:
        """The worst run of each."""
        return {run.seed: run for run in sorted(self.runs, key=lambda run: -run.psnr) if not run.problem}

    def broken(self, limits: Limits) -> str | None:
        return next(filter(None, map(limits.broken_by, self.runs)), None)

    def pairs(self, sampling: bool = False) -> list[tuple[float, float]]:
        """The original's time and its own. Runs that share an original share its luck, and so count as one."""
        groups = defaultdict(list)
        for run in self.runs:
            theirs, ours = (run.original_sampling_ms, run.sampling_ms) if sampling else (run.original_ms, run.ms)
            if theirs and ours:
                groups[run.original_id, theirs].append(ours)
        return [(theirs, statistics.geometric_mean(ours)) for (_, theirs), ours in groups.items()]

    @property
    def shares(self) -> list[float]:
        return [ours / theirs for theirs, ours in self.pairs()]

    @property
    def difference(self) -> Difference | None:
        return judge_pairs(pairs) if (pairs := self.pairs()) else None

    @property
    def share(self) -> float:
        """Of the original's time. 1 until it has been timed."""
        return statistics.geometric_mean(self.shares or [1.0])

    @property
    def pays(self) -> bool:
        """A search looks at many settings after every run, so the whole interval has to show a gain worth keeping."""
        if (difference := self.difference) is None:
            return False
        return max(self.shares) < PLAIN_GAIN or (difference.interval or (1.0, 1.0))[1] < WORTH_KEEPING
