"""Says what a set of tensors is, and makes it fit the network that ComfyUI builds for it."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any

import comfy.model_detection
import comfy.utils
import torch
from torch import Tensor

from ...profiling.finding import Finding
from ..engine.layer import Linear, Operations
from ..engine.storage import is_packed, packed, store
from ..formats import native
from ..formats.containers.checkpoint import MAX_BLOCKS, absurd
from ..formats.errors import BadFile, in_one_line
from . import completeness

_LORA = re.compile(r"\.(lora_(up|down|A|B)(\.\w+)?\.weight|lora\.(up|down)\.weight|lokr_w[12]|hada_w1_a|diff(_b)?)$")
_TEXT_ENCODER = re.compile(
    r"(token_embd|(enc\.)?blk\.0\.|encoder\.block\.0\.|text_model\.|(model\.)?(language_model\.)?embed_tokens)"
)


def is_text_encoder(names: Collection[str]) -> bool:
    return any(_TEXT_ENCODER.match(name) for name in names)


def refuse_lora(names: Collection[str]) -> None:
    if 2 * sum(bool(_LORA.search(name)) for name in names) > len(names):
        raise BadFile("is a LoRA, not a model", "Put it in models/loras, and apply it with the stock Load LoRA node.")


def without_prefix(tensors: dict[str, Any]) -> dict[str, Any]:
    """The diffusion model's tensors. A whole checkpoint also holds a VAE and text encoders."""
    for prefix in (comfy.model_detection.unet_prefix_from_state_dict(tensors), "diffusion_model.", "transformer."):
        inside = {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
        if len(inside) == len(tensors) or (inside and prefix.startswith(("model.", "net."))):
            return without_prefix(inside) if all(name.startswith("net.") for name in inside) and inside else inside
    return tensors


def _refuse_endless_depth(settings: dict[str, Any]) -> None:
    """Some networks take their depth from the header's metadata."""
    for name, value in settings.items():
        if re.search("(layers|blocks)$", name) and isinstance(value, int) and value > MAX_BLOCKS:
            raise absurd(f"that {name[:80]} is {value:,}, and Dyno reads up to {MAX_BLOCKS}")


def detect(tensors: dict[str, Tensor], metadata: dict[str, Any]) -> Any:
    """ComfyUI's configuration for these tensors, which are renamed in place if they are a diffusers UNet's."""
    try:
        config = comfy.model_detection.model_config_from_unet(tensors, "", metadata=metadata)
        if config is None and "conv_in.weight" in tensors:
            config = comfy.model_detection.model_config_from_diffusers_unet(tensors)
            for theirs, ours in comfy.utils.unet_to_diffusers(config.unet_config).items() if config else ():
                if theirs in tensors:
                    tensors[ours] = tensors.pop(theirs)
    except (LookupError, AttributeError, ValueError, TypeError, ArithmeticError) as fault:
        completeness.refuse_missing_block(tensors)
        raise BadFile(f"is incomplete: ComfyUI began to recognise it, then failed on {fault}") from fault
    if config is None:
        completeness.refuse_missing_block(tensors)
        raise BadFile(
            (
                "is not a diffusion model that this ComfyUI knows (its first "
                f"tensor is {min(tensors, default='missing')[:200]})"
            ),
            "If it is a new model, update ComfyUI. A VAE or a ControlNet needs its own loader.",
        )
    _refuse_endless_depth(config.unet_config)
    return config


def _same_order(stored: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether the shapes differ only in ways that leave the elements in order."""

    def spellings(shape: Sequence[int]) -> list[list[int]]:
        merged = [[shape[0] * shape[1], *shape[2:]]] if len(shape) == 5 else []
        return [[n for n in spelling if n != 1] for spelling in (shape, *merged)]

    return any(spelling in spellings(wanted) for spelling in spellings(stored))


def _empty_network(config: Any, tensors: dict[str, Tensor]) -> torch.nn.Module:
    config.custom_operations = Operations
    config.set_inference_dtype(torch.float32, None)
    try:
        return config.get_model(tensors, "", device=torch.device("meta")).diffusion_model
    except RuntimeError:  # it reads one of its own tensors as it is built. Our linear layers take no memory anyway.
        return config.get_model(tensors, "", device=torch.device("cpu")).diffusion_model


def conform(config: Any, tensors: dict[str, Tensor]) -> list[Finding]:
    """Reshape or unpack tensors in place so that they fit, and refuse a file that would load only in part."""
    try:
        network = _empty_network(config, tensors)
    except (AssertionError, LookupError, ValueError, TypeError, ArithmeticError, RuntimeError) as fault:
        raise BadFile(f"is damaged: ComfyUI can build no network of its sizes ({in_one_line(fault)})") from fault
    linear = {f"{name}.weight" for name, module in network.named_modules() if isinstance(module, Linear)}
    shapes = completeness.parameter_shapes(network)
    stored_as = {id(tensor): name for name, tensor in tensors.items()}
    renamed = config.process_unet_state_dict(dict(tensors))
    findings = completeness.check_network(network, shapes, renamed)
    if config.quant_config is not None:  # its layers are ComfyUI's to read
        return findings
    shapes |= {name: tuple(buffer.shape) for name, buffer in network.named_buffers() if not buffer.numel()}
    for name, tensor in renamed.items():
        layer, _, part = name.rpartition(".")
        if name not in shapes:
            ignorable = part == "bias" and not tensor.any()
            if (
                f"{layer}.weight" in linear
                and not ignorable
                and (is_packed(renamed.get(f"{layer}.weight")) or "scale" in part)
            ):
                raise BadFile(
                    f"has {name}, which Dyno cannot apply and will not ignore", "Use another file of this model."
                )
        elif stored := stored_as.get(id(tensor)):
            if 0 in shapes[name]:  # a marker counts by being there, and some writers give it an element
                tensor = tensors[stored] = torch.empty(shapes[name])
            if is_packed(tensor) and (cut := native.unpadded(packed(tensor), shapes[name])):
                tensor = tensors[stored] = store(cut)
            if not _same_order(tensor.shape, shapes[name]):
                raise BadFile(f"is damaged: {name} has the shape {list(tensor.shape)}, not {list(shapes[name])}")
            if tuple(tensor.shape) != shapes[name] or (is_packed(tensor) and name not in linear):
                dense = tensor.to(torch.float32).dequantize() if is_packed(tensor) else tensor
                tensors[stored] = dense.reshape(shapes[name])
    return findings
