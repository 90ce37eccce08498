"""The tensors that CUDA graphs read and write in place of a block's real arguments.

All blocks of a list share one set, and each leaves its result there for the next. A caller must not be able to tell:
what a block does to its arguments is passed on to the caller's tensors, and no buffer outlives the list's last block.
A *lone* block is in no list, and its result is copied out at once, so all such blocks take turns in the same memory.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...blocks.arguments import Arguments, copied, mapped, tensors_in
from ...blocks.streams import Streams

Run = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Buffers:
    """Its sets and tables are by place in `inputs`."""

    def __init__(self, arguments: Arguments, streams: list[Tensor]) -> None:
        """Both are the buffers themselves."""
        self.arguments, self.inputs, self.results = arguments, tensors_in(arguments), streams
        self.device, self.size = self.inputs[0].device, sum(tensor.nbytes for tensor in self.inputs)
        self.stream_places = [[id(t) for t in self.inputs].index(id(stream)) for stream in streams]
        # The others, such as positions, are copied in once a model call.
        self.copied_each_time = set(self.stream_places)
        self.sources: dict[int, Tensor] = {}  # the caller's tensors that were last copied in

    def holding_work(self, written: set[int]) -> list[Tensor]:
        return [self.inputs[place] for place in sorted(written.union(self.stream_places))]

    def fill(self, tensors: list[Tensor], checking: bool) -> None:
        """`checking` finds an input that the network changes between blocks, but waits for the GPU."""
        for place, (buffer, tensor) in enumerate(zip(self.inputs, tensors, strict=True)):
            if buffer is tensor:
                continue
            if place not in self.copied_each_time and self.sources.get(place) is tensor:
                if not checking or torch.equal(buffer, tensor):
                    continue
                self.copied_each_time.add(place)
            buffer.copy_(tensor)
            if place not in self.stream_places:
                self.sources[place] = tensor

    def overwrite(self, tensors: list[Tensor]) -> None:
        for buffer, tensor in zip(self.inputs, tensors, strict=True):
            buffer.copy_(tensor)

    def compute(self, run: Run) -> list[Tensor]:
        """Leaves the block's results in `results`, and gives them as the block did."""
        results = tensors_in(run(*self.arguments))
        for stream, result in zip(self.results, results, strict=True):
            if result.data_ptr() != stream.data_ptr():
                stream.copy_(result)
        return results

    def compute_and_watch(self, run: Run, tensors: list[Tensor]) -> set[int]:
        """Gives the inputs that the block changes in place. Under inference mode only their values can show that."""
        results, written = dict(zip(self.stream_places, self.compute(run), strict=False)), set()
        for place, (buffer, tensor) in enumerate(zip(self.inputs, tensors, strict=True)):
            if results[place].data_ptr() == buffer.data_ptr() if place in results else not torch.equal(buffer, tensor):
                written.add(place)
        self.copied_each_time |= written
        return written

    def write_back(self, tensors: list[Tensor], written: set[int]) -> None:
        """A caller that passes each result on gives the next block these buffers, and so pays for this only once."""
        for place in self.stream_places:
            if place not in written:
                self.sources.pop(place, None)
        for place in written:
            if tensors[place] is not self.inputs[place]:
                self.sources[place] = tensors[place].copy_(self.inputs[place])

    def handed_over(self, tensor: Tensor) -> Tensor:
        """If it is a stream's buffer: the caller's own tensor where the blocks work in place, and otherwise a copy."""
        for place in self.stream_places:
            if tensor.data_ptr() == self.inputs[place].data_ptr():
                own = self.sources.pop(place, None)
                return copied(tensor) if own is None else own.copy_(tensor)
        return tensor

    def forget_callers(self) -> None:
        self.sources.clear()


def buffers_for(module: Module, streams: Streams, arguments: Arguments) -> Buffers:
    own = copied(arguments)
    return Buffers(own, streams.taken(module, own))


class Scratch:
    """The memory that lone blocks share: one piece for each place among their tensors, and a larger one where that is
    too small. A piece is freed with the last buffer in it."""

    def __init__(self) -> None:
        self.pieces: weakref.WeakValueDictionary[tuple[Any, int, int], Any] = weakref.WeakValueDictionary()

    def like(self, tensor: Tensor, place: int) -> Tensor:
        key = tensor.device, place
        fitting = [piece for (*its, size), piece in self.pieces.items() if tuple(its) == key and size >= tensor.nbytes]
        if not fitting:
            size = 1 << max(tensor.nbytes - 1, 1).bit_length()
            fitting = [torch.empty(size, dtype=torch.uint8, device=tensor.device).untyped_storage()]
            self.pieces[(*key, size)] = fitting[0]
        return tensor.new_empty(0).set_(fitting[0], 0, tensor.shape, torch.empty_like(tensor, device="meta").stride())


class LoneBuffers(Buffers):
    """For a block with one result, of any shape. Its inputs are copied in for each call."""

    def __init__(self, arguments: Arguments, scratch: Scratch) -> None:
        places = itertools.count(1)
        super().__init__(mapped(arguments, lambda tensor: scratch.like(tensor, next(places))), [])
        self.scratch, self.size, self.copied_each_time = scratch, 0, set(range(len(self.inputs)))

    def holding_work(self, written: set[int]) -> list[Tensor]:
        return [*super().holding_work(written), *self.results]

    def compute(self, run: Run) -> list[Tensor]:
        result = run(*self.arguments)
        self.results = self.results or [self.scratch.like(result, 0)]  # a block is called before it is recorded
        self.results[0].copy_(result)
        return [result]

    def fill(self, tensors: list[Tensor], checking: bool) -> None:
        self.overwrite(tensors)
