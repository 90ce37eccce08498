"""Shares main memory among the pinned copies of every model's blocks.

If the first model took all it wanted, the second would be read from its file in every step, with nothing to compute
meanwhile. So a block takes the place of one that needs it less, in whichever model that is."""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from ...host.prompts import current_prompt
from ...host.transfers import SHORT_OF_MEMORY, PinFailed, Pinned, PinRefused
from .bundle import Bundle
from .placement import Placement


class _Claim(NamedTuple):
    """The fields count in this order."""

    is_recent: bool  # whether its model ran in this prompt or the last
    runs_every_step: bool  # which a text encoder's does not
    rank: float  # from 0 to 1


_noted: weakref.WeakKeyDictionary[Bundle, tuple[object, bool, float]] = weakref.WeakKeyDictionary()
_prompts: deque[object] = deque(maxlen=2)


def note_use(placement: Placement, runs_every_step: bool) -> None:
    """A block's rank is its place in the order of priority. So those without a copy are evenly spread over the network,
    and are the ones that stay on the card. But no computing can hide the fetch of what runs first."""
    if (prompt := current_prompt()) not in _prompts:
        _prompts.append(prompt)
    ranks = {bundle: i / len(placement.bundles) if i else 1.0 for i, bundle in enumerate(placement.bundles)}
    _noted.update({bundle: (prompt, runs_every_step, ranks.get(bundle, 1.0)) for bundle in placement.every_bundle})


def _claim(bundle: Bundle) -> _Claim:
    prompt, runs_every_step, rank = _noted[bundle]
    return _Claim(prompt in _prompts, runs_every_step, rank)


def _pinned(bundle: Bundle, drain: Callable[[], None]) -> Pinned:
    own = _claim(bundle)
    if any(other.was_refused and _claim(other)[:2] > own[:2] for other in _noted):
        raise PinRefused(SHORT_OF_MEMORY)  # it would lose its copy again in this very prompt
    while True:
        try:
            # Once it has been refused, it would only make the host give up what the host pins again at once.
            return Pinned(bundle.size, may_evict=not bundle.was_refused)
        except PinRefused as refusal:
            weakest = min((other for other in _noted if other.staged is not None), key=_claim, default=bundle)
            if isinstance(refusal, PinFailed) or _claim(weakest) >= own:
                raise
        drain()
        weakest.staged, weakest.was_refused = None, True


def stage(bundle: Bundle, drain: Callable[[], None]) -> Pinned:
    """`drain` waits for every copy that is under way. Raises `PinRefused`."""
    try:
        pinned = _pinned(bundle, drain)
    except PinRefused:
        bundle.was_refused = True
        raise
    bundle.was_refused = False
    return pinned
