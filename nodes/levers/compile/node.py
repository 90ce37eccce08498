from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..inputs import model_input
from .compiled_kind import CompileSettings
from .regional import compiled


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
                model_input(),
                io.Combo.Input(
                    "scope",
                    options=["blocks", "model"],
                    default="blocks",
                    optional=True,
                    tooltip="model compiles the whole network as one, which takes several times as long.",
                ),
                switch(
                    "dynamic",
                    "Compile for any size from the start. Otherwise a new size compiles once. A new prompt never does.",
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
                    "1 GiB of working memory, and steps aside where the card has no room for that.",
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, **options: Any) -> io.NodeOutput:
        return io.NodeOutput(compiled(model, CompileSettings(**options)))
