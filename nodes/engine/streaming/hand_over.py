"""Where one model follows another in a prompt, as Wan 2.2's experts do, the first gives its slots' memory to the
second's first block as it ends. The other blocks then arrive while that one computes."""

from __future__ import annotations

import weakref
from typing import Any

import comfy.model_management

from ...host.dynamic_vram import Pager, is_in_this_prompt, pager_of
from ...host.prompts import current_prompt
from ...host.transfers import Link
from .placement import placement_of
from .streamer import Streamer

_last: tuple[object, weakref.ref[Any]] | None = None  # a prompt, and the model that sampled last in it


def note_turn(model: Any) -> None:
    """Nothing says which model comes next, so the last prompt's order is taken."""
    global _last
    prompt, before = current_prompt(), _last[1]() if _last else None
    if _last and _last[0] == prompt and before is not None and before is not model:
        vars(before)["dyno_placement"].followed_by = weakref.ref(model)
    _last = prompt, weakref.ref(model)


def _follower(patcher: Any) -> tuple[Any, Pager] | None:
    follower = placement_of(patcher).followed_by
    for other in comfy.model_management.loaded_models() if follower else ():
        if other is not None and follower and other.model is follower() and other.load_device == patcher.load_device:
            pager, bundles = pager_of(other), placement_of(other).bundles
            # Only a pinned copy can be sent without preparing the model's layers.
            if pager and is_in_this_prompt(other) and bundles and bundles[0].staged is not None:
                return other, pager
    return None


def hand_over(ended: Streamer) -> None:
    """If no block of the one that has `ended` had a place of its own, the follower's will have none either."""
    if not (ended.pager and ended.slot_span and ended.plan.resident and (found := _follower(ended.patcher))):
        return
    (patcher, pager), slots_start = found, ended.slot_span[0]
    ended.release()
    ended.pager.keep_up_to(slots_start)  # the pager would take nothing from it for a model that waits
    placement = placement_of(patcher)
    first = placement.bundles[0]
    pager.allow_up_to(sum(placement.homes[first.name].span))
    Streamer(patcher, placement, pager, Link(patcher.load_device, timed=False)).send_home(first)
