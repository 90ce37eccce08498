"""A workflow's outputs as plain tensors, and how far those of two runs are apart."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....profiling.quality import psnr

NO_LPIPS = "LPIPS needs the lpips package. Install it in ComfyUI's Python, or leave that limit out."
_LPIPS_FRAMES = 8  # of one output, evenly spread


class Signal(NamedTuple):
    """Each row of `values` is judged by itself: a picture, a frame, a clip of sound or a latent."""

    kind: str  # pictures, sound or latent
    values: Tensor
    rate: int = 0


def _finite(values: Tensor) -> Tensor:
    if not all(bool(row.isfinite().all()) for row in values):
        raise ValueError("An output holds NaN or infinity.")
    return values.detach().cpu()


def _pictures(values: Tensor) -> Signal:
    """In the 8 bits that Save Image keeps, and a frame at a time, since a video is large."""
    frames = _finite(values[..., None] if values.ndim == 3 else values.flatten(0, -4))
    return Signal("pictures", torch.stack([(255 * frame.float()).clamp(0, 255).to(torch.uint8) for frame in frames]))


def signals_of(value: Any) -> Iterator[Signal]:
    match value:
        case None:
            pass
        case Tensor():
            yield from [_pictures(value)] if value.numel() else []
        case {"waveform": waveform, "sample_rate": rate}:
            yield Signal("sound", _finite(waveform).float(), int(rate))
        case {"samples": samples}:
            for part in samples.unbind() if samples.is_nested else [samples]:
                yield Signal("latent", _finite(part).float())
        case _ if hasattr(value, "get_components"):
            video = value.get_components()
            yield from (*signals_of(video.images), *signals_of(video.audio))
        case _:
            raise ValueError(f"A {type(value).__name__} cannot be compared. Preview a picture, a sound or a latent.")


def worst_psnr(signal: Signal, reference: Tensor) -> float:
    """Sound and latents have no full scale, so theirs is the reference's own range."""
    if signal.values.shape != reference.shape:
        raise ValueError(
            f"An output's shape is {list(signal.values.shape)}, and the original's {list(reference.shape)}."
        )

    def scaled(ours: Tensor, theirs: Tensor) -> float:
        span = 255.0 if signal.kind == "pictures" else float(theirs.max() - theirs.min()) or 1.0
        return psnr(ours, theirs) + 20 * math.log10(span)

    return min(map(scaled, signal.values, reference), default=math.inf)


def has_lpips() -> bool:
    return importlib.util.find_spec("lpips") is not None


@functools.cache
def _lpips_network() -> Any:
    import lpips

    try:
        return lpips.LPIPS(net="alex", verbose=False)  # on the CPU, so that it takes no memory from what is measured
    except OSError as fault:
        raise OSError(f"LPIPS could not download AlexNet ({fault}). Go online once, or leave that limit out.") from None


def worst_lpips(pictures: Tensor, references: Tensor) -> float:
    def planes(picture: Tensor) -> Tensor:
        return picture[..., :3].expand(-1, -1, 3).movedim(-1, 0)[None].float() / 127.5 - 1

    chosen = torch.linspace(0, len(pictures) - 1, min(len(pictures), _LPIPS_FRAMES)).round().int().tolist()
    return max(float(_lpips_network()(planes(pictures[n]), planes(references[n]))) for n in chosen)
