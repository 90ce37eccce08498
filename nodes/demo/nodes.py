from __future__ import annotations

from pathlib import Path

import torch
from comfy_api.latest import io
from torch import Tensor

from ..engine.binding import Options
from ..loading.model_loader import load_model
from . import space

WEIGHTS = Path(__file__).with_name("dyno-demo-Q8_0.gguf")


class PatchVAE:
    """As much of a VAE as the stock encode and decode nodes use."""

    latent_channels, latent_dim = 128, 2
    downscale_ratio = upscale_ratio = space.PATCH

    def encode(self, pictures: Tensor, *_: object, **__: object) -> Tensor:
        return space.encode(pictures)

    def decode(self, latents: Tensor, *_: object, **__: object) -> Tensor:
        return space.decode(latents)

    encode_tiled, decode_tiled = encode, decode

    def spacial_compression_encode(self) -> int:
        return space.PATCH

    spacial_compression_decode = spacial_compression_encode

    def temporal_compression_decode(self) -> None:
        return None


def conditioning(index: int) -> list[list[object]]:
    return [[space.prompt_code(torch.tensor(index)).expand(1, space.CONTEXT_TOKENS, -1).clone(), {}]]


class DynoDemoModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoDemoModel",
            display_name="Dyno Demo Model",
            category="Dyno",
            description="A 10 MB model that draws six things, with all that a KSampler needs. Nothing is downloaded.",
            inputs=[
                io.Combo.Input(
                    "prompt", options=list(space.PROMPTS), default="house", optional=True, tooltip="What to draw."
                ),
                io.Int.Input(
                    "batch_size", default=1, min=1, max=1024, optional=True, tooltip="How many pictures at once."
                ),
            ],
            outputs=[
                io.Model.Output(),
                io.Conditioning.Output("positive", display_name="positive"),
                io.Conditioning.Output("negative", display_name="negative"),
                io.Latent.Output(),
                io.Vae.Output(),
            ],
        )

    @classmethod
    def execute(cls, prompt: str = "house", batch_size: int = 1) -> io.NodeOutput:
        side = space.SIZE // space.PATCH
        latent = {"samples": torch.zeros(batch_size, PatchVAE.latent_channels, side, side)}
        positive, negative = conditioning(space.PROMPTS.index(prompt)), conditioning(-1)
        return io.NodeOutput(load_model(WEIGHTS, Options()), positive, negative, latent, PatchVAE())
