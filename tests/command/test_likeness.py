import hashlib
import io
import math

import av
import numpy as np
import pytest
from PIL import Image

from comfyui_dyno.command import likeness


def true_psnr(a, b):
    return 10 * math.log10(255**2 / np.mean((a.astype(float) - b) ** 2))


@pytest.mark.parametrize("where", [np.s_[:], np.s_[:, 40:44, 9:13], np.s_[:, :, 64], np.s_[1]], ids=str)
def test_the_sketches_give_the_psnr_wherever_the_difference_lies(where):
    chance, errors = np.random.default_rng(0), []
    for _ in range(20):
        old = chance.integers(30, 220, (2, 128, 128, 3), np.uint8)
        new = old.copy()
        new[where] = old[where] + chance.integers(-9, 20, old[where].shape)
        errors.append(likeness.psnr(likeness.sketch(old), likeness.sketch(new)) - true_psnr(old, new))
    assert abs(np.mean(errors)) < 0.2 and np.abs(errors).max() < 0.8


def test_the_signs_never_change_since_stored_reports_depend_on_them():
    random = hashlib.shake_128(b"dyno 0").digest(3)
    turn, expected = int.from_bytes(random[:2], "little"), [0] * 1024
    for i, bit in enumerate(f"{random[2]:08b}"):
        expected[(turn + i) % 1024] = 5 if bit == "1" else -5
    assert likeness.sketch([np.full((1, 2, 4), 133, np.uint8)])["sketch"] == expected


def test_a_video_and_an_animation_of_the_same_frames_are_identical():
    frames = np.random.default_rng(0).integers(0, 256, (3, 16, 24, 3), np.uint8)
    animation, video = io.BytesIO(), io.BytesIO()
    first, *rest = map(Image.fromarray, frames)
    first.save(animation, "WEBP", save_all=True, append_images=rest, lossless=True)
    with av.open(video, "w", "matroska") as container:
        stream = container.add_stream("ffv1", width=24, height=16, pix_fmt="bgr0")
        for frame in (*(av.VideoFrame.from_ndarray(frame, "rgb24") for frame in frames), None):
            container.mux(stream.encode(frame))
    expected = likeness.sketch(frames)
    assert likeness.describe("a.WEBP", animation.getvalue()) == likeness.describe("a.mkv", video.getvalue()) == expected
    assert expected["shape"] == [3, 16, 24, 3] and likeness.psnr(expected, expected) == math.inf
