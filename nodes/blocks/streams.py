"""Infers what each stack's blocks hand on to each other, and which stacks do the network's main work, by
watching one call of the network."""

from __future__ import annotations

import gc
import re
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import Module

from ..host.torch_internals import TreeSpec, tree_flatten
from ..host.wrappers import uncompiled
from .arguments import Arguments, by_name
from .discovery import Block, by_stack, size_of_stack
from .hooks import Depth, around_blocks
from .quirks import quirks_of

Address = tuple[str, int | None]  # an argument's name, and a place in it if it is a sequence

_TEXT = re.compile(r"txt|text|context|encoder|instruct|cond|^[cy]$")


def addressed(module: Module, arguments: Arguments) -> dict[Address, Tensor]:
    """The tensors that could be streams."""
    found: dict[Address, Any] = {}
    for name, value in by_name(module, arguments).items():
        found |= {(name, i): v for i, v in enumerate(value)} if type(value) in (list, tuple) else {(name, None): value}
    return {address: value for address, value in found.items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class Streams:
    """The residual streams of one stack: tensors that each block takes, adds to and gives back."""

    addresses: tuple[Address, ...]  # in the order in which they are returned
    structure: TreeSpec  # of what a block returns
    is_regular: bool  # every block returns them all, and the network keeps none once it has passed it on
    in_place: tuple[bool, ...]  # which of them come back in the tensor that they went in. A caller may ignore those

    def taken(self, module: Module, arguments: Arguments) -> list[Tensor]:
        named = by_name(module, arguments)
        return [named[name] if place is None else named[name][place] for name, place in self.addresses]

    def returned(self, streams: list[Any]) -> Any:
        return self.structure.unflatten(streams)

    @property
    def generated(self) -> list[int]:
        """Which of them are picture, video or sound, and not text."""
        every = range(len(self.addresses))
        return [i for i in every if not _TEXT.search(self.addresses[i][0])] or list(every)


@dataclass(frozen=True)
class Layout:
    streams: dict[str, Streams]  # for each stack whose blocks return nothing else
    trunk: tuple[str, ...]  # the stacks that carry the latent from the embedding to the head, in order


class _Seen(NamedTuple):
    """A tensor, without keeping it alive."""

    tensor: weakref.ref[Tensor]
    storage: StorageWeakRef
    offset: int
    shape: tuple[int, ...]


def _seen(tensor: Tensor) -> _Seen:
    return _Seen(
        weakref.ref(tensor), StorageWeakRef(tensor.untyped_storage()), int(tensor.storage_offset()), tuple(tensor.shape)
    )


def _is_kept(seen: _Seen) -> bool:
    """Garbage that Python has yet to collect does not count. Compiling leaves some."""
    for generation in range(3):  # the youngest is quickly done, and nearly always enough
        if not seen.storage.expired():
            gc.collect(generation)
    return not seen.storage.expired()


@dataclass
class _Call:
    index: int
    when: int
    inputs: dict[Address, _Seen]
    handed_on: dict[int, Address]  # from a place in the previous block's result
    unchanged: set[Address]  # the very tensors that the previous block was given
    outputs: list[_Seen | None] = field(default_factory=list)
    structure: TreeSpec | None = None

    @property
    def shapes(self) -> list[tuple[int, ...] | None]:
        return [output and output.shape for output in self.outputs]

    def is_in_place(self, address: Address, place: int) -> bool:
        """By memory, since compiled code gives back another tensor object."""
        given, output = self.inputs[address], self.outputs[place]
        return output is not None and (given.storage, given.offset) == (output.storage, output.offset)


def _address_of(place: int, calls: list[_Call], taken: set[Address]) -> Address | None:
    """Where a result was seen to go. If the network changes it between blocks, the one argument of its shape."""
    if seen := {call.handed_on[place] for call in calls if place in call.handed_on}:
        return seen.pop() if len(seen) == 1 else None
    first = calls[0]
    constant = {address for call in calls for address in call.unchanged}
    alike = [a for a, tensor in first.inputs.items() if tensor.shape == first.shapes[place] and a not in taken]
    if in_place := [address for address in alike if first.is_in_place(address, place)]:
        return in_place[0]
    alike = [address for address in alike if address not in constant]
    return alike[0] if len(alike) == 1 else None


def _streams(calls: list[_Call], kept: bool) -> Streams | None:
    first, last = calls[0], calls[-1]
    if first.structure is None or None in first.shapes or not first.shapes:
        return None
    if any(call.structure != first.structure for call in calls) or any(c.shapes != first.shapes for c in calls[:-1]):
        return None
    if any(shape not in (None, expected) for shape, expected in zip(last.shapes, first.shapes, strict=True)):
        return None  # SD3's last block drops the text, but no block may change a shape
    taken = {address for call in calls for address in call.handed_on.values()}
    addresses = [address for i in range(len(first.shapes)) if (address := _address_of(i, calls, taken))]
    if len(set(addresses)) < len(first.shapes):
        return None
    if any([getattr(call.inputs.get(a), "shape", None) for a in addresses] != first.shapes for call in calls):
        return None
    in_place = tuple(last.is_in_place(address, place) for place, address in enumerate(addresses))
    return Streams(tuple(addresses), first.structure, not kept and last.shapes == first.shapes, in_place)


def is_skippable(blocks: list[Block]) -> bool:
    """As far as a stack's modules show."""
    alike = len({type(uncompiled(block.module)) for block in blocks}) == 1
    return alike and quirks_of(blocks[0].module).skippable


class _Survey:
    def __init__(self, blocks: list[Block]) -> None:
        self.stacks = by_stack(blocks)
        self.calls: dict[str, list[_Call]] = {}
        self.kept: set[str] = set()  # stacks with a result that outlived the next block

    def hook(self, block: Block, proceed: Any, *args: Any, **kwargs: Any) -> Any:
        calls, inputs = self.calls.setdefault(block.stack, []), addressed(block.module, (args, kwargs))
        call = _Call(
            block.index, sum(map(len, self.calls.values())), {a: _seen(t) for a, t in inputs.items()}, {}, set()
        )
        for previous in calls[-1:]:
            results = [output and output.tensor() for output in previous.outputs]
            call.handed_on = {i: a for i, result in enumerate(results) for a, t in inputs.items() if t is result}
            call.unchanged = {a for a, seen in previous.inputs.items() if a in inputs and seen.tensor() is inputs[a]}
            del results
        for earlier in calls[-2:-1] if block.stack not in self.kept else ():
            in_use = {seen.storage for seen in (*call.inputs.values(), *calls[-1].outputs) if seen}
            if any(seen and seen.storage not in in_use and _is_kept(seen) for seen in earlier.outputs):
                self.kept.add(block.stack)
        calls.append(call)
        result = proceed(*args, **kwargs)
        outputs, structure = tree_flatten(result)
        if all(output is None or isinstance(output, Tensor) for output in outputs):
            call.outputs, call.structure = [None if t is None else _seen(t) for t in outputs], structure
        return result

    def _runs_once_through(self, stack: str) -> bool:
        indices = [call.index for call in self.calls[stack]]
        ends = indices[0] == 0 and indices[-1] == len(self.stacks[stack]) - 1
        return ends and all(a < b for a, b in pairwise(indices))

    def _trunk(self, streams: dict[str, Streams]) -> tuple[str, ...]:
        """The largest stack, the double-stream stacks that lead to it, and those of its width that follow it.
        What comes before them refines one input, and what runs between its blocks makes hints."""
        sizes = {stack: size_of_stack(self.stacks[stack]) for stack in self.calls}
        usable = [s for s in streams if self._runs_once_through(s) and is_skippable(self.stacks[s])]
        main = max(reversed(usable), key=sizes.__getitem__, default=None)
        if main is None or 2 * sizes[main] < max(sizes.values()):
            return ()

        def width(stack: str) -> tuple[int, ...]:
            return (self.calls[stack][0].shapes[streams[stack].generated[0]] or ())[-1:]

        def continues(stack: str) -> bool:
            return stack in usable and width(stack) == width(main)

        start, end = self.calls[main][0].when, self.calls[main][-1].when
        before = [stack for stack, calls in self.calls.items() if calls[-1].when < start]
        after = [stack for stack, calls in self.calls.items() if calls[0].when > end]
        leading = takewhile(lambda stack: continues(stack) and len(streams[stack].addresses) > 1, reversed(before))
        return (*reversed(list(leading)), main, *takewhile(continues, after))

    def layout(self) -> Layout:
        found = {stack: _streams(calls, stack in self.kept) for stack, calls in self.calls.items()}
        streams = {stack: its_streams for stack, its_streams in found.items() if its_streams}
        return Layout(streams, self._trunk(streams))


_layouts: weakref.WeakKeyDictionary[Module, tuple[list[tuple[str, type]], Layout]] = weakref.WeakKeyDictionary()


def _signature(blocks: list[Block]) -> list[tuple[str, type]]:
    return [(block.name, type(uncompiled(block.module))) for block in blocks]


def known_layout(network: Module, blocks: list[Block]) -> Layout | None:
    """What the last survey found, unless the blocks have been replaced since."""
    signature, layout = _layouts.get(network, (None, None))
    return layout if signature == _signature(blocks) else None


@contextmanager
def surveying(network: Module, blocks: list[Block]) -> Iterator[None]:
    """Around a call of the network. It reads no tensor's values, and keeps none."""
    survey = _Survey(blocks)
    with around_blocks(blocks, Depth.SURVEY, survey.hook):
        yield
    if survey.calls:
        _layouts[network] = _signature(blocks), survey.layout()
