"""Reads a model of any format a tensor at a time, so that the dense model never has to fit."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

import comfy.lora
import torch
from comfy.model_patcher import get_key_weight
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ..formats.containers.sniff import open_checkpoint
from ..formats.errors import BadFile

PREFIX = "diffusion_model."


def is_merge(patch: tuple[Any, ...]) -> bool:
    """It mixes in another model's weight."""
    return isinstance(patch[1], list) or patch[2] != 1


class Source:
    """Its tensors come with their patches merged in. Without `with_loras`, only those where models are mixed do."""

    def __init__(self, patcher: Any, with_loras: bool = True) -> None:
        self.patcher, self.device = patcher, patcher.load_device
        network = patcher.get_model_object("diffusion_model")
        if any(hasattr(parameter, "tensor_type") for parameter in network.parameters()):
            raise ValueError("This model comes from another pack's GGUF loader. Open its file with Dyno Load Model.")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.layers: dict[str, Any] = {}  # the linear ones, by their weight's name
        for path, module in network.named_modules(remove_duplicate=False):
            own = {name: t for name, t in (module._parameters | module._buffers).items() if t is not None}
            quantised = isinstance(own.get("weight"), QuantizedTensor)
            for name, tensor in own.items():
                if name not in module._non_persistent_buffers_set and (not quantised or name in ("weight", "bias")):
                    self.shapes[f"{path}.{name}".lstrip(".")] = tuple(tensor.shape)
            if hasattr(module, "comfy_cast_weights") and hasattr(module, "in_features") and "weight" in own:
                self.layers[f"{path}.weight"] = module
        self.merged = {name for name in self.shapes if self._merges(name, with_loras)}

    def _merges(self, name: str, with_loras: bool) -> bool:
        patches = self.patcher.patches.get(PREFIX + name, ())
        like = torch.empty(self.shapes[name], device="meta")
        fits = tuple(comfy.lora.calculate_shape(patches, like, name)) == like.shape  # a wider layer is another network
        return bool(patches) and fits and (with_loras or any(map(is_merge, patches)))

    def unpatched(self, name: str) -> Tensor:
        """As it was loaded, without whatever LoRA is merged into the network just now."""
        key, patcher = PREFIX + name, self.patcher
        if key in patcher.backup:
            return patcher.backup[key].weight
        return patcher.hook_backup[key][0] if key in patcher.hook_backup else get_key_weight(patcher.model, key)[0]

    def dtype(self, name: str) -> torch.dtype:
        """Of the tensor when it is dense. A quantised copy keeps those that its size was planned with."""
        if planned := getattr(self.patcher.model, "dyno_dtypes", {}).get(name):
            return planned
        tensor = self.unpatched(name)
        is_narrow = isinstance(tensor, QuantizedTensor) or (tensor.is_floating_point() and tensor.itemsize == 1)
        return self.patcher.model.get_dtype_inference() if is_narrow else tensor.dtype

    def in_float32(self, name: str) -> Tensor:
        """On the device that computes. It may be the model's own tensor."""
        key, tensor = PREFIX + name, self.unpatched(name).to(self.device).to(torch.float32)
        if isinstance(tensor, QuantizedTensor):
            tensor = get_key_weight(self.patcher.model, key)[2](tensor).float()
        if (scale := getattr(self.layers.get(name), "pre_quant_scale", None)) is not None:
            tensor = tensor * scale.to(tensor)
        if name not in self.merged:
            return tensor
        original = {key: [(tensor, lambda weight, **_: weight)]}  # a model used as a LoRA is subtracted from it
        return comfy.lora.calculate_weight(self.patcher.patches[key], tensor.clone(), key, original_weights=original)

    def dense(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """A copy, on the CPU."""
        tensor = self.unpatched(name)
        is_plain = name not in self.merged and not isinstance(tensor, QuantizedTensor)
        return (tensor if is_plain else self.in_float32(name)).detach().to("cpu", dtype or self.dtype(name), copy=True)

    def beside(self) -> dict[str, Tensor]:
        """What a configuration needs to build its model: Stable Audio's length embedders, Zero123's projection."""
        model = self.patcher.model
        own = model.cc_projection.state_dict(prefix="cc_projection.") if hasattr(model, "cc_projection") else {}
        return {name: tensor.to("cpu", copy=True) for name, tensor in (own | model.state_dict_for_saving({})).items()}

    def file(self) -> Path | None:
        origin = (self.patcher.cached_patcher_init or (None, (None,)))[1][0]
        return Path(origin) if isinstance(origin, (str, Path)) else None

    def metadata(self) -> dict[str, str]:
        """LTX and Wan take settings from their file's header. The rest of it may hold somebody's prompts."""
        found = getattr(self.patcher.model, "dyno_metadata", {})
        if path := self.file():
            with suppress(BadFile, OSError):  # a pickle has no header
                found = open_checkpoint(path).metadata
        return {key: value for key, value in found.items() if key == "config" and isinstance(value, str)}
