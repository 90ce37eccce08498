"""Finds the quickest setting within the limits, in few runs.

Gains multiply, so levers are added one after another, and each is kept if it pays. Quality falls along a ladder, so
a ladder is bisected, and a rung is dropped at its first bad seed. That only ranks the contenders. One wins on seeds
that the search has not seen, in turns with the original, since a machine's speed drifts."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ..profiling.difference import Difference, judge
from ..workflows.errors import UserError
from .bench import Request
from .levers import ORIGINAL, Ladder, Setting
from .limits import Limits, Run, deviations_needed

SEARCH_SEEDS = (0, 1, 2)
FEWEST_UNSEEN, MOST_UNSEEN = 4, 12
WORTH_KEEPING = 0.97  # a lever must bring the time down to this share
_PLAIN_GAIN = 0.75  # more than a machine drifts, so no runs in turns are needed
_HOPELESS_DEVIATIONS = 2.0  # more seeds would hardly lift a margin under this to the 2.8 that is needed
_QUEUE_S = 0.2  # what a run takes beyond its nodes
_COMPILE_S = 120.0  # set aside for a first run that compiles
_SKIPPING_RUNS = 8  # set aside for the first cache, which usually gains most


class Runner(Protocol):
    @property
    def width(self) -> int:
        """How many runs can go at once."""

    async def run(self, requests: Sequence[Request]) -> list[Run]: ...


def _times(runs: Sequence[Run]) -> list[float]:
    return [run.ms for run in runs if run.ms is not None]


@dataclass
class Trial:
    setting: Setting
    runs: list[Run] = field(default_factory=list)
    unseen: list[tuple[Run, Run]] = field(default_factory=list)  # the original's run and its own
    rejection: str | None = None

    def sides(self, other: Trial) -> tuple[list[Run], list[Run]]:
        """The other's runs and its own. Against the original, those that took turns if there are enough."""
        pairs = [pair for pair in self.unseen if pair[1].ms is not None]
        if other.setting == ORIGINAL and len(pairs) >= FEWEST_UNSEEN:
            return [theirs for theirs, _ in pairs], [ours for _, ours in pairs]
        return other.runs, self.runs

    def against(self, other: Trial) -> Difference:
        theirs, ours = self.sides(other)
        return judge(_times(theirs), _times(ours))


def _pays(difference: Difference) -> bool:
    return difference.verdict == "faster" and difference.ratio < WORTH_KEEPING


def _gains_nothing(trial: Trial, rival: Trial) -> bool:
    """A lossy lever that leaves the outputs as they were has stepped aside, or never skipped. One run shows that."""
    theirs, ratio = {run.seed: run.psnr for run in rival.runs}, trial.against(rival).ratio
    is_lossy = any(choice.lossy for choice in trial.setting.choices if choice not in rival.setting.choices)
    is_idle = is_lossy and all(theirs.get(run.seed) == run.psnr for run in trial.runs)
    return ratio > _PLAIN_GAIN if is_idle else len(trial.runs) > 1 and ratio > 1


