from __future__ import annotations

from functools import partial
from typing import Any

from comfy_api.latest import io

from .attention import BACKENDS, add_attention
from .cache import CacheSettings, add_cache
from .compiled_kind import CompileSettings
from .compiling import compiled
from .families import FAMILIES, family_of
from .first_block import first_block
from .forecast import forecast

# A forecast cannot see that it has gone wrong until it computes again; first_block looks at every step.
DEFAULT_MAX_SKIPS = {"forecast": 3, "first_block": 0}


def _model_input() -> Any:
    return io.Model.Input("model", tooltip="Any model. Levers and LoRAs can come in any order.")


class DynoCompile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def switch(name: str, tooltip: str) -> Any:
            return io.Boolean.Input(name, default=False, optional=True, tooltip=tooltip)

        return io.Schema(
            node_id="DynoCompile",
            display_name="Dyno Compile",
            category="Dyno",
            description="Compiles each kind of block once. The first run is slower, and every later one quicker.",
            inputs=[
                _model_input(),
                io.Combo.Input(
                    "scope",
                    options=["blocks", "model"],
                    default="blocks",
                    optional=True,
                    tooltip="model compiles the whole network as one, which takes several times as long.",
                ),
                switch(
                    "dynamic",
                    "Compile for any size from the start. Otherwise that happens when the size first changes.",
                ),
                switch(
                    "coordinate_descent",
                    "Tune each fused kernel. It compiles for longer, and may run a little quicker.",
                ),
                switch("max_autotune", "Try many versions of each kernel. It compiles for much longer."),
                io.Boolean.Input(
                    "cuda_graphs",
                    default=True,
                    optional=True,
                    tooltip="Replay small blocks' launches, so that the GPU does not wait for Python. It keeps up to "
                    "1 GiB while the model is loaded, and is skipped where less than 4 GiB is free.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, **options: Any) -> io.NodeOutput:
        return io.NodeOutput(compiled(model, CompileSettings(**options)))


class DynoAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoAttention",
            display_name="Dyno Attention",
            category="Dyno",
            description="Runs this model's attention on the back end that is quickest on your GPU.",
            inputs=[
                _model_input(),
                io.Combo.Input(
                    "backend",
                    options=list(BACKENDS),
                    default="auto",
                    optional=True,
                    tooltip="auto times and checks each back end on the model's real shapes. sage is lossy.",
                ),
                io.Boolean.Input(
                    "allow_lossy",
                    default=False,
                    optional=True,
                    tooltip="Let auto choose SageAttention too, if it is installed. It changes the picture slightly.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, backend: str = "auto", allow_lossy: bool = False) -> io.NodeOutput:
        model = model.clone()
        add_attention(model, backend, allow_lossy)
        return io.NodeOutput(model)


class DynoCache(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def number(name: str, default: float, most: float, tooltip: str) -> Any:
            return io.Float.Input(
                name, default=default, min=0.0, max=most, step=0.01, round=0.0001, optional=True, tooltip=tooltip
            )

        return io.Schema(
            node_id="DynoCache",
            display_name="Dyno Cache",
            category="Dyno",
            description=(
                "Skips steps that can be predicted. "
                "It changes the picture, and needs a dozen steps or more to gain much."
            ),
            inputs=[
                _model_input(),
                io.Combo.Input(
                    "method",
                    options=list(DEFAULT_MAX_SKIPS),
                    default="forecast",
                    optional=True,
                    tooltip="forecast extrapolates from earlier steps, for any model. "
                    "first_block repeats the last computed step while the first block's output is steady.",
                ),
                number(
                    "threshold",
                    0.12,
                    10.0,
                    "Higher skips more. 0 skips nothing. The Profiler shows each step's distance.",
                ),
                number("start_percent", 0.0, 1.0, "Steps before this share of the run are always computed."),
                number("end_percent", 1.0, 1.0, "Steps after this share of the run are always computed."),
                io.Int.Input(
                    "max_skips",
                    default=0,
                    min=0,
                    max=10000,
                    optional=True,
                    tooltip="The most steps to skip in a row. 0 means 3 for forecast, and no limit for first_block.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(
        cls, model: Any, method: str = "forecast", threshold: float = 0.12, start_percent: float = 0.0,
        end_percent: float = 1.0, max_skips: int = 0,
    ) -> io.NodeOutput:  # fmt: skip
        if start_percent > end_percent:
            raise ValueError(f"start_percent, {start_percent}, is after end_percent, {end_percent}. Swap them.")
        family = family_of(model.get_model_object("diffusion_model"))
        if method == "first_block" and family is None:
            known = ", ".join(family.name for family in FAMILIES)
            raise ValueError(
                f"first_block does not know this model's blocks; it knows {known}. Set method to forecast."
            )
        model = model.clone()
        model.model_options["dyno_block_cache"] = method == "first_block"
        settings = CacheSettings(method, threshold, start_percent, end_percent, max_skips or DEFAULT_MAX_SKIPS[method])
        add_cache(model, settings, partial(first_block, family) if family and method == "first_block" else forecast)
        return io.NodeOutput(model)
