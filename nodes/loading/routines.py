"""Repeats a layer's launches without the Python that chose them.

The first call of each form of layer, at each size, is noted down. Every tensor in the notes is a place in one
of the call's inputs or in scratch, so they serve that layer in every block, wherever its weight is.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ...profiling.stages import is_watched
from ..blocks import unrecorded_allocations
from . import scratch
from .kernels import launching
from .kernels.launching import ByAddress, Launch
from .selfcheck import reason_of

MOST_ROUTINES = 1024
_ALIGNMENT = 512  # as torch's own allocations have
_COMPARED = 1 << 16  # bytes, spread over the output, so that the check needs no second one

_aten = torch.ops.aten
_ALLOCATING = {_aten.empty, _aten.empty_like, _aten.new_empty}
_REPEATABLE = {_aten.linear, _aten.mm, _aten.addmm, _aten._scaled_mm, _aten.cat, _aten.to, _aten._to_copy}

Slots = list[Any]  # the inputs, then scratch, then each tensor that a step has made
Step = Callable[[Slots, list[Any], int], Tensor | None]  # is given the slots, their addresses and the stream
_Base = tuple[Tensor, int, int | None]  # a tensor, its slot, and where it starts if that slot is scratch


class _Unrepeatable(Exception):
    pass


class _Place(NamedTuple):
    slot: int
    start: int  # in bytes
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    whole: bool  # it is the slot's own tensor

    def view(self, slots: Slots) -> Tensor:
        base = slots[self.slot]
        if self.whole:
            return base
        if base.dtype != self.dtype:
            base = base.view(self.dtype)
        return base.as_strided(self.shape, self.stride, base.storage_offset() + self.start // self.dtype.itemsize)


class _Operation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    made: Tensor


def _holds(base: Tensor, tensor: Tensor) -> bool:
    return 0 <= tensor.data_ptr() - base.data_ptr() < base.nbytes


class _Notes(TorchDispatchMode):
    """All that one call does. It keeps every tensor alive, so that an address names only one."""

    def __init__(self, inputs: Sequence[Tensor | None]) -> None:
        super().__init__()
        self.inputs = inputs
        self.known = [tensor for tensor in inputs if tensor is not None]
        self.events: list[_Operation | tuple[Launch, ByAddress | None]] = []
        self.repeatable, self._launching = True, False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if self._launching or not self.repeatable:
            return result
        if function._schema.is_mutable or not isinstance(result, Tensor):
            self.repeatable = False
        elif not any(_holds(base, result) for base in self.known):  # a view needs no note
            self.repeatable = function.overloadpacket in _ALLOCATING | _REPEATABLE and result.is_contiguous()
            self.known.append(result)
            self.events.append(_Operation(function, args, kwargs or {}, result))
        return result

    def _launch(self, launch: Launch) -> None:
        self._launching = True
        try:
            self.events.append((launch, launch.start()))
        finally:
            self._launching = False

    def take(self, call: Callable[[], Tensor]) -> Tensor:
        token = launching.listener.set(self._launch)
        try:
            with self:
                return call()
        finally:
            launching.listener.reset(token)


def _placed(bases: list[_Base], value: Any) -> Any:
    if not isinstance(value, Tensor):
        return [_placed(bases, item) for item in value] if isinstance(value, (list, tuple)) else value
    for base, slot, start in bases:
        if _holds(base, value):
            layout = value.dtype, value.shape, value.stride()
            whole = start is None and layout == (base.dtype, base.shape, base.stride())
            return _Place(slot, (start or 0) + value.data_ptr() - base.data_ptr(), *layout, whole)
    raise _Unrepeatable  # the call read a tensor that it was not given


def _resolved(value: Any, slots: Slots) -> Any:
    if type(value) is _Place:
        return value.view(slots)
    return [_resolved(item, slots) for item in value] if type(value) is list else value


def _allocation(like: Tensor) -> Step:
    shape, dtype, device = like.shape, like.dtype, like.device
    return lambda *_: torch.empty(shape, dtype=dtype, device=device)


def _operation(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Step:
    function = torch.nn.functional.linear if function is _aten.linear.default else function  # a quicker way in
    return lambda slots, *_: function(*_resolved(args, slots), **{k: _resolved(v, slots) for k, v in kwargs.items()})


def _launch(launch: Launch, by_address: ByAddress | None, places: list[Any]) -> Step:
    launch, offsets = launch._replace(tensors=()), [place and place[:2] for place in places]

    def quickly(_: Slots, addresses: list[Any], stream: int) -> None:
        by_address(stream, [at and addresses[at[0]] + at[1] for at in offsets])  # type: ignore[misc]

    def through_triton(slots: Slots, *_: Any) -> None:
        launch._replace(tensors=tuple(_resolved(places, slots))).start()

    return quickly if by_address else through_triton


class _Routine:
    def __init__(self, notes: _Notes, result: Tensor) -> None:
        if not notes.repeatable:
            raise _Unrepeatable
        room = last = len(notes.inputs)
        bases: list[_Base] = [(tensor, slot, None) for slot, tensor in enumerate(notes.inputs) if tensor is not None]
        placed = partial(_placed, bases)
        self.steps: list[Step] = []
        self.scratch_bytes = 0
        for event in notes.events:
            if not isinstance(event, _Operation):
                self.steps.append(_launch(*event, placed(event[0].tensors)))
                continue
            function, args, kwargs, made = event
            if function.overloadpacket in _REPEATABLE:
                self.steps.append(_operation(function, placed(args), {k: placed(v) for k, v in kwargs.items()}))
            elif _holds(made, result):
                self.steps.append(_allocation(made))
            else:
                bases.append((made, room, self.scratch_bytes))
                self.scratch_bytes += made.nbytes + -made.nbytes % _ALIGNMENT
                continue
            bases.append((made, last := last + 1, None))
        self.result: _Place = placed(result)

    def __call__(self, slots: Slots, addresses: list[Any], device: torch.device, stream: int) -> Tensor:
        slots.append(room := scratch.borrowed(self.scratch_bytes, device, stream))
        addresses.append(room.data_ptr())
        for step in self.steps:
            if (made := step(slots, addresses, stream)) is not None:
                slots.append(made)
                addresses.append(made.data_ptr())
        return self.result.view(slots)


_routines: dict[Hashable, _Routine | None] = {}
refusals: set[str] = set()  # why routines failed their check


def _sample(out: Tensor) -> Tensor:
    flat = out.view(-1).view(torch.uint8)  # as bytes, since NaN is not equal to itself
    return flat[:: flat.numel() // _COMPARED | 1].clone()


def _noted(call: Callable[[], Tensor], inputs: Slots) -> tuple[_Routine | None, Tensor]:
    """With a routine comes a sample of the call's result, and without one all of it."""
    notes = _Notes(inputs)
    result = notes.take(call)
    try:
        routine, expected = _Routine(notes, result), _sample(result)
    except _Unrepeatable:
        return None, result
    # The allocator will hand this memory out again, where old results would hide a launch that was missed.
    for event in notes.events:
        if isinstance(event, _Operation):
            event.made.view(-1).view(torch.uint8).fill_(255)
    return routine, expected


