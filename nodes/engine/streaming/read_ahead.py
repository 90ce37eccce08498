"""Keeps the disk at work while the GPU is. A block that has no pinned copy is read from its file each time, and Python
waits for that. So the system's cache is made to hold the blocks that come next, going by the last prompt's order."""

from __future__ import annotations

import weakref
from concurrent.futures import Future
from contextlib import suppress

from ...host import file_cache
from ...host.prompts import current_prompt
from .bundle import Bundle

_MOST_FETCHES = 256  # to look ahead by: a few steps
_MOST_REMEMBERED = 1 << 16


class ReadAhead:
    def __init__(self) -> None:
        self.prompt: object = None
        self.last: list[weakref.ref[Bundle]] = []  # the last prompt's fetches
        self.fetches: list[weakref.ref[Bundle]] = []  # and this one's
        self.at = 0  # in `last`
        self.cached: dict[weakref.ref[Bundle], Future[None] | None] = {}  # None if a fetch has read it

    def _coming(self) -> tuple[dict[weakref.ref[Bundle], Bundle], bool]:
        """As many as the cache has room for, and whether that was all. After this prompt's come the next one's."""
        found, room = dict[weakref.ref[Bundle], Bundle](), file_cache.room()
        for ref in (self.last[self.at : self.at + _MOST_FETCHES] + self.fetches[:_MOST_FETCHES])[:_MOST_FETCHES]:
            if ref not in found and (bundle := ref()) is not None and bundle.staged is None:
                if (room := room - bundle.size) < 0 and found:
                    return found, False
                found[ref] = bundle
        return found, True

    def _move_on(self, read: Bundle | None) -> None:
        coming, all_fit = self._coming()
        warming = self.cached.setdefault(weakref.ref(read)) if read else None
        for ref in self.cached.keys() - coming.keys():
            if waiting := self.cached.pop(ref):
                waiting.cancel()
        if read and not all_fit and read not in coming.values():
            file_cache.drop_in_background(read.sources, warming)
        for ref, due in coming.items():
            if ref not in self.cached:
                self.cached[ref] = file_cache.warm_in_background(due.sources)

    def fetched(self, bundle: Bundle) -> None:
        if (prompt := current_prompt()) != self.prompt:
            self.prompt, self.last, self.fetches, self.at = prompt, self.fetches, [], 0
        own = weakref.ref(bundle)
        self.fetches += [own] * (len(self.fetches) < _MOST_REMEMBERED)
        if bundle.was_refused and self.last:
            with suppress(ValueError):
                self.at = self.last.index(own, self.at) + 1
            self._move_on(bundle)

    def sampler_ended(self) -> None:
        """In the first prompt nothing is known of what comes, except that the next one will start as it did."""
        if not self.last and any((bundle := ref()) and bundle.was_refused for ref in self.fetches[:_MOST_FETCHES]):
            self._move_on(None)


read_ahead = ReadAhead()
