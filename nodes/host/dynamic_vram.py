"""Dynamic VRAM's pager. Each model has a range of addresses, whose pages get memory when they are claimed.
Whenever anything else needs memory, the pager takes pages back: first from the model that was loaded longest
ago, and from the highest address down."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import comfy.model_management
import comfy_aimdo.torch
import torch
from comfy.cli_args import args
from torch import Tensor
from torch.nn import Module

from .allocator import graph_pool_bytes

Span = tuple[int, int]  # an address and a size
# What the host notes on a module to load and page it. None of it matters once the weights are in place.
BOOKKEEPING = frozenset((
    "_v", "_v_signature", "_v_weight", "_v_bias", "_pin_state", "_prefetch", "seed_key",
    "weight_lowvram_function", "bias_lowvram_function", "prev_comfy_cast_weights", "comfy_patched_weights",
))  # fmt: skip


def paged_size(module: Module) -> int | None:
    """None if the pager does not hold this module's weight and bias."""
    allocation = vars(module).get("_v")
    return None if allocation is None else allocation[2]


def span_of(module: Module) -> Span:
    return vars(module)["_v"][1:]


def unpaged(module: Module) -> dict[str, Any]:
    """Has the host take this module for one that the pager does not hold. Gives the attributes that undo it."""
    return {"_v": vars(module).pop("_v")} if "_v" in vars(module) else {}


def host_has_paged_in(modules: Iterable[Module]) -> bool:
    """Whether the host has written one of these modules' pages since `mark_as_overwritten`."""
    return any("_v_weight" in vars(module) for module in modules)


def mark_as_overwritten(modules: Iterable[Module]) -> None:
    for module in modules:
        vars(module)["_v_signature"] = None
        vars(module).pop("_v_weight", None)
        vars(module).pop("_v_bias", None)


def _ranges(device: torch.device) -> dict[Any, bool]:
    """Each loaded model's, the one loaded longest ago first, and whether that model is in use."""
    patchers = [patcher for patcher in reversed(comfy.model_management.loaded_models()) if patcher is not None]
    return {
        vbar: patcher.model.dynamic_pins[device]["active"]
        for patcher in patchers
        if patcher.is_dynamic() and patcher.load_device == device and (vbar := patcher._vbar_get()) is not None
    }


def is_in_this_prompt(patcher: Any) -> bool:
    return bool(patcher.model.dynamic_pins[patcher.load_device].get("current_prompt"))


@contextmanager
def keeping_every_page(device: torch.device) -> Iterator[None]:
    """To take a page the pager waits for the GPU, which would spoil a CUDA graph that is being recorded. What a
    recording allocates gets no memory until it is replayed."""
    ranges = _ranges(device)
    for vbar in ranges:
        vbar.set_watermark_limit(vbar.max_size)
    try:
        yield
    finally:
        for vbar in ranges:
            vbar.set_watermark_limit(0)


class Pager:
    """One model's range."""

    def __init__(self, vbar: Any, device: torch.device) -> None:
        self.vbar, self.device = vbar, device

    def lay_out(self, groups: list[list[Module]]) -> list[Span]:
        """Moves the modules' addresses so that each group is one span, and an earlier group is the last to lose its
        memory. The groups have to hold every paged module of the model."""
        spans, address = [], self.vbar.base_addr
        for modules in groups:
            start = address
            for module in modules:
                size = vars(module)["_v"][2]
                vars(module)["_v"], address = (self.vbar, address, size), address + size
            mark_as_overwritten(modules)
            spans.append((start, address - start))
        return spans

    def claim(self, span: Span) -> bytes | None:
        """Gives the span memory and pins it. None if there is no room. What it gives is the same as last time
        only if the span has kept its contents."""
        signature = self.vbar.fault(*span)
        return None if signature is None else bytes(signature)

    def allows(self, span: Span) -> bool:
        """Whether it can be claimed now."""
        if claimed := self.claim(span) is not None:
            self.unpin(span)
        return claimed

    def unpin(self, span: Span) -> None:
        """Safe while kernels are queued on it: the pager waits for the GPU before it takes a page."""
        self.vbar.unpin(*span)

    def tensor(self, span: Span) -> Tensor:
        return comfy_aimdo.torch.aimdo_to_tensor((self.vbar, *span), self.device)

    def keep_up_to(self, address: int | None) -> None:
        """Gives back every page from that address up. None lifts the limit."""
        self.vbar.set_watermark(self.vbar.max_size if address is None else address - self.vbar.base_addr)

    def allow_up_to(self, address: int) -> None:
        """Raises the limit that fell when its pages were taken for another model."""
        if self.vbar.loaded_size() < address - self.vbar.base_addr:
            self.keep_up_to(address)

    def _idle(self) -> list[Any]:
        return [vbar for vbar, in_use in _ranges(self.device).items() if vbar is not self.vbar and not in_use]

    def room(self) -> int:
        """The bytes that this model's weights and its activations could have, after what the user reserves."""
        paged = sum(vbar.loaded_size() for vbar in (self.vbar, *self._idle()))
        free = comfy.model_management.get_free_memory(self.device) + graph_pool_bytes(self.device)
        return free + paged - _reserved()

    def room_beside_the_prompts_models(self) -> int:
        """As `room`, but the other models that this prompt uses keep their pages."""
        loaded = [patcher for patcher in comfy.model_management.loaded_models() if patcher and patcher.is_dynamic()]
        wanted = [p._vbar_get() for p in loaded if is_in_this_prompt(p)]
        return self.room() - sum(vbar.loaded_size() for vbar in self._idle() if vbar in wanted)

    def clear(self, size: int) -> None:
        """As `clear_room`, beside what the user reserves."""
        _take_pages(self._idle(), self.device, size + _reserved())


def _take_pages(vbars: list[Any], device: torch.device, size: int) -> None:
    for vbar in vbars:
        if (short := size - comfy.model_management.get_free_memory(device)) > 0:
            vbar.free_memory(short)


def clear_room(device: torch.device, size: int) -> None:
    """Takes pages from idle models until that much is free. For memory that the pager does not see coming."""
    _take_pages([vbar for vbar, in_use in _ranges(device).items() if not in_use], device, size)


def _reserved() -> int:
    return int(comfy.model_management.extra_reserved_memory() + args.vram_headroom * 2**30)


def pager_of(patcher: Any) -> Pager | None:
    vbar = patcher._vbar_get() if patcher.is_dynamic() else None
    return None if vbar is None else Pager(vbar, patcher.load_device)
