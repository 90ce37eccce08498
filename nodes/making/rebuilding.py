"""Puts new tensors into a network of its own, under a patcher that keeps the source's patches and options."""

from __future__ import annotations

import copy
import uuid
from dataclasses import dataclass
from typing import Any

import comfy.model_patcher
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from torch import Tensor

from ..engine import binding, stock_nodes
from ..engine.binding import Options
from ..engine.layer import Operations
from ..engine.storage import is_packed
from ..host.fast_disk import disk_arguments
from ..host.injections import follow_new_network
from .source import PREFIX, Source


def _copied(config: Any) -> Any:
    """`copy.copy` trips over the host's configurations, which answer None for any unknown attribute."""
    twin = object.__new__(type(config))
    vars(twin).update(vars(config), unet_config=dict(config.unet_config))
    return twin


@dataclass
class _Recipe:
    """All that it takes to build the network again. It holds nothing of the source's."""

    config: Any
    sampling: tuple[Any, Any]
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    devices: tuple[torch.device, torch.device]
    origin: str
    options: Options
    disk: dict[str, bool]


def _build(recipe: _Recipe, disable_dynamic: bool = False) -> Any:
    config = _copied(recipe.config)
    model = config.get_model(dict(recipe.tensors), "")  # it may take some out
    model.model_type, model.model_sampling = copy.deepcopy(recipe.sampling)  # detected from tensors that we do not keep
    model.dyno_metadata = recipe.metadata
    model.dyno_dtypes = {name: tensor.dtype for name, tensor in recipe.tensors.items() if not is_packed(tensor)}
    kind = comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    patcher = kind(model, *recipe.devices, **recipe.disk)
    model.diffusion_model.load_state_dict(recipe.tensors, strict=False, assign=patcher.is_dynamic())
    patcher.cached_patcher_init = (_build, (recipe,))
    stock_nodes.attach(patcher, recipe.origin, recipe.options, [])
    return patcher


def built(source: Source, tensors: dict[str, Tensor], origin: str, options: Options) -> Any:
    """A patcher without the source's patches."""
    old = source.patcher
    config = _copied(old.model.model_config)
    config.custom_operations, config.quant_config = Operations, None
    if old.model.get_dtype().itemsize == 1:  # the stock loader's plain FP8
        config.set_inference_dtype(old.model.get_dtype_inference(), None)
    sampling = old.model.model_type, old.object_patches_backup.get("model_sampling", old.model.model_sampling)
    devices = old.load_device, old.offload_device
    tensors, disk = tensors | source.beside(), disk_arguments(old)
    recipe = _Recipe(config, copy.deepcopy(sampling), tensors, source.metadata(), devices, origin, options, disk)
    return _build(recipe, disable_dynamic=not old.is_dynamic())


def carried_over(source: Source, fresh: Any) -> Any:
    """The new network with the LoRAs, wrappers and options of the source, and none of its identity."""
    old = source.patcher
    result = old.clone(model_override=fresh.get_clone_model_override())
    result.parent, result.size, result.hook_backup = None, 0, {}
    result.patches = {key: p for key, p in result.patches.items() if key.removeprefix(PREFIX) not in source.merged}
    result.clone_base_uuid, result.patches_uuid = fresh.clone_base_uuid, uuid.uuid4()
    result.cached_patcher_init = fresh.cached_patcher_init
    follow_new_network(old, result)
    binding.add_callbacks(result)
    stock_nodes.add_callbacks(result)
    if compiled := result.model_options.get("torch_compile_kwargs"):  # the stock node's wrapper holds the old network
        set_torch_compile_wrapper(result, **compiled)
    return result
