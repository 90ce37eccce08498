"""Replays a block as it was replayed before in this run, without asking all the questions again.

Those questions walk the block's modules, and take Python longer than a quick GPU takes to run a small block. Here they
are only looked over, in flat lists, and nothing is lent to them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain, repeat
from typing import Any, NamedTuple

import comfy.model_management
from torch import Tensor
from torch.nn import Module, Parameter

from ...blocks.arguments import PLAIN, described, options_in, with_options
from ...blocks.discovery import Block
from ...engine.streaming import Run as Placing
from ...host import other_packs
from ...host.torch_modules import FORWARD_HOOKS, own_buffers, own_parameters
from ...host.wrappers import OVERRIDE

# Is given the tensors among the block's arguments, and its options. Gives the block's result, or None if it cannot be
# replayed now.
Repeat = Callable[[list[Tensor], dict[str, Any]], Any]

_FUNCTIONS = ("weight_function", "bias_function", *FORWARD_HOOKS)


def constants(options: dict[str, Any]) -> Hashable:
    """The options that compiled code could have been specialised on."""
    plain = [(key, value) for key, value in options.items() if isinstance(value, PLAIN) and type(value) is not slice]
    return options.get(OVERRIDE), *plain


def _patches(options: dict[str, Any]) -> Hashable:
    replaced = [(name, *places) for name, places in options.get("patches_replace", {}).items()]
    return other_packs.patch_names(options), *replaced


class _Witness:
    """Shows a new hook, attribute or weight in any of the modules, and a weight that has moved."""

    def __init__(self, modules: list[Module]) -> None:
        self.spaces = list(map(vars, modules))
        self.tables = [table for module in modules for table in (own_parameters(module), own_buffers(module)) if table]
        self.kept = list(chain.from_iterable(map(dict.values, self.tables)))  # so that no other can take their ids
        self.plain = [tensor for tensor in self.kept if type(tensor) in (Tensor, Parameter)]
        self.seen = self._now()

    def _now(self) -> list[int]:
        tensors = chain.from_iterable(map(dict.values, self.tables))
        in_use = (sum(map(bool, map(dict.get, self.spaces, repeat(name)))) for name in _FUNCTIONS)
        return [*map(len, self.spaces), *in_use, *map(id, tensors), *map(Tensor.data_ptr, self.plain)]

    def still_holds(self) -> bool:
        return self._now() == self.seen


class _Known(NamedTuple):
    again: Repeat
    witness: _Witness  # of the block as it was then


class Repeats:
    """Of one network, for one run."""

    def __init__(self, patcher: Any, blocks: list[Block]) -> None:
        self.patcher, self.blocks = patcher, set(blocks)
        self.known: dict[Hashable, _Known] = {}
        self.offered: tuple[Block, Repeat] | None = None
        self.placing: Placing | None = None
        self.is_allowed: bool | None = None  # in this call. None until its first block, which follows every wrapper
        self._loaded = object()

    def start_call(self, placing: Placing | None) -> None:
        self.placing, self.is_allowed = placing, None

    def end_run(self) -> None:
        self.known, self.offered, self.placing = {}, None, None

    def _follow_loras(self) -> bool:
        """False where weight hooks change them from call to call."""
        engine = getattr(self.patcher.model, "dyno_engine", None)
        loaded = getattr(self.patcher.model, "current_weight_patches_uuid", None), engine and engine.bound
        if loaded != self._loaded:
            self.known, self._loaded = {}, loaded
        return not self.patcher.hook_patches

    def offer(self, block: Block, again: Repeat) -> None:
        """By whoever has just replayed the block."""
        self.offered = block, again

    def offer_for(self, block: Block) -> Repeat | None:
        return self.offered[1] if self.offered and self.offered[0] is block else None

    def lending(self, block: Block) -> AbstractContextManager[None]:
        """Within the block's repeat, around a part of it that has to be called after all."""
        return self.placing.streamer.lent(block.name) if self.placing else nullcontext()

    def hook(self, block: Block, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        comfy.model_management.throw_exception_if_processing_interrupted()  # a replay does not ask
        if self.is_allowed is None:
            self.is_allowed = self._follow_loras()
        module, tensors, placing = block.module, list[Tensor](), self.placing
        options, addresses = options_in(module, (args, kwargs)), placing and placing.addresses
        form = described(with_options(module, (args, kwargs), {}), tensors) if self.is_allowed else None
        if form is None or other_packs.attention_override(options):
            return proceed(*args, **kwargs)
        key = block, module, form, constants(options), _patches(options), addresses
        # Just before its own replay: the GPU is then busy with the last block, and a skipped block costs nothing.
        if (known := self.known.get(key)) and known.witness.still_holds():
            if placing is None or block not in self.blocks:  # a piece of a block has its weights in place already
                result = known.again(tensors, options)
            else:
                with placing.only_on_the_card(block):
                    result = known.again(tensors, options) if placing.addresses is addresses else None
            if result is not None:
                return result
        self.offered = None
        result = proceed(*args, **kwargs)
        if again := self.offer_for(block):
            self.known[key] = _Known(again, _Witness(block.parts))
        return result
