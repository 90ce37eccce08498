"""A few kilobytes for each picture or video, from which its PSNR against another can be worked out.

It is a count sketch: every value is added to one of about a thousand sums, with a fixed random sign. The squared
distance between two sketches estimates that between the pictures without bias, whether they differ everywhere or
in one spot. A thumbnail would blur fine differences away, and would put the picture into the report."""

from __future__ import annotations

import hashlib
import io
import math
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import Any

import numpy as np

SUMS = 1024  # the error's standard deviation is then 0.2 dB
_PICTURES = {".png", ".webp", ".jpg", ".jpeg", ".gif"}
_VIDEOS = {".mp4", ".webm", ".mkv", ".mov"}


def output_files(history: dict[str, Any]) -> Iterator[tuple[str, dict[str, str]]]:
    """The pictures and videos that a prompt saved or previewed, each with its node."""
    for node, output in sorted(history["outputs"].items()):
        for file in (file for files in output.values() if isinstance(files, list) for file in files):
            match file:
                case {"filename": str(name), "type": "output" | "temp"} if _suffix(name) in _PICTURES | _VIDEOS:
                    yield node, file


def _suffix(name: str) -> str:
    return PurePath(name).suffix.lower()


def _frames(name: str, data: bytes) -> Iterator[np.ndarray]:
    if _suffix(name) in _VIDEOS:
        import av

        with av.open(io.BytesIO(data), "r") as video:
            yield from (frame.to_ndarray(format="rgb24") for frame in video.decode(video=0))
    else:
        from PIL import Image, ImageSequence

        with Image.open(io.BytesIO(data)) as picture:
            mode = "RGBA" if picture.mode == "RGBA" else "RGB"
            yield from (np.asarray(frame.convert(mode)) for frame in ImageSequence.Iterator(picture))


def sketch(frames: Iterable[np.ndarray]) -> dict[str, Any]:
    sums, digest, shape = np.zeros(SUMS, np.int64), hashlib.sha256(), []
    for index, frame in enumerate(frames):
        digest.update(frame.tobytes())
        values = np.pad(frame.reshape(-1).astype(np.int16) - 128, (0, -frame.size % SUMS)).reshape(-1, SUMS)
        # From a hash, since signs and places must be the same on every machine and in every release.
        random = hashlib.shake_128(b"dyno %d" % index).digest(2 * len(values) + values.size // 8 + 1)
        turns = np.frombuffer(random, "<u2", len(values))
        bits = np.unpackbits(np.frombuffer(random, np.uint8, offset=turns.nbytes))[: values.size]
        places = (turns[:, None] + np.arange(SUMS)) % SUMS
        sums += np.bincount(places.ravel(), values.ravel() * (2.0 * bits - 1), SUMS).astype(np.int64)
        shape = [index + 1, *frame.shape]
    if not shape:
        raise ValueError("it has no frames")
    return {"shape": shape, "sha256": digest.hexdigest(), "sketch": sums.tolist()}


def describe(name: str, data: bytes) -> dict[str, Any]:
    return sketch(_frames(name, data))


def psnr(old: dict[str, Any], new: dict[str, Any]) -> float:
    """In dB, of two outputs of one shape. Infinite only for identical ones."""
    if old["sha256"] == new["sha256"]:
        return math.inf
    squared = sum((a - b) ** 2 for a, b in zip(old["sketch"], new["sketch"], strict=True))
    return 10 * math.log10(255**2 * math.prod(old["shape"]) / max(squared, 1))
