"""What a back end is told about the call that it serves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass
class Context:
    step: int = 0  # how many steps have ended
    steps: int = 0
    block: str | None = None  # None outside the blocks, and where the whole model is compiled as one
    grid: tuple[int, ...] | None = None  # the latent's tokens along time, if it has that, height and width


def token_grid(network: Any, latent_shape: Sequence[int]) -> tuple[int, ...] | None:
    """None for a network that does not cut its latent into patches of one stated size."""
    patch, sizes = getattr(network, "patch_size", None), latent_shape[2:]
    if isinstance(patch, int) and len(sizes) >= 2:
        patch = (*[1] * (len(sizes) - 2), patch, patch)
    if not isinstance(patch, (list, tuple)) or len(patch) != len(sizes):
        return None
    return tuple(-(-size // step) for size, step in zip(sizes, patch, strict=True))
