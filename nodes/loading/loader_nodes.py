from __future__ import annotations

from typing import Any

import comfy.sd
from comfy_api.latest import io

from ..engine.binding import Options, engine_of
from ..engine.dispatch import COMPUTE_MODES, PRODUCTS
from ..host.model_folders import find_file, list_files, version_of
from .checkpoint_loader import load_checkpoint
from .model_loader import load_model
from .text_encoder_loader import load_text_encoder

NO_FILE = "none"


def compute_inputs() -> list[Any]:
    return [
        io.Combo.Input(
            "compute", options=list(COMPUTE_MODES), default="auto", optional=True,
            tooltip="exact gives the file's own picture. fast does the matmuls, which are most of a step's arithmetic, "
            "in 8 bits: it is quicker, and fine detail can change. Leave it at auto if Dyno Speed Up follows.",
        ),
        io.Combo.Input(
            "product", options=list(PRODUCTS), default="auto", optional=True, advanced=True,
            tooltip="The number format of fast's matmuls. Leave it at auto. int8 keeps the picture closer than fp8. "
            "4bit, for SVDQuant and NVFP4 files, changes it visibly.",
        ),
    ]  # fmt: skip


def status_ui(patcher: Any, *first: str) -> dict[str, list[str]]:
    """What will run, for the node to show."""
    engine = engine_of(patcher)
    facts = engine.describe()
    paths = ", ".join(f"{count} layers {path}" for path, count in facts["paths"].items())
    notes = [*engine.findings, *engine.bind(patcher).findings]
    return {
        "dyno_status": [*first, f"{facts['format']}: {paths or 'no packed layers'}", *(note.title for note in notes)]
    }


class DynoLoadModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = list_files("diffusion_models")
        return io.Schema(
            node_id="DynoLoadModel",
            display_name="Dyno Load Model",
            category="Dyno",
            has_intermediate_output=True,
            description="Opens a GGUF, NVFP4, NF4, SVDQuant, int8, FP8 or unquantised diffusion model.",
            inputs=[
                io.Combo.Input(
                    "model_name", options=files, tooltip="A file in models/diffusion_models or models/unet."
                ),
                *compute_inputs(),
                io.Boolean.Input(
                    "keep_unpacked",
                    default=False,
                    optional=True,
                    advanced=True,
                    tooltip="Saves a few percent of each step, for twice a 4-bit file's memory. "
                    "Leave it off unless your card has memory to spare. Not for compute = exact.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="Works with the stock LoRA nodes and samplers.")],
        )

    @classmethod
    def fingerprint_inputs(cls, model_name: str | None = None, **_: Any) -> str:
        return version_of("diffusion_models", model_name)

    @classmethod
    def execute(
        cls, model_name: str, compute: str = "auto", product: str = "auto", keep_unpacked: bool = False
    ) -> io.NodeOutput:
        if keep_unpacked and compute == "exact":
            raise ValueError(
                "keep_unpacked rounds the weights to FP8, which is not exact. Turn it off, or set compute to fast."
            )
        model = load_model(find_file("diffusion_models", model_name), Options(compute, product, keep_unpacked))
        return io.NodeOutput(model, ui=status_ui(model))


class DynoLoadCheckpoint(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoLoadCheckpoint",
            display_name="Dyno Load Checkpoint",
            category="Dyno",
            has_intermediate_output=True,
            description="Opens an all-in-one checkpoint, and runs its diffusion model as Dyno Load Model does.",
            inputs=[
                io.Combo.Input("ckpt_name", options=list_files("checkpoints"), tooltip="A file in models/checkpoints."),
                *compute_inputs(),
            ],
            outputs=[
                io.Model.Output(tooltip="Works with the stock LoRA nodes and samplers."),
                io.Clip.Output(tooltip="The checkpoint's text encoder, if it has one."),
                io.Vae.Output(tooltip="The checkpoint's VAE, if it has one."),
            ],
        )

    @classmethod
    def fingerprint_inputs(cls, ckpt_name: str | None = None, **_: Any) -> str:
        return version_of("checkpoints", ckpt_name)

    @classmethod
    def execute(cls, ckpt_name: str, compute: str = "auto", product: str = "auto") -> io.NodeOutput:
        model, clip, vae = load_checkpoint(find_file("checkpoints", ckpt_name), Options(compute, product))
        return io.NodeOutput(model, clip, vae, ui=status_ui(model))


class DynoLoadTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        files = list_files("text_encoders")
        more = "A further encoder, for models that use several, or the mmproj file that lets one read pictures."
        return io.Schema(
            node_id="DynoLoadTextEncoder",
            display_name="Dyno Load Text Encoder",
            category="Dyno",
            has_intermediate_output=True,
            description="Opens GGUF and safetensors text encoders. A GGUF stays as small in memory as its file.",
            inputs=[
                io.Combo.Input("clip_name", options=files, tooltip="A file in models/text_encoders or models/clip."),
                io.Combo.Input(
                    "type",
                    options=[kind.name.lower() for kind in comfy.sd.CLIPType],
                    tooltip="The model that it encodes for, as on the stock Load CLIP node.",
                ),
                *(
                    io.Combo.Input(
                        f"clip_name{n}", options=[NO_FILE, *files], default=NO_FILE, optional=True, tooltip=more
                    )
                    for n in (2, 3, 4)
                ),
                io.Combo.Input(
                    "device",
                    options=["default", "cpu"],
                    default="default",
                    optional=True,
                    advanced=True,
                    tooltip="cpu leaves all of the card's memory to the model, but reads text much more slowly.",
                ),
                io.Combo.Input(
                    "compute",
                    options=["exact", "fast"],
                    default="exact",
                    optional=True,
                    tooltip="For GGUF and NF4 files. Keep exact. fast reads text sooner, in 8 bits, "
                    "and can change the picture's detail.",
                ),
            ],
            outputs=[io.Clip.Output()],
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> str:
        return " ".join(
            version_of("text_encoders", name) for key, name in inputs.items() if key.startswith("clip_name")
        )

    @classmethod
    def execute(
        cls, clip_name: str, type: str, device: str = "default", compute: str = "exact", **more: str
    ) -> io.NodeOutput:
        names = [clip_name, *(name for _, name in sorted(more.items()) if name != NO_FILE)]
        paths = tuple(find_file("text_encoders", name) for name in names)
        clip = load_text_encoder(paths, type, device == "cpu", compute)
        return io.NodeOutput(clip, ui=status_ui(clip.patcher))
