"""Builds a quantised copy of a dense model, a layer at a time."""

from __future__ import annotations

import copy
import re
import uuid
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.model_patcher
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor
from comfy_api.torch_helpers import set_torch_compile_wrapper
from torch import Tensor

from ..engine import binding, stock_nodes
from ..engine.binding import Options
from ..engine.dispatch import make_plan
from ..engine.layer import Operations, PackedLinear
from ..engine.selfcheck import time_against_dense
from ..engine.storage import packed, store
from ..formats.encoding import encode
from ..host import cards
from ..host.injections import follow_new_network

# Modulation and embedding layers scale everything else, and are too small a share of the time to be worth it.
_SENSITIVE = re.compile(r"mod|adaln|norm|emb|time|gate(?!_proj)|router|^(txt_in|final)", re.IGNORECASE)
_IN_A_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d+\.")
NARROWEST = 256


def _dense_weights(patcher: Any) -> dict[str, Tensor]:
    """As they were loaded, without whatever LoRA is merged into the network just now."""
    if any(isinstance(p, QuantizedTensor) or hasattr(p, "tensor_type") for p in patcher.model.parameters()):
        raise ValueError("This model is already quantised. Connect a dense one: bf16, fp16 or fp32.")
    prefix = "diffusion_model."
    return {key.removeprefix(prefix): entries[0][0] for key, entries in patcher.get_key_patches(prefix).items()}


def _worth_packing(network: torch.nn.Module, name: str, weight: Tensor) -> bool:
    layer, _, kind = name.rpartition(".")
    if kind != "weight" or weight.ndim != 2 or not _IN_A_BLOCK.search(name) or _SENSITIVE.search(name):
        return False
    module = network.get_submodule(layer)
    is_linear = hasattr(module, "comfy_cast_weights") and hasattr(module, "in_features")
    return is_linear and min(weight.shape) >= NARROWEST and not any(n % 16 for n in weight.shape)


def _packed(weight: Tensor, format: str, device: torch.device) -> QuantizedTensor:
    return store(encode(weight.to(device, torch.float32), format))


def _beside_the_network(model: Any) -> dict[str, Tensor]:
    """What a configuration needs to build its model: Stable Audio's length embedders, Zero123's projection."""
    own = {name: tensor for name, tensor in model.state_dict().items() if name.startswith("cc_projection.")}
    return {name: tensor.to("cpu", copy=True) for name, tensor in (own | model.state_dict_for_saving({})).items()}


def _copied(config: Any) -> Any:
    """`copy.copy` trips over the host's configurations, which answer None for any unknown attribute."""
    twin = object.__new__(type(config))
    vars(twin).update(vars(config))
    return twin


@dataclass
class _Recipe:
    """All that it takes to build the network again. It holds nothing of the dense one."""

    config: Any
    sampling: tuple[Any, Any]
    tensors: dict[str, Tensor]
    devices: tuple[torch.device, torch.device]
    format: str
    options: Options


def _build(recipe: _Recipe, disable_dynamic: bool = False) -> Any:
    config = _copied(recipe.config)
    model = config.get_model(dict(recipe.tensors), "")  # it may take some out
    model.model_type, model.model_sampling = copy.deepcopy(recipe.sampling)  # detected from tensors that we do not keep
    kind = comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    patcher = kind(model, *recipe.devices)
    model.diffusion_model.load_state_dict(recipe.tensors, strict=False, assign=patcher.is_dynamic())
    patcher.cached_patcher_init = (_build, (recipe,))
    stock_nodes.attach(patcher, f"quantised to {recipe.format}", recipe.options, [])
    return patcher


def quantise(source: Any, format: str, options: Options) -> Any:
    network, weights = source.get_model_object("diffusion_model"), _dense_weights(source)
    chosen = {name for name, weight in weights.items() if _worth_packing(network, name, weight)}
    if not chosen:
        raise ValueError("This model has no large linear layers in repeated blocks to quantise. Use it as it is.")
    tensors, progress = {}, comfy.utils.ProgressBar(len(weights))
    for name, weight in weights.items():
        comfy.model_management.throw_exception_if_processing_interrupted()
        tensors[name] = _packed(weight, format, source.load_device) if name in chosen else weight.to("cpu", copy=True)
        progress.update(1)
    tensors |= _beside_the_network(source.model)

    config = _copied(source.model.model_config)
    config.custom_operations = Operations
    sampling = source.model.model_type, source.object_patches_backup.get("model_sampling", source.model.model_sampling)
    recipe = _Recipe(
        config, copy.deepcopy(sampling), tensors, (source.load_device, source.offload_device), format, options
    )
    fresh = _build(recipe, disable_dynamic=not source.is_dynamic())

    # Keep the LoRAs, wrappers and options of the input, and none of its identity.
    result = source.clone(model_override=fresh.get_clone_model_override())
    result.parent, result.size, result.hook_backup = None, 0, {}
    result.clone_base_uuid, result.patches_uuid = fresh.clone_base_uuid, uuid.uuid4()
    result.cached_patcher_init = fresh.cached_patcher_init
    follow_new_network(source, result)
    binding.add_callbacks(result)
    stock_nodes.add_callbacks(result)
    if compiled := result.model_options.get("torch_compile_kwargs"):  # the stock node's wrapper holds the dense network
        set_torch_compile_wrapper(result, **compiled)
    return result


def choose_format(source: Any) -> tuple[str | None, str]:
    """The format for `auto`, or None to leave the model dense, and why."""
    device, memory = source.load_device, comfy.model_management
    network, weights = source.get_model_object("diffusion_model"), _dense_weights(source)
    size, room = source.model_size(), memory.get_total_memory(device) - memory.minimum_inference_memory()
    eight_bit = "fp8" if "fp8" in cards.eight_bit_products(device) else "int8"
    if size > room:
        format = eight_bit if size / source.model_dtype().itemsize <= room else "nvfp4"
        return format, f"the dense model's {size / 2**30:.1f} GiB does not fit in {max(room, 0) / 2**30:.1f} GiB"

    large = [weight for name, weight in weights.items() if _worth_packing(network, name, weight)]
    if not large or not cards.eight_bit_products(device):
        return None, "it fits in memory, and this device has no quicker product for it"
    sample = max(large, key=Tensor.numel)
    layer, dtype = PackedLinear(sample.shape[1], sample.shape[0], False), source.model.get_dtype_inference()
    layer.adopt(_packed(sample, eight_bit, device))
    path = make_plan({"": layer}, device, dtype, "fast", "auto").paths[""]
    ms, dense_ms = time_against_dense(packed(layer.weight.to(device)), path, dtype)
    timing = f"its largest layer takes {ms:.2f} ms as {eight_bit} and {dense_ms:.2f} ms dense"
    quicker = path.precision != "exact" and ms < 0.95 * dense_ms
    return (eight_bit, f"that is quicker: {timing}") if quicker else (None, f"it fits in memory, and {timing}")
