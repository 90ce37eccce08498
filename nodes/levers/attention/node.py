from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..inputs import model_input
from .override import CHOICES, add_attention


class DynoAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoAttention",
            display_name="Dyno Attention",
            category="Dyno",
            description="Runs this model's attention on the back end that is quickest on your GPU.",
            inputs=[
                model_input(),
                io.Combo.Input(
                    "backend",
                    options=list(CHOICES),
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
