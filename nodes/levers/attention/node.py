from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ....tuning.levers import DEFAULT_MAX_ERROR
from ..inputs import model_input
from .budget import Settings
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
                    tooltip="auto times and checks each back end on the model's real shapes. sage is lossy. "
                    "8bit and sparse are for video and large pictures: they are lossy within max_error, "
                    "and step aside where they would not be quicker.",
                ),
                io.Boolean.Input(
                    "allow_lossy",
                    default=False,
                    optional=True,
                    tooltip="Let auto choose SageAttention too, if it is installed. It changes the picture slightly.",
                ),
                io.Float.Input(
                    "max_error",
                    default=DEFAULT_MAX_ERROR,
                    min=0.001,
                    max=1.0,
                    step=0.005,
                    round=0.001,
                    optional=True,
                    tooltip="For 8bit and sparse: how far each layer's attention may be from the exact result. "
                    "0.05 is 5%. Higher is quicker.",
                ),
                io.Float.Input(
                    "density",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    tooltip="For sparse: compute this share of the blocks in every layer, whatever the error "
                    "and the speed. 0 lets max_error decide.",
                ),
                io.Boolean.Input(
                    "force",
                    default=False,
                    optional=True,
                    tooltip="Run 8bit or sparse even on short sequences and where it is slower. max_error still holds.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        backend: str = "auto",
        allow_lossy: bool = False,
        max_error: float = DEFAULT_MAX_ERROR,
        density: float = 0.0,
        force: bool = False,
    ) -> io.NodeOutput:
        model = model.clone()
        add_attention(model, Settings(backend, max_error, density, force), allow_lossy)
        return io.NodeOutput(model)
