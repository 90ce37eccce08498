"""Runs code around each block's call, inside a sampler or not.

The host's block patches cannot do this: Z-Image and the UNets have none, and the others have one slot.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from enum import IntEnum
from functools import partial
from typing import Any

from torch.nn import Module

from ..host.module_hooks import Hook, hooked
from .discovery import Block

# Is given the block and the next thing to call, then the block's own arguments.
BlockHook = Callable[..., Any]


class Depth(IntEnum):
    """Outermost first. It is fixed, so the order of the nodes in a workflow does not matter."""

    LABEL = 0
    CACHE = 1
    SURVEY = 2
    REPEAT = 3
    ATTENTION = 4
    STREAMING = 5
    COMPILE = 6


def around_blocks(blocks: Iterable[Block], depth: Depth, hook: BlockHook) -> AbstractContextManager[None]:
    return hooked(((block.module, partial(hook, block)) for block in blocks), depth)


def around_network(network: Module, depth: Depth, hook: Hook) -> AbstractContextManager[None]:
    return hooked([(network, hook)], depth)
