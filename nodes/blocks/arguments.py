"""The tensors among a block's arguments, however they are nested."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(mapped(item, change) for item in value)
    if type(value) is dict:
        return {key: item if key == "transformer_options" else mapped(item, change) for key, item in value.items()}
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **mapped(dict(vars(value)), change))
    return value


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(value, found.append)
    return found


def outer_tensors(arguments: Arguments) -> list[Tensor]:
    """Those that are arguments themselves. It looks inside nothing, so another pack's objects are safe."""
    args, kwargs = arguments
    return [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]


def copied(value: Any) -> Any:
    """Blocks work in place, so a trial needs copies. They keep their strides, which compiled code depends on."""

    def copy(tensor: Tensor) -> Tensor:
        if 0 in tensor.stride():
            return tensor.clone()
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device).copy_(
            tensor
        )

    return mapped(value, copy)
