"""Runs the first block. If what it adds has barely changed since the last computed step, the other blocks
are taken to add what they added then.

A GPU idles from its verdict until Python has queued the rest of the call. So where a skip is all but certain,
the call goes on as one, and the verdict is read at its end. After a wrong guess the call is made again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ...blocks.arguments import tensors_in
from ...blocks.families import Family, Stack, stacks_of
from ...blocks.hooks import Depth, around_blocks
from .run import Call, read_later, relative_change

Streams = list[Tensor]
# A wrong guess costs what some ten right ones gain, so the expected distance is raised by this factor. On the
# demo model three skips in four are then guessed, and one guess in seventy is wrong.
CAUTION = 1.1


@dataclass
class _Track:
    head_residual: Tensor | None = None
    # For each stack, from the start of what is skipped to its end. ControlNets' additions are in it too.
    residuals: dict[str, Streams] = field(default_factory=dict)
    sigma: float = 0.0  # of the last computed call
    pace: float | None = None  # the last distance, over the way in sigma that it took

    def expected_distance(self, sigma: float) -> float | None:
        return None if self.pace is None else self.pace * abs(sigma - self.sigma)

    def learn(self, sigma: float, distance: float | None) -> None:
        self.pace = None if distance is None or sigma == self.sigma else distance / abs(sigma - self.sigma)


def _gains_by_guessing(device: torch.device) -> bool:
    """A kernel capture is to show each block once."""
    return device.type == "cuda" and not torch.autograd._profiler_enabled()


def first_block(family: Family, call: Call, may_guess: bool = True) -> Tensor:
    lists = stacks_of(call.executor.class_obj.diffusion_model, family)
    may_guess = may_guess and _gains_by_guessing(call.args[0].device) and call.can_be_repeated
    this_call = _Pass(family, {name: len(blocks) for name, blocks in lists.items()}, call, may_guess)
    with around_blocks(lists, Depth.CACHE, this_call.block):
        output = call.compute()
    if this_call.unread is None or this_call.decide(this_call.unread()):
        return output
    del this_call, output
    return first_block(family, call, may_guess=False)


class _Pass:
    """One model call. Blocks change their inputs in place, hence the copies."""

    def __init__(self, family: Family, lengths: dict[str, int], call: Call, may_guess: bool) -> None:
        self.family, self.lengths, self.call, self.may_guess = family, lengths, call, may_guess
        self.unread: Callable[[], float] | None = None  # the distance, where a skip was guessed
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

    def _distance(self, residual: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        previous, parts = self.track.head_residual, self.family.parts
        if previous is None or previous.shape != residual.shape or self.track.residuals.keys() != self.lengths.keys():
            return None
        spans = parts((args, kwargs)) if parts else [slice(None)]
        return reduce(torch.maximum, (relative_change(residual[span], previous[span]) for span in spans))

    def decide(self, distance: float | None) -> bool:
        self.track.learn(self.call.sigma, distance)
        return self.call.decide(distance)

    def _expects_a_skip(self) -> bool:
        expected = self.track.expected_distance(self.call.sigma)
        return self.may_guess and expected is not None and self.call.would_skip(CAUTION * expected)

    def _first(self, stack: Stack, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Streams:
        before = stack.inputs(args, kwargs)[stack.image].clone()
        streams = tensors_in(call(*args, **kwargs))
        residual = streams[stack.image] - before
        distance = self._distance(residual, args, kwargs)
        read = None if distance is None else read_later(distance)
        self.starts[stack.name] = [stream.clone() for stream in streams]
        self.unread = read if read and self._expects_a_skip() else None
        self.skipping = self.unread is not None or self.decide(read() if read else None)
        if not self.skipping:
            self.track.head_residual, self.track.residuals, self.track.sigma = residual, {}, self.call.sigma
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
