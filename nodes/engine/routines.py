"""Repeats a layer's launches without the Python that chose them.

The first call of each form of layer, at each size, is noted down. Every tensor in the notes is a place in one
of the call's inputs or in scratch, so they serve that layer in every block, wherever its weight is.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from operator import add, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...profiling.stages import is_watched
from ..host.allocator import is_recording
from ..host.torch_internals import (
    COPY,
    SCALED_MM,
    TorchDispatchMode,
    current_device,
    current_stream,
    is_in_place,
    quick_cuda_allocator,
)
from ..kernels import launcher
from ..kernels.launcher import ByAddress, Launch
from ..kernels.selfcheck import Trial, self_check
from . import workspace

MOST_ROUTINES = 1024
_ALIGNMENT = 512  # as torch's own allocations have
_COMPARED = 1 << 16  # bytes, spread over the output, so that the check needs no second one

_aten = torch.ops.aten
_ALLOCATING = {_aten.empty, _aten.empty_like, _aten.new_empty}
_REPEATABLE = {_aten.linear, _aten.mm, _aten.addmm, _aten.cat, _aten.to, SCALED_MM, COPY}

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
        if is_in_place(function) or not isinstance(result, Tensor):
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
        token = launcher.listener.set(self._launch)
        try:
            with self:
                return call()
        finally:
            launcher.listener.reset(token)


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
    shape, stride, dtype, device = tuple(like.shape), like.stride(), like.dtype, like.device
    if device.type == "cuda" and (quickly := quick_cuda_allocator()):
        return lambda *_: quickly(shape, stride, dtype)
    return lambda *_: torch.empty_strided(shape, stride, dtype=dtype, device=device)


def _operation(function: Any, args: list[Any], kwargs: dict[str, Any]) -> Step:
    function = torch.nn.functional.linear if function is _aten.linear.default else function  # a quicker way in
    return lambda slots, *_: function(*_resolved(args, slots), **{k: _resolved(v, slots) for k, v in kwargs.items()})


def _launch(launch: Launch, by_address: ByAddress | None, places: list[Any]) -> Step:
    launch = launch._replace(tensors=())
    # A None was compiled into the kernel, which ignores what is passed in its place.
    slots, starts = zip(*(place[:2] if place else (0, 0) for place in places), strict=True)
    bases = itemgetter(*slots, 0)  # of a single item it would give no tuple

    def quickly(_: Slots, addresses: list[Any], stream: int) -> None:
        by_address(stream, map(add, bases(addresses), starts))  # type: ignore[misc]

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
        self.scratch_bytes, self.device = 0, result.device
        for event in notes.events:
            if not isinstance(event, _Operation):
                self.steps.append(_launch(*event, placed(event[0].tensors)))
                continue
            function, args, kwargs, made = event
            if function.overloadpacket in _REPEATABLE:
                self.steps.append(_operation(function, placed(args), {k: placed(v) for k, v in kwargs.items()}))
            elif _holds(made, result):
                made = result if result.nbytes == made.nbytes and result.is_contiguous() else made  # spares a view
                self.steps.append(_allocation(made))
            else:
                bases.append((made, room, self.scratch_bytes))
                self.scratch_bytes += made.nbytes + -made.nbytes % _ALIGNMENT
                continue
            bases.append((made, last := last + 1, None))
        self.result: _Place = placed(result)

    def __call__(self, x: Tensor, operands: Slots, stream: int) -> Tensor:
        slots = [x, *operands, workspace.borrowed(self.scratch_bytes, self.device, stream)]
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in slots]
        for step in self.steps:
            if (made := step(slots, addresses, stream)) is not None:
                slots.append(made)
                addresses.append(made.data_ptr())
        return self.result.view(slots)


_forms: dict[Hashable, int] = {}
_routines: dict[Hashable, _Routine | None] = {}
_problems: dict[Hashable, str] = {}  # of those that failed their check
_refusals: ContextVar[set[str] | None] = ContextVar("refusals", default=None)


@contextmanager
def noting_refusals(refusals: set[str]) -> Iterator[None]:
    """Adds why a routine that a call would have taken failed its check, whenever that was."""
    token = _refusals.set(refusals)
    try:
        yield
    finally:
        _refusals.reset(token)


def _without_routine(key: Hashable, call: Callable[[], Tensor]) -> Tensor:
    if key in _problems and (refusals := _refusals.get()) is not None:
        refusals.add(_problems[key])
    return call()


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


def _learn(key: Hashable, call: Callable[[], Tensor], x: Tensor, operands: Slots, stream: int) -> Tensor:
    """A routine is kept only if it gives the very bytes that the call gave."""
    if len(_routines) >= MOST_ROUTINES:
        _routines.clear()
        _problems.clear()
    routine, expected = _noted(call, [x, *operands])
    if routine is None:
        _routines[key] = None
        return expected
    results = []

    def trial() -> Trial:
        results.append(routine(x, operands, stream))
        return Trial([(_sample(results[0]), expected)])

    verdict = self_check("routine", trial, 0.0, x.device)
    if verdict.lasting:
        _routines[key] = None if verdict.problem else routine
        if verdict.problem:
            _problems[key] = verdict.problem
    return _without_routine(key, call) if verdict.problem else results[0]


def _stream(device: int) -> int | None:
    """None where a routine cannot run. A CUDA graph has to own its scratch."""
    if device < 0 or device != current_device() or torch.is_autocast_enabled():
        return None
    return None if is_recording() else current_stream(device)


class Operands:
    """Every tensor that a call reads, other than its input. All else that decides what it launches, these
    tensors' shapes, types and device included, has to be in `form`."""

    def __init__(self, form: Hashable, tensors: Slots) -> None:
        alignments = [None if tensor is None else tensor.data_ptr() % 16 for tensor in tensors]
        self.form, self.tensors = _forms.setdefault((form, *alignments), len(_forms)), tensors

    def _key(self, x: Tensor) -> tuple[Hashable, int] | None:
        """With the stream. None if no routine can take this input now."""
        if type(x) is not Tensor or x.requires_grad or not x.is_contiguous() or is_watched():
            return None
        stream = _stream(device := x.get_device())
        return None if stream is None else ((self.form, x.shape, x.dtype, device, x.data_ptr() % 16), stream)

    def repeat(self, x: Tensor) -> Tensor | None:
        """The call's result, if there is a routine for it."""
        if (found := self._key(x)) and (routine := _routines.get(found[0])):
            return routine(x, self.tensors, found[1])
        return None

    def run(self, call: Callable[[], Tensor], x: Tensor) -> Tensor:
        """`call()`, which reads `x` and these operands alone."""
        if (found := self._key(x)) is None:
            return call()
        key, stream = found
        if routine := _routines.get(key):
            return routine(x, self.tensors, stream)
        if key in _routines:
            return _without_routine(key, call)
        return _learn(key, call, x, self.tensors, stream)
