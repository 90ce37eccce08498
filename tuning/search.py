"""The one search: for the quickest setting within the limits, in whatever time there is.

It begins at Dyno Speed Up's draft, on one ladder from the gentlest setting to the boldest. Quality falls along a
ladder, so each is bisected, and a rung is dropped at its first bad seed. Gains multiply, so other levers are then added
one after another. The leader is checked on further seeds until it is sure, it fails or the time is up."""

from __future__ import annotations

import math
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from ..profiling.difference import judge
from .bench import BESIDE, COMPILE_S, Bench, Request
from .evidence import FEWEST_PAIRS, PLAIN_GAIN, WORTH_KEEPING, Evidence
from .levers import DEFAULT_THRESHOLD, Ladder
from .limits import Limits, deviations_needed
from .setting import ORIGINAL, WHOLE, Menu, Setting

SEARCH_SEEDS = 3
FEWEST_UNSEEN, MOST_UNSEEN = 4, 12
MOST_CHECKS = 16  # after which a gain that has not shown is taken for noise
USEFUL_RUNS = 10  # of the original: the budget that a search asks for
_FEWEST_RUNS = 3  # after the first: for a setting's warm-up, and one run each of it and the original
_AMPLE_RUNS = 40  # in a smaller budget a setting is tried on a seed less, and needs more room
_EXPLORING = 0.5  # of a budget that cannot pay for a whole check
_ROOM_DB = 5.0  # about what seeds differ by. Nearer to the floor, a bolder rung would hardly last
_HOPELESS_DEVIATIONS = 2.0  # more seeds would hardly lift a margin under this to the 2.7 that is needed


