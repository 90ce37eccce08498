"""Keeps the disk at work while the GPU is. A block that has no pinned copy is read from its file each time, and Python
waits for that. So the system's cache is made to hold the blocks that come next, going by the last prompt's order."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from itertools import accumulate

from ...host import file_cache
from ...host.prompts import current_prompt
from .bundle import Bundle

# If more is read ahead, Linux drops blocks before their turn, and they are read from the disk a second time.
SHARE = 0.5  # of the cache's room, where blocks that have had their turn are dropped
LEAST_BYTES = 768 << 20  # and where they have to stay
_MOST_FETCHES = 256  # to look ahead by: a few steps
_MOST_REMEMBERED = 1 << 16

_Ref = weakref.ref[Bundle]


def _unpinned(refs: Iterable[_Ref]) -> dict[_Ref, Bundle]:
    return {ref: bundle for ref in refs if (bundle := ref()) is not None and bundle.staged is None}


def _size(refs: Iterable[_Ref]) -> int:
    return sum(bundle.size for bundle in _unpinned(refs).values())


class ReadAhead:
    def __init__(self) -> None:
        self.prompt: object = None
        self.last: list[_Ref] = []  # the last prompt's fetches
        self.fetches: list[_Ref] = []  # and this one's
        # The same as sets. They are filled as they go, since a reference cannot be hashed once its bundle is freed.
        self.known, self.seen = set[_Ref](), set[_Ref]()
        self.at = 0  # in `last`
        self.staying: set[_Ref] = set()  # read in every step of the sampler that is running
        self.asked: dict[_Ref, Future[None]] = {}

    def _coming(self) -> dict[_Ref, Bundle]:
        """As many as there is room for, and at least one. After this prompt's come the next one's."""
        room = max(LEAST_BYTES, SHARE * file_cache.room() - _size(self.staying))
        due = _unpinned((self.last[self.at : self.at + _MOST_FETCHES] + self.fetches[:_MOST_FETCHES])[:_MOST_FETCHES])
        fitting = sum(total <= room for total in accumulate(bundle.size for bundle in due.values()))
        return dict(list(due.items())[: fitting or 1])

    def _move_on(self, done_with: set[_Ref]) -> None:
        coming = self._coming()
        for passed in self.asked.keys() - coming.keys():
            self.asked[passed].cancel()
        if not file_cache.can_hold(_size(self.known)):
            for ref, bundle in _unpinned(done_with - coming.keys()).items():
                file_cache.drop_in_background(bundle.sources, self.asked.get(ref))
        warm = file_cache.warm_in_background
        self.asked = {ref: self.asked.get(ref) or warm(bundle.sources) for ref, bundle in coming.items()}

    def fetched(self, bundle: Bundle, in_every_step: bool) -> None:
        if (prompt := current_prompt()) != self.prompt:
            self.prompt, self.last, self.known, self.at = prompt, self.fetches, self.seen, 0
            self.fetches, self.seen = [], set()
        self.seen.add(own := weakref.ref(bundle))
        self.fetches += [own] * (len(self.fetches) < _MOST_REMEMBERED)
        if not (bundle.was_refused and self.last):
            return
        with suppress(ValueError):
            self.at = self.last.index(own, self.at) + 1
        if in_every_step:
            self.staying.add(own)
        self._move_on({own} - self.staying)

    def sampler_ended(self) -> None:
        """Even after the first prompt's, one thing is known: that the next prompt will start as this one did."""
        done_with, self.staying = self.staying, set()
        if any(bundle.was_refused for bundle in _unpinned(self.fetches).values()):
            self._move_on(done_with)


read_ahead = ReadAhead()
