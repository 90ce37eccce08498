"""Samples of the outputs for the page, as data URLs, so that no file is left behind. They are stored losslessly."""

from __future__ import annotations

import base64
import io
import itertools
import wave
from collections.abc import Iterator, Sequence

import torch
from PIL import Image
from torch import Tensor

from .signals import Signal

_MOST, _LONGEST_SIDE, _SECONDS = 6, 1024, 10


def _url(kind: str, file: io.BytesIO) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _stills(signal: Signal) -> Iterator[dict[str, str]]:
    count = len(signal.values)
    for n in dict.fromkeys((0, count // 2, count - 1)):
        picture = Image.fromarray(signal.values[n].squeeze(-1).numpy())
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        picture.save(file := io.BytesIO(), "PNG", compress_level=3)
        yield {"picture": _url("image/png", file), "caption": f"{n + 1} of {count}" if count > 1 else ""}


def _sound(signal: Signal) -> Iterator[dict[str, str]]:
    mono = signal.values[0].mean(0)[: _SECONDS * signal.rate]
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, signal.rate, 0, "NONE", ""))
        sound.writeframes((32767 * mono / max(1.0, float(mono.abs().max()))).to(torch.int16).numpy().tobytes())
    yield {"sound": _url("audio/wav", file), "caption": ""}


def previews_of(signals: Sequence[Signal]) -> list[dict[str, str]]:
    makers = {"pictures": _stills, "sound": _sound}
    every = (preview for signal in signals if signal.kind in makers for preview in makers[signal.kind](signal))
    return list(itertools.islice(every, _MOST))


def side_by_side(pairs: Sequence[tuple[Signal, Tensor]]) -> list[dict[str, dict[str, str]]]:
    """Of outputs, each with the original's values."""
    originals = previews_of([signal._replace(values=values) for signal, values in pairs])
    tuned = previews_of([signal for signal, _ in pairs])
    return [{"original": theirs, "tuned": ours} for theirs, ours in zip(originals, tuned, strict=True)]
