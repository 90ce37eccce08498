"""Reads a model of any format a tensor at a time, so that the dense model never has to fit."""

from __future__ import annotations

import hashlib
from contextlib import suppress
from typing import Any

import comfy.lora
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor
from torch.nn import Module

from ..engine import export
from ..engine.storage import is_packed, packed
from ..formats.containers.sniff import open_checkpoint
from ..formats.errors import BadFile
from ..host import detection, prediction
from ..host.changed_in_place import is_linear, without_object_patches
from ..host.quantised_tensors import codes_of
from ..host.torch_modules import is_saved, own_buffers, own_parameters, own_state
from ..host.transfers import on_device
from ..kernels.packed_weight import PackedWeight
from ..loading.origin import origin_of

PREFIX = "diffusion_model."
_SAMPLED_VALUES = 1024


def is_merge(patch: tuple[Any, ...]) -> bool:
    """It mixes in another model's weight."""
    return isinstance(patch[1], list) or patch[2] != 1


def _settings_of(module: Module) -> dict[str, Tensor]:
    """What it saves that is neither a parameter nor a buffer, as newer hosts do a layer's choice of attention."""
    saved = {} if hasattr(module, "comfy_cast_weights") else own_state(module)  # a quantised layer's are its weight's
    return {
        name: t for name, t in saved.items() if name not in own_parameters(module) and name not in own_buffers(module)
    }


