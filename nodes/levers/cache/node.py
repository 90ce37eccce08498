from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ....tuning.levers import CACHE_METHODS, DEFAULT_THRESHOLD
from ...host.malloc_graph import sample_without_comfy_compiler
from ..inputs import model_input
from .first_block import REMEDY, FirstBlock, obstacle
from .forecast import forecast
from .run import CacheSettings, add_cache

# A forecast cannot see that it has gone wrong until it computes again; first_block looks at every step.
DEFAULT_MAX_SKIPS = {"forecast": 3, "first_block": 0}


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
                    "first_block runs the start of the model to decide, so its skips save less.",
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
                    tooltip="The most steps to skip in a row. 0 means 3 for forecast, and no limit for first_block.",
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
        model = model.clone()
        model.model_options["dyno_block_cache"] = method == "first_block"
        max_skips, corrector = max_skips or DEFAULT_MAX_SKIPS[method], corrector and method == "forecast"
        settings = CacheSettings(method, threshold, start_percent, end_percent, max_skips, corrector)
        add_cache(model, settings, FirstBlock if method == "first_block" else lambda _: forecast)
        if method == "first_block":
            sample_without_comfy_compiler(model)
        return io.NodeOutput(model)
