"""Sees the skips of the host's EasyCache and LazyCache, which count them but tell only the log."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from comfy.patcher_extension import WrappersMP

# Both judge by the change between two computed evaluations, so they cannot skip before the third.
LAST_SURE_STEP = 1


def of(guider: Any) -> Any:
    return guider.model_options["transformer_options"].get("easycache")


def watch(guider: Any, key: str, decided: Callable[[list[dict[str, Any]]], None]) -> None:
    """For this run alone. Outermost, since LazyCache does not call the wrappers inside it when it skips."""
    cache = of(guider)

    def evaluation(executor: Any, *args: Any, **kwargs: Any) -> Any:
        before = cache.total_steps_skipped
        result = executor(*args, **kwargs)
        decided([{"skipped": cache.total_steps_skipped > before, "distance": None, "allowed": True}])
        return result

    wrappers = guider.model_options["transformer_options"]["wrappers"]
    wrappers[WrappersMP.PREDICT_NOISE] = {key: [evaluation], **wrappers.get(WrappersMP.PREDICT_NOISE, {})}


def may_skip_last_step(cache: Any, sigmas: Any) -> bool:
    return len(sigmas) - 2 > LAST_SURE_STEP and not cache.is_past_end_timestep(sigmas[-2:])
