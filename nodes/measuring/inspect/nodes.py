from __future__ import annotations

from typing import Any

import comfy.model_management
import comfy.utils
from comfy_api.latest import io

from ....profiling.report import new_report, to_json, write_atomically
from ...host import outputs
from ...host.facts import describe_environment
from ..remeasure import AlwaysMeasures
from ..sampling_setup import Setup, setup_inputs
from . import call_file
from .block_inputs import find_block, layer_inputs
from .layer_bench import LayerBench
from .replay import capture_call, replay


class DynoLayerBench(AlwaysMeasures):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoLayerBench",
            display_name="Dyno Layer Bench",
            category="Dyno",
            description="Times one block's linear layers on their real inputs, stage by stage and on every path.",
            inputs=[
                io.Model.Input("model", tooltip="Any model. It runs here without compile and without a cache."),
                *setup_inputs(),
                io.String.Input(
                    "block", default="0", optional=True, tooltip="A block's number, or a name such as single_blocks.3."
                ),
                io.Int.Input(
                    "step", default=1, min=1, max=10000, optional=True, tooltip="The step whose inputs are used."
                ),
                io.Int.Input(
                    "repeats", default=30, min=2, max=1000, optional=True, tooltip="Timed calls of each layer."
                ),
            ],
            outputs=[io.String.Output("json", display_name="json")],
            hidden=outputs.ORIGIN,
            is_output_node=True,
        )

    @classmethod
    def execute(cls, model: Any, block: str = "0", step: int = 1, repeats: int = 30, **setup: Any) -> io.NodeOutput:
        outputs.require_room()
        block = find_block(model.get_model_object("diffusion_model"), block)
        benches = [LayerBench(name, *seen) for name, seen in layer_inputs(model, Setup(**setup), block, step).items()]
        progress = comfy.utils.ProgressBar(2 * len(benches))
        for work in [lambda b=bench: b.time(repeats) for bench in benches] + [bench.capture for bench in benches]:  # type: ignore[misc]
            comfy.model_management.throw_exception_if_processing_interrupted()
            work()
            progress.update(1)
        result = {"block": block, "step": step, "layers": [bench.result for bench in benches]}
        text = to_json(new_report(describe_environment(model.load_device), [], "success", layer_bench=result))
        write_atomically(path := outputs.new_path("layer bench", ".json"), text)
        return io.NodeOutput(text, ui=outputs.report_ui(path, cls.hidden))


class DynoCapture(AlwaysMeasures):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoCapture",
            display_name="Dyno Capture",
            category="Dyno",
            description="Put it before a sampler to save the inputs and the answer of one model call, for Dyno Replay.",
            inputs=[
                io.Model.Input("model", tooltip="Usually the unquantised model, whose answer others are judged by."),
                io.String.Input("label", default="capture", optional=True, tooltip="Goes into the file's name."),
                io.Int.Input(
                    "call", default=1, min=1, max=100000, optional=True, tooltip="Which model call of the run."
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, label: str = "capture", call: int = 1) -> io.NodeOutput:
        outputs.require_room()
        model, path = model.clone(), outputs.new_path(label, call_file.SUFFIX)
        capture_call(model, path, call)
        return io.NodeOutput(
            model, ui={"dyno_capture": [outputs.entry(path)], "dyno_status": [f"Saves to {path.name}"]}
        )


class DynoReplay(AlwaysMeasures):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoReplay",
            display_name="Dyno Replay",
            category="Dyno",
            description=(
                "Plays a captured call to this model, for its time and its error, with no text encoder or sampler."
            ),
            inputs=[
                io.Model.Input("model", tooltip="Any format of the model that the call was captured on."),
                io.Combo.Input(
                    "capture",
                    options=outputs.list_saved(call_file.SUFFIX),
                    tooltip="From output/dyno or the input folder.",
                ),
                io.Int.Input(
                    "repeats", default=5, min=1, max=1000, optional=True, tooltip="Timed calls, after one to warm up."
                ),
            ],
            outputs=[io.String.Output("json", display_name="json")],
            is_output_node=True,
        )

    @classmethod
    def validate_inputs(cls, capture: str | None = None) -> bool | str:
        return outputs.check_saved(capture)

    @classmethod
    def execute(cls, model: Any, capture: str, repeats: int = 5) -> io.NodeOutput:
        result = replay(model, outputs.find_saved(capture), repeats)
        status = f"{result['ms']:.1f} ms a call; {result['relative_error']:.2%} from the captured answer."
        return io.NodeOutput(
            text := to_json(result), ui={"dyno_status": [status, *outputs.namesakes(capture)], "text": [text]}
        )
