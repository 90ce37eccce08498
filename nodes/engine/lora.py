"""The patches on one packed layer. Plain LoRAs stay low-rank factors, so that no quantisation rounds them away."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import comfy.lora
import torch
from comfy.weight_adapter import LoRAAdapter
from torch import Tensor

from ...profiling.finding import Finding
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


def _product_shape(patch: Patch) -> list[int]:
    """Of a plain LoRA's two factors; empty if they cannot be multiplied."""
    up, down = patch[1].weights[:2]
    if min(up.ndim, down.ndim) < 2 or math.prod(up.shape[1:]) != len(down):
        return []
    return [len(up), math.prod(down.shape[1:])]


def _kind(patch: Patch) -> str:
    """The host's name for a patch that is no adapter: diff, set or model_as_lora."""
    return patch[1][0] if isinstance(patch[1], tuple) and len(patch[1]) == 2 else ""


def _does_nothing(patch: Patch) -> bool:
    """Even at no strength, the host replaces a weight or pads it."""
    pads = comfy.lora.calculate_shape([patch], torch.empty(0), "") != (0,)
    return patch[0] == 0 and patch[2] == 1 and _kind(patch) != "set" and not pads


class Adapter:
    def __init__(self, key: str, patches: Sequence[Patch], shape: Sequence[int]) -> None:
        self.key, self.shape = key, tuple(shape)
        self.patches: list[Patch] = []
        self.skipped = 0
        self.is_low_rank = True
        current = torch.empty(self.shape, device="meta")
        for patch in patches:
            if _does_nothing(patch):
                continue
            current = current.new_empty(comfy.lora.calculate_shape([patch], current, key))
            plain, wanted = _is_plain(patch), _place(patch, current.shape)[1]
            # The host reshapes a product of the right size, and skips any other.
            if plain and math.prod(_product_shape(patch)) != math.prod(wanted):
                logging.warning("Dyno: a LoRA does not fit %s, which is %d by %d, and is skipped there.", key, *wanted)
                self.skipped += 1
                continue
            self.patches.append(patch)
            self.is_low_rank &= plain and _product_shape(patch) == wanted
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
        # A model used as a LoRA is subtracted from the weight as it was before any patch.
        original = {self.key: [(weight.clone(),)]} if "model_as_lora" in map(_kind, self.patches) else None
        return comfy.lora.calculate_weight(self.patches, weight, self.key, original_weights=original)


def findings(adapters: Sequence[Adapter]) -> list[Finding]:
    if not (skipped := [adapter.key for adapter in adapters if adapter.skipped]):
        return []
    return [
        Finding(
            "lora_skipped",
            f"A LoRA does not fit {len(skipped)} of the {len(adapters)} packed layers that LoRAs name",
            f"Its shapes differ in {', '.join(skipped[:3])}. It was skipped there, as ComfyUI does on a dense model.",
            "If it has too little effect, use a LoRA that was trained for this model.",
        )
    ]
