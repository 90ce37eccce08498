"""What each generation of NVIDIA GPU can multiply in."""

from __future__ import annotations

import os
import re

import torch

HOPPER = 9
ADA = 8, 9
SINCE = {"fp8": (ADA, "RTX 40"), "int8": ((7, 5), "RTX 20")}  # the first with tensor cores for it

# Triton has used no tensor cores below Ampere since 3.3.
_WORTH_TRYING = (
    ((10, 0), ("fp8", "int8")),  # Blackwell
    ((9, 0), ("fp8",)),  # Hopper
    (ADA, ("fp8", "int8")),
    ((8, 0), ("int8",)),  # Ampere
)
_OVERRIDE = re.fullmatch(r"sm(\d+)(\d)", os.environ.get("TRITON_OVERRIDE_ARCH", ""))
_WRITTEN_FOR = (int(_OVERRIDE[1]), int(_OVERRIDE[2])) if _OVERRIDE else None


def capability(device: torch.device) -> tuple[int, int]:
    """NVIDIA's number for the generation. AMD cards count as none: an int8 product is known to hang some.

    Triton can be told to write another generation's code for the GPU that is present. Dyno then takes that
    generation's paths too, which is how an RTX card's are tested on Hopper."""
    if device.type != "cuda" or torch.version.hip:
        return 0, 0
    return _WRITTEN_FOR or torch.cuda.get_device_capability(device)


def eight_bit_products(device: torch.device, with_fp8: bool = True) -> tuple[str, ...]:
    """Those worth trying on this device. Hopper's int8 is worth it only where FP8 is ruled out."""
    offered = next((offered for since, offered in _WORTH_TRYING if capability(device) >= since), ())
    return offered if with_fp8 or not offered else ("int8",)


def sixteen_bit_products(device: torch.device) -> tuple[torch.dtype, ...]:
    """Those that it has tensor cores for, on the cards that Dyno can tell that of."""
    card = capability(device)
    return (torch.float16, torch.bfloat16) if card >= (8, 0) else (torch.float16,) if card >= (7, 0) else ()


def has_only_fp16(device: torch.device) -> bool:
    """RTX 20 has no bf16. The host runs a network that fp16 would overflow in float32 there, without tensor cores."""
    return (7, 0) <= capability(device) < (8, 0)
