"""Dynamic VRAM's pager. Each model has a range of addresses, whose pages get memory when they are claimed.
Whenever anything else needs memory, the pager takes pages back: first from the model that was loaded longest
ago, and from the highest address down."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import comfy.model_management
import comfy_aimdo.torch
import torch
from comfy.cli_args import args
from torch import Tensor
from torch.nn import Module

Span = tuple[int, int]  # an address and a size


def paged_size(module: Module) -> int | None:
    """None if the pager does not hold this module's weight and bias."""
    allocation = vars(module).get("_v")
    return None if allocation is None else allocation[2]


def host_has_paged_in(modules: Iterable[Module]) -> bool:
    """Whether the host has written one of these modules' pages since `mark_as_overwritten`."""
    return any("_v_weight" in vars(module) for module in modules)


def mark_as_overwritten(modules: Iterable[Module]) -> None:
    for module in modules:
        vars(module)["_v_signature"] = None
        vars(module).pop("_v_weight", None)
        vars(module).pop("_v_bias", None)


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

    def unpin(self, span: Span) -> None:
        """Safe while kernels are queued on it: the pager waits for the GPU before it takes a page."""
        self.vbar.unpin(*span)

    def tensor(self, span: Span) -> Tensor:
        return comfy_aimdo.torch.aimdo_to_tensor((self.vbar, *span), self.device)

    def keep_up_to(self, address: int | None) -> None:
        """Gives back every page from that address up. None lifts the limit."""
        self.vbar.set_watermark(self.vbar.max_size if address is None else address - self.vbar.base_addr)

    def room(self) -> int:
        """The bytes that this model's weights and its activations could have, after what the user reserves."""
        memory, idle = comfy.model_management, {}
        for patcher in memory.loaded_models():
            if patcher is not None and patcher.is_dynamic() and patcher.load_device == self.device:
                vbar, in_use = patcher._vbar_get(), patcher.model.dynamic_pins[self.device]["active"]
                if vbar is not None and vbar is not self.vbar and not in_use:
                    idle[id(vbar)] = vbar.loaded_size()
        reserved = memory.extra_reserved_memory() + args.vram_headroom * 2**30
        return int(memory.get_free_memory(self.device) + self.vbar.loaded_size() + sum(idle.values()) - reserved)


def pager_of(patcher: Any) -> Pager | None:
    vbar = patcher._vbar_get() if patcher.is_dynamic() else None
    return None if vbar is None else Pager(vbar, patcher.load_device)
