from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ..engine.binding import Options
from ..formats.encoding import FORMATS
from ..loading.loader_nodes import compute_inputs, status_ui
from .quantising import choose_format, quantise


class DynoQuantize(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoQuantize",
            display_name="Dyno Quantize",
            category="Dyno",
            has_intermediate_output=True,
            description="Makes a quantised copy of a dense model. The stock ModelSave node can write it to a file.",
            inputs=[
                io.Model.Input("model", tooltip="A dense model. It is left as it is."),
                io.Combo.Input(
                    "format",
                    options=["auto", *FORMATS],
                    tooltip="auto quantises only if that is quicker on this GPU, or if the dense model does not fit.",
                ),
                *compute_inputs(),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, format: str, compute: str = "auto", product: str = "auto") -> io.NodeOutput:
        chosen, reason = choose_format(model) if format == "auto" else (format, "")
        if chosen is None:
            return io.NodeOutput(model, ui={"dyno_status": [f"Left dense: {reason}."]})
        result = quantise(model, chosen, Options(compute, product))
        return io.NodeOutput(result, ui=status_ui(result, *([f"Chose {chosen}: {reason}."] if reason else [])))
