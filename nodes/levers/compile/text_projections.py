"""A UNet's cross-attention takes its keys and values from the text alone, so each block's are computed once a run.

The block is handed them, side by side, in place of the text, and its two layers give way to stand-ins that each take
their half. To compiled code and to a CUDA graph they are then an input like any other."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ...blocks.discovery import Block
from ...blocks.quirks import UNET_TRANSFORMER_BLOCK
from ...host import other_packs
from ...host.torch_modules import class_name, own_children
from .block_state import weights_of

MOST_BYTES = 192 << 20  # SDXL needs 50 MiB for every 77 tokens with CFG. What does not fit is computed in every step
MOST_TEXTS = 8


class _KeysOrValues(Module):
    def __init__(self, which: int) -> None:
        super().__init__()
        self.which = which

    def forward(self, both: Tensor) -> Tensor:
        return both.chunk(2, dim=-1)[self.which]


_HALVES = {"to_k": _KeysOrValues(0), "to_v": _KeysOrValues(1)}


def attends_to_text(module: Any) -> bool:
    has_cross_attention = class_name(module) == UNET_TRANSFORMER_BLOCK and module.attn2 is not None
    return has_cross_attention and not (module.disable_self_attn or module.switch_temporal_ca_to_sa)


def only_projecting_text(blocks: list[Block]) -> set[Block]:
    """Those that do nothing with the text but take their keys and values from it."""
    found = {block for block in blocks if attends_to_text(block.module)}
    return set() if other_packs.has_replaced_forward(part for block in found for part in block.parts) else found


@contextmanager
def taking_projections(block: Any) -> Iterator[None]:
    """Around a call that is given `TextProjections.of` as its `context`."""
    children = own_children(block.attn2)
    layers = {name: children[name] for name in _HALVES}
    children.update(_HALVES)
    try:
        yield
    finally:
        children.update(layers)


class _Text(NamedTuple):
    tokens: Tensor
    patches: object  # the LoRAs that were in the weights
    projections: dict[Block, Tensor]


class TextProjections:
    """Of one network, for one run. Texts are told apart by their values: the host builds the tensor anew in every
    step, and another pack may change it on the way."""

    def __init__(self, patcher: Any) -> None:
        self.model, self.texts = patcher.model, list[_Text]()
        self.room = 0 if patcher.hook_patches else MOST_BYTES  # weight hooks change the layers between calls
        self.current: tuple[Tensor, _Text | None] | None = None  # this call's tensor, and what it was found to be

    def _found(self, tokens: Tensor) -> _Text | None:
        """This waits for the GPU, but only once the blocks before the first attention have been queued."""
        patches = getattr(self.model, "current_weight_patches_uuid", None)
        for text in self.texts:
            if (text.patches, text.tokens.dtype) == (patches, tokens.dtype) and torch.equal(text.tokens, tokens):
                return text
        if len(self.texts) == MOST_TEXTS or self.room < tokens.nbytes:
            return None
        self.room -= tokens.nbytes
        self.texts.append(_Text(tokens.clone(), patches, {}))
        return self.texts[-1]

    def _text(self, tokens: Tensor) -> _Text | None:
        if self.current is None or self.current[0] is not tokens:
            self.current = tokens, self._found(tokens)
        return self.current[1]

    def known(self, block: Block, tokens: Tensor) -> Tensor | None:
        return text.projections.get(block) if (text := self._text(tokens)) else None

    def of(self, block: Block, tokens: Tensor) -> Tensor:
        if (known := self.known(block, tokens)) is not None:
            return known
        text = self._text(tokens)
        layers = [own_children(own_children(block.module)["attn2"])[name] for name in _HALVES]
        both = torch.cat([layer(tokens) for layer in layers], dim=-1)
        if text and both.nbytes <= self.room and weights_of(layers, tokens.device):  # or more than weights is at work
            text.projections[block], self.room = both, self.room - both.nbytes
        return both

    def end_call(self) -> None:
        self.current = None

    def end_run(self) -> None:
        self.texts = []
