from __future__ import annotations

import itertools
from collections import Counter
from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ...profiling.same_file import digest_of, stamp_of
from ..engine.binding import Options
from ..host import model_folders, numbered_files, outputs
from ..loading.loader_nodes import compute_inputs, status_ui
from . import calibration as calibrations
from . import plan, saving
from .calibrating import DEFAULT_LABEL, calibrate
from .quantising import Made, choose_format, quantise, room_on_the_card
from .source import Source

NONE = "none"
THIS_CARD = -1.0
_LOADERS = {"diffusion_models": "Dyno Load Model", "text_encoders": "Dyno Load Text Encoder"}
_runs = itertools.count()


def _format_input() -> Any:
    return io.Combo.Input(
        "format", options=["auto", *plan.FORMATS],
        tooltip="gguf makes the smallest files, and int8 keeps the picture closest. auto quantises only if that "
        "is quicker on your card or the model does not fit, and with a size it is gguf.",
    )  # fmt: skip


def _size_inputs() -> list[Any]:
    return [
        io.Float.Input(
            "size_gib", default=0.0, min=THIS_CARD, max=1024.0, step=0.1, optional=True,
            tooltip="The file's size at most. A larger file keeps the picture closer. -1 fits your card, "
            "and 0 takes the format's usual size.",
        ),
        io.Combo.Input(
            "gguf_type", options=list(plan.GGUF_TYPES), default="Q4_K", optional=True, advanced=True,
            tooltip="For gguf without a size. Higher numbers are larger and closer. Q4_K_M is a good start.",
        ),
    ]  # fmt: skip


def _request(model: Any, format: str, size_gib: float, gguf_type: str) -> plan.Request:
    if size_gib < 0 and size_gib != THIS_CARD:
        raise ValueError(f"size_gib is {size_gib:g}. Give a size, or -1 to fit this card, or 0 for none.")
    size = room_on_the_card(model.load_device) if size_gib == THIS_CARD else int(size_gib * 2**30) if size_gib else None
    return plan.Request("gguf" if format == "auto" and size is not None else format, gguf_type, size)


def _summary(made: Made, request: plan.Request, calibration: str) -> list[str]:
    types = ", ".join(f"{count} {kind}" for kind, count in sorted(Counter(row["type"] for row in made.layers).items()))
    lines = [f"{made.file_bytes / 2**30:.3g} GiB as a file: {types or 'every layer fits dense'}."]
    if request.size and made.file_bytes < 0.97 * request.size:
        limit = f"{request.size / 2**30:.3g} GiB"
        lines.append(f"That is the largest {request.format} file within {limit} in which every bit is of use.")
    return [*lines, "Uncalibrated." if calibration == NONE else f"Calibrated by {calibration}."]


class DynoQuantize(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoQuantize",
            display_name="Dyno Quantize",
            category="Dyno",
            has_intermediate_output=True,
            description="Makes a quantised copy of a model, to a size if you wish, for Dyno Save Model to write.",
            inputs=[
                io.Model.Input("model", tooltip="In any format, with its LoRAs and merges. It is left as it is."),
                _format_input(),
                *compute_inputs(),
                *_size_inputs(),
                io.Combo.Input(
                    "calibration", options=[NONE, *outputs.list_saved(calibrations.SUFFIX)], default=NONE,
                    optional=True,
                    tooltip="A file that Dyno Calibrate made with this model. It gives a closer picture at one size.",
                ),
            ],
            outputs=[io.Model.Output()],
        )  # fmt: skip

    @classmethod
    def validate_inputs(cls, calibration: str | None = NONE) -> bool | str:
        return calibration == NONE or outputs.check_saved(calibration)

    @classmethod
    def fingerprint_inputs(cls, calibration: str | None = NONE, **_: Any) -> str:
        return outputs.version_of_saved(calibration)

    @classmethod
    def execute(
        cls, model: Any, format: str, compute: str = "auto", product: str = "auto", size_gib: float = 0.0,
        gguf_type: str = "Q4_K", calibration: str = NONE,
    ) -> io.NodeOutput:  # fmt: skip
        request, chose = _request(model, format, size_gib, gguf_type), []
        if request.format == "auto":
            chosen, reason = choose_format(model)
            if chosen is None:
                return io.NodeOutput(model, ui={"dyno_status": [f"Left {reason}."]})
            request, chose = request._replace(format=chosen), [f"Chose {chosen}: {reason}."]
        found, source = None, Source(model, with_loras=False)
        if calibration != NONE:
            found = calibrations.read(outputs.find_saved(calibration), source.shapes)
            if found.model not in (None, source.fingerprint()):
                chose.append("The calibration was made with other weights. That suits another format of this model.")
        made = quantise(model, request, Options(compute, product), found)
        ui: dict[str, Any] = status_ui(made.model, *chose, *_summary(made, request, calibration))
        return io.NodeOutput(made.model, ui=ui | {"dyno_layers": made.layers, "dyno_weight_error": [made.error]})


