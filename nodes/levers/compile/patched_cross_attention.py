"""Runs a UNet's transformer block as two replayed halves, with other packs' patches on cross-attention between them.

Through the block's own `forward`, the layers around a patch would cost more Python than the patch does. One CUDA graph
cannot hold both halves: under ComfyUI's default allocator, no tensor may outlive the recording that made it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...blocks.arguments import OPTIONS, described
from ...blocks.discovery import Block
from ...blocks.quirks import replacement_in
from ...host import other_packs
from .pieces import Piece
from .repeats import Repeat, Repeats
from .text_projections import TextProjections, attends_to_text

_INPUTS, _OUTPUT = "attn2_patch", "attn2_output_patch"

Options = dict[str, Any]
Lending = Callable[[], AbstractContextManager[None]]  # gives the block's layers their weights


def can_be_halved(block: Any, options: Options) -> bool:
    """Whether it is the usual block, and every patch inside it is on its cross-attention."""
    is_usual = attends_to_text(block) and not block.ff_in and block.is_res
    replaced = [name for name in options.get("patches_replace", {}) if replacement_in(options, name) is not None]
    return is_usual and {*other_packs.patches_around_layers(options), *replaced} <= {_INPUTS, "attn2", _OUTPUT}


def is_only_replaced(options: Options) -> bool:
    """As by IPAdapter. No patch then sees what cross-attention's linear layers take or give the block."""
    return not other_packs.patches_around_layers(options) and replacement_in(options, "attn2") is not None


def _shown_to_patches(block: Any, options: Options) -> Options:
    shown = {key: value for key, value in options.items() if key not in other_packs.PATCHES}
    return shown | {"n_heads": block.n_heads, "dim_head": block.d_head, "attn_precision": block.attn_precision}


class HalvedCall:
    """One call of a block, and its repeats in later steps."""

    def __init__(
        self, block: Block, pieces: list[Piece], call: Callable[..., Tensor], repeats: Repeats, texts: TextProjections
    ) -> None:
        """The `pieces` are its halves, and then its cross-attention unless that `is_only_replaced`."""
        self.block, self.call, self.repeats, self.texts = block, call, repeats, texts
        self.before, self.after, *self.between = pieces
        self.replays: dict[Hashable, Repeat] = {}

    def _piece(self, piece: Piece, lending: Lending, tensors: tuple[Any, ...], options: Options | None) -> Tensor:
        found: list[Tensor] = []
        key = piece, described(tensors, found)  # a patch may give other sizes from step to step
        if (again := self.replays.get(key)) and (result := again(found, options or {})) is not None:
            return result
        self.repeats.offered = None
        with lending():
            result = self.call(piece, piece.module, *tensors, **({} if options is None else {OPTIONS: options}))
        if again := self.repeats.offer_for(piece):
            self.replays[key] = again
        return result

    def _attended(self, x: Tensor, text: Tensor, options: Options, lending: Lending) -> Tensor:
        block: Any = self.block.module
        replacement, shown = replacement_in(options, "attn2"), _shown_to_patches(block, options)
        if not self.between:
            copies = torch.stack(self.texts.of(self.block, text).chunk(2, dim=-1))  # which the patch may change
            return replacement(x, *copies.unbind(), shown)
        patches, keys, values = options.get("patches", {}), text, text
        for patch in patches.get(_INPUTS, ()):
            x, keys, values = patch(x, keys, values, shown)
        if replacement is None:  # one tensor in two places would be traced apart from the two buffers of its graph
            x = self._piece(self.between[0], lending, (x, keys, None if values is keys else values), options)
        else:
            with lending():
                layers, values = block.attn2, keys if values is None else values
                x = layers.to_out(replacement(layers.to_q(x), layers.to_k(keys), layers.to_v(values), shown))
        for patch in patches.get(_OUTPUT, ()):
            x = patch(x, shown)
        return x

    def _rest(self, first_half: Tensor, text: Tensor, options: Options, lending: Lending) -> Tensor:
        stream, x = first_half.unbind()
        return self._piece(self.after, lending, (stream, self._attended(x, text, options, lending).contiguous()), None)

    def _repeated(self, first: Repeat, tensors: list[Tensor], options: Options) -> Tensor | None:
        """It declines only before a patch has run, since none may run twice."""
        x, text = tensors
        if (not self.between and self.texts.known(self.block, text) is None) or (half := first([x], options)) is None:
            return None
        return self._rest(half, text, options, partial(self.repeats.lending, self.block))

    def __call__(self, x: Tensor, text: Tensor, options: Options) -> Tensor:
        half = self._piece(self.before, nullcontext, (x,), options)
        first = self.repeats.offer_for(self.before)
        result = self._rest(half, text, options, nullcontext)
        if first:
            self.repeats.offer(self.block, partial(self._repeated, first))
        return result
