from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ....tuning.levers import QUALITIES
from ...host.facts import SPEED_UP_OPTION
from .choices import Choices


class DynoSpeedUp(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoSpeedUp",
            display_name="Dyno Speed Up",
            category="Dyno",
            has_intermediate_output=True,
            description="Turns on the levers that pay on your card, and says which.",
            inputs=[
                io.Model.Input("model", tooltip="From any loader. Put this node after your LoRAs and other patches."),
                io.Vae.Input("vae", optional=True, tooltip="From any loader."),
                io.Clip.Input("clip", optional=True, tooltip="From any loader."),
                io.Combo.Input(
                    "quality",
                    options=list(QUALITIES),
                    default="same",
                    optional=True,
                    tooltip="same changes only rounding. close adds 8-bit products and attention. "
                    "draft adds the cache, sparse attention and 4-bit products.",
                ),
            ],
            outputs=[
                io.Model.Output(),
                io.Vae.Output(tooltip="Empty unless a VAE comes in."),
                io.Clip.Output(tooltip="Empty unless a text encoder comes in."),
            ],
        )

    @classmethod
    def execute(cls, model: Any, vae: Any = None, clip: Any = None, quality: str = "same") -> io.NodeOutput:
        choices = Choices(quality)
        results = choices.model(model).clone(), vae and choices.vae(vae), clip and choices.clip(clip)
        results[0].model_options[SPEED_UP_OPTION] = {"quality": quality, "choices": choices.lines}
        return io.NodeOutput(*results, ui={"dyno_status": choices.lines})
