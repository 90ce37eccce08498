"""In newer hosts a checkpoint can name an attention for each layer. Any override suppresses it, and is not told."""

from __future__ import annotations

from torch.nn import Module


def layers_with_preferred_attention(network: Module) -> int:
    """Those whose choice this machine can run."""
    choices = (module._modules.get("comfy_attention") for module in network.modules())
    return sum(getattr(choice, "function", None) is not None for choice in choices)
