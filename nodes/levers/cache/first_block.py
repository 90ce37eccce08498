"""Runs the first block. If what it adds has barely changed since the last computed step, the other blocks
are taken to add what they added then. A UNet has a way of its own."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ....profiling.finding import Finding
from ....profiling.private_names import is_compiled
from ...blocks.arguments import Arguments, by_name
from ...blocks.discovery import Block, by_stack, find_blocks, size_of_stack
from ...blocks.hooks import Depth, around_blocks
from ...blocks.quirks import quirks_of
from ...blocks.streams import Address, Layout, addressed, is_skippable, known_layout, surveying
from ...host.journal import journal_of
from ...host.torch_internals import tree_leaves
from ...host.wrappers import uncompiled
from .deep_features import deep_layers, reusing_deep_features
from .run import Call, read_later, relative_change

REMEDY = "Set method to forecast, which works with any model."

Values = list[Tensor | None]  # one for each stream. A last block may drop one


def obstacle(network: Module) -> str | None:
    """Why this network's blocks cannot be skipped, as far as can be told before it has run."""
    if deep_layers(uncompiled(network)):
        return None
    stacks = by_stack(find_blocks(network))
    if not stacks:
        return "it has no repeated blocks"
    if not is_skippable(max(stacks.values(), key=size_of_stack)):
        return "its blocks do not follow one another on one stream of tokens"
    return None


@dataclass
class _Track:
    head_residuals: list[Tensor] = field(default_factory=list)  # of the streams that are judged
    # For each stack, from the start of what is skipped to its end. Hints that were added on the way are in it too.
    residuals: dict[str, Values] = field(default_factory=dict)


def _copies(result: Any) -> Values:
    """Blocks, and networks between blocks, change their streams in place."""
    return [value.clone() if isinstance(value, Tensor) else None for value in tree_leaves(result)]


def _difference(end: Tensor | None, start: Tensor | None) -> Tensor | None:
    return end - start if end is not None and start is not None and end.is_floating_point() else None


