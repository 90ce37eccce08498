"""The patches on one packed layer. Plain LoRAs stay low-rank factors, so that no quantisation rounds them away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import comfy.lora
import torch
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor

from ..kernels.packed_weight import LowRank

Patch = tuple[float, Any, float, Any, Any]  # the host's: strength, value, model strength, slice, function


def _place(patch: Patch, shape: Sequence[int]) -> tuple[list[slice], list[int]]:
    """The rows and columns that a patch covers, and how many of each."""
    spans, sizes = [slice(None), slice(None)], list(shape)
    if patch[3] is not None:
        axis, start, sizes[patch[3][0]] = patch[3]
        spans[axis] = slice(start, start + sizes[axis])
    return spans, sizes


def _is_plain(patch: Patch) -> bool:
    _, value, model_strength, _, function = patch
    if type(value) is not LoRAAdapter or model_strength != 1.0 or function is not None:
        return False
    return all(extra is None for extra in value.weights[3:])  # no LoCon middle, DoRA or resizing


def _fits(patch: Patch, shape: Sequence[int]) -> bool:
    up, down = (matrix.flatten(1) for matrix in patch[1].weights[:2])
    return [up.shape[0], down.shape[1]] == _place(patch, shape)[1] and up.shape[1] == down.shape[0]


class Adapter:
    def __init__(self, key: str, patches: Sequence[Patch], shape: Sequence[int]) -> None:
        self.key, self.shape = key, tuple(shape)
        self.patches = [patch for patch in patches if patch[0] != 0 or patch[2] != 1]
        if any(_is_plain(patch) and not _fits(patch, shape) for patch in self.patches):
            raise ValueError(
                f"A LoRA does not fit {key}, which is {shape[0]} by {shape[1]}: it was made for another model. "
                "Remove it, or use one that was trained for this model."
            )
        self.is_low_rank = all(map(_is_plain, self.patches))
        self.held_factors: LowRank | None = None

    def factors(self, device: torch.device, dtype: torch.dtype) -> LowRank:
        if self.held_factors is None or (self.held_factors[0].device, self.held_factors[0].dtype) != (device, dtype):
            self.held_factors = self._stacked(device, dtype)
        return self.held_factors

    def _stacked(self, device: torch.device, dtype: torch.dtype) -> LowRank:
        rank = sum(len(patch[1].weights[1]) for patch in self.patches)
        rank += -rank % 16  # tensor cores work in sixteens
        down = torch.zeros((rank, self.shape[1]), device=device, dtype=dtype)
        up = torch.zeros((self.shape[0], rank), device=device, dtype=dtype)
        at = 0
        for patch in self.patches:
            its_up, its_down, alpha = patch[1].weights[:3]
            (rows, cols), _ = _place(patch, self.shape)
            ranks = slice(at, at := at + len(its_down))
            down[ranks, cols] = its_down.flatten(1).to(device)
            up[rows, ranks] = (
                its_up.flatten(1).to(device).float() * patch[0] * (1 if alpha is None else alpha / len(its_down))
            )
        return down, up

    def release(self) -> None:
        self.held_factors = None

    def merged_into(self, weight: Tensor) -> Tensor:
        return comfy.lora.calculate_weight(self.patches, weight, self.key)
