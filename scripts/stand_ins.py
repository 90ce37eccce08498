"""Lets a server run the official templates without their files. It is imported inside that server.

Samplers, guiders, schedulers, model patches without weights, switches and saving nodes stay ComfyUI's own, and every
node keeps its declared inputs. Loaders give the zoo's tiny network for the file that they name. Every other node gives
small values of its types, made from the tensors that it was given, so a sampler's result still reaches the outputs.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import ExitStack
from fractions import Fraction
from types import SimpleNamespace
from typing import Any
from unittest import mock

import comfy.nested_tensor
import comfy.sampler_helpers
import comfy.samplers
import nodes
import templates
import torch
from comfy_api.latest import InputImpl, Types, io
from comfy_extras.nodes_custom_sampler import Noise_RandomNoise
from torch import Tensor
from zoo import ZOO

_PLAIN = {"MODEL", "GUIDER", "SAMPLER", "SIGMAS", "NOISE", "INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"}
_KEPT = templates.SAMPLERS | {"ComfySwitchNode", "ComfyMathExpression", "ComfyNumberConvert", "CreateVideo"}
_CONSTANTS = {"INT": 64, "FLOAT": 16.0, "STRING": "text", "BOOLEAN": True}
_sample = comfy.samplers.CFGGuider.sample


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.flatten().float()
    elif isinstance(value, InputImpl.VideoFromComponents):
        yield value.get_components().images.flatten()
    elif isinstance(value, (dict, SimpleNamespace, list, tuple)):
        parts = vars(value) if isinstance(value, SimpleNamespace) else value
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _tensors(part)


def _fitted(values: Tensor, shape: Any) -> Tensor:
    return values.flatten()[torch.arange(torch.Size(shape).numel()) % values.numel()].reshape(shape)


@functools.lru_cache(4)
def _tiny(file_name: str) -> Any:
    network = templates.network_of(file_name)
    if network in templates.DETECTORS:
        return SimpleNamespace()
    model = ZOO[network].patcher(dict(ZOO[network].weights()))
    model.model.architecture = ZOO[network]
    return model


def _value(kind: str, inputs: dict[str, Any]) -> Any:
    mixed = sum((_fitted(tensor, (3072,)) for tensor in _tensors(inputs)), torch.linspace(-1, 1, 3072))
    picture = (mixed / mixed.std()).sigmoid().reshape(1, 32, 32, 3)
    match kind:
        case "MODEL":
            return inputs["model"] if "model" in inputs else _tiny(inputs.get("unet_name") or inputs["ckpt_name"])
        case "IMAGE" | "COMFY_MATCHTYPE_V3":
            return picture
        case "MASK":
            return picture[..., 0]
        case "LATENT":
            return {"samples": _fitted(picture - 0.5, (1, 4, 16, 16))}
        case "AUDIO":
            return {"waveform": _fitted(picture - 0.5, (1, 2, 4410)), "sample_rate": 44100}
        case "VIDEO":
            return InputImpl.VideoFromComponents(Types.VideoComponents(images=picture, frame_rate=Fraction(16)))
        case "CONDITIONING":
            return [[torch.zeros(1, 1, 1), {}]]
        case "NOISE":
            return Noise_RandomNoise(0)
        case "SIGMAS":
            return torch.linspace(1, 0, inputs.get("steps", 8) + 1)
    # What Dyno's nodes ask of a VAE or a text encoder, to find that they do not know it.
    return _CONSTANTS.get(kind) or SimpleNamespace(
        values=mixed, first_stage_model=torch.nn.Identity(), device=mixed.device, patcher=SimpleNamespace(model=None)
    )


def _stand_in(node: Any) -> Any:
    def run(cls: Any, **inputs: Any) -> Any:
        listed = getattr(node, "OUTPUT_IS_LIST", None) or [False] * len(node.RETURN_TYPES)
        values = (_value(str(kind), inputs) for kind in node.RETURN_TYPES)
        return tuple([value] if is_list else value for value, is_list in zip(values, listed, strict=True))

    def anything(cls: Any, **_: Any) -> bool:
        return True

    members: dict[str, Any] = {"execute": run, "validate_inputs": anything, "fingerprint_inputs": anything}
    if not issubclass(node, io.ComfyNode):
        members = {node.FUNCTION: run, "VALIDATE_INPUTS": anything, "IS_CHANGED": anything}
    return type(node.__name__, (node,), {name: classmethod(member) for name, member in members.items()})


def _needs_stand_in(name: str, node: Any) -> bool:
    if name in _KEPT or name.startswith("Dyno") or "GUIDER" in node.RETURN_TYPES:
        return False
    if getattr(node, "OUTPUT_NODE", False):
        return name == "SaveGLB"
    declared = node.INPUT_TYPES()
    inputs = (declared.get("required", {}) | declared.get("optional", {})).values()
    kinds = {spec[0] if isinstance(spec[0], str) else "COMBO" for spec in inputs} | set(map(str, node.RETURN_TYPES))
    return "Load" in name or not kinds <= _PLAIN


def _sample_tiny(guider: Any, noise: Any, latent: Any, sampler: Any, sigmas: Tensor, *_: Any, **more: Any) -> Tensor:
    """On the tiny network's own shapes and conditioning, and on few of the sigmas: 3 of 20."""
    architecture = guider.model_patcher.model.architecture
    for n, name in enumerate(guider.original_conds):
        guider.original_conds[name] = comfy.sampler_helpers.convert_cond(architecture.conditioning(n + 1))

    def shaped(values: Tensor) -> Any:
        parts = [_fitted(values, shape) for shape in architecture.latents]
        return parts[0] if len(parts) == 1 else comfy.nested_tensor.NestedTensor(parts)

    steps = len(sigmas) - 1
    few = sigmas[torch.linspace(0, steps, min(steps, 2 + steps // 16) + 1).round().long()]
    result = _sample(guider, shaped(noise), shaped(latent), sampler, few, disable_pbar=True, seed=more.get("seed"))
    return _fitted(torch.cat([part.flatten() for part in result.unbind()]), latent.shape)


def installed() -> ExitStack:
    """Closing it brings the real nodes back."""
    stand_ins = {name: _stand_in(n) for name, n in nodes.NODE_CLASS_MAPPINGS.items() if _needs_stand_in(name, n)}
    patches = ExitStack()
    patches.enter_context(mock.patch.dict(nodes.NODE_CLASS_MAPPINGS, stand_ins))
    patches.enter_context(mock.patch.object(comfy.samplers.CFGGuider, "sample", _sample_tiny))
    return patches