class DynoCalibrate(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoCalibrate",
            display_name="Dyno Calibrate",
            category="Dyno",
            description="Put it before your sampler, and run a few prompts. Dyno Quantize can then use what it saw.",
            inputs=[
                io.Model.Input("model", tooltip="The model that you are going to quantise."),
                io.String.Input(
                    "label", default=DEFAULT_LABEL, optional=True, tooltip="Names the file. Each run adds to it."
                ),
            ],
            outputs=[io.Model.Output()],
        )

    @classmethod
    def execute(cls, model: Any, label: str = DEFAULT_LABEL) -> io.NodeOutput:
        outputs.require_room()
        path = calibrate(model := model.clone(), label)
        return io.NodeOutput(
            model, ui={"dyno_calibration": [outputs.entry(path)], "dyno_status": [f"Adds to {path.name}"]}
        )


class DynoSaveModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoSaveModel",
            display_name="Dyno Save Model",
            category="Dyno",
            description="Writes a model, or a text encoder, with its LoRAs, as a file that other loaders open too.",
            inputs=[
                io.String.Input(
                    "filename_prefix",
                    default="diffusion_models/Dyno",
                    tooltip="A name, or a folder and a name, in ComfyUI's output folder.",
                ),
                io.Model.Input("model", optional=True, tooltip="It is written in the format that it has."),
                io.Clip.Input("clip", optional=True, tooltip="Each of its encoders is written, unquantised."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, filename_prefix: str | None = None, **_: Any) -> int:
        return numbered_files.count_gone(filename_prefix)  # the host would repeat "Saved" from its cache

    @classmethod
    def execute(cls, filename_prefix: str, model: Any = None, clip: Any = None) -> io.NodeOutput:
        if model is None and clip is None:
            raise ValueError("Dyno Save Model has nothing to save. Connect a model or a text encoder.")
        root, files, lines = Path(folder_paths.get_output_directory()), [], []
        paths = {} if model is None else {saving.save_model(model, filename_prefix): "diffusion_models"}
        paths |= (
            {} if clip is None else dict.fromkeys(saving.save_text_encoders(clip, filename_prefix), "text_encoders")
        )
        for path, folder in paths.items():
            place, size, name = path.relative_to(root), path.stat().st_size, model_folders.make_known(folder, path)
            files.append({"filename": path.name, "subfolder": place.parent.as_posix(), "type": "output", "bytes": size})
            lines.append(
                f"Saved {place.as_posix()} in ComfyUI's output folder, {size / 2**30:.3g} GiB. "
                f'To use it, choose "{name}" in {_LOADERS[folder]}.'
            )
        if model is not None and (names := saving.left_out(model)):
            lines.append(f"A file cannot hold {', '.join(names)}. Use the nodes that set them after its loader too.")
        return io.NodeOutput(ui={"dyno_saved": files, "dyno_status": lines})


class DynoQuantizeCheck(io.ComfyNode):
    """Lets `dyno quantize` refuse a job before it calibrates."""

    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoQuantizeCheck",
            display_name="Dyno Quantize Check",
            category="Dyno",
            description="For the dyno command. It fails if the size cannot be reached, or the disk is too full.",
            inputs=[
                io.Model.Input("model", tooltip="As on Dyno Quantize."),
                _format_input(),
                *_size_inputs(),
                io.Boolean.Input("digest", default=False, optional=True, tooltip="Reads the file for its SHA-256."),
            ],
            is_output_node=True,
            is_dev_only=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return next(_runs)  # the disk may have filled

    @classmethod
    def execute(
        cls, model: Any, format: str, size_gib: float = 0.0, gguf_type: str = "Q4_K", digest: bool = False
    ) -> io.NodeOutput:
        source, request = Source(model), _request(model, format, size_gib, gguf_type)
        size = request.size if request.size and request.size < 2 * model.model_size() else 0
        size = max(size, plan.file_bytes(source, plan.smallest(source, request)))
        outputs.require_room()
        outputs.require_disk(outputs.folder() / "the file", size)
        found: dict[str, Any] = {"bytes": size, "source": None}
        if path := source.origin.file:
            found |= {"source": stamp_of(path), "path": str(path), "sha256": digest_of(path) if digest else None}
        return io.NodeOutput(ui={"dyno_check": [found]})
