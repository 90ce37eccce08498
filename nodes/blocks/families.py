"""Whether Dyno Tune may try `first_block`."""

from torch.nn import Module

from .discovery import by_stack, find_blocks, size_of_stack
from .streams import is_skippable


def family_of(network: Module) -> bool:
    stacks = by_stack(find_blocks(network))
    return bool(stacks) and is_skippable(max(stacks.values(), key=size_of_stack))
