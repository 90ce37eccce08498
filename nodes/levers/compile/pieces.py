"""What can still be compiled and replayed of a block in which another pack's code runs."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleDict

from ...blocks.discovery import Block
from ...blocks.quirks import quirks_of
from ...host.torch_modules import modules_in, own_children


class Piece(Block):
    """It has one result, of which the other pack's code is given a copy."""


def children_of(block: Block, *names: str) -> list[Piece]:
    """Those that are named, or all between which the block's own `forward` may call a patch."""
    return [
        Piece(f"{block.name}.{name}", f"{block.stack}.{name}", block.index, False, block.module, name)
        for name in names or quirks_of(block.module).pieces
        if own_children(block.module).get(name) is not None
    ]


class _Half(Module):
    """Of a UNet's transformer block. It finds its layers in the block, where they may be swapped for a call."""

    def __init__(self, block: Module, projects: bool) -> None:
        super().__init__()
        self.block: Any = block
        self.projects = projects  # whether it takes in cross-attention's linear layer on its own side

    def layers(self) -> list[Module]:
        raise NotImplementedError


class _Before(_Half):
    def layers(self) -> list[Module]:
        return [self.block.norm1, self.block.attn1, self.block.norm2, self.block.attn2.to_q]

    def forward(self, x: Tensor, transformer_options: dict[str, Any]) -> Tensor:
        """The stream and cross-attention's input, one above the other."""
        block = self.block
        x = block.attn1(block.norm1(x), transformer_options=transformer_options) + x
        normed = block.norm2(x)
        return torch.stack((x, block.attn2.to_q(normed) if self.projects else normed))


class _After(_Half):
    def layers(self) -> list[Module]:
        return [self.block.attn2.to_out, self.block.norm3, self.block.ff]

    def forward(self, x: Tensor, attended: Tensor) -> Tensor:
        block = self.block
        x = (block.attn2.to_out(attended) if self.projects else attended) + x
        return x + block.ff(block.norm3(x))


class _HalfPiece(Piece):
    @cached_property
    def parts(self) -> list[Module]:
        half: Any = self.module
        return [half, *(part for layer in half.layers() for part in modules_in(layer))]


def halves_of(block: Block, projects: bool) -> list[Piece]:
    """All that it does before its cross-attention, and all after."""
    middle = "attention" if projects else "attn2"
    halves = {f"before_{middle}": _Before(block.module, projects), f"after_{middle}": _After(block.module, projects)}
    holder = ModuleDict(halves)
    return [
        _HalfPiece(f"{block.name}.{name}", f"{block.stack}.{name}", block.index, False, holder, name) for name in halves
    ]
