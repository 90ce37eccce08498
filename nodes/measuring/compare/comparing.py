"""Runs variants on the same noise, in turns."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import comfy.model_management

from ...engine.binding import COMPUTE_OPTION
from ..progress import Progress
from .variants import Variant

Item = TypeVar("Item")


def _set_up_for(model: Any) -> tuple[Any, Any]:
    return model.patches_uuid, model.model_options.get(COMPUTE_OPTION)


def can_interleave(variants: Sequence[Variant]) -> bool:
    """Whether going from one variant to the next loads nothing."""
    models = [variant.model for variant in variants]
    networks = {id(model.model): model for model in models}
    if any(_set_up_for(model) != _set_up_for(networks[id(model.model)]) for model in models):
        return False  # one network, to be set up anew each time
    room = (
        comfy.model_management.get_total_memory(models[0].load_device)
        - 2 * comfy.model_management.minimum_inference_memory()
    )
    return len(networks) == 1 or sum(model.model_size() for model in networks.values()) < room


def in_turns(items: Sequence[Item], rounds: int, interleaved: bool) -> list[tuple[Item, int]]:
    """Each item with each round's number. Interleaving spreads a drifting clock over all items alike."""
    if not interleaved:
        return [(item, number) for item in items for number in range(rounds)]
    # Each round starts one item later, so that none always follows the same one.
    return [(items[(i + number) % len(items)], number) for number in range(rounds) for i in range(len(items))]


def run_variants(variants: Sequence[Variant], vae: Any, repeats: int) -> bool:
    """Gives whether the repeats were interleaved."""
    interleaved = can_interleave(variants)
    turns = in_turns(variants, repeats + 1, interleaved)
    progress = Progress(len(turns))
    for variant, repeat in turns:
        progress.next_run(f"{variant.label}: {f'run {repeat} of {repeats}' if repeat else 'warming up'}")
        # Decoding can push a model out of memory, so it is done after the warm-up and the last run only.
        variant.sample(vae if repeat in (0, repeats) else None, timed=repeat > 0)
    return interleaved
