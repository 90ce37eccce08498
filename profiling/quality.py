"""How far one result is from another, always in floating point."""

from __future__ import annotations

import math

import torch
from torch import Tensor

_CHUNK = 1 << 21  # values. Self-checks run when the most memory is in use, so their float32 copies are kept small


def relative_error(value: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of what was expected; infinite if either is not finite."""
    squared_difference = squared_size = 0.0
    for ours, theirs in zip(
        *(t.reshape(-1).split(_CHUNK) for t in torch.broadcast_tensors(value, expected)), strict=True
    ):
        squared_difference += float((ours.float() - theirs.float()).norm()) ** 2
        squared_size += float(theirs.float().norm()) ** 2
    error = math.sqrt(squared_difference) / max(math.sqrt(squared_size), 1e-30)
    return error if math.isfinite(error) else math.inf


def psnr(picture: Tensor, reference: Tensor) -> float:
    """In dB, for values from 0 to 1. Infinite when the two are identical."""
    squared = float((picture.cpu().double() - reference.cpu().double()).square().mean())
    return math.inf if squared == 0 else -10 * math.log10(squared)


def ssim(pictures: Tensor, references: Tensor) -> float:
    """Wang et al.'s index with their Gaussian window, for [count, height, width, channels] from 0 to 1."""
    size = min(11, *pictures.shape[1:3])
    window = torch.exp(-((torch.arange(size, dtype=torch.float64) - (size - 1) / 2) ** 2) / (2 * 1.5**2))
    window /= window.sum()

    def mean(planes: Tensor) -> Tensor:
        return planes.unfold(0, size, 1).matmul(window).unfold(1, size, 1).matmul(window)

    scores = []
    for picture, reference in zip(pictures, references, strict=True):
        a, b = picture.cpu().double(), reference.cpu().double()
        of_a, of_b = mean(a), mean(b)
        spread, together = mean(a * a + b * b) - of_a**2 - of_b**2, mean(a * b) - of_a * of_b
        scores.append(
            float(
                (
                    (2 * of_a * of_b + 1e-4) * (2 * together + 9e-4) / ((of_a**2 + of_b**2 + 1e-4) * (spread + 9e-4))
                ).mean()
            )
        )
    return sum(scores) / len(scores)
