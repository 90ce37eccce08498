"""Runs a feed-forward on part of the tokens at a time, where its hidden activations are what does not fit."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ...host.other_packs import is_known
from ...host.torch_modules import own_children, own_parameters

_NAME = re.compile(r"(^|_)(ffn?|mlp|feed_forward)($|_)")
MOST_CHUNKS = 64


class FeedForward(NamedTuple):
    parent: Module
    name: str
    width: int  # of its input
    hidden: int  # the width of all that is alive inside it at once: its widest result, once for each linear layer


def _treats_tokens_alike(module: Module) -> bool:
    """The host's linear layers and what has no weights. A convolution would mix tokens."""
    parts = list(module.modules())
    plain = all(hasattr(part, "in_features") or not own_parameters(part) for part in parts)
    return plain and all(is_known(type(part)) for part in parts if not hasattr(part, "in_features"))


def feed_forwards(block: Module) -> list[FeedForward]:
    found = []
    for name, child in block.named_children():
        layers: list[Any] = [part for part in child.modules() if hasattr(part, "in_features")]
        if _NAME.search(name) and len(layers) > 1 and _treats_tokens_alike(child):
            width = min(layer.in_features for layer in layers)
            widest = max(layer.out_features for layer in layers)
            found.append(FeedForward(block, name, width, widest * len(layers)))
    return found


def chunks_for(found: list[FeedForward], stream: Tensor, most_bytes: int) -> int:
    """A power of two, so that few sizes of memory compile anew."""
    need = max((stream.nbytes * ff.hidden // ff.width for ff in found), default=0)
    return min(MOST_CHUNKS, 1 << max(0, -(-need // max(1, most_bytes)) - 1).bit_length())


class _Chunked(Module):
    def __init__(self, whole: Module, chunks: int) -> None:
        super().__init__()
        self.whole, self.chunks = whole, chunks

    def __getitem__(self, index: Any) -> Any:
        return self.whole[index]  # type: ignore[index]

    def __getattr__(self, name: str) -> Any:
        """A block that reaches for the layers inside gets them, and runs them whole."""
        whole = own_children(self)["whole"]
        return whole if name == "whole" else getattr(whole, name)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not isinstance(x, Tensor) or x.ndim < 2:
            return self.whole(x, *args, **kwargs)
        tokens = x.flatten(1, -2) if x.ndim > 3 else x
        if tokens.shape[-2] < 16 * self.chunks:  # text, beside a video
            return self.whole(x)
        out = torch.cat([self.whole(part) for part in tokens.chunk(self.chunks, dim=-2)], dim=-2)
        return out.reshape(*x.shape[:-1], -1)


@contextmanager
def chunked(found: list[FeedForward], chunks: int) -> Iterator[None]:
    """For the length of one block's call."""
    wholes = [(ff, whole) for ff in found if chunks > 1 and (whole := own_children(ff.parent)[ff.name]) is not None]
    try:
        for ff, whole in wholes:
            own_children(ff.parent)[ff.name] = _Chunked(whole, chunks)
        yield
    finally:
        for ff, whole in wholes:
            own_children(ff.parent)[ff.name] = whole
