"""Keeps the disk at work while the GPU is. A block that has no pinned copy is read from its file each time, and Python
waits for that. So it is read into the system's cache beforehand, going by the order of the last prompt's fetches."""

from __future__ import annotations

import weakref
from concurrent.futures import Future
from contextlib import suppress

from ...host.file_cache import warm_in_background
from ...host.prompts import current_prompt
from .bundle import Bundle

# The host's headroom leaves the system's cache some 3.5 GiB, but Linux keeps most of that for what has been read twice.
# From 1 GiB on, blocks are dropped again before their turn, and are read from the disk a second time.
MOST_BYTES = 512 << 20
_MOST_FETCHES = 256  # to look ahead by: a few steps
_MOST_REMEMBERED = 1 << 16


class ReadAhead:
    def __init__(self) -> None:
        self.prompt: object = None
        self.last: list[weakref.ref[Bundle]] = []  # the last prompt's fetches
        self.fetches: list[weakref.ref[Bundle]] = []  # and this one's
        self.at = 0  # in `last`
        self.asked: dict[weakref.ref[Bundle], Future[None]] = {}

    def _coming(self) -> dict[weakref.ref[Bundle], Bundle]:
        """After this prompt's comes the next prompt's beginning."""
        found, size = dict[weakref.ref[Bundle], Bundle](), 0
        for ref in (self.last[self.at : self.at + _MOST_FETCHES] + self.fetches[:_MOST_FETCHES])[:_MOST_FETCHES]:
            if ref not in found and (bundle := ref()) is not None and bundle.staged is None:
                found[ref], size = bundle, size + bundle.size
            if size >= MOST_BYTES:
                break
        return found

    def fetching(self, bundle: Bundle) -> None:
        if (prompt := current_prompt()) != self.prompt:
            self.prompt, self.last, self.fetches, self.at = prompt, self.fetches, [], 0
        ref = weakref.ref(bundle)
        self.fetches += [ref] * (len(self.fetches) < _MOST_REMEMBERED)
        if not (bundle.was_refused and self.last):
            return
        with suppress(ValueError):
            self.at = self.last.index(ref, self.at) + 1
        coming = self._coming()
        coming.pop(ref, None)  # it is being read now
        for passed in self.asked.keys() - coming.keys():
            self.asked.pop(passed).cancel()
        for other, due in coming.items():
            if other not in self.asked:
                self.asked[other] = warm_in_background(entry.source for entry in due.entries)


read_ahead = ReadAhead()
