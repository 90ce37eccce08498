"""What both caches share: the state of one sampling run, and who may be skipped when."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...host.journal import journal_of
from ...host.other_packs import patch_names
from ...host.overlap import overlap_steps
from ...host.wrappers import options_of, sampler_name, set_wrapper, wrap_model_calls

KEY = "dyno.cache"
_OPTION = "dyno_cache"
# The corrector is derived for Euler's steps. benchmarks/corrector.py shows which samplers it helps.
CORRECTED = ("euler", "heun", "dpmpp_2m", "res_multistep", "gradient_estimation")

Track = TypeVar("Track")  # what a method remembers of one conditioning's way through the steps


@dataclass(frozen=True)
class CacheSettings:
    method: str
    threshold: float
    start_percent: float
    end_percent: float
    max_skips: int  # in a row; 0 for any number
    corrector: bool = False

    def for_the_report(self) -> dict[str, Any]:
        """A corrector that is off is left out, so that the settings equal those of reports that know of none."""
        return {name: value for name, value in asdict(self).items() if name != "corrector" or value}


SettingsFor = Callable[[Any, int], CacheSettings]  # is given a run's sampler and its number of steps


def relative_change(new: Tensor, old: Tensor) -> Tensor:
    return (new - old).abs().mean(dtype=torch.float32) / old.abs().mean(dtype=torch.float32)


class _Run:
    def __init__(self, settings: CacheSettings, sigmas: Tensor, method: Callable[[Call], Tensor]) -> None:
        self.settings, self.sigmas, self.method = settings, sigmas.tolist(), method
        self.tracks: dict[Hashable, Any] = {}
        self.skips_in_a_row: Counter[Hashable] = Counter()
        self.sigma: float | None = None
        self.calls_at_sigma: Counter[Hashable] = Counter()

    def identity(self, x: Tensor, options: dict[str, Any], controlled: bool, sigma: float) -> Hashable:
        """Heun, tiles and guidance passes call the model again at one sigma. Each such call has its own track."""
        if sigma != self.sigma:
            self.sigma, self.calls_at_sigma = sigma, Counter()
        patched = tuple(key for patches in options.get("patches_replace", {}).values() for key in patches)
        who: tuple[Hashable, ...] = (
            tuple(options.get("uuids", ())),
            tuple(options.get("cond_or_uncond", ())),
            x.shape,
            x.device,
            patched,
        )
        who += (controlled, patch_names(options))  # what was cached holds their effect, so it ends where they do
        self.calls_at_sigma[who] += 1
        return who, self.calls_at_sigma[who]

    def _step(self, sigma: float) -> int:
        return min(len(self.sigmas) - 2, sum(later >= sigma * (1 - 1e-6) for later in self.sigmas[1:]))

    def step_size(self, sigma: float) -> float:
        step = self._step(sigma)
        return self.sigmas[step] - self.sigmas[step + 1]

    def may_skip(self, key: Hashable, sigma: float) -> bool:
        steps, step, settings = len(self.sigmas) - 1, self._step(sigma), self.settings
        rested = not settings.max_skips or self.skips_in_a_row[key] < settings.max_skips
        return rested and settings.start_percent <= step / steps and (step + 1) / steps <= settings.end_percent + 1e-9

    def model_call(self, executor: Any, *args: Any, **kwargs: Any) -> Tensor:
        call = Call(self, executor, args, kwargs)
        output = self.method(call)
        decision = {"skipped": call.skipped, "distance": call.distance, "allowed": call.allowed}
        self.skips_in_a_row[call.key] = self.skips_in_a_row[call.key] + 1 if call.skipped else 0
        journal_of(executor.class_obj).events.append(decision)
        return output


def read_later(value: Tensor) -> Callable[[], float]:
    """Reading it then waits for the work that is queued now, and not for what is queued meanwhile."""
    if value.device.type != "cuda":
        return value.item
    copy, copied = value.to("cpu", non_blocking=True), torch.cuda.current_stream(value.device).record_event()
    return lambda: copied.synchronize() or copy.item()


@dataclass
class Call:
    """One model call. Reading its sigma waits for the GPU, so that is put off until a method needs it."""

    run: _Run
    executor: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    distance: float | None = None
    skipped: bool = False

    def __post_init__(self) -> None:
        self._read_sigma = read_later(self.args[1].max())

    @cached_property
    def sigma(self) -> float:
        return self._read_sigma()

    @cached_property
    def key(self) -> Hashable:
        control = self.args[4] if len(self.args) > 4 else self.kwargs.get("control")
        return self.run.identity(self.args[0], options_of(self.args, self.kwargs), control is not None, self.sigma)

    @property
    def allowed(self) -> bool:
        return self.run.may_skip(self.key, self.sigma)

    def track(self, new: Callable[[], Track]) -> Track:
        if self.key not in self.run.tracks:
            self.run.tracks[self.key] = new()
        return self.run.tracks[self.key]

    def decide(self, distance: float | None) -> bool:
        """Whether to skip. The distance is None while there is nothing to measure."""
        threshold = self.run.settings.threshold
        self.distance = distance
        self.skipped = distance is not None and threshold > 0 and distance <= threshold and self.allowed
        return self.skipped

    def compute(self) -> Tensor:
        return self.executor(*self.args, **self.kwargs)


def decides_between_blocks(model_options: dict[str, Any], sampler: Any, steps: int) -> bool:
    return _OPTION in model_options and model_options[_OPTION](sampler, steps).method == "first_block"


def add_cache(
    patcher: Any,
    settings_for: SettingsFor,
    methods: dict[str, Callable[[Any], Callable[[Call], Tensor]]],
) -> None:
    """The one of `methods` that a run's settings name is given the host's model as that run starts."""

    def sample(executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], *rest: Any, **more: Any) -> Any:
        settings = settings_for(executor.class_obj, len(sigmas) - 1)
        used = replace(settings, corrector=settings.corrector and sampler_name(executor.class_obj) in CORRECTED)
        run = _Run(used, sigmas, methods[used.method](guider.model_patcher.model))
        journal_of(guider.model_patcher.model).settings["cache"] = used.for_the_report()
        wrap_model_calls(extra_args, KEY, run.model_call)
        try:
            return executor(guider, sigmas, extra_args, *rest, **more)
        finally:
            run.tracks.clear()  # a cancelled run's traceback would keep them on the device

    patcher.model_options[_OPTION] = settings_for
    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, sample)
    overlap_steps(patcher)
