"""A packed layer and its LoRAs as tensors that the stock loaders open too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ..formats import native
from ..formats.encoding import FORMATS, can_encode, encode, encoded_bytes
from ..host.quantised_tensors import codes_of
from ..kernels import dequantise
from ..kernels.packed_weight import PackedWeight
from .layer import PackedLinear
from .lora import Adapter, Patch
from .storage import packed

# Rounding may disturb a patched layer by this share of what its patches changed.
MAX_ROUNDING = 0.5


def code_bytes(weight: Tensor) -> int:
    """How finely it is stored. Scales that lie apart from the codes are left out."""
    return codes_of(weight).nbytes


def _finest(weight: Tensor, patches: Sequence[Patch]) -> int:
    """A merge's patch is a list: the other model's weight with its converter, and then that weight's own patches."""
    mixed_in = (patch[1] for patch in patches if isinstance(patch[1], list) and patch[0])
    return max([code_bytes(weight), *(_finest(first[0], rest) for first, *rest in mixed_in)])


def encoded_again(
    merged: Tensor, weight: Tensor, patches: Sequence[Patch], kinds: Iterable[str]
) -> PackedWeight | None:
    """A packed weight with its patches merged in, in the first of the kinds that is as fine as every weight that went
    into it, and keeps the patches: a LoRA is often smaller than a quantisation step. None if it has to be dense."""
    base, shape = packed(weight), tuple(merged.shape)
    if shape != base.shape or not merged.isfinite().all():
        return None
    allowed = MAX_ROUNDING * (merged - dequantise.dense(base.to(merged.device))).norm()
    least = _finest(weight, patches)
    for kind in (kind for kind in kinds if can_encode(shape, kind) and encoded_bytes(shape, kind) >= least):
        encoded = encode(merged, kind)
        if (dequantise.dense(encoded.to(merged.device)) - merged).norm() <= allowed:
            return replace(encoded, activations=base.activations)
    return None


def layer_tensors(patcher: Any, name: str, layer: PackedLinear) -> dict[str, Tensor]:
    """By the last part of their names. A text encoder's are dense: the host reads markers in only some of those."""
    key, weight = f"{name}.weight", packed(layer.weight)
    adapter = Adapter(key, patcher.patches.get(key, ()), layer.weight.shape)
    if not adapter.patches and not patcher.is_clip and (tensors := native.write(weight)):
        return tensors
    merged = adapter.merged_into(dequantise.dense(weight.to(comfy.model_management.get_torch_device())))
    if patcher.is_clip:
        return {"weight": merged.to("cpu", torch.float16)}
    kinds = dict.fromkeys((weight.format, "int8") if adapter.patches and weight.format in FORMATS else ())
    encoded = encoded_again(merged, layer.weight, adapter.patches, kinds) if kinds else None
    return (encoded and native.write(encoded)) or {"weight": merged.to("cpu", patcher.model.get_dtype_inference())}
