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
from ..formats.errors import BadFile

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
            return inside
    return tensors


def _restore_five_dimensions(tensors: dict[str, Tensor]) -> None:
    """Some GGUF writers merge a 3-D convolution's first two axes. Detection reads them; the bias tells."""
    for name, weight in tensors.items():
        bias = tensors.get(name.removesuffix("weight") + "bias") if name.endswith(".weight") else None
        if bias is not None and weight.ndim == 4 and len(weight) > bias.numel() > 0 == len(weight) % bias.numel():
            tensors[name] = weight.unflatten(0, (bias.numel(), -1))


def detect(tensors: dict[str, Tensor], metadata: dict[str, Any], from_gguf: bool) -> Any:
    """ComfyUI's configuration for these tensors, which are renamed in place if they are a diffusers UNet's."""
    if from_gguf:
        _restore_five_dimensions(tensors)
    try:
        config = comfy.model_detection.model_config_from_unet(tensors, "", metadata=metadata)
        if config is None and "conv_in.weight" in tensors:
            config = comfy.model_detection.model_config_from_diffusers_unet(tensors)
            for theirs, ours in comfy.utils.unet_to_diffusers(config.unet_config).items() if config else ():
                if theirs in tensors:
                    tensors[ours] = tensors.pop(theirs)
    except (KeyError, IndexError, AttributeError) as fault:
        raise BadFile(f"is incomplete: ComfyUI began to recognise it, then failed on {fault}") from fault
    if config is None:
        raise BadFile(
            (
                "is not a diffusion model that this ComfyUI knows (its first "
                f"tensor is {min(tensors, default='missing')[:200]})"
            ),
            "If it is a new model, update ComfyUI. A VAE or a ControlNet needs its own loader.",
        )
    return config


def _same_order(stored: Sequence[int], wanted: Sequence[int]) -> bool:
    """Whether the shapes differ only in ways that leave the elements in order."""

    def spellings(shape: Sequence[int]) -> list[list[int]]:
        merged = [[shape[0] * shape[1], *shape[2:]]] if len(shape) == 5 else []
        return [[n for n in spelling if n != 1] for spelling in (shape, *merged)]

    return any(spelling in spellings(wanted) for spelling in spellings(stored))


def _expected_shapes(config: Any, tensors: dict[str, Tensor]) -> tuple[dict[str, tuple[int, ...]], set[str]]:
    """The network's parameters, and which of them can be packed."""
    config.custom_operations = Operations
    config.set_inference_dtype(torch.float32, None)
    network = config.get_model(tensors, "", device=torch.device("meta")).diffusion_model
    linear = {
        f"{n}.weight": (m.out_features, m.in_features) for n, m in network.named_modules() if isinstance(m, Linear)
    }
    return {name: tuple(p.shape) for name, p in network.named_parameters()} | linear, set(linear)


def conform(config: Any, tensors: dict[str, Tensor]) -> list[Finding]:
    """Reshape or unpack tensors in place so that they fit, and refuse a file that would load only in part."""
    shapes, linear = _expected_shapes(config, tensors)
    stored_as = {id(tensor): name for name, tensor in tensors.items()}
    renamed = config.process_unet_state_dict(dict(tensors))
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
            if is_packed(tensor) and (cut := native.unpadded(packed(tensor), shapes[name])):
                tensor = tensors[stored] = store(cut)
            if not _same_order(tensor.shape, shapes[name]):
                raise BadFile(f"is damaged: {name} has the shape {list(tensor.shape)}, not {list(shapes[name])}")
            if tuple(tensor.shape) != shapes[name] or (is_packed(tensor) and name not in linear):
                dense = tensor.to(torch.float32).dequantize() if is_packed(tensor) else tensor
                tensors[stored] = dense.reshape(shapes[name])

    missing = sorted(shapes.keys() - renamed.keys())
    if in_blocks := [name for name in missing if re.match(r"\w*(blocks|layers)\.\d+\.", name)]:
        raise BadFile(f"is incomplete: it lacks {in_blocks[0]} and {len(missing) - 1} other tensors")
    if not missing:
        return []
    evidence = f"ComfyUI's network has {', '.join(missing[:5])}, and the file does not."
    return [
        Finding(
            "missing_tensors",
            f"The file lacks {len(missing)} tensors",
            evidence,
            "If the picture is wrong, use another file.",
        )
    ]
