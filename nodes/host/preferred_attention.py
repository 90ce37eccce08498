"""In newer hosts a checkpoint can name an attention for each layer. Any override suppresses it, and is not told."""

from __future__ import annotations

from torch.nn import Module

from .torch_modules import modules_in, own_children


def layers_with_preferred_attention(network: Module) -> int:
    """Those whose choice this machine can run."""
    choices = (own_children(module).get("comfy_attention") for module in modules_in(network))
    return sum(getattr(choice, "function", None) is not None for choice in choices)
