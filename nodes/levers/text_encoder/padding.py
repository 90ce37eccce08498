"""A language model's text has any length, and a CUDA graph serves one. So it is padded to a few, with masked tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import pad

from ...blocks.arguments import by_name, tensors_in

STEP = 128  # a tile of a matmul, so the padding costs next to nothing
MOST_TOKENS = 512  # longer texts keep the GPU busy without graphs
PADDED = "comfy.text_encoders.llama.Llama2_"  # Qwen, Gemma, Llama and Mistral. T5 and CLIP come padded


def padded_call(network: Module, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A call that holds any other tensor, as of a picture's positions, is left as it is."""
    named = by_name(network, (args, kwargs))
    embeds, mask = named.get("embeds"), named.get("attention_mask")
    others = {name: value for name, value in named.items() if name not in ("embeds", "attention_mask")}
    if not isinstance(embeds, Tensor) or tensors_in(others) or named.get("past_key_values") is not None:
        return proceed(*args, **kwargs)
    batch, tokens, _ = embeds.shape
    mask = embeds.new_ones((batch, tokens), dtype=torch.long) if mask is None else mask
    if tokens > MOST_TOKENS or mask.shape != (batch, tokens):
        return proceed(*args, **kwargs)
    more = -tokens % STEP
    results = proceed(**others, embeds=pad(embeds, (0, 0, 0, more)), attention_mask=pad(mask, (0, more)))
    return tuple(None if result is None else result[..., :tokens, :].contiguous() for result in results)
