"""Where other packs' code runs. It may count its calls, keep tensors or read any option, so it is never
called an extra time, traced or recorded."""

from __future__ import annotations

from collections.abc import Iterable
from types import FunctionType
from typing import Any

from comfy.patcher_extension import WrappersMP, get_all_wrappers
from torch.nn import Module

from .wrappers import OVERRIDE

PATCHES = ("patches", "patches_replace")  # the keys under which `transformer_options` holds other packs' functions

# The host calls these from the network's own loop. Any other patch may be called from inside a block.
_BETWEEN_BLOCKS = {
    "dit", "post_input", "double_block", "single_block", "noise_refiner", "emb_patch", "forward_timestep_embed_patch",
    "input_block_patch", "input_block_patch_after_skip", "middle_block_after_patch", "output_block_patch",
}  # fmt: skip
_OURS = __name__.removesuffix("host.other_packs")
_KNOWN = ("comfy.", "torch.", _OURS)


def is_dynos(code: Any) -> bool:
    return str(getattr(code, "__module__", "")).startswith(_OURS)


def is_known(code: Any) -> bool:
    """Whether a class, a function or an object is the host's, torch's or Dyno's."""
    return str(getattr(code, "__module__", "")).startswith(_KNOWN)


def patch_names(options: dict[str, Any]) -> tuple[str, ...]:
    return tuple(name for key in PATCHES for name, patches in options.get(key, {}).items() if patches)


def patches_around_layers(options: dict[str, Any]) -> list[str]:
    """Those inside blocks that replace nothing."""
    return patches_inside_blocks({"patches": options.get("patches", {})})


def patches_inside_blocks(options: dict[str, Any]) -> list[str]:
    return [name for name in patch_names(options) if name not in _BETWEEN_BLOCKS]


def runs_between_blocks(options: dict[str, Any]) -> bool:
    """Whether their code runs inside the network's own `forward`, other than in a block."""
    return bool(
        _BETWEEN_BLOCKS.intersection(patch_names(options)) or get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
    )


def attention_override(options: dict[str, Any]) -> Any:
    """Another pack's, whether or not one of Dyno's lies over it."""
    override = options.get(OVERRIDE)
    while override is not None and is_dynos(override):
        override = getattr(override, "previous", None)
    return override


def is_patched(modules: Iterable[Module]) -> bool:
    """Whether one of them has a hook, or another pack's `forward`."""
    for module in modules:
        own = vars(module)
        if own["_forward_hooks"] or own["_forward_pre_hooks"] or ("forward" in own and not is_known(own["forward"])):
            return True
    return False


def has_own_logic(modules: Iterable[Module]) -> bool:
    """Whether another pack's class does more there than be a layer, as a quantised linear layer is."""
    return any(module._modules and not is_known(type(module)) for module in modules)


def has_replaced_forward(modules: Iterable[Module]) -> bool:
    """Whether another pack has replaced what one of their classes computes, as AnimateDiff does for group norms."""
    bases = {base for kind in set(map(type, modules)) for base in kind.__mro__ if is_known(base)}
    methods = (value for base in bases for name, value in vars(base).items() if "forward" in name and callable(value))
    return not all(type(m) is FunctionType and m.__globals__.get("__name__", "").startswith(_KNOWN) for m in methods)


def inside_network(network: Module, options: dict[str, Any]) -> bool:
    modules = list(network.modules())
    return bool(
        patch_names(options)
        or attention_override(options)
        or get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
        or is_patched(modules)
        or has_own_logic(modules)
    )


def may_hold_the_network(patcher: Any) -> bool:
    """Whether their code may refer to this very network, and so would not follow a copy of it."""
    modules = list(patcher.model.diffusion_model.modules())
    tables = (*patcher.wrappers.values(), *patcher.callbacks.values())
    return bool(
        "model_function_wrapper" in patcher.model_options
        or any(name.startswith("diffusion_model") for name in patcher.object_patches)
        or any(not is_dynos(code) for table in tables for codes in table.values() for code in codes)
        or not all(map(is_known, map(type, (patcher, *modules))))
        or is_patched(modules)
    )
