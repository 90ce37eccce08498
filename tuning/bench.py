"""Runs settings on one server or several, each beside an original.

A machine's speed drifts, so a time counts only against an original that ran just before it on the same server.
A seed stays on one server, which keeps the original's outputs for it."""

from __future__ import annotations

import asyncio
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..workflows.errors import ServerLost, UserError
from .checkpoint import Checkpoint, key_of
from .limits import Limits, Run
from .setting import ORIGINAL, Setting

BESIDE = 4  # runs that one original's time serves
COMPILE_S = 30.0  # expected of a first run that compiles
_QUEUE_S = 0.2  # what a run takes beyond its nodes
_LOADING_S = 15.0  # expected at most of the very first run
_LONG_S = 30.0  # in a longer run, swapping weights is a small part, and both sides have it
_SKIPPING_SHARE = 0.7  # expected of a setting that skips steps, until it has run


class Server(Protocol):
    async def run(self, setting: Setting, seed: int, previews: bool) -> Run:
        """The first original on a seed is that seed's reference. A failure is the run's `problem`."""


@dataclass(frozen=True)
class Request:
    setting: Setting
    seed: int
    previews: bool = False


def _network(setting: Setting) -> Setting:
    """Levers compile and check themselves in their first run."""
    return setting.only(lambda choice: not choice.skips)


def _weights(setting: Setting) -> list[object]:
    """Other products may load other weights."""
    return [dict(part.inputs) for part in setting.parts if part.lever == "products"]


@dataclass(eq=False)
class _Place:
    server: Server
    references: set[int] = field(default_factory=set)
    warm: set[Setting] = field(default_factory=set)
    loaded: list[object] | None = None
    original: Run | None = None  # the last that was timed
    age: int = 0  # runs since then

    def needs_original(self, request: Request) -> bool:
        is_stale = self.original is None or self.age >= BESIDE
        return request.seed not in self.references or (is_stale and _network(request.setting) in self.warm)


class Bench:
    def __init__(
        self, servers: Sequence[Server], limits: Limits, checkpoint: Checkpoint, warn: Callable[[str], None]
    ) -> None:
        self.limits, self.checkpoint, self.warn = limits, checkpoint, warn
        self.places = [_Place(server) for server in servers]
        self.originals: list[Run] = []
        self.runs = 0
        self._asked: Counter[tuple[Setting, int]] = Counter()
        self._last_ms: dict[Setting, float] = {}

    @property
    def width(self) -> int:
        return len(self.places)

    @property
    def original_s(self) -> float:
        """What a run of the original takes now."""
        last = self.originals[-1]
        seconds = (last.ms or 0.0) / 1e3
        return _QUEUE_S + (seconds if len(self.originals) > 1 else max(seconds / 2, seconds - _LOADING_S))

    def _swaps(self, place: _Place, setting: Setting) -> bool:
        return place.loaded != _weights(setting) and self.original_s < _LONG_S

    def _stored(self, request: Request, count: int) -> Run | None:
        return self.checkpoint.runs.get(key_of(request.setting, request.seed, count))

    def _seconds(self, request: Request) -> float:
        setting, place = request.setting, self.places[request.seed % self.width]
        if self._stored(request, self._asked[setting, request.seed] + 1):
            return 0.0
        share = _SKIPPING_SHARE if setting.skips else 1.0
        seconds = self._last_ms[setting] / 1e3 + _QUEUE_S if setting in self._last_ms else share * self.original_s
        seconds += self.original_s * place.needs_original(request)
        if _network(setting) not in place.warm:
            return seconds + COMPILE_S * any(part.lever == "compile" for part in setting.parts)
        return seconds * (1 + bool(_weights(setting) and self.original_s < _LONG_S))

    def seconds_for(self, requests: Sequence[Request]) -> float:
        """An estimate, for requests that each go to another server."""
        return max(map(self._seconds, requests))

    async def _once(self, place: _Place, request: Request) -> Run:
        setting = request.setting
        is_warm = _network(setting) in place.warm and not self._swaps(place, setting)
        run = await place.server.run(setting, request.seed, request.previews)
        self.runs += 1
        place.age += 1
        place.loaded = None if run.problem else _weights(setting)
        if run.problem:
            return run
        place.warm.add(_network(setting))
        beside = replace(run, original_id=uuid.uuid4().hex[:12]) if setting == ORIGINAL else place.original
        if not is_warm or beside is None:
            return run
        self._last_ms[setting] = run.ms or 0.0
        return replace(
            run, original_ms=beside.ms, original_sampling_ms=beside.sampling_ms, original_id=beside.original_id
        )

    async def _original(self, place: _Place, seed: int) -> Run:
        run = await self._once(place, Request(ORIGINAL, seed))
        if run.problem:
            raise UserError(f"The workflow fails with no lever. {run.problem}")
        if self.limits.unlike(run):
            raise UserError(
                f"Two runs of the workflow on one seed are only {run.psnr:.1f} dB alike, so no setting can keep "
                "to the limits. Fix whatever is random in it, or loosen them."
            )
        self.originals.append(run)
        place.references.add(seed)
        if run.is_timed:
            place.original, place.age = run, 0
        return run

    async def _measure(self, place: _Place, request: Request) -> Run:
        """A setting's first run is not timed, but its outputs count."""
        if request.setting == ORIGINAL:
            return await self._original(place, request.seed)
        is_warm = _network(request.setting) in place.warm
        if place.needs_original(request):
            while not (await self._original(place, request.seed)).is_timed and is_warm:
                pass
        while not (run := await self._once(place, request)).is_timed and is_warm and not self.limits.unlike(run):
            pass
        return run

    async def _work(self, place: _Place, tasks: list[tuple[str, Request]], done: dict[str, Run]) -> None:
        try:
            for key, request in tasks:
                done[key] = await self._measure(place, request)
                if request.setting != ORIGINAL:
                    self.checkpoint.add(key, done[key])
        except ServerLost as problem:
            self.places.remove(place)
            if not self.places:
                raise
            self.warn(f"{problem} The other servers take its runs.")

    async def _share(self, tasks: list[tuple[str, Request]], done: dict[str, Run]) -> None:
        if self.width == 1:  # which then needs no event loop
            return await self._work(self.places[0], tasks, done)
        shares = [[task for task in tasks if task[1].seed % self.width == n] for n in range(self.width)]
        working = [asyncio.ensure_future(self._work(*pair, done)) for pair in zip(self.places, shares, strict=True)]
        try:
            await asyncio.wait(working, return_when=asyncio.FIRST_EXCEPTION)
        finally:  # each server's prompt is cancelled before a fault goes further
            for work in working:
                work.cancel()
            ends = await asyncio.gather(*working, return_exceptions=True)
        if fault := next((end for end in ends if isinstance(end, Exception)), None):
            raise fault

    async def run(self, requests: Sequence[Request]) -> list[Run]:
        """What the checkpoint holds is not run again, but for the original, whose outputs the servers need."""
        tasks, done = {}, {}
        for request in requests:
            count = self._asked[request.setting, request.seed] = self._asked[request.setting, request.seed] + 1
            tasks[key := key_of(request.setting, request.seed, count)] = request
            if request.setting != ORIGINAL and (stored := self._stored(request, count)):
                done[key] = stored
        while left := [task for task in tasks.items() if task[0] not in done]:
            await self._share(left, done)
        return [done[key] for key in tasks]
