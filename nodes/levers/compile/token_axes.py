"""The axes of a call's tensors that a new prompt would change. They alone are compiled as dynamic, since Inductor
writes quicker code for widths that it knows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from torch import Tensor

from ...blocks.arguments import Arguments
from ...host.torch_internals import maybe_mark_dynamic

Axes = list[list[int]]  # for each of `call_tensors`


class Lengths(NamedTuple):
    """A model call's tokens. 0 where they are not known."""

    picture: int = 0  # which stays static until it changes. Not a video's: its kernels are too long to gain by that
    text: int = 0


def _is_sequence(value: Any) -> bool:
    return type(value) in (tuple, list)


def call_tensors(values: Sequence[Any]) -> list[Tensor]:
    """Without those in the options, which are other packs' own."""
    found = (call_tensors(value) if _is_sequence(value) else [value] for value in values)
    return [value for inner in found for value in inner if isinstance(value, Tensor)]


def token_axes(tensors: list[Tensor], known: Lengths) -> Axes:
    """Streams are [batch, tokens, width]. Positions and masks are as long as one of them, or as several together.
    An axis that has such a length by chance is dynamic for nothing, which changes no result."""
    streams = [tensor.shape[1] for tensor in tensors if tensor.ndim == 3]
    sums = {sum(some) for count in (1, 2, 3) for some in combinations(streams, count)}
    lengths = (sums - {known.picture} | {known.text}) - {0, 1}
    sizes = (tensor.shape[:2] if tensor.ndim == 3 else tensor.shape for tensor in tensors)
    return [[axis for axis, size in enumerate(shape) if size in lengths] for shape in sizes]


def _marked(value: Any, axes: Iterator[list[int]], aliases: dict[int, Tensor]) -> Any:
    # Not a closure: one that calls itself is a cycle, and would keep each block's input until Python collects it.
    if _is_sequence(value):
        return type(value)(_marked(member, axes, aliases) for member in value)
    if not isinstance(value, Tensor):
        return value
    alias = aliases.setdefault(id(value), value.detach())
    for axis in next(axes):
        maybe_mark_dynamic(alias, axis)
    return alias


def marked(arguments: Arguments, axes: Axes) -> Arguments:
    """Dynamo guards on a tensor's marks, so they go on aliases, which no other call sees."""
    args, kwargs = arguments
    args, values = _marked((args, list(kwargs.values())), iter(axes), {})
    return args, dict(zip(kwargs, values, strict=True))
