"""A block's arguments: by name, whichever way they were passed, and the tensors among them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..host.torch_internals import tree_leaves, tree_map
from ..host.wrappers import uncompiled
from .quirks import quirks_of

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

OPTIONS = "transformer_options"
PLAIN = (type(None), bool, int, float, str, slice, torch.Size, torch.dtype, torch.device)


@functools.cache
def _in_signature(forward: Any) -> tuple[str, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:] if forward else []
    return tuple(p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)


def _positional_names(module: Module) -> tuple[str, ...]:
    return quirks_of(module).parameters or _in_signature(getattr(type(uncompiled(module)), "forward", None))


def by_name(module: Module, arguments: Arguments) -> dict[str, Any]:
    (args, kwargs), names = arguments, _positional_names(module)
    return {names[i] if i < len(names) else str(i): value for i, value in enumerate(args)} | kwargs


def options_in(module: Module, arguments: Arguments) -> dict[str, Any]:
    return by_name(module, arguments).get(OPTIONS) or {}


def with_options(module: Module, arguments: Arguments, options: dict[str, Any]) -> Arguments:
    """The same call with other `transformer_options`, if it has any."""
    (args, kwargs), names = arguments, _positional_names(module)
    if OPTIONS in kwargs:
        return args, kwargs | {OPTIONS: options}
    if OPTIONS in names[: len(args)]:
        at = names.index(OPTIONS)
        return (*args[:at], options, *args[at + 1 :]), kwargs
    return arguments


def _is_record(value: Any) -> bool:
    return is_dataclass(value) and not isinstance(value, type)


def leaves(value: Any) -> list[Any]:
    return [inner for leaf in tree_leaves(value) for inner in (leaves(vars(leaf)) if _is_record(leaf) else [leaf])]


def mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    def changed(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        return replace(leaf, **mapped(vars(leaf), change)) if _is_record(leaf) else leaf

    return tree_map(changed, value)


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def is_data(value: Any) -> bool:
    """Whether it holds no function and no object through which a call could leave a trace."""
    return described(value, []) is not None


def described(value: Any, tensors: list[Tensor], with_sizes: bool = True) -> Hashable | None:
    """All of it but its tensors' values, or None if it holds anything but data. The tensors are added to the list, in
    the order of `tensors_in`. This runs before every replayed block, where torch's own walk would be too slow."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return (value.shape, value.stride(), value.dtype) if with_sizes else (value.ndim, value.dtype)
    if isinstance(value, PLAIN):
        return repr(value) if with_sizes or type(value) not in (int, slice, torch.Size) else type(value).__name__
    fields = vars(value) if _is_record(value) else value
    if type(fields) not in (tuple, list, dict) and not (isinstance(fields, tuple) and hasattr(fields, "_fields")):
        return None
    names, members = (tuple(fields), fields.values()) if isinstance(fields, dict) else ((), fields)
    parts = [described(member, tensors, with_sizes) for member in members]
    return None if None in parts else (type(value).__name__, names, *parts)


def outer_tensors(arguments: Arguments) -> list[Tensor]:
    """Those that are arguments themselves, or members of a tuple that is one."""
    args, kwargs = arguments
    values = (item for value in (*args, *kwargs.values()) for item in (value if type(value) is tuple else (value,)))
    return [value for value in values if isinstance(value, Tensor)]


def copied(value: Any) -> Any:
    """Blocks work in place, so a trial needs copies. They keep their strides, which compiled code depends on."""

    def copy(tensor: Tensor) -> Tensor:
        if 0 in tensor.stride():
            return tensor.clone()
        like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
        return like.copy_(tensor)

    return mapped(value, copy)


def copied_call(module: Module, arguments: Arguments) -> Arguments:
    """The options hold other packs' objects, which are left as they are."""
    return with_options(module, copied(with_options(module, arguments, {})), dict(options_in(module, arguments)))
