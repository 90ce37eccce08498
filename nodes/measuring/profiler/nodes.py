from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from ....profiling.report import to_json
from ...host import outputs
from ..remeasure import AlwaysMeasures
from .node_clock import PROFILER
from .recording import Recording

Profile = io.Custom("DYNO_PROFILE")


class DynoProfiler(AlwaysMeasures):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id=PROFILER,
            display_name="Dyno Profiler",
            category="Dyno",
            description="Put it before a sampler to see what each step and each node cost. The picture is unchanged.",
            inputs=[
                io.Model.Input("model", tooltip="Any model, from any loader."),
                io.String.Input(
                    "label", default="", optional=True, tooltip="Names this run in the charts and the report."
                ),
                io.Boolean.Input(
                    "kernels",
                    default=False,
                    optional=True,
                    tooltip="Also looks inside one step, to show why it is slow. That run takes a little longer.",
                ),
            ],
            outputs=[io.Model.Output(), Profile.Output("profile", display_name="profile", tooltip="For Dyno Report.")],
            hidden=outputs.ORIGIN,
        )

    @classmethod
    def execute(cls, model: Any, label: str = "", kernels: bool = False) -> io.NodeOutput:
        model = model.clone()
        recording = Recording(model, label, kernels)
        return io.NodeOutput(model, recording, ui=outputs.report_ui(recording.path, cls.hidden))


class DynoReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoReport",
            display_name="Dyno Report",
            category="Dyno",
            description=(
                "The Profiler's report so far as JSON text, for other nodes. The Profiler writes its file without it."
            ),
            inputs=[
                Profile.Input("profile", tooltip="From Dyno Profiler."),
                io.AnyType.Input("after", tooltip="The decoded picture, or anything else that must be finished first."),
            ],
            outputs=[io.String.Output("json", display_name="json")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, profile: Recording, after: Any) -> io.NodeOutput:
        report = profile.report_so_far()
        if not report["runs"]:
            raise ValueError(
                "Nothing has been sampled yet. Connect `after` to the sampler's latent or the decoded picture."
            )
        text = to_json(report)
        return io.NodeOutput(text, ui={"text": [text]})
