"""What both caches share: the state of one sampling run, and who may be skipped when."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ..blocks import options_of, set_wrapper, unrecorded_allocations, wrap_model_calls
from ..journal import journal_of

KEY = "dyno.cache"

# Is given a distance, or None if there is nothing to measure yet, and says whether to skip.
Decide = Callable[[float | None], bool]


@dataclass(frozen=True)
class CacheSettings:
    method: str
    threshold: float
    start_percent: float
    end_percent: float
    max_skips: int  # in a row; 0 for any number


class Track(Protocol):
    """One conditioning's way through the steps."""

    def call(
        self, executor: Any, args: tuple[Any, ...], kwargs: dict[str, Any], sigma: float, decide: Decide
    ) -> Tensor: ...


def relative_change(new: Tensor, old: Tensor) -> Tensor:
    return (new - old).abs().mean(dtype=torch.float32) / old.abs().mean(dtype=torch.float32)


class _Run:
    def __init__(self, settings: CacheSettings, sigmas: Tensor, new_track: Callable[[], Track]) -> None:
        self.settings, self.sigmas, self.new_track = settings, sigmas.tolist(), new_track
        self.tracks: dict[Hashable, Track] = {}
        self.skips_in_a_row: Counter[Hashable] = Counter()
        self.sigma: float | None = None
        self.calls_at_sigma: Counter[Hashable] = Counter()

    def _identity(self, x: Tensor, options: dict[str, Any], sigma: float) -> Hashable:
        """Heun, tiles and guidance passes call the model again at one sigma. Each such call has its own track."""
        if sigma != self.sigma:
            self.sigma, self.calls_at_sigma = sigma, Counter()
        patched = tuple(key for patches in options.get("patches_replace", {}).values() for key in patches)
        who = tuple(options.get("uuids", ())), tuple(options.get("cond_or_uncond", ())), x.shape, x.device, patched
        self.calls_at_sigma[who] += 1
        return who, self.calls_at_sigma[who]

    def _in_range(self, sigma: float) -> bool:
        steps = len(self.sigmas) - 1
        step = min(steps - 1, sum(later >= sigma * (1 - 1e-6) for later in self.sigmas[1:]))
        return self.settings.start_percent <= step / steps and (step + 1) / steps <= self.settings.end_percent + 1e-9

    def model_call(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        sigma = float(args[1].max())
        key = self._identity(args[0], options_of(args, kwargs), sigma)
        rested = not self.settings.max_skips or self.skips_in_a_row[key] < self.settings.max_skips
        decision: dict[str, Any] = {"skipped": False, "distance": None, "allowed": rested and self._in_range(sigma)}

        def decide(distance: float | None) -> bool:
            near = distance is not None and distance <= self.settings.threshold and self.settings.threshold > 0
            decision.update(distance=distance, skipped=near and decision["allowed"])
            return decision["skipped"]

        if key not in self.tracks:
            self.tracks[key] = self.new_track()
        with unrecorded_allocations():
            output = self.tracks[key].call(executor, args, kwargs, sigma, decide)
        self.skips_in_a_row[key] = self.skips_in_a_row[key] + 1 if decision["skipped"] else 0
        journal_of(executor.class_obj).events.append(decision)
        return output


def add_cache(patcher: Any, settings: CacheSettings, new_track: Callable[[], Track]) -> None:
    def sample(executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], *rest: Any, **more: Any) -> Any:
        run = _Run(settings, sigmas, new_track)
        journal_of(guider.model_patcher.model).settings["cache"] = asdict(settings)
        wrap_model_calls(extra_args, KEY, run.model_call)
        try:
            return executor(guider, sigmas, extra_args, *rest, **more)
        finally:
            run.tracks.clear()  # a cancelled run's traceback would keep them on the device

    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, sample)
