"""What the host is doing with a model, read from outside so that it holds for any pack's models."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy_kitchen
import comfyui_version
import torch
from comfy.cli_args import args
from comfy.ldm.modules import attention
from comfy.patcher_extension import WrappersMP
from comfy.quant_ops import QuantizedTensor

from ...profiling import environment
from .allocator import driver_version
from .torch_modules import modules_in

STOCK_COMPILE = "torch.compile"
SPEED_UP_OPTION = "dyno_speed_up"  # among a model's options: what Dyno Speed Up chose for it
_FLAGS = ("highvram", "lowvram", "novram", "gpu_only", "cpu", "disable_smart_memory")


def kitchen_cuda() -> bool:
    backend = comfy_kitchen.list_backends().get("cuda", {})
    return bool(backend.get("available") and not backend.get("disabled"))


def describe_environment(device: torch.device) -> dict[str, Any]:
    return environment.describe(device) | {
        "comfyui": comfyui_version.__version__,
        "flags": [f"--{flag.replace('_', '-')}" for flag in _FLAGS if getattr(args, flag, False)],
        "default_attention": attention.optimized_attention.__name__.removeprefix("attention_"),
        "kitchen_cuda": kitchen_cuda() if device.type == "cuda" else None,
    }


def package_versions(device: torch.device) -> dict[str, Any]:
    """Those that a report leaves out."""
    packages = "comfy-kitchen", "comfy-aimdo", "comfyui-frontend-package", "xformers", "flash-attn"
    return {name: environment.version_of(name) for name in packages} | {"driver_cuda": driver_version(device)}


def compile_wrapper(patcher: Any) -> Any:
    return next(iter(patcher.get_wrappers(WrappersMP.APPLY_MODEL, STOCK_COMPILE)), None)


def _streamed_bytes(patcher: Any) -> int:
    size = patcher.model_size()
    missing = size - patcher.loaded_size()
    # Dynamic VRAM never pages in layers that a run does not use, such as a vision branch.
    streams = missing > 0.1 * size if patcher.is_dynamic() else patcher.model.model_lowvram
    return max(0, missing) if streams else 0


def _weights(patcher: Any, layers: list[Any]) -> dict[str, Any]:
    stock = {layer for layer in layers if getattr(layer, "quant_format", None)}
    emulated = {layer.quant_format for layer in stock if layer.quant_format in getattr(layer, "_disabled_formats", ())}
    kinds = {layer.quant_format for layer in stock}
    for weight in (layer.weight for layer in layers if layer not in stock):
        if re.match(r"I?Q\d", getattr(getattr(weight, "tensor_type", None), "name", "")):  # ComfyUI-GGUF's tensors
            kinds.add("gguf")
        elif isinstance(weight, QuantizedTensor):
            kinds.add(getattr(getattr(weight.params, "plan", None), "format", "other"))
        elif weight.dtype.itemsize == 1:
            kinds.add("fp8")
    return {
        "bytes": patcher.model_size(),
        "streamed_bytes": _streamed_bytes(patcher),
        "quantised": sorted(kinds),
        "emulated": sorted(emulated),
        "kitchen_cuda_off": bool(stock) and patcher.load_device.type == "cuda" and not kitchen_cuda(),
    }


def _lineage(patcher: Any) -> Iterator[tuple[Any, Any]]:
    while patcher.parent is not None:
        yield patcher, patcher.parent
        patcher = patcher.parent


def _loras(patcher: Any, layers: list[Any]) -> dict[str, Any]:
    def changes(p: Any) -> tuple[Any, ...]:
        return (
            sum(map(len, p.patches.values())),
            p.weight_wrapper_patches,
            p.force_cast_weights,
            p.object_patches,
            p.hook_patches,
        )

    merged_once = getattr(vars(patcher.model).get("dyno_placement"), "modules_merged_once", ())

    def merges_each_step(layer: Any) -> bool:
        if hasattr(layer, "merges_each_step"):
            return layer.merges_each_step
        paged_out = getattr(layer, "weight_lowvram_function", None) and getattr(layer, "_v_signature", None) is None
        offloaded = any(getattr(f, "is_lowvram_patch", False) for f in getattr(layer, "weight_function", ()))
        refetched = paged_out and layer not in merged_once and _streamed_bytes(patcher)
        return bool(offloaded or refetched or getattr(layer.weight, "patches", None))

    return {
        "patched_tensors": len(patcher.patches),
        # Adding patches renews this id even when none of them fits, and the host keeps no other trace.
        "unmatched": sum(
            new.patches_uuid != old.patches_uuid and changes(new) == changes(old) for new, old in _lineage(patcher)
        ),
        "merged_each_step": sum(map(merges_each_step, layers)) if patcher.patches else 0,
    }


def describe_model(patcher: Any) -> dict[str, Any]:
    layers = [
        m for m in modules_in(patcher.model) if hasattr(m, "in_features") and getattr(m, "weight", None) is not None
    ]
    source = (patcher.cached_patcher_init or (None, (None,)))[1]
    return {
        "model": type(patcher.model.model_config).__name__,
        "file": Path(source[0]).name if source and isinstance(source[0], (str, Path)) else None,
        "dtype": str(patcher.model.get_dtype_inference()).removeprefix("torch."),
        "memory_mode": "dynamic" if patcher.is_dynamic() else "partial" if patcher.model.model_lowvram else "resident",
        "weights": _weights(patcher, layers),
        "loras": _loras(patcher, layers),
    } | ({"speed_up": chosen} if (chosen := patcher.model_options.get(SPEED_UP_OPTION)) else {})
