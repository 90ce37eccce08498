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
            description="Runs this model's attention in the way that is quickest on your card.",
            inputs=[
                model_input(),
                io.Combo.Input(
                    "backend",
                    options=list(CHOICES),
                    default="auto",
                    optional=True,
                    tooltip="Take auto: it finds the quickest way that keeps the picture. For video and very large "
                    "pictures, 8bit can be quicker and sparse quicker still, and both change detail.",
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
                    tooltip="For 8bit and sparse: the error allowed in each layer, where 0.05 is 5%. "
                    "Higher is quicker, and changes the picture more.",
                ),
                io.Float.Input(
                    "density",
                    default=0.0,
                    min=0.0,
                    max=1.0,
                    step=0.01,
                    optional=True,
                    tooltip="Leave it at 0, so that max_error decides. Otherwise sparse does just this share "
                    "of the work, whatever that does to the picture.",
                ),
                io.Boolean.Input(
                    "force",
                    default=False,
                    optional=True,
                    tooltip="For experiments: runs 8bit or sparse even on small pictures, where it is slower.",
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
