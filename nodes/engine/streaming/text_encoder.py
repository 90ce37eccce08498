"""Places a text encoder's blocks. The host would fetch them a layer at a time, and here each is one copy.

An encoder that does not fit beside the prompt's other models is not kept on the card at all, but passes through the
slots. Each of its blocks runs once, so a place on the card would only push off a block that runs in every step."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import comfy.ops
import torch
from comfy.patcher_extension import CallbacksMP
from comfy.sd1_clip import SDClipModel
from torch import Tensor
from torch.nn import Parameter

from ...blocks.discovery import Block, find_blocks
from ...blocks.hooks import Depth, around_blocks, around_network
from ...host.dynamic_vram import pager_of
from ...host.malloc_graph import run_without_comfy_compiler
from ...host.module_hooks import hooked
from ...host.other_packs import is_patched
from ...host.transfers import Link
from ...host.wrappers import set_callback
from .placement import placement_of, unstage_on_detach
from .plan import GUESSED_ACTIVATIONS, SLOTS, make_plan, streaming_from
from .streamer import Streamer

KEY = "dyno.text_encoder"
LARGE_TABLE_BYTES = 256 << 20


class _Hooks(ExitStack):
    """A text encoder has no wrappers, so it is hooked from each load to the next."""

    def __init__(self, patcher: Any) -> None:
        super().__init__()
        self.loader = weakref.ref(patcher)


def _is_large_table(module: Any) -> bool:
    """Of embeddings, plain and unpatched, so that its rows are the same wherever they are looked up."""
    if type(module).forward is not comfy.ops.disable_weight_init.Embedding.forward or is_patched([module]):
        return False
    has_lora, weight = module.weight_function or getattr(module, "weight_lowvram_function", None), module.weight
    return not has_lora and type(weight) is Parameter and weight.itemsize > 1 and weight.nbytes >= LARGE_TABLE_BYTES


def _look_up(table: Any, _: Any, tokens: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    """The host would bring the whole table to the card for a few rows, and UMT5's is 2 GiB."""
    rows = table.weight[tokens.to(table.weight.device)].to(tokens.device)
    return rows.to(getattr(table, "weight_comfy_model_dtype", None) or rows.dtype).to(dtype=out_dtype)


def _encode(loader: weakref.ref[Any], proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if (patcher := loader()) is None or patcher.hook_patches or (pager := pager_of(patcher)) is None:
        return proceed(*args, **kwargs)
    placement, blocks = placement_of(patcher), find_blocks(patcher.model)
    if not placement.update(patcher, pager, blocks):
        return proceed(*args, **kwargs)
    streamer = Streamer(patcher, placement, pager, Link(patcher.load_device, timed=False), repeats=False)

    def placed(block: Block, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with streamer.on_the_card(block.name):
            return proceed(*args, **kwargs)

    tables: list[Any] = list(filter(_is_large_table, placement.outside.modules if placement.outside else ()))
    lookups = [(table, partial(_look_up, table)) for table in tables]
    outside = placement.outside_bytes - sum(table.weight.nbytes for table in tables)
    try:
        plan = make_plan(streamer.sizes, pager.room_beside_the_prompts_models() - outside - GUESSED_ACTIVATIONS)
        streamer.follow(streaming_from(0, streamer.sizes, SLOTS) if plan.slots else plan, SLOTS)
        with around_blocks(blocks, Depth.STREAMING, placed), hooked(lookups, Depth.STREAMING):
            return proceed(*args, **kwargs)
    finally:
        streamer.release()


def encoders_in(module: Any) -> list[Any]:
    if isinstance(module, SDClipModel):
        return [module]
    return [encoder for child in module.children() for encoder in encoders_in(child)]


def _on_load(patcher: Any, *_: Any) -> None:
    vars(patcher.model).pop("dyno_hooks", ExitStack()).close()
    if pager_of(patcher) is None:
        return
    hooks = vars(patcher.model)["dyno_hooks"] = _Hooks(patcher)
    for encoder in encoders_in(patcher.model):
        hooks.enter_context(around_network(encoder, Depth.STREAMING, partial(_encode, hooks.loader)))


def _on_detach(patcher: Any, unpatch_all: bool) -> None:
    hooks = vars(patcher.model).get("dyno_hooks")
    if hooks is not None and hooks.loader() in (None, patcher):  # every clone is detached as it dies
        vars(patcher.model).pop("dyno_hooks").close()
    unstage_on_detach(patcher, unpatch_all)


def add_encoder_streaming(patcher: Any) -> None:
    run_without_comfy_compiler(patcher.model)
    set_callback(patcher, CallbacksMP.ON_LOAD, KEY, _on_load)
    set_callback(patcher, CallbacksMP.ON_DETACH, KEY, _on_detach)
