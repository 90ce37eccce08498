"""Why a lever cannot act on a model or a VAE on this machine. Dyno Speed Up and the search both ask here.

The keys are the needs of the choices in tuning/levers.py. A need that is met has no entry."""

from __future__ import annotations

from typing import Any

import comfy.sd
import torch

from ..blocks.discovery import find_blocks
from ..engine import four_bit
from ..engine.storage import packed
from ..engine.streaming.text_encoder import encoders_in
from ..host import cards
from ..host.remedies import missing_for_triton
from ..kernels.backends import runs_triton
from .attention.backends import BACKENDS
from .cache import first_block
from .vae.fast_vae import is_supported


def packed_layers(patcher: Any) -> dict[str, Any]:
    return getattr(getattr(patcher.model, "dyno_engine", None), "layers", {})


def why_no_triton(device: torch.device) -> str | None:
    if not runs_triton(device):
        return f"that needs an NVIDIA or AMD GPU, and ComfyUI is on the {device.type.upper()}"
    remedy = missing_for_triton()
    return remedy and f"Triton cannot run. {remedy}"


def why_uncompiled(model: Any) -> str | None:
    has_blocks = bool(find_blocks(model.get_model_object("diffusion_model")))
    return why_no_triton(model.load_device) or (None if has_blocks else "this network has no repeated blocks")


def why_no_eight_bits(device: torch.device) -> str | None:
    return None if cards.eight_bit_products(device) else "they need an RTX 30 or later"


def why_no_fast_vae(vae: Any) -> str | None:
    return why_no_triton(vae.device) if is_supported(vae) else "Dyno does not know this one"


def why_no_fast_encoder(clip: Any) -> str | None:
    if not (isinstance(clip, comfy.sd.CLIP) and encoders_in(clip.cond_stage_model)):
        return "Dyno does not know this one"
    device = clip.patcher.load_device
    has_cores = cards.sixteen_bit_products(device)
    return None if has_cores else f"that needs an RTX card, and it is on the {device.type.upper()}"


def of_model(model: Any) -> dict[str, str]:
    device, no_cores = model.load_device, why_no_eight_bits(model.load_device)
    card, weights = cards.capability(device), (packed(layer.weight) for layer in packed_layers(model).values())
    has_four_bits = any(four_bit.supports(weight) and four_bit.has_tensor_cores(weight, card) for weight in weights)
    found = {
        "compile": why_uncompiled(model),
        "8-bit attention": why_no_triton(device),
        "SageAttention": None if BACKENDS["sage"].installed else "it is not installed",
        "first_block": first_block.obstacle(model.get_model_object("diffusion_model")),
        "8-bit products": no_cores,
        "int8 products": no_cores,
        "fp8 products": no_cores or (None if "fp8" in cards.eight_bit_products(device) else "this card has none"),
        "4bit products": no_cores or (None if has_four_bits else "this card has none for this file"),
    }
    return {need: why for need, why in found.items() if why}


def of_vae(vae: Any) -> dict[str, str]:
    return {"fast VAE": why} if (why := why_no_fast_vae(vae)) else {}
