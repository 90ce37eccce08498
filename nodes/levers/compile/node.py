from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..inputs import model_input
from .compiled_kind import CompileSettings
from .lever import compiled


class DynoCompile(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        def switch(name: str, tooltip: str) -> Any:
            return io.Boolean.Input(name, default=False, optional=True, tooltip=tooltip)

        return io.Schema(
            node_id="DynoCompile",
            display_name="Dyno Compile",
            category="Dyno",
            description="Turns the model into quicker code. The first run is slower, and the picture stays the same.",
            inputs=[
                model_input(),
                io.Combo.Input(
                    "scope",
                    options=["blocks", "model"],
                    default="blocks",
                    optional=True,
                    tooltip="Keep blocks. model compiles all of it as one, and the first run is far longer.",
                ),
                switch(
                    "dynamic",
                    "Turn it on if you change the picture's size often. Otherwise a new size compiles once more.",
                ),
                switch(
                    "coordinate_descent",
                    "Leave it off. It makes the first run longer, and later ones hardly quicker.",
                ),
                switch("max_autotune", "Leave it off. It searches for quicker code, and the first run is much longer."),
                io.Boolean.Input(
                    "cuda_graphs",
                    default=True,
                    optional=True,
                    tooltip="Leave it on. It keeps the card from waiting for the CPU, takes up to 1 GiB, "
                    "and turns itself off where the card has no room for that.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, **options: Any) -> io.NodeOutput:
        return io.NodeOutput(compiled(model, CompileSettings(**options)))