def _learn(key: Hashable, call: Callable[[], Tensor], inputs: Slots, *where: Any) -> Tensor:
    """A routine is kept only if it gives the very bytes that the call gave."""
    if len(_routines) >= MOST_ROUTINES:
        _routines.clear()
    routine, expected = _noted(call, inputs)
    if routine is None:
        _routines[key] = None
        return expected
    try:
        result = routine(list(inputs), *where)
        problem = None if torch.equal(_sample(result), expected) else "its result differed"
    except comfy.model_management.OOM_EXCEPTION:
        raise
    except Exception as fault:  # whatever another version of torch or Triton can raise
        problem = reason_of(fault)
    _routines[key] = None if problem else routine
    if problem:
        refusals.add(problem)
    return call() if problem else result


def _stream(device: torch.device) -> int | None:
    """None where a routine cannot run. A CUDA graph has to own its scratch."""
    if device.type != "cuda" or device.index != torch._C._cuda_getDevice() or torch.is_autocast_enabled():
        return None
    return None if torch._C._cuda_isCurrentStreamCapturing() else torch._C._cuda_getCurrentRawStream(device.index)


def by_routine(form: Hashable, call: Callable[[], Tensor], inputs: Slots) -> Tensor:
    """`call()`, which reads `inputs` alone. The first may have any shape. All else that decides what it
    launches, the other inputs' shapes and types included, has to be in `form`."""
    x = inputs[0]
    stream = _stream(device := x.device)
    if stream is None or is_watched() or type(x) is not Tensor or not x.is_contiguous():
        return call()
    addresses = [None if tensor is None else tensor.data_ptr() for tensor in inputs]
    key = (form, x.shape, x.dtype, device, *[address and address % 16 for address in addresses])
    if routine := _routines.get(key):
        return routine(inputs, addresses, device, stream)
    if key in _routines:
        return call()
    with unrecorded_allocations():  # no later call allocates as this one does
        return _learn(key, call, inputs, addresses, device, stream)
