"""Finds a network's repeated blocks, from its modules alone."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch.nn import Module, ModuleDict, ModuleList, Sequential

from ..host.torch_modules import modules_in, own_children
from ..host.wrappers import uncompiled
from .quirks import quirks_of


@dataclass(frozen=True, eq=False)
class Block:
    name: str  # such as layers.3
    stack: str  # the name of its list, such as layers
    index: int
    is_last: bool
    container: Module
    key: str

    @property
    def module(self) -> Module:
        """What is in its place now. Other packs swap blocks for the length of a model call."""
        module = own_children(self.container)[self.key]
        assert module is not None
        return module

    @cached_property
    def parts(self) -> list[Module]:
        return modules_in(self.module)

    @cached_property
    def size(self) -> int:
        """In weights."""
        return sum(map(torch.Tensor.numel, self.module.parameters()))


def _is_block(module: Module) -> bool:
    only_holds = isinstance(module, (ModuleList, ModuleDict, Sequential))
    return not only_holds and sum(hasattr(part, "in_features") for part in modules_in(module)) > 1


def find_blocks(network: Module, prefix: str = "") -> list[Block]:
    """The members of the outermost lists of modules that each hold several linear layers, and what a UNet has between
    those lists. Each of the latter is a stack by itself."""
    found: dict[Module, Block] = {}
    for name, child in uncompiled(network).named_children():
        members = dict(child.named_children()) if isinstance(child, (ModuleList, ModuleDict)) else {}
        stack = prefix + name
        if quirks_of(child).is_convolutional:
            blocks = [Block(stack, stack, 0, True, uncompiled(network), name)]
        elif any(map(_is_block, members.values())):
            keys = enumerate(members)
            blocks = [Block(f"{stack}.{key}", stack, i, i == len(members) - 1, child, key) for i, key in keys]
        else:
            blocks = find_blocks(child, f"{stack}.")
        for block in blocks:
            found.setdefault(block.module, block)
    return list(found.values())


def is_unet(blocks: list[Block]) -> bool:
    return any(quirks_of(block.module).is_convolutional for block in blocks)


def by_stack(blocks: list[Block]) -> dict[str, list[Block]]:
    stacks: dict[str, list[Block]] = {}
    for block in blocks:
        stacks.setdefault(block.stack, []).append(block)
    return stacks


def size_of_stack(blocks: list[Block]) -> int:
    return sum(block.size for block in blocks)


def main_stacks(blocks: list[Block]) -> list[list[Block]]:
    """Of transformer blocks, without those that refine one input. Before a network has run, only their names tell."""
    stacks = by_stack([block for block in blocks if not quirks_of(block.module).is_convolutional])
    return [its_blocks for stack, its_blocks in stacks.items() if "refiner" not in stack]