class Search:
    """`menu` is asked after the first run, which tells what can act on this machine."""

    def __init__(
        self, bench: Bench, menu: Callable[[], Menu], limits: Limits,
        announce: Callable[[str], None] = lambda _: None, clock: Callable[[], float] = time.monotonic,
    ) -> None:  # fmt: skip
        self.bench, self._offered, self.limits, self.announce, self.clock = bench, menu, limits, announce, clock
        self.started = clock()
        self.deadline = self._explore_until = math.inf if limits.budget_s is None else self.started + limits.budget_s
        self.menu = Menu()
        self.tried: dict[Setting, Evidence] = {}
        self.untried: list[Setting] = []  # for lack of time
        self.is_cut_short = False
        self.useful_budget_s = 0.0
        self._below: dict[Setting, Sequence[Setting]] = {}  # the gentler rungs of each one's ladder
        self._hard_seeds: list[int] = []  # that have caught a setting out
        self._is_tight = False

    @property
    def _seeds(self) -> int:
        return SEARCH_SEEDS - self._is_tight

    # Runs

    async def _run(self, found: Evidence, seeds: Sequence[int], until: float, previews: bool = False) -> bool:
        """On as many of the seeds as can go at once. False if there is no time."""
        requests = [
            Request(found.setting, seed, previews and not n) for n, seed in enumerate(seeds[: self.bench.width])
        ]
        if (seconds := self.bench.seconds_for(requests)) and self.clock() + seconds > until:
            self.is_cut_short = True
            return False
        if not found.runs:
            self.announce(f"Trying {found.setting}")
        runs = await self.bench.run(requests)
        found.runs += runs
        self.tried[found.setting] = found
        self._hard_seeds += [run.seed for run in runs if not run.problem and self.limits.unlike(run)]
        return True

    def _seeds_left(self, found: Evidence, count: int) -> list[int]:
        """The workflow's own comes first."""
        return [
            seed for seed in dict.fromkeys([0, *self._hard_seeds[:-3:-1], *range(count)]) if seed not in found.by_seed
        ]

    def _is_idle(self, found: Evidence, base: Setting) -> bool:
        """A lossy lever that leaves the outputs as they were has stepped aside, or never skipped."""
        theirs = self.tried[base].by_seed if base in self.tried else {run.seed: run for run in self.bench.originals}
        is_lossy = not found.setting.only(lambda choice: choice not in base.choices).is_exact
        is_known = base == ORIGINAL or base in self.tried
        return is_known and is_lossy and 0 in theirs and theirs[0].psnr == found.by_seed[0].psnr

    async def _try(self, setting: Setting, base: Setting, until: float) -> Evidence | None:
        """On the search's seeds, until it fails or is timed. None if there is no time for that."""
        found = self.tried.get(setting) or Evidence(setting)
        while not found.broken(self.limits) and not found.is_idle:
            seeds = self._seeds_left(found, 2 if setting.is_exact else self._seeds)
            if not seeds and found.pairs():
                break
            if not await self._run(found, seeds or [0], self.deadline if found.runs else until):
                self.untried += [] if found.runs else [setting]
                return None
            found.is_idle = 0 in found.by_seed and self._is_idle(found, base) and found.share > PLAIN_GAIN
        return found

    # Exploring

    def _is_open(self, found: Evidence) -> bool:
        return not (found.broken(self.limits) or found.is_idle or found.is_passed_over or found.varies)

    def _leader(self) -> Evidence | None:
        open = (found for found in self.tried.values() if self._is_open(found) and found.share < WORTH_KEEPING)
        return min(open, key=lambda found: found.share, default=None)

    async def _climb(
        self, rungs: Sequence[Setting], base: Setting, first: int | None = None, is_urgent: bool = False
    ) -> Evidence | None:
        """The highest rung that holds. Until there is something to show, it may take the time for checking."""
        low, high, best = 0, len(rungs) - 1, None
        while low <= high:
            middle, first = (low + high) // 2 if first is None else first, None
            may_take_all = (is_urgent and not (best and best.share < WORTH_KEEPING)) or self._leader() is None
            found = await self._try(rungs[middle], base, self.deadline if may_take_all else self._explore_until)
            if found is None:
                break
            self._below.setdefault(found.setting, rungs[:middle])
            if found.broken(self.limits) or found.varies:
                high = middle - 1
                continue
            low, best = middle + 1, best if found.is_idle else found
            room = _ROOM_DB * (3 if self._is_tight else 1)
            if min(run.psnr for run in found.runs) < self.limits.min_psnr + room:
                break
        return best

    async def _is_quicker(self, new: Evidence, base: Setting) -> bool:
        """An exact lever is kept on a likely gain, and the winner's runs judge them all together."""
        old = self.tried.get(base) or Evidence(base)
        if PLAIN_GAIN < new.share / old.share < WORTH_KEEPING and not new.setting.is_exact:
            for found in (old, new) if base != ORIGINAL else (new,):
                for _ in range(BESIDE * FEWEST_UNSEEN):
                    seeds = self._seeds_left(found, len(found.by_seed) + 1)[:1]
                    is_enough = len(found.pairs()) >= FEWEST_UNSEEN or found.broken(self.limits)
                    if is_enough or not await self._run(found, seeds, self._explore_until):
                        break
            if base != ORIGINAL and min(len(old.pairs()), len(new.pairs())) >= FEWEST_UNSEEN:
                new.is_passed_over = judge(old.shares, new.shares).verdict != "faster"
        new.is_passed_over |= base != ORIGINAL and new.share >= WORTH_KEEPING * old.share
        return self._is_open(new) and new.share < WORTH_KEEPING * old.share

    async def _added(self, base: Setting, ladder: Ladder) -> Setting:
        """The base with this lever, if that pays."""
        start = next((n + 1 for n, choice in enumerate(ladder) if replace(choice, model="") in base.parts), 0)
        found = await self._climb([base.plus(choice) for choice in ladder[start:]], base)
        return found.setting if found and await self._is_quicker(found, base) else base

    async def _from_draft(self, plain: list[Setting], ladder: Ladder) -> None:
        """Dyno Speed Up's qualities and the cache's thresholds are one ladder, with draft at its own threshold."""
        base, drafts = plain[-1] if plain else ORIGINAL, [each for each in self.menu.speed_ups if each.skips]
        cached = [base.plus(choice) for choice in ladder]
        start = sum(choice.inputs.get("threshold", 0) < DEFAULT_THRESHOLD for choice in ladder)
        start = start if start < len(cached) else (len(cached) - 1) // 2
        cached[start : start + len(drafts)] = drafts
        await self._climb([*plain, *cached], ORIGINAL, len(plain) + start)

    async def _base(self, plain: list[Setting], is_compared: bool) -> Setting:
        """The boldest of these that holds. An exact one steps aside where it is slower, so it needs no gain."""
        for setting in reversed(plain):
            if setting.is_exact and self._leader() and not is_compared:
                return setting
            found = await self._climb([setting], ORIGINAL)
            if found and found.share < (1 / PLAIN_GAIN if setting.is_exact else WORTH_KEEPING):
                return setting
        return ORIGINAL

    async def _explore(self) -> None:
        plain = [setting for setting in self.menu.speed_ups if not setting.skips]
        exact = next((setting for setting in plain if setting.is_exact), ORIGINAL)
        skipping = [ladder for ladder in self.menu.ladders if ladder[0].skips]
        others = [ladder for ladder in self.menu.ladders if not ladder[0].skips and ladder[0] not in exact.parts]
        if skipping:
            await self._from_draft(plain, skipping[0])
        best = await self._base(plain, bool(others))
        for ladder in sorted(others, key=lambda ladder: ladder[0].lossy):
            best = await self._added(best, ladder)
            exact = best if best.is_exact else exact
        on_best = [(await self._climb([best.plus(choice) for choice in ladder], best), ladder) for ladder in skipping]
        if not best.is_exact and on_best:  # the error that a lossy lever takes may buy more as skipped steps
            _, ladder = min(on_best, key=lambda pair: pair[0].share if pair[0] else 1.0)
            await self._climb([exact.plus(choice) for choice in ladder], exact)

    async def _explore_each_model(self, best: Setting) -> None:
        """One of two experts may bear much more than the other."""
        wholes = tuple(c for setting in self.menu.speed_ups for c in setting.choices if c.lever == WHOLE and c.lossy)
        ladders = [ladder for ladder in self.menu.ladders if ladder[0].lever != "steps" and ladder[0].lossy]
        used = {part.need for part in best.parts}
        for model in self.menu.models:
            for ladder in [each for each in ladders if each[0].need in (*used, "forecast")] + [wholes] * bool(wholes):
                own = tuple(replace(choice, model=model) for choice in ladder if choice not in best.choices)
                best = await self._added(
                    best, own if ladder is wholes else tuple(replace(c, model=model) for c in ladder)
                )

    # Checking

    def unseen(self, found: Evidence) -> int:
        return sum(seed >= self._seeds for seed in found.by_seed)

    def _seeds_needed(self, found: Evidence) -> int:
        if found.setting.is_exact or not self.menu.has_seeds:
            return 1
        return FEWEST_UNSEEN if self.limits.is_well_clear(found.runs) else MOST_UNSEEN

    def _is_timed(self, found: Evidence) -> bool:
        """The runs that gave it the lead may have been lucky, so its checks have to show the gain too."""
        checked = replace(found, runs=found.checks)
        return found.pays and checked.pays and len(checked.pairs()) >= FEWEST_PAIRS

    def is_sure(self, found: Evidence) -> bool:
        return self._is_open(found) and self._is_timed(found) and self.unseen(found) >= self._seeds_needed(found)

    def _judge(self, found: Evidence) -> None:
        runs, unseen = list(found.by_seed.values()), self.unseen(found)
        if unseen >= (1 if self._is_tight else FEWEST_UNSEEN) and not found.setting.is_exact:
            deviations = deviations_needed(len(runs)) if unseen >= MOST_UNSEEN else _HOPELESS_DEVIATIONS
            found.varies = not self.limits.are_clear_by(runs, deviations)
        found.is_passed_over = len(found.checks) >= MOST_CHECKS and not self._is_timed(found)

    async def _check(self) -> None:
        found = None
        while leader := self._leader():
            # Settings that are nearly as quick would otherwise take turns at the lead.
            if not (found and self._is_open(found) and found.share < min(WORTH_KEEPING, leader.share / WORTH_KEEPING)):
                sure = (each for each in self.tried.values() if self.is_sure(each))
                found = next((each for each in sure if each.share < leader.share / WORTH_KEEPING), leader)
            if self.is_sure(found):
                return
            self.announce(f"Checking {found.setting}: {len(found.by_seed)} seeds so far")
            seeds = self._seeds_left(found, len(found.by_seed) + self._seeds + self.bench.width)
            # Should it fail, a gentler one has to be warmed up, and run on that seed.
            spare = 0 if found.setting.is_exact else 2 * self.bench.original_s
            done = len(found.runs)
            if not await self._run(found, seeds, self.deadline - spare, not any(run.previews for run in found.runs)):
                return
            found.checks += found.runs[done:]
            self._judge(found)
            if found.broken(self.limits) or found.varies:
                rungs = self._below.get(found.setting, ())
                known = [n for n, rung in enumerate(rungs) if rung in self.tried and self._is_open(self.tried[rung])]
                await self._climb(rungs, ORIGINAL, max([*known, (len(rungs) - 1) // 2]), is_urgent=True)

    def _best_checked(self) -> Setting:
        def trust(found: Evidence) -> tuple[int, float]:
            if self.is_sure(found):
                return 4, -found.share
            is_proof = not self._seeds_left(found, 2)  # against the seeds that have caught others out
            return (0 if found.varies else 1 + is_proof + (self.unseen(found) >= FEWEST_UNSEEN)), -found.share

        fit = list(filter(self.is_sure, self.tried.values()))
        if self.is_cut_short:
            unbroken = (found for found in self.tried.values() if self._is_open(replace(found, varies=False)))
            fit = [found for found in unbroken if found.pays and len(found.by_seed) > 1]
        return max(fit, key=trust).setting if fit else ORIGINAL

    async def _in_time(self, explore: Callable[[], Awaitable[None]]) -> None:
        """What a quick check leaves over goes back to exploring."""
        while True:
            runs, self.is_cut_short = sum(len(found.runs) for found in self.tried.values()), False
            checking = 2 * MOST_UNSEEN * self.bench.original_s / self.bench.width
            self._explore_until = self.deadline - min(checking, (1 - _EXPLORING) * (self.deadline - self.clock()))
            await explore()
            await self._check()
            if not self.is_cut_short or runs == sum(len(found.runs) for found in self.tried.values()):
                return

    async def run(self) -> Setting:
        self.announce("Running the original")
        await self.bench.run([Request(ORIGINAL, seed) for seed in range(self.bench.width)])
        self.menu, each_s = self._offered(), self.bench.original_s
        compiles = any(part.lever == "compile" for setting in self.menu.speed_ups for part in setting.parts)
        first_s = (self.bench.originals[0].ms or 0.0) / 1e3
        self.useful_budget_s = self.clock() - self.started + (USEFUL_RUNS - 1) * first_s + COMPILE_S * compiles
        runs_left = (self.deadline - self.clock()) / each_s
        if runs_left < _FEWEST_RUNS and not self.bench.checkpoint.runs:
            self.is_cut_short = bool(self.menu.ladders or self.menu.speed_ups)
            return ORIGINAL
        self._is_tight = runs_left * self.bench.width < _AMPLE_RUNS
        if not self._is_tight:  # a workflow that does not repeat itself is found out at once
            await self.bench.run([Request(ORIGINAL, 0)])
        await self._in_time(self._explore)
        if len(self.menu.models) > 1 and not self.is_cut_short:
            best = self._best_checked()
            await self._in_time(lambda: self._explore_each_model(best))
        return self._best_checked()
