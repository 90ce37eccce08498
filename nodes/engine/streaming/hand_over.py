"""Where one model follows another in a prompt, as Wan 2.2's experts do, the second's first block waits on the card
while the first runs. Its other blocks then arrive while that one computes."""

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


class HandOver:
    def __init__(self, patcher: Any, pager: Pager) -> None:
        self.placement = placement_of(patcher)
        self.streamer = Streamer(patcher, self.placement, pager, Link(patcher.load_device, timed=False))
        self.pager, self.first = pager, self.placement.bundles[0]

    @property
    def size(self) -> int:
        """The pager gives a block memory only if it could give some to all that lies below it."""
        return self.placement.outside_bytes + self.first.size

    def send(self) -> None:
        """Again in each step, since the pager takes from a waiting model first. It costs nothing if it is there."""
        self.pager.allow_up_to(sum(self.placement.homes[self.first.name].span))
        self.streamer.send_home(self.first)


def hand_over_from(patcher: Any) -> HandOver | None:
    follower = placement_of(patcher).followed_by
    for other in comfy.model_management.loaded_models() if follower else ():
        if other is not None and follower and other.model is follower() and other.load_device == patcher.load_device:
            pager, placement = pager_of(other), placement_of(other)
            # Only a pinned copy can be sent without preparing the model's layers.
            if pager and is_in_this_prompt(other) and placement.bundles and placement.bundles[0].staged is not None:
                return HandOver(other, pager)
    return None
