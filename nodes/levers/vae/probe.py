"""The input of a VAE's self-check. It is noise, so that a blank or broken picture cannot sway a lasting verdict."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Large enough that a GPU is timed and not Python, and small enough that eight calls are soon over.
PICTURE_PIXELS, VIDEO_LATENTS, CPU_PIXELS = 512, 32, 128
LATENT_FRAMES = 3  # enough for a video VAE to carry frames from one chunk to the next


def probe_shape(vae: Any, half: str, given: Sequence[int], tile: int | None) -> tuple[int, ...]:
    """Of latents for the decoder, and of pictures for the encoder. It is never larger than what was given, or than a
    tile, so the check adds nothing to the peak of memory."""
    scale, is_video = vae.spacial_compression_decode(), vae.latent_dim == 3 and not vae.not_video
    if half == "decoder":
        frames, sides = min(given[2], LATENT_FRAMES) if is_video and len(given) == 5 else 1, given[-2:]
    else:
        frames, sides = min(given[-4], vae.upscale_ratio[0](LATENT_FRAMES)) if is_video else 1, given[-3:-1]
    pixels = CPU_PIXELS if vae.device.type == "cpu" else VIDEO_LATENTS * scale if frames > 1 else PICTURE_PIXELS
    side = min(pixels // scale if half == "decoder" else pixels, *sides, tile or pixels)
    if half == "decoder":
        return 1, vae.latent_channels, *[frames] * (vae.latent_dim == 3), side, side
    return frames, side, side, vae.output_channels


def probe_for(half: str, shape: tuple[int, ...]) -> Tensor:
    return (torch.randn if half == "decoder" else torch.rand)(shape, generator=torch.Generator().manual_seed(0))


def allowed_bytes(vae: Any, half: str, shape: tuple[int, ...]) -> int:
    """The host's own estimate for the probe. It asks about pictures once it has put their channels first."""
    if half == "decoder":
        return int(vae.memory_used_decode(shape, vae.vae_dtype))
    frames, height, width, channels = shape
    return int(vae.memory_used_encode((1, channels, *[frames] * (vae.latent_dim == 3), height, width), vae.vae_dtype))
