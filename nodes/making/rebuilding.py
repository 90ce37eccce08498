"""Puts new tensors into a network of its own, under a patcher that keeps the source's patches and options."""

from __future__ import annotations

import copy
import uuid
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_patcher
import torch
from comfy_api.torch_helpers import set_torch_compile_wrapper
from torch import Tensor

from ..engine import binding, stand_in, stock_nodes
from ..engine.binding import Options
from ..engine.layer import Operations
from ..host import changed_in_place
from ..host.changed_in_place import CannotBeCarried, Changes, Pristine
from ..host.fast_disk import disk_arguments
from ..host.injections import follow_new_network
from ..loading.origin import Origin, dense_dtypes
from .source import PREFIX, Source


def _copied(config: Any) -> Any:
    """`copy.copy` trips over the host's configurations, which answer None for any unknown attribute."""
    twin = object.__new__(type(config))
    vars(twin).update(vars(config), unet_config=dict(config.unet_config))
    twin.sampling_settings = dict(config.sampling_settings)  # building a model may change them
    return twin


@dataclass
class _Recipe:
    """All that it takes to build the network again. It holds nothing of the source's."""

    config: Any
    sampling: tuple[Any, Any]
    tensors: dict[str, Tensor]
    origin: Origin
    devices: tuple[torch.device, torch.device]
    title: str
    options: Options
    disk: dict[str, bool]
    changes: Changes = field(default_factory=dict)  # those that other packs have made in the source's modules


def _recipe(source: Source, tensors: dict[str, Tensor], title: str, options: Options) -> _Recipe:
    old = source.patcher
    config = _copied(old.model.model_config)
    config.custom_operations, config.quant_config = Operations, None
    if old.model.get_dtype().itemsize == 1:  # the stock loader's plain FP8
        config.set_inference_dtype(old.model.get_dtype_inference(), None)
    sampling = old.model.model_type, old.object_patches_backup.get("model_sampling", old.model.model_sampling)
    origin = replace(source.origin, dtypes=dense_dtypes(tensors))
    devices = old.load_device, old.offload_device
    tensors, disk = tensors | source.beside(), disk_arguments(old)
    return _Recipe(config, copy.deepcopy(sampling), tensors, origin, devices, title, options, disk)


def _empty_model(recipe: _Recipe) -> Any:
    config = _copied(recipe.config)
    model = config.get_model(dict(recipe.tensors), "")  # it may take some out
    # The markers among the tensors may be a sampling node's. The patcher carries that, over the model's own way.
    model.model_type, model.model_sampling = copy.deepcopy(recipe.sampling)
    model.latent_format = config.latent_format = recipe.config.latent_format
    config.sampling_settings = dict(recipe.config.sampling_settings)
    return model


def _refuse_other_tensors(source: Source, model: Any) -> None:
    modules = dict(model.diffusion_model.named_modules(remove_duplicate=False))
    for name in source.shapes.keys() - source.layers.keys():
        path, _, part = name.rpartition(".")
        # Under dynamic VRAM a layer has None until it is loaded.
        place: Any = getattr(modules.get(path), part, False)
        if place is False or (place is not None and tuple(place.shape) != source.shapes[name]):
            raise CannotBeCarried(f"added or resized {name}")


def changes_in_place(source: Source) -> Changes:
    """Raises `CannotBeCarried` at once, if `built` or `carried_over` would after all the work."""
    _refuse_other_tensors(source, model := _empty_model(_recipe(source, {}, "", Options())))
    return Pristine.of(model).changes_in(source.patcher)


def _filled(model: Any, recipe: _Recipe, disable_dynamic: bool) -> Any:
    model.dyno_pristine, model.dyno_origin = Pristine.of(model), recipe.origin
    kind = comfy.model_patcher.ModelPatcher if disable_dynamic else comfy.model_patcher.CoreModelPatcher
    patcher = kind(model, *recipe.devices, **recipe.disk)
    model.diffusion_model.load_state_dict(recipe.tensors, strict=False, assign=patcher.is_dynamic())
    patcher.cached_patcher_init = (_build, (recipe,))
    changed_in_place.apply(recipe.changes, model)
    stock_nodes.attach(patcher, recipe.title, recipe.options, [])
    return patcher


def _build(recipe: _Recipe, disable_dynamic: bool = False) -> Any:
    return _filled(_empty_model(recipe), recipe, disable_dynamic)


def built(source: Source, tensors: dict[str, Tensor], origin: str, options: Options, is_gguf: bool = False) -> Any:
    """A patcher without the source's patches. Raises `CannotBeCarried`."""
    recipe = _recipe(source, tensors, origin, options)
    recipe.origin = replace(recipe.origin, is_gguf=is_gguf)
    _refuse_other_tensors(source, model := _empty_model(recipe))
    return _filled(model, recipe, disable_dynamic=not source.patcher.is_dynamic())


def _follow_changes_in_place(old: Any, fresh: Any) -> None:
    """Speed Up keeps its copy from prompt to prompt, and a pack may have changed the source again meanwhile."""
    pristine, (recipe,) = fresh.model.dyno_pristine, fresh.cached_patcher_init[1]
    with changed_in_place.without_object_patches(fresh):
        changes = pristine.changes_in(old)
        pristine.undo(recipe.changes, fresh.model)
        changed_in_place.apply(changes, fresh.model)
    recipe.changes = changes


def carried_over(source: Source, fresh: Any, wired: Any = None) -> Any:
    """The new network with the LoRAs, wrappers and options of the source, and none of its identity.
    They are those of `wired`, if that stands in for the source. Raises `CannotBeCarried`."""
    old = wired or source.patcher
    _follow_changes_in_place(old, fresh)
    result = old.clone(model_override=fresh.get_clone_model_override())
    # When a loaded patcher goes, the host turns to its parent. Without one it takes a network that lives on for a leak.
    result.parent, result.size, result.hook_backup = fresh, 0, {}
    result.patches = {key: p for key, p in result.patches.items() if key.removeprefix(PREFIX) not in source.merged}
    is_patched = result.patches or result.weight_wrapper_patches or result.hook_patches or result.force_cast_weights
    result.clone_base_uuid = fresh.clone_base_uuid
    result.patches_uuid = uuid.uuid4() if is_patched else fresh.patches_uuid
    result.cached_patcher_init = fresh.cached_patcher_init
    result.remove_attachments(stand_in.KEY)
    follow_new_network(old, result)
    binding.add_callbacks(result)
    stock_nodes.add_callbacks(result)
    if compiled := result.model_options.get("torch_compile_kwargs"):  # the stock node's wrapper holds the old network
        set_torch_compile_wrapper(result, **compiled)
    return result
