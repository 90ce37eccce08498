"""A CLIP that shares the network of the one that came in. The hooks are in place only while it encodes."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import comfy.model_management
import torch

from ...blocks.arguments import tensors_in
from ...blocks.discovery import Block, find_blocks
from ...blocks.hooks import Depth, around_blocks, around_network
from ...engine.binding import ENCODER_DTYPE_OPTION
from ...engine.streaming import add_encoder_streaming
from ...engine.streaming.text_encoder import encoders_in
from ...host import cards, other_packs
from ...host.allocator import has_graphs
from ...host.module_hooks import hooked
from ...host.preparing import load_once
from ...host.progress_text import show_progress
from ...host.torch_modules import class_name
from . import half_products
from .padding import PADDED, padded_call
from .replay import Replays


class _Encoding:
    """One call of one of a CLIP's networks."""

    def __init__(self, replays: Replays, device: torch.device) -> None:
        self.replays, self.device = replays, device
        self.in_half, self.is_checked = True, False

    def _hooks(self, block: Block) -> list[Any]:
        layers = half_products.linear_layers(block.parts) if self.in_half else []
        found = [(layer, half) for layer in layers if (half := half_products.half_of(layer, self.device))]
        if found and not self.is_checked:
            self.is_checked, largest = True, max(found, key=lambda pair: pair[0].in_features * pair[0].out_features)
            if (verdict := half_products.check(*largest, self.device)).problem:
                logging.warning(text := f"Dyno's text encoder runs in float32, since in 16 bits {verdict.problem}.")
                show_progress(text)
            self.in_half = not verdict.refusal
        return [(layer, half_products.hook_for(layer, half)) for layer, half in found if self.in_half]

    def block(self, block: Block, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            with hooked(self._hooks(block), depth=0):
                return proceed(*args, **kwargs)

        comfy.model_management.throw_exception_if_processing_interrupted()  # a replay does not ask
        if other_packs.is_patched(block.parts):
            return proceed(*args, **kwargs)
        if not self.is_checked:  # before any recording
            self._hooks(block)
        return self.replays.result(block, call, (args, kwargs), "16 bits" if self.in_half else "float32")


def _encode(encoder: Any, replays: Replays, device: torch.device, proceed: Callable[..., Any], *args: Any) -> Any:
    encoding, network = _Encoding(replays, device), getattr(encoder.transformer, "model", None)
    # Not a vision tower's, which is no part of the text's way.
    blocks = [block for block in find_blocks(encoder) if "vis" not in block.stack]
    with ExitStack() as hooks:
        hooks.callback(replays.end_call)
        hooks.enter_context(around_blocks(blocks, Depth.COMPILE, encoding.block))
        if network is not None and class_name(network) == PADDED and has_graphs(device):
            hooks.enter_context(around_network(network, Depth.COMPILE, partial(padded_call, network)))
        encode = partial(replays.retried_without_graphs, partial(proceed, *args))
        result = encode()
        if encoding.in_half and not all(tensor.isfinite().all() for tensor in tensors_in(result)):
            encoding.in_half = False  # float16 has overflowed
            result = encode()
    return result


def _hooked_call(clip: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    device = clip.patcher.load_device
    if clip.is_encoding or not cards.sixteen_bit_products(device):  # another node may have moved it to the CPU
        return method(clip, *args, **kwargs)
    with ExitStack() as hooks:
        for encoder in encoders_in(clip.cond_stage_model):
            replays = encoder.dyno_graphs = getattr(encoder, "dyno_graphs", None) or Replays()
            replays.start_encoding(device)
            hooks.enter_context(around_network(encoder, Depth.COMPILE, partial(_encode, encoder, replays, device)))
        clip.is_encoding = True
        hooks.callback(setattr, clip, "is_encoding", False)
        return method(clip, *args, **kwargs)


@functools.cache
def _fast_class(stock: Any) -> type:
    class FastCLIP(stock):
        is_dynos, is_encoding = True, False

        def clone(self, *args: Any, **kwargs: Any) -> Any:
            return _as_fast(super().clone(*args, **kwargs))

        def load_model(self, *args: Any, **kwargs: Any) -> Any:
            return load_once(self.patcher, partial(super().load_model, *args, **kwargs))

        def encode_from_tokens(self, *args: Any, **kwargs: Any) -> Any:
            return _hooked_call(self, stock.encode_from_tokens, *args, **kwargs)

        def encode_from_tokens_scheduled(self, *args: Any, **kwargs: Any) -> Any:
            return _hooked_call(self, stock.encode_from_tokens_scheduled, *args, **kwargs)

    return FastCLIP


def _as_fast(clip: Any) -> Any:
    if not getattr(clip, "is_dynos", False):
        clip.__class__ = _fast_class(clip.__class__)
    return clip


def fast_encoder(clip: Any) -> Any:
    fast = _as_fast(clip.clone())
    if torch.bfloat16 in cards.sixteen_bit_products(fast.patcher.load_device):
        fast.patcher.model_options[ENCODER_DTYPE_OPTION] = torch.bfloat16
    add_encoder_streaming(fast.patcher)
    return fast
