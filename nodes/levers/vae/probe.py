"""The input of a VAE's self-check. It is noise, so that a blank or broken picture cannot sway a lasting verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# The most pixels in a frame. From there on the GPU is timed and not Python, so a verdict holds for any larger size.
PICTURE_PIXELS, VIDEO_PIXELS, CPU_PIXELS = 512 * 512, 832 * 480, 128 * 128
VIDEO_LATENTS = 32 * 32  # or this many, for a VAE that compresses more
LATENT_FRAMES = 3  # enough for a video VAE to carry frames from one chunk to the next


def probe_shape(vae: Any, half: str, given: Sequence[int], tile: int | None) -> tuple[int, ...]:
    """Of latents for the decoder, and of pictures for the encoder. It is never larger than what was given, or than a
    tile, so the check adds nothing to the peak of memory."""
    scale, is_video = vae.spacial_compression_decode(), vae.latent_dim == 3 and not vae.not_video
    if half == "decoder":
        frames, sides = min(given[2], LATENT_FRAMES) if is_video and len(given) == 5 else 1, given[-2:]
    else:
        frames, sides = min(given[-4], vae.upscale_ratio[0](LATENT_FRAMES)) if is_video else 1, given[-3:-1]
    pixels = max(VIDEO_PIXELS, VIDEO_LATENTS * scale**2) if frames > 1 else PICTURE_PIXELS
    unit = 1 if half == "decoder" else scale
    sides = [max(1, min(side, tile or side) // unit) for side in sides]  # in latents
    most = (CPU_PIXELS if vae.device.type == "cpu" else pixels) / scale**2
    shrunk = min(1, math.sqrt(most / math.prod(sides)))
    height, width = (math.ceil(side * shrunk) * unit for side in sides)
    if half == "decoder":
        return 1, vae.latent_channels, *[frames] * (vae.latent_dim == 3), height, width
    return frames, height, width, vae.output_channels


def size_class(half: str, shape: tuple[int, ...]) -> tuple[bool, int]:
    """Probes within a factor of two share a verdict, or each new size would pay for a check."""
    is_video = (shape[0] if half == "encoder" else math.prod(shape[2:-2])) > 1
    return is_video, round(math.log2(math.prod(shape)))


def probe_for(half: str, shape: tuple[int, ...]) -> Tensor:
    return (torch.randn if half == "decoder" else torch.rand)(shape, generator=torch.Generator().manual_seed(0))


def allowed_bytes(vae: Any, half: str, shape: tuple[int, ...]) -> int:
    """The host's own estimate for the probe. It asks about pictures once it has put their channels first."""
    if half == "decoder":
        return int(vae.memory_used_decode(shape, vae.vae_dtype))
    frames, height, width, channels = shape
    return int(vae.memory_used_encode((1, channels, *[frames] * (vae.latent_dim == 3), height, width), vae.vae_dtype))
