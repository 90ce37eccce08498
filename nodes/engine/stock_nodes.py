"""Makes a packed model look dense to the stock nodes that read its weights: they save, extract and subtract.

The host merges LoRAs into the weights and expects to find them there, and a packed tensor that reaches
safetensors is read past its end. So the patcher gives out dense, merged weights, a layer at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import comfy.model_management
from comfy.patcher_extension import CallbacksMP
from torch import Tensor
from torch.nn import Parameter

from ...profiling.finding import Finding
from ..host.injections import follow_new_network
from ..host.journal import journal_of
from ..host.wrappers import set_callback
from . import binding, export, lora, patched_weight, stand_in
from .binding import engine_of
from .layer import PackedLinear
from .storage import is_packed

KEY = "dyno.stock_nodes"


class _UnpackedOnRead(dict):
    """Most callers want only the names."""

    unpack: Callable[[str], Tensor]

    def __getitem__(self, key: str) -> Tensor:
        value = super().__getitem__(key)
        return self.unpack(key) if is_packed(value) or patched_weight.is_one(value) else value


@functools.cache
def _readable(kind: Any) -> type:
    class PackedPatcher(kind):
        gives_dense_weights = True

        def patch_weight_to_device(self, key: str, *args: Any, **kwargs: Any) -> Any:
            weight = super().patch_weight_to_device(key, *args, **kwargs)
            return weight.dequantize() if kwargs.get("return_weight") and is_packed(weight) else weight

        def model_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
            found = super().model_state_dict(*args, **kwargs)
            tensors = _UnpackedOnRead({key: t for key, t in found.items() if not key.endswith(".weight_extras")})
            tensors.unpack = lambda key: self.patch_weight_to_device(key, self.load_device, return_weight=True)
            return tensors

        def model_state_dict_for_saving(self, model: Any = None, prefix: str = "") -> dict[str, Tensor]:
            tensors = super().model_state_dict_for_saving(model, prefix)
            for key, layer in engine_of(self).layers.items():
                if tensors.pop(f"{key.removeprefix(prefix)}.weight_extras", None) is not None:
                    parts = export.layer_tensors(self, key, layer)
                    tensors |= {f"{key.removeprefix(prefix)}.{part}": tensor for part, tensor in parts.items()}
            return tensors

        def state_dict_for_saving(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
            if (original := stand_in.original_of(self)) is self:
                return super().state_dict_for_saving(*args, **kwargs)
            comfy.model_management.load_models_gpu([original])  # as the host's save nodes do first
            return original.state_dict_for_saving(*args, **kwargs)

    return PackedPatcher


def _make_readable(patcher: Any) -> None:
    if engine_of(patcher).layers and not hasattr(patcher, "gives_dense_weights"):
        patcher.__class__ = _readable(patcher.__class__)


def _on_clone(parent: Any, clone: Any) -> None:
    _make_readable(clone)  # leaving dynamic VRAM gives a stock patcher
    follow_new_network(parent, clone)


def _on_run(patcher: Any) -> None:
    adapters = [layer.adapter for layer in engine_of(patcher).layers.values() if layer.adapter]
    journal_of(patcher.model).findings += lora.findings(adapters)


def add_callbacks(patcher: Any) -> None:
    """After the engine's own, which bind the LoRAs."""
    _make_readable(patcher)
    set_callback(patcher, CallbacksMP.ON_CLONE, KEY, _on_clone)
    set_callback(patcher, CallbacksMP.ON_PRE_RUN, KEY, _on_run)


def attach(patcher: Any, source: str, options: binding.Options, findings: list[Finding]) -> None:
    """What every loader does last."""
    for layer in patcher.model.modules():
        # Some networks cast a layer's input to its weight's type, and a bypass-mode LoRA casts itself.
        if isinstance(layer, PackedLinear) and layer.weight_comfy_model_dtype.itemsize > 1:
            layer.weight = Parameter(layer.weight.to(layer.weight_comfy_model_dtype), False)
    for layer in binding.attach(patcher, source, options, findings).layers.values():
        layer.register_state_dict_post_hook(patched_weight.show_patches)
    add_callbacks(patcher)
