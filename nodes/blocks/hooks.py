"""Finds a network's repeated blocks, and runs code around them for the length of one model call.

The host's block patches cannot do this: Z-Image and the UNets have none, and the others have one slot.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import torch
from torch.nn import Module, ModuleList

from ..host.wrappers import uncompiled

# Is given the block's name and the next thing to call, then the block's own arguments.
Around = Callable[..., Any]


class Depth(IntEnum):
    """Outermost first. It is fixed, so the order of the nodes in a workflow does not matter."""

    LABEL = 0
    CACHE = 1
    COMPILE = 2


class _StandIn:
    """Answers for its block in everything but being called, so parameter names never change."""

    def __init__(self, name: str, block: Any) -> None:
        self.__dict__.update(_name=name, _block=block, _layers=[])

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._block, attribute)

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._block
        for _, around in sorted(self._layers, key=lambda layer: -layer[0]):
            call = functools.partial(around, self._name, call)
        return call(*args, **kwargs)


def repeated_blocks(network: Module, prefix: str = "") -> dict[str, ModuleList]:
    """The outermost lists of like blocks that hold linear layers."""

    def is_block(module: Module) -> bool:
        return (
            not isinstance(module, torch.nn.Sequential) and sum(hasattr(p, "in_features") for p in module.modules()) > 1
        )

    found = {}
    for name, child in uncompiled(network)._modules.items():
        if isinstance(child, ModuleList) and len(child) > 0 and is_block(child[0]):
            found[prefix + name] = child
        elif isinstance(child, Module):
            found |= repeated_blocks(child, f"{prefix}{name}.")
    return found


@contextmanager
def around_blocks(lists: dict[str, ModuleList], depth: Depth, around: Around) -> Iterator[None]:
    slots = [(blocks._modules, key, name) for name, blocks in lists.items() for key in blocks._modules]
    layer = (depth, around)
    for modules, key, name in slots:
        entry: Any = modules[key]
        entry = modules[key] = entry if isinstance(entry, _StandIn) else _StandIn(f"{name}.{key}", entry)  # type: ignore[assignment]
        entry._layers.append(layer)
    try:
        yield
    finally:
        for modules, key, _ in slots:
            entry = modules[key]
            entry._layers.remove(layer)
            if not entry._layers:
                modules[key] = entry._block
