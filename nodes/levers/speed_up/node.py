from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ....tuning.levers import QUALITIES
from ...host.facts import SPEED_UP_OPTION
from .choices import Choices

_ADVICE = {
    "same": "close is often quicker, and can change fine detail.",
    "close": "draft can be quicker, and changes the picture more.",
    "draft": "For a final picture, go back to close or same.",
}


class DynoSpeedUp(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoSpeedUp",
            display_name="Dyno Speed Up",
            category="Dyno",
            has_intermediate_output=True,
            description="Makes this workflow quicker in every way that works on your card, and says what it did.",
            inputs=[
                io.Model.Input("model", tooltip="From any loader. Put this node after your LoRAs and other patches."),
                io.Vae.Input("vae", optional=True, tooltip="From any loader. Pictures are then decoded sooner."),
                io.Clip.Input("clip", optional=True, tooltip="From any loader. New text is then read sooner."),
                io.Combo.Input(
                    "quality",
                    options=list(QUALITIES),
                    default="same",
                    optional=True,
                    tooltip="same keeps your picture: start here. close is often quicker, and can change fine detail. "
                    "draft is for trying ideas: it also skips steps, and details change.",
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
        earlier = model.model_options.get(SPEED_UP_OPTION, {}).get("quality", quality)
        if QUALITIES.index(earlier) > QUALITIES.index(quality):
            quality = earlier
            lines = [f"An earlier Dyno Speed Up is at {earlier}, so that is the quality you get.", *choices.lines]
        else:
            lines = [*choices.lines, _ADVICE[quality]]
        results[0].model_options[SPEED_UP_OPTION] = {"quality": quality, "choices": lines}
        return io.NodeOutput(*results, ui={"dyno_status": lines})
