"""Runs the first block. If what it adds has barely changed since the last computed step, the other blocks
are taken to add what they added then."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..blocks import Depth, around_blocks
from .arguments import tensors_in
from .cache import Call, relative_change
from .families import Family, Stack, stacks_of

Streams = list[Tensor]


@dataclass
class _Track:
    head_residual: Tensor | None = None
    # For each stack, from the start of what is skipped to its end. ControlNets' additions are in it too.
    residuals: dict[str, Streams] = field(default_factory=dict)


def first_block(family: Family, call: Call) -> Tensor:
    lists = stacks_of(call.executor.class_obj.diffusion_model, family)
    this_call = _Pass(family, {name: len(blocks) for name, blocks in lists.items()}, call)
    with around_blocks(lists, Depth.CACHE, this_call.block):
        return call.compute()


class _Pass:
    """One model call. Blocks change their inputs in place, hence the copies."""

    def __init__(self, family: Family, lengths: dict[str, int], call: Call) -> None:
        self.family, self.lengths, self.call = family, lengths, call
        self.stacks = {stack.name: stack for stack in family.stacks}
        self.head = f"{next(iter(lengths))}.0"
        self.starts: dict[str, Streams] = {}
        self.skipping = False
        # Once the GPU has given its verdict it waits for Python, so blocks that only pass their input on are listed.
        self.inner = {
            f"{name}.{i}": self.stacks[name] for name, length in lengths.items() for i in range(1, length - 1)
        }

    @property
    def track(self) -> _Track:
        return self.call.track(_Track)

    def _distance(self, residual: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> float | None:
        previous, parts = self.track.head_residual, self.family.parts
        if previous is None or previous.shape != residual.shape or self.track.residuals.keys() != self.lengths.keys():
            return None
        spans = parts((args, kwargs)) if parts else [slice(None)]
        return float(reduce(torch.maximum, (relative_change(residual[span], previous[span]) for span in spans)))

    def _first(self, stack: Stack, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Streams:
        before = stack.inputs(args, kwargs)[stack.image].clone()
        streams = tensors_in(call(*args, **kwargs))
        residual = streams[stack.image] - before
        self.starts[stack.name] = [stream.clone() for stream in streams]
        self.skipping = self.call.decide(self._distance(residual, args, kwargs))
        if not self.skipping:
            self.track.head_residual, self.track.residuals = residual, {}
        return streams

    def block(self, name: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.skipping and (stack := self.inner.get(name)):
            return stack.result(stack.inputs(args, kwargs))
        stack_name, _, index = name.rpartition(".")
        stack, is_head = self.stacks[stack_name], name == self.head
        streams = self._first(stack, call, args, kwargs) if is_head else stack.inputs(args, kwargs)
        if stack_name not in self.starts:
            self.starts[stack_name] = [stream.clone() for stream in streams]
        if not is_head and not self.skipping:
            streams = tensors_in(call(*args, **kwargs))
        if int(index) == self.lengths[stack_name] - 1:
            starts = self.starts[stack_name]
            if self.skipping:
                streams = [
                    start + residual for start, residual in zip(starts, self.track.residuals[stack_name], strict=True)
                ]
            else:
                self.track.residuals[stack_name] = [end - start for end, start in zip(streams, starts, strict=True)]
        return stack.result(streams)
