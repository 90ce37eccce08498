"""How far one result is from another, always in floating point."""

from __future__ import annotations

import math

from torch import Tensor


def relative_error(value: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of what was expected; infinite if either is not finite."""
    difference = float((value.float() - expected.float()).norm())
    error = difference / max(float(expected.float().norm()), 1e-30)
    return error if math.isfinite(error) else math.inf


def psnr(picture: Tensor, reference: Tensor) -> float:
    """In dB, for values from 0 to 1. Infinite when the two are identical."""
    squared = float((picture.cpu().double() - reference.cpu().double()).square().mean())
    return math.inf if squared == 0 else -10 * math.log10(squared)