class _Pass:
    """One model call. Until a survey has found the trunk, it keeps the ends of every stack."""

    def __init__(self, layout: Layout | None, call: Call) -> None:
        self.layout, self.call = layout, call
        self.entered: dict[str, dict[Address, Tensor]] = {}  # what each stack's first block was given
        self.after_first: dict[str, Values] = {}
        self.after_last: dict[str, Values] = {}
        self.skipping = self.repeated = False

    @property
    def track(self) -> _Track:
        return self.call.track(_Track)

    def _head_residuals(self, layout: Layout) -> list[Tensor]:
        head = layout.trunk[0]
        streams, results = layout.streams[head], self.after_first[head]
        found = (_difference(results[i], self.entered[head][streams.addresses[i]]) for i in streams.generated)
        return [residual for residual in found if residual is not None and residual.numel()]

    def _start(self, layout: Layout, stack: str) -> Values:
        if stack == layout.trunk[0]:
            return self.after_first[stack]
        return [self.entered[stack][address] for address in layout.streams[stack].addresses]

    def _decide(self, layout: Layout, block: Block, arguments: Arguments) -> bool:
        now, before = self._head_residuals(layout), self.track.head_residuals
        if not now or [t.shape for t in now] != [t.shape for t in before]:
            return self.call.decide(None)
        of = quirks_of(block.module).spans
        spans = of(by_name(block.module, arguments)) if of else [slice(None)]
        changes = (
            relative_change(new[span], old[span]) for new, old in zip(now, before, strict=True) for span in spans
        )
        return self.call.decide(read_later(reduce(torch.maximum, changes))())

    def _enter(self, block: Block, arguments: Arguments) -> None:
        given = addressed(block.module, arguments)
        wanted = self.layout.streams[block.stack].addresses if self.layout else given
        self.entered[block.stack] = {address: given[address].clone() for address in wanted}

    def _skip(self, layout: Layout, block: Block, arguments: Arguments) -> Any:
        streams = layout.streams[block.stack]
        given = streams.taken(block.module, arguments)
        if not block.is_last:
            return streams.returned(given)
        pairs = zip(self._start(layout, block.stack), self.track.residuals[block.stack], strict=True)
        ends = [start if start is None or residual is None else start + residual for start, residual in pairs]
        places = zip(given, ends, streams.in_place, strict=True)
        return streams.returned(
            [own.copy_(end) if in_place and end is not None else end for own, end, in_place in places]
        )

    def block(self, block: Block, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        layout, arguments = self.layout, (args, kwargs)
        is_head = block.index == 0 and (layout is None or block.stack == layout.trunk[0])
        if layout and is_head and block.stack in self.entered:  # another pack calls the network more than once
            self.skipping, self.repeated = False, True
        if self.repeated:
            return proceed(*args, **kwargs)
        if block.stack not in self.entered and (is_head or (layout and block.stack != layout.trunk[0])):
            self._enter(block, arguments)
        if layout and self.skipping:
            return self._skip(layout, block, arguments)
        result = proceed(*args, **kwargs)
        if is_head:
            self.after_first[block.stack] = _copies(result)
            self.skipping = layout is not None and self._decide(layout, block, arguments)
        if block.is_last:
            self.after_last[block.stack] = _copies(result)
        return result

    def remember(self, layout: Layout | None) -> None:
        """Nothing, unless the trunk ran once from end to end. Another pack may have left blocks out."""
        track = self.track
        track.head_residuals, track.residuals = [], {}
        if self.repeated or not layout or not layout.trunk or layout.trunk[0] not in self.after_first:
            return
        if all(stack in self.entered and stack in self.after_last for stack in layout.trunk):
            track.head_residuals = self._head_residuals(layout)
            for stack in layout.trunk:
                track.residuals[stack] = list(map(_difference, self.after_last.pop(stack), self._start(layout, stack)))


class FirstBlock:
    """For one sampling run."""

    def __init__(self, model: Any) -> None:
        self.model, self.network = model, uncompiled(model.diffusion_model)
        self.blocks = [] if deep_layers(self.network) else find_blocks(self.network)
        self.layout = self._usable_layout()
        self.said: set[str] = set()

    def _usable_layout(self) -> Layout | None:
        layout = known_layout(self.network, self.blocks)
        return layout if layout and layout.trunk else None

    def _say(self, finding: Finding) -> None:
        if finding.id not in self.said:
            self.said.add(finding.id)
            logging.warning("Dyno Cache: %s. %s %s", finding.title, finding.evidence, finding.remedy)
            journal_of(self.model).findings.append(finding)

    def _reusing_residuals(self, call: Call) -> tuple[Tensor, bool]:
        this_call, layout = _Pass(self.layout, call), self.layout
        blocks = [block for block in self.blocks if layout is None or block.stack in layout.trunk]
        with ExitStack() as hooks:
            if layout is None:
                hooks.enter_context(surveying(self.network, self.blocks))
            hooks.enter_context(around_blocks(blocks, Depth.CACHE, this_call.block))
            output = call.compute()
        self.layout = layout or self._usable_layout()
        if not this_call.skipping and this_call.entered:
            this_call.remember(self.layout)
        return output, self.layout is None and bool(this_call.entered)

    def __call__(self, call: Call) -> Tensor:
        if call.executor.class_obj is not self.model:  # a copy on another GPU
            return call.compute()
        with ExitStack() as stance:
            if self.model.diffusion_model is not self.network and is_compiled(self.model.diffusion_model):
                stance.enter_context(torch.compiler.set_stance("force_eager"))
                evidence = "first_block decides between blocks, which one graph of the whole model does not allow."
                title, remedy = "The stock compile node was left out", "Use Dyno Compile in its place."
                self._say(Finding("stock_compile_unused", title, evidence, remedy))
            layers = deep_layers(self.network)  # as they are now: other packs add theirs in mid-run
            output, is_unusable = reusing_deep_features(layers, call) if layers else self._reusing_residuals(call)
        if is_unusable:
            evidence = "This model's blocks do not each run once, in order, on one stream of tokens."
            self._say(Finding("cache_unusable", "first_block cannot skip any step", evidence, REMEDY))
        return output