class Search:
    def __init__(
        self, runner: Runner, ladders: Sequence[Ladder], limits: Limits,
        announce: Callable[[str], None] = lambda _: None, clock: Callable[[], float] = time.monotonic,
    ) -> None:  # fmt: skip
        self.runner, self.ladders, self.limits, self.announce, self.clock = runner, ladders, limits, announce, clock
        self.deadline = clock() + (limits.budget_s or math.inf)
        self.original = Trial(ORIGINAL)
        self.trials = {ORIGINAL: self.original}
        self.contenders: dict[Setting, list[Setting]] = {}  # each with the rungs below it, the nearest first
        self.out_of_time: list[str] = []  # what it was not spent on
        self._hard_seeds: list[int] = []
        self._next_seed = len(SEARCH_SEEDS)

    def _affords(self, runs: int, more_s: float = 0.0) -> bool:
        each_s = statistics.median(_times(self.original.runs)) / 1e3 + _QUEUE_S
        return self.clock() + math.ceil(runs / self.runner.width) * each_s + more_s <= self.deadline

    async def _run(self, requests: Sequence[Request]) -> list[Run]:
        runs = await self.runner.run(requests)
        for request, run in zip(requests, runs, strict=True):
            trial = self.trials[request.setting]
            trial.runs.append(run)
            if trial is not self.original:
                trial.rejection = trial.rejection or self.limits.broken_by(run)
            elif self.limits.unlike(run):
                raise UserError(
                    f"Two runs of the workflow on one seed are only {run.psnr:.1f} dB alike, so no setting can keep "
                    "to the limits. Fix whatever is random in it, or loosen them."
                )
        return runs

    async def _in_turns(self, pair: tuple[Setting, Setting], seeds: Sequence[int], shown: int = -1) -> list[Run]:
        return await self._run([Request(setting, seed, seed == shown) for seed in seeds for setting in pair])

    async def _passes(self, setting: Setting, rival: Trial | None = None) -> bool:
        """On the search's seeds, and any that has caught a setting out. It stops once the rival is plainly quicker."""
        if setting in self.trials:
            return not self.trials[setting].rejection
        self.announce(f"Trying {setting}")
        trial = self.trials[setting] = Trial(setting)
        seeds = list(dict.fromkeys([*self._hard_seeds[-2:][::-1], *SEARCH_SEEDS]))
        while seeds and not trial.rejection:
            now, seeds = seeds[: self.runner.width], seeds[self.runner.width :]
            runs = await self._run([Request(setting, seed) for seed in now])
            self._note_hard_seeds(runs)
            if rival and not trial.rejection and _gains_nothing(trial, rival):
                trial.rejection = f"It is no quicker than {rival.setting}."
        return not trial.rejection

    def _note_hard_seeds(self, runs: Sequence[Run]) -> None:
        self._hard_seeds += [run.seed for run in runs if not run.problem and self.limits.unlike(run)]

    def _may_try(self, setting: Setting, base: Setting) -> bool:
        """Only while that leaves time for a cache, and to confirm a winner."""
        new = setting.only(lambda choice: choice not in base.choices).choices
        runs = len(SEARCH_SEEDS) + 2 * FEWEST_UNSEEN + (0 if all(choice.skips for choice in new) else _SKIPPING_RUNS)
        if self._affords(runs, _COMPILE_S * any(choice.lever in ("compile", "products") for choice in new)):
            return True
        self.out_of_time += [choice.label for choice in new]
        return False

    async def _highest_rung(self, base: Setting, ladder: Ladder) -> Setting | None:
        rungs = [base.plus(choice) for choice in ladder]
        low, high, found = 0, len(rungs) - 1, None
        while low <= high and self._may_try(rungs[middle := (low + high) // 2], base):
            if await self._passes(rungs[middle], self.trials[base]):
                low, found = middle + 1, middle
            elif any(run.problem for run in self.trials[rungs[middle]].runs):
                break  # the lever fails on this model, at any strength
            elif any(map(self.limits.broken_by, self.trials[rungs[middle]].runs)):
                high = middle - 1
            else:
                low = middle + 1  # too weak to gain
        if found is None:
            return None
        self.contenders[rungs[found]] = rungs[:found][::-1]
        return rungs[found]

    async def _quicker_of(self, best: Setting, new: Setting) -> Setting:
        difference = self.trials[new].against(self.trials[best])
        plain = _pays(difference) and difference.ratio < _PLAIN_GAIN
        if difference.ratio < WORTH_KEEPING and not plain and self._affords(2 * (len(SEARCH_SEEDS) + FEWEST_UNSEEN)):
            self.announce(f"Timing {new} in turns with {best}")
            runs = await self._in_turns((best, new), SEARCH_SEEDS)
            if self.trials[new].rejection or self.trials[best].rejection:
                return best
            difference = judge(_times(runs[::2]), _times(runs[1::2]))
        # A lossless lever is kept on a likely gain, and the winner's runs judge them all together.
        if difference.ratio < WORTH_KEEPING and (_pays(difference) or not any(c.lossy for c in new.choices)):
            return new
        del self.contenders[new]
        self.trials[new].rejection = f"It was not shown to be quicker than {best}."
        return best

    async def _explore(self) -> None:
        best = lossless = ORIGINAL
        for ladder in (ladder for ladder in self.ladders if not ladder[0].skips):
            if found := await self._highest_rung(best, ladder):
                best = await self._quicker_of(best, found)
                lossless = lossless if ladder[0].lossy else best
        skipping = [ladder for ladder in self.ladders if ladder[0].skips]
        found_on_best = [(await self._highest_rung(best, ladder), ladder) for ladder in skipping]
        if best != lossless and skipping:  # the error that a lossy lever takes may buy more as skipped steps
            _, ladder = min(found_on_best, key=lambda pair: self._share(pair[0] or best))
            await self._highest_rung(lossless, ladder)

    def _share(self, setting: Setting) -> float:
        return self.trials[setting].against(self.original).ratio

    def _doubt(self, trial: Trial, is_last: bool) -> str | None:
        """Why these seeds do not settle it. "" where more might."""
        runs = [run for run in trial.runs if run.seed in SEARCH_SEEDS][: len(SEARCH_SEEDS)]
        runs += [ours for _, ours in trial.unseen]
        difference = trial.against(self.original)
        if not self.limits.are_clear_by(runs, deviations_needed(len(runs)) if is_last else _HOPELESS_DEVIATIONS):
            self._hard_seeds.append(min(runs, key=lambda run: run.psnr).seed)
            return "Its seeds kept to the limits, but vary so much that others may not."
        if not _pays(difference) and (is_last or difference.ratio >= WORTH_KEEPING):
            said = "under 3% faster" if difference.verdict == "faster" else difference
            return f"In turns with the original it was {said}."
        return None if is_last or (_pays(difference) and self.limits.is_well_clear(runs)) else ""

    async def _confirm(self, trial: Trial) -> bool:
        while not trial.rejection:
            first, count = self._next_seed, max(2, self.runner.width)
            self._next_seed += count
            self.announce(f"Checking {trial.setting} on unseen seeds: {len(trial.unseen)} of up to {MOST_UNSEEN} done")
            runs = await self._in_turns(
                (ORIGINAL, trial.setting), range(first, first + count), -1 if trial.unseen else first
            )
            trial.unseen += zip(runs[::2], runs[1::2], strict=True)
            self._note_hard_seeds(runs)
            if not trial.rejection and len(trial.unseen) >= FEWEST_UNSEEN:
                is_late = len(trial.unseen) < MOST_UNSEEN and not self._affords(2 * count)
                if (doubt := self._doubt(trial, is_late or len(trial.unseen) >= MOST_UNSEEN)) is None:
                    self.out_of_time += ["more unseen seeds"] * is_late
                    return True
                trial.rejection = doubt or None
        return False

    async def _first_to_hold(self) -> Setting:
        while self.contenders:
            setting = min(self.contenders, key=self._share)
            lower, trial = self.contenders.pop(setting), self.trials[setting]
            if self._share(setting) >= WORTH_KEEPING:
                break
            if not self._affords(2 * FEWEST_UNSEEN):
                self.out_of_time.append(f"checking {setting}")
                break
            if await self._confirm(trial):
                return setting
            # A lower rung is closer, but no quicker.
            while lower and self._share(setting) < WORTH_KEEPING and self._may_try(rung := lower.pop(0), setting):
                if await self._passes(rung):
                    self.contenders[rung] = lower
                    break
        return ORIGINAL

    async def run(self) -> Setting:
        self.announce("Running the original")
        await self._run([Request(ORIGINAL, seed) for seed in SEARCH_SEEDS[: self.runner.width]])
        if not self._affords(2 * (len(SEARCH_SEEDS) + FEWEST_UNSEEN)):
            self.out_of_time.append("any lever")
            return ORIGINAL
        await self._run([Request(ORIGINAL, seed) for seed in SEARCH_SEEDS[self.runner.width :]])
        await self._explore()
        return await self._first_to_hold()