class Source:
    """Its tensors come with their patches merged in. Without `with_loras`, only those where models are mixed do."""

    def __init__(self, patcher: Any, with_loras: bool = True) -> None:
        self.patcher, self.device, self.origin = patcher, patcher.load_device, origin_of(patcher)
        with without_object_patches(patcher):
            modules = dict(patcher.model.diffusion_model.named_modules(remove_duplicate=False))
        # A file may leave a part to the text encoder, as LTX-2's do. The rest of that part is only empty memory.
        linear = [(path.partition(".")[0], module.weight) for path, module in modules.items() if is_linear(module)]
        absent = {part for part, _ in linear} - {part for part, weight in linear if weight is not None}
        modules = {path: module for path, module in modules.items() if path.partition(".")[0] not in absent}
        self._places: dict[str, tuple[Any, str]] = {}  # each tensor's module, and its name there
        self.layers: dict[str, Any] = {}  # the linear ones, by their weight's name
        self.settings: dict[str, Tensor] = {}
        for path, module in modules.items():
            own = {name: t for name, t in (own_parameters(module) | own_buffers(module)).items() if t is not None}
            if any(hasattr(tensor, "tensor_type") for tensor in own.values()):
                raise ValueError(
                    "This model comes from another pack's GGUF loader. Open its file with Dyno Load Model."
                )
            quantised = isinstance(own.get("weight"), QuantizedTensor)
            for name in own:
                if is_saved(module, name) and (not quantised or name in ("weight", "bias")):
                    self._places[f"{path}.{name}".lstrip(".")] = module, name
            if is_linear(module) and "weight" in own:
                self.layers[f"{path}.weight"] = module
            self.settings |= {f"{path}.{name}".lstrip("."): t for name, t in _settings_of(module).items()}
        self.shapes = {name: tuple(self.unpatched(name).shape) for name in self._places}
        self.merged = {name for name in self.shapes if self._merges(name, with_loras)}

    def _merges(self, name: str, with_loras: bool) -> bool:
        if not (patches := self.patcher.patches.get(PREFIX + name)):
            return False
        like = torch.empty(self.shapes[name], device="meta")
        fits = tuple(comfy.lora.calculate_shape(patches, like, name)) == like.shape  # a wider layer is another network
        return fits and (with_loras or any(map(is_merge, patches)))

    def module_of(self, name: str) -> Any:
        return self._places[name][0]

    def unpatched(self, name: str) -> Tensor:
        """As it was loaded, without whatever LoRA is merged into the network just now."""
        key, patcher = PREFIX + name, self.patcher
        if key in patcher.backup:
            return patcher.backup[key].weight
        if key in patcher.hook_backup:
            return patcher.hook_backup[key][0]
        return patcher.backup_buffers.get(key, getattr(*self._places[name]))

    def dtype(self, name: str) -> torch.dtype:
        """Of the tensor when it is dense. It is no wider than it came, whatever the host has cast it to."""
        tensor = self.unpatched(name)
        dtype = self.patcher.model.get_dtype_inference() if self.is_quantised(name) else tensor.dtype
        return min(self.origin.dtypes.get(name, dtype), dtype, key=lambda each: each.itemsize)

    def is_quantised(self, name: str) -> bool:
        tensor = self.unpatched(name)
        return isinstance(tensor, QuantizedTensor) or (tensor.is_floating_point() and tensor.itemsize == 1)

    def packed(self, name: str) -> PackedWeight | None:
        """Without its patches, if it is one of Dyno's packed layers."""
        return packed(tensor) if is_packed(tensor := self.unpatched(name)) else None

    def stored_bytes(self, name: str) -> int:
        tensor = self.unpatched(name)
        if not self.is_quantised(name):
            return tensor.numel() * self.dtype(name).itemsize
        scales = vars(tensor.params).values() if isinstance(tensor, QuantizedTensor) else ()
        return export.code_bytes(tensor) + sum(part.nbytes for part in scales if isinstance(part, Tensor))

    def total_bytes(self) -> int:
        return sum(map(self.stored_bytes, self.shapes))

    def in_float32(self, name: str) -> Tensor:
        """On the device that computes. It may be the model's own tensor."""
        key, tensor = PREFIX + name, on_device(self.unpatched(name), self.device).to(torch.float32)
        if isinstance(tensor, QuantizedTensor):
            tensor = self.module_of(name).convert_weight(tensor).float()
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

    def fingerprint(self) -> str:
        """Of a few values from the middle of each tensor. A fine-tune, a merge or another format has another."""
        digest = hashlib.sha256()
        for name in self.shapes:
            tensor = self.in_float32(name) if name in self.merged else self.unpatched(name)
            values = codes_of(tensor).detach().reshape(-1)
            digest.update(values[len(values) // 2 :][:_SAMPLED_VALUES].cpu().float().numpy().tobytes())
        return digest.hexdigest()[:16]

    def beside(self) -> dict[str, Tensor]:
        """All but the network's weights: its modules' settings, and what a configuration needs to build its model,
        such as Stable Audio's length embedders, Zero123's projection and the markers of how an SDXL predicts."""
        model = self.patcher.model
        own = model.cc_projection.state_dict(prefix="cc_projection.") if hasattr(model, "cc_projection") else {}
        found = own | model.state_dict_for_saving({}) | self.settings
        found.pop(prediction.V_PREDICTION, None)
        return {name: t.to("cpu", copy=True) for name, t in found.items()} | prediction.markers_of(self.patcher)

    def metadata(self) -> dict[str, str]:
        """LTX and Wan take settings from their file's header. The rest of it may hold somebody's prompts."""
        keys, entries, path = detection.header_keys(self.shapes), self.origin.metadata, self.origin.file
        if keys and entries is None and path is not None:
            if not path.is_file():
                raise FileNotFoundError(f"This model has settings in the header of {path}, which is gone. Put it back.")
            with suppress(BadFile):  # a pickle has no header
                entries = open_checkpoint(path).metadata
        return {key: value for key, value in (entries or {}).items() if key in keys and isinstance(value, str)}


def finite(name: str, tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and not (tensor.float() if tensor.itemsize == 1 else tensor).isfinite().all():
        raise ValueError(
            f"This model's {name} holds NaN or infinity. Lower the strength of its LoRAs and merges. "
            "If it has none, it is damaged: download it again."
        )
    return tensor
