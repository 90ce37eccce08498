"""The patcher's wrappers and callbacks, and the options that travel with a model call."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from comfy.patcher_extension import WrappersMP

OVERRIDE = "optimized_attention_override"  # the key of the host's attention hook in `transformer_options`
INSIDE_OVERRIDE = "_inside_attn_wrapper"  # an argument by which the host keeps that hook from calling itself
_NOISY = re.compile(r"ancestral|sde|lcm|ddpm|seeds|sa_solver")


def uncompiled(module: Any) -> Any:
    """Asking a module for an attribute that it lacks is slow, and this runs several times for each block."""
    return getattr(module, "_modules", {}).get("_orig_mod", module)


def network_of(patcher: Any) -> Any:
    """A ControlNet's patcher holds the network itself."""
    return uncompiled(getattr(patcher.model, "diffusion_model", patcher.model))


def set_wrapper(patcher: Any, kind: str, key: str, wrapper: Callable[..., Any]) -> None:
    patcher.remove_wrappers_with_key(kind, key)
    patcher.add_wrapper_with_key(kind, key, wrapper)


def set_callback(patcher: Any, event: str, key: str, callback: Callable[..., Any]) -> None:
    patcher.remove_callbacks_with_key(event, key)
    patcher.add_callback_with_key(event, key, callback)


def wrap_model_calls(
    extra_args: dict[str, Any], key: str, wrapper: Callable[..., Any], outermost: bool = False
) -> None:
    """From a SAMPLER_SAMPLE wrapper, for this run alone: these options are the run's own copy."""
    wrappers = extra_args["model_options"]["transformer_options"].setdefault("wrappers", {})
    others = wrappers.get(WrappersMP.APPLY_MODEL, {})
    wrappers[WrappersMP.APPLY_MODEL] = {key: [wrapper], **others} if outermost else {**others, key: [wrapper]}


def sampler_name(sampler: Any) -> str:
    """As on the KSampler, but that `ddim` is `euler`. Empty for another pack's kind of sampler."""
    return getattr(getattr(sampler, "sampler_function", None), "__name__", "").removeprefix("sample_")


def adds_noise(sampler: Any) -> bool:
    """Whether it adds new noise in every step, as the ancestral and SDE samplers do."""
    return bool(_NOISY.search(sampler_name(sampler))) and getattr(sampler, "extra_options", {}).get("eta") != 0


def options_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The `transformer_options` of an APPLY_MODEL call."""
    return args[5] if len(args) > 5 else kwargs.get("transformer_options", {})


def latent_shape_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sequence[int]:
    """Of an APPLY_MODEL call. Where the host has packed a video's latent with its sound's, it is the video's."""
    return (kwargs.get("latent_shapes") or [args[0].shape])[0]
