"""One block's offloaded weights as one run of bytes, laid out as the host's pager lays them out."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import comfy.model_management
import torch
from comfy.memory_management import interpret_gathered_like, tensors_to_geometries, vram_aligned_size
from comfy.quant_ops import QuantizedTensor
from torch import Tensor
from torch.nn import Module, Parameter

from ...host.dynamic_vram import unpaged
from ...host.torch_modules import as_parameter, own_parameters
from ...host.transfers import Pinned
from ..storage import is_packed

PARAMETERS = ("weight", "bias")


def _is_host_patch(function: Any) -> bool:
    return bool(getattr(function, "is_lowvram_patch", False))


def awaits_merging(module: Module, name: str) -> bool:
    """Whether the host would merge a LoRA into this parameter on its way to the card. Packed layers keep theirs."""
    functions = getattr(module, f"{name}_lowvram_function", None), *getattr(module, f"{name}_function", ())
    return not is_packed(own_parameters(module).get(name)) and any(map(_is_host_patch, functions))


def is_offloaded(module: Module, device: torch.device) -> bool:
    """By a patcher without dynamic VRAM. Another pack's kind of tensor is left to that pack."""
    found = {name: tensor for name in PARAMETERS if (tensor := own_parameters(module).get(name)) is not None}
    if not getattr(module, "comfy_cast_weights", False) or not all(type(t) in _MOVABLE for t in found.values()):
        return False
    return any(tensor.device != device or awaits_merging(module, name) for name, tensor in found.items())


_MOVABLE = (Parameter, QuantizedTensor)


class _Entry(NamedTuple):
    module: Module
    name: str
    key: str  # the patcher's
    source: Tensor


class Place(NamedTuple):
    """Bytes on the card, and the parameters that they stand for."""

    bytes: Tensor
    parameters: list[Tensor]


class Bundle:
    def __init__(self, name: str, modules: dict[str, Module]) -> None:
        self.name, self.modules = name, list(modules.values())
        self.entries = [
            _Entry(module, parameter, f"{path}.{parameter}", source)
            for path, module in modules.items()
            for parameter in PARAMETERS
            if (source := own_parameters(module).get(parameter)) is not None
        ]
        self.geometry = tensors_to_geometries(self.sources)  # as the network computes
        self.size: int = vram_aligned_size(self.geometry)
        self.merged: list[bool] = []
        self.patches: object = None  # which LoRAs are merged into its bytes
        self.staged: Pinned | None = None  # its bytes as they are on the card
        self.fetches = 0
        self.was_refused = False  # whether it has had to do without a pinned copy, or to give its own up

    @property
    def sources(self) -> list[Tensor]:
        return [entry.source for entry in self.entries]

    @property
    def is_current(self) -> bool:
        return all(own_parameters(entry.module).get(entry.name) is entry.source for entry in self.entries)

    def follow(self, patcher: Any) -> bool:
        """Whether the patcher's LoRAs have outdated every copy of its bytes."""
        self.merged = [awaits_merging(entry.module, entry.name) for entry in self.entries]
        before, self.patches = self.patches, patcher.patches_uuid if any(self.merged) else None
        if before != self.patches:
            self.unstage()
        return before != self.patches

    def unstage(self) -> None:
        self.staged, self.fetches, self.was_refused = None, 0, False

    def place_in(self, buffer: Tensor) -> Place:
        return Place(buffer[: self.size], list(map(as_parameter, interpret_gathered_like(self.geometry, buffer))))

    def load(self, place: Place, patcher: Any, stream: Any) -> None:
        """From the model's own tensors, cast and merged."""
        start, device = 0, place.bytes.device
        for entry, merged, parameter in zip(self.entries, self.merged, place.parameters, strict=True):
            if merged:
                parameter.copy_(patcher.patch_weight_to_device(entry.key, device, return_weight=True))
            elif entry.source.dtype != parameter.dtype:
                parameter.copy_(entry.source.to(device))
            else:  # this reads a stock loader's weights straight from their file
                comfy.model_management.cast_to_gathered([entry.source], place.bytes[start:], True, stream)
            start += vram_aligned_size(parameter)

    @contextmanager
    def lent(self, place: Place) -> Iterator[None]:
        """The layers hold that place's parameters for their own, so the host finds nothing to fetch or merge."""
        set_aside = [(module, *entry) for module in self.modules for entry in unpaged(module).items()]
        try:
            for (module, name, *_), merged, parameter in zip(self.entries, self.merged, place.parameters, strict=True):
                own_parameters(module)[name] = parameter
                if merged and (own := vars(module).get(key := f"{name}_function")):
                    set_aside.append((module, key, own))
                    vars(module)[key] = [function for function in own if not _is_host_patch(function)]
            yield
        finally:
            for module, name, _, source in self.entries:
                own_parameters(module)[name] = source
            for module, key, own in set_aside:
                vars(module)[key] = own
