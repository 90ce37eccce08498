"""A packed weight as comfy-kitchen's `QuantizedTensor`, which the host knows how to size, move and page.

Such a tensor has a fixed set of parts, so all codes go into one and everything else into another.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from comfy_kitchen.tensor import QuantizedLayout, QuantizedTensor, register_layout_class
from comfy_kitchen.tensor.base import BaseLayoutParams
from torch import Tensor

from ..host.custom_ops import NAMESPACE
from ..host.quantised_tensors import codes_of, has_layout
from ..kernels import dequantise
from ..kernels.packed_weight import PackedWeight

_ALIGNMENT = 256

_forms: dict[PackedWeight, int] = {}


class _Place(NamedTuple):
    part: int  # 0 for the codes, 1 for the rest
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]


def _rebuilt(value: Any, change: Callable[[str, Any], Any]) -> Any:
    """A `PackedWeight` or `Segment` with `change` applied to each tensor, or to each tensor's place."""
    values = {f.name: getattr(value, f.name) for f in fields(value)}
    for name, item in values.items():
        if name == "segments":
            values[name] = tuple(_rebuilt(segment, change) for segment in item)
        elif isinstance(item, (Tensor, _Place)):
            values[name] = change(name, item)
    return type(value)(**values)


def _view(parts: tuple[Tensor, Tensor], plan: PackedWeight) -> PackedWeight:
    def resolve(_: str, place: _Place) -> Tensor:
        size = math.prod(place.shape) * place.dtype.itemsize
        return parts[place.part][place.start : place.start + size].view(place.dtype).view(place.shape)

    return _rebuilt(plan, resolve)


class PackedLayout(QuantizedLayout):
    @dataclass(frozen=True)
    class Params(BaseLayoutParams):
        plan: PackedWeight  # with a `_Place` for each tensor; `scale` holds all that is not codes

    @classmethod
    def quantize(cls, tensor: Tensor, **kwargs: Any) -> Any:
        raise NotImplementedError("Dyno's packed weights are read from files. Use Dyno Quantize to make new ones.")

    @classmethod
    def dequantize(cls, qdata: Tensor, params: Any) -> Tensor:
        return dequantise.dense(_view((qdata, params.scale), params.plan), params.orig_dtype)

    @classmethod
    def get_plain_tensors(cls, qtensor: QuantizedTensor) -> tuple[Tensor, ...]:
        return codes_of(qtensor), qtensor.params.scale

    @classmethod
    def state_dict_tensors(cls, qdata: Tensor, params: Any) -> dict[str, Tensor]:
        return {}  # `export` writes these layers, since only it knows their LoRAs


register_layout_class(NAMESPACE, PackedLayout)


def _gathered(pieces: list[Tensor]) -> Tensor:
    if len(pieces) == 1:
        return pieces[0]  # usually a view of the file, which then needs no memory of its own
    padded = [torch.nn.functional.pad(piece, (0, -len(piece) % _ALIGNMENT)) for piece in pieces]
    return torch.cat(padded) if padded else torch.zeros(_ALIGNMENT, dtype=torch.uint8)


def store(weight: PackedWeight, dtype: torch.dtype = torch.bfloat16) -> QuantizedTensor:
    pieces: tuple[list[Tensor], list[Tensor]] = ([], [])

    def place(name: str, tensor: Tensor) -> _Place:
        part = int(name != "codes")
        start = sum(len(piece) + -len(piece) % _ALIGNMENT for piece in pieces[part])
        pieces[part].append(tensor.contiguous().view(-1).view(torch.uint8))
        return _Place(part, start, tensor.dtype, tuple(tensor.shape))

    plan = _rebuilt(weight, place)
    params = PackedLayout.Params(_gathered(pieces[1]).to(weight.device), dtype, weight.shape, plan)
    return QuantizedTensor(_gathered(pieces[0]), NAMESPACE, params)


def form_of(plan: PackedWeight) -> int:
    """One number for all weights that are laid out alike. It is quicker to compare than they are."""
    if (form := plan.__dict__.get("_dyno_form")) is None:
        form = plan.__dict__["_dyno_form"] = _forms.setdefault(plan, len(_forms))
    return form


def is_packed(tensor: object) -> bool:
    return has_layout(tensor, NAMESPACE)


def packed(tensor: QuantizedTensor) -> PackedWeight:
    """Views of the tensor's parts. They are kept on the tensor, and so go when it leaves the device."""
    if (views := tensor.__dict__.get("_dyno_views")) is None:
        views = tensor.__dict__["_dyno_views"] = _view((codes_of(tensor), tensor.params.scale), tensor.params.plan)
    return views
