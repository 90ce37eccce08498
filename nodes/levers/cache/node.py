from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ....tuning.levers import CACHE_METHODS, DEFAULT_THRESHOLD
from ...host.malloc_graph import sample_without_comfy_compiler
from ...host.wrappers import adds_noise, uncompiled
from ..inputs import model_input
from .deep_features import deep_layers
from .first_block import REMEDY, FirstBlock, obstacle
from .forecast import forecast
from .run import CacheSettings, SettingsFor, add_cache

_METHODS: dict[str, Any] = {"first_block": FirstBlock, "forecast": lambda _: forecast}
# A forecast cannot see that it has gone wrong until it computes again; first_block looks at every step.
DEFAULT_MAX_SKIPS = {"forecast": 3, "first_block": 0}
UNET_MAX_SKIPS = 2  # for first_block, since the outermost level shows only a part of what changes below it
# How much new noise changes a block depends on the model. So the threshold only guards against leaps, and the first
# steps, which settle what the picture shows, and the last are always computed.
WITH_NEW_NOISE: dict[str, Any] = {"method": "first_block", "threshold": 0.5, "start_percent": 0.25, "end_percent": 0.99}
FEWEST_NOISY_STEPS = 12  # a distilled model has none to spare


def _has_deep_features(model: Any) -> bool:
    return bool(deep_layers(uncompiled(model.get_model_object("diffusion_model"))))


def _settings(
    model: Any, method: str, threshold: float, start_percent: float = 0.0, end_percent: float = 1.0, max_skips: int = 0,
    corrector: bool = True,
) -> CacheSettings:  # fmt: skip
    max_skips = max_skips or (
        UNET_MAX_SKIPS if method == "first_block" and _has_deep_features(model) else DEFAULT_MAX_SKIPS[method]
    )
    return CacheSettings(method, threshold, start_percent, end_percent, max_skips, corrector and method == "forecast")


def _cached(model: Any, settings_for: SettingsFor, may_keep_blocks_results: bool) -> Any:
    model = model.clone()
    add_cache(model, settings_for, _METHODS)
    if may_keep_blocks_results:
        sample_without_comfy_compiler(model)
    return model


def cached_for_any_sampler(model: Any, **inputs: Any) -> Any:
    """`inputs` are for `forecast`. New noise in every step leaves it nothing to predict, so with a sampler that adds
    some, `first_block` runs in its place."""
    usual = noisy = _settings(model, **inputs)
    if not obstacle(model.get_model_object("diffusion_model")):
        noisy = _settings(model, **WITH_NEW_NOISE, max_skips=UNET_MAX_SKIPS if _has_deep_features(model) else 1)

    def settings_for(sampler: Any, steps: int) -> CacheSettings:
        return noisy if adds_noise(sampler) and steps >= FEWEST_NOISY_STEPS else usual

    return _cached(model, settings_for, noisy is not usual)


class DynoCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def number(name: str, default: float, most: float, tooltip: str) -> Any:
            return io.Float.Input(
                name, default=default, min=0.0, max=most, step=0.01, round=0.0001, optional=True, tooltip=tooltip
            )

        share = "share of each sampler's own steps (not of the noise schedule, as on the stock nodes)"
        return io.Schema(
            node_id="DynoCache",
            display_name="Dyno Cache",
            category="Dyno",
            description=(
                "Skips steps that can be predicted. "
                "It changes the picture, and needs a dozen steps or more to gain much."
            ),
            inputs=[
                model_input(),
                io.Combo.Input(
                    "method",
                    options=list(CACHE_METHODS),
                    default="forecast",
                    optional=True,
                    tooltip="Take forecast: it predicts a step from earlier ones, and keeps the picture closer. "
                    "With an ancestral or SDE sampler it skips nothing: take first_block then.",
                ),
                number(
                    "threshold",
                    DEFAULT_THRESHOLD,
                    10.0,
                    "Higher skips more steps, which is quicker and changes the picture more. 0 skips nothing.",
                ),
                number("start_percent", 0.0, 1.0, f"Steps before this {share} are always computed."),
                number("end_percent", 1.0, 1.0, f"Steps after this {share} are always computed."),
                io.Int.Input(
                    "max_skips",
                    default=0,
                    min=0,
                    max=10000,
                    optional=True,
                    tooltip="The most steps to skip in a row. 0 means 3 for forecast. "
                    "For first_block it means 2 with SDXL and SD 1.5, and no limit with others.",
                ),
                io.Boolean.Input(
                    "corrector",
                    default=True,
                    optional=True,
                    tooltip="Leave it on. For forecast, it usually keeps the picture closer, and takes no time.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(
        cls, model: Any, method: str = "forecast", threshold: float = DEFAULT_THRESHOLD, start_percent: float = 0.0,
        end_percent: float = 1.0, max_skips: int = 0, corrector: bool = True,
    ) -> io.NodeOutput:  # fmt: skip
        if start_percent > end_percent:
            raise ValueError(f"start_percent, {start_percent}, is after end_percent, {end_percent}. Swap them.")
        if method == "first_block" and (why := obstacle(model.get_model_object("diffusion_model"))):
            raise ValueError(f"first_block cannot skip this model's blocks: {why}. {REMEDY}")
        settings = _settings(model, method, threshold, start_percent, end_percent, max_skips, corrector)
        return io.NodeOutput(_cached(model, lambda *_: settings, method == "first_block"))
