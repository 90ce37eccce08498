"""Shares main memory among the pinned copies of every model's blocks, and reads ahead the blocks that get none.

If the first model took all it wanted, the second would be read from its file in every step, with nothing to compute
meanwhile. So a block takes the place of one that needs it less, in whichever model that is."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import NamedTuple

from comfy_execution.utils import get_executing_context

from ...host.read_ahead import read_ahead
from ...host.transfers import Pinned, PinRefused
from .bundle import Bundle

READ_AHEAD_BYTES = 3 << 29  # the host's headroom leaves the system's cache twice that


class Need(NamedTuple):
    """How much a block gains from a pinned copy. The fields count in this order."""

    is_fetched_every_step: bool
    rank: float  # its place in its model's order of priority, from 0 to 1. So those without a copy are evenly spread


_needs: weakref.WeakKeyDictionary[Bundle, tuple[object, Need]] = weakref.WeakKeyDictionary()  # each with its prompt
_prompts: deque[object] = deque(maxlen=2)  # the last that placed any weights


def note_needs(needs: dict[Bundle, Need]) -> None:
    context = get_executing_context()
    if (prompt := context and context.prompt_id) not in _prompts:
        _prompts.append(prompt)
    _needs.update({bundle: (prompt, need) for bundle, need in needs.items()})


def _claim(bundle: Bundle) -> tuple[bool, Need]:
    """A model that ran neither in this prompt nor in the last gives way to any."""
    prompt, need = _needs[bundle]
    return prompt in _prompts, need


def stage(bundle: Bundle, drain: Callable[[], None]) -> Pinned:
    """`drain` waits for every copy that is under way. Raises `PinRefused`."""
    while True:
        try:
            # Once it has been refused, it would only make the host give up what the host pins again at once.
            return Pinned(bundle.size, may_evict=not bundle.was_refused)
        except PinRefused:
            weakest = min((other for other in _needs if other.staged is not None), key=_claim, default=bundle)
            if _claim(weakest) >= _claim(bundle):
                bundle.was_refused = True
                raise
        drain()
        weakest.staged, weakest.was_refused = None, True


class ReadAhead:
    """For one run."""

    def __init__(self) -> None:
        self.asked: dict[Bundle, Future[None]] = {}

    def expect(self, coming: Iterable[Bundle]) -> None:
        """Those that will be read from their file, in that order."""
        room = READ_AHEAD_BYTES
        for bundle in coming:
            if room <= 0:
                break
            if bundle not in self.asked:
                self.asked[bundle] = read_ahead(entry.source for entry in bundle.entries)
            room -= bundle.size

    def forget(self, *bundles: Bundle) -> None:
        for bundle in bundles:
            if (reading := self.asked.pop(bundle, None)) is not None:
                reading.cancel()
