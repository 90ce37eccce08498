"""What a trace took for granted, in a form that another process can check.

Dynamo's own guards hold functions and classes by their addresses. Here each is known by its name and a hash of its
code, so a trace is not used after ComfyUI has been updated, or when another pack has replaced a function."""

from __future__ import annotations

import enum
import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor

from ....blocks.arguments import PLAIN
from ....host.dynamo_notes import Guard, torch_state
from ....host.torch_internals import OPERATORS
from .expressions import Unsupported

_PACK = __name__.partition(".nodes.")[0]  # ComfyUI names a pack after its path, which differs from machine to machine
_FIXED = ("torch", "builtins", "collections", "types")  # by the versions in the store's key

_BY_KIND = {
    **dict.fromkeys(("TYPE_MATCH", "NOT_NONE_MATCH"), "identity(type({0}))"),
    **dict.fromkeys(("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH"), "identity({0})"),
    **dict.fromkeys(("ID_MATCH", "CLASS_MATCH", "MODULE_MATCH"), "identity({0})"),
    **dict.fromkeys(("BUILTIN_MATCH", "FUNCTION_MATCH", "CLOSURE_MATCH"), "identity({0})"),
    **dict.fromkeys(("DICT_KEYS_MATCH", "MAPPING_KEYS_CHECK"), "identity(tuple({0}))"),
    **dict.fromkeys(("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"), "{1!r} in {0}"),
    "SEQUENCE_LENGTH": "len({0})",
    "NOT_PRESENT_IN_GENERIC_DICT": "{1!r} in vars({0})",
    "HASATTR": "present({0})",
    "DUPLICATE_INPUT": "{0} is {1}",
}
_NOT_CHECKED = "EMPTY_NN_MODULE_HOOKS_DICT"  # nor by Dynamo. A block that has hooks is never given to compiled code


def portable(module: str) -> str:
    return module.replace(_PACK, "<pack>", 1) if module.startswith(_PACK) else module


def local(module: str) -> str:
    return module.replace("<pack>", _PACK, 1)


@functools.cache
def _code(code: CodeType) -> str:
    def constant(value: Any) -> str:
        if isinstance(value, CodeType):
            return _code(value)
        return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)

    return hashlib.sha256(repr((code.co_code, code.co_names, *map(constant, code.co_consts))).encode()).hexdigest()[:16]


def _name(value: Any) -> str:
    return f"{portable(str(value.__module__))}.{value.__qualname__}"


@functools.cache
def _class(kind: type) -> str:
    """With its methods, on which Dynamo puts no guard."""
    members = (
        member for base in kind.__mro__ if not base.__module__.startswith(_FIXED) for member in vars(base).items()
    )
    functions = ((name, getattr(value, "fget", getattr(value, "__func__", value))) for name, value in members)
    codes = sorted((name, _code(value.__code__)) for name, value in functions if isinstance(value, FunctionType))
    return f"{_name(kind)} {hashlib.sha256(repr(codes).encode()).hexdigest()[:16]}"


def look_at_classes_again() -> None:
    """Before each run, since another pack's node can replace a method."""
    _class.cache_clear()


def identity(value: Any) -> str:
    """The same in every process for what behaves the same."""
    if isinstance(value, type):
        return _class(value)
    if isinstance(value, (*PLAIN, enum.Enum, *OPERATORS)):
        return str(value) if isinstance(value, OPERATORS) else repr(value)
    if isinstance(value, (FunctionType, MethodType)):
        return f"{_name(value)} {_code(value.__code__)}"
    if isinstance(value, CodeType):
        return _code(value)
    if isinstance(value, BuiltinFunctionType):
        return _name(value)
    if isinstance(value, ModuleType):
        return portable(value.__name__)
    if isinstance(value, (tuple, list, set, frozenset)):
        members = map(identity, value)
        return f"{type(value).__name__} {list(members) if isinstance(value, (tuple, list)) else sorted(members)}"
    if str(getattr(value, "__module__", "")).startswith("torch") and hasattr(value, "__qualname__"):
        return _name(value)
    raise Unsupported(f"a {type(value).__name__} that is known by its address")


def _layout(tensor: Tensor, fixed: str) -> str:
    """`fixed` has a 1 for each size, and then each stride, that the trace holds for alone."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise Unsupported(f"a {type(tensor).__name__}")
    numbers = [n for n, is_fixed in zip((*tensor.shape, *tensor.stride()), fixed, strict=False) if is_fixed == "1"]
    return f"{type(tensor).__name__} {tensor.dtype} {tensor.device} {tensor.requires_grad} {tensor.ndim} {numbers}"


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (type, dict, list, tuple, len, vars, max, min, identity)},
    "present": lambda _: True,
    "layout": _layout,
    "state": lambda _: torch_state(),
}


def conditions_of(guards: Iterable[Guard]) -> Iterator[str]:
    """Expressions whose values decide whether the trace holds for a call. Raises `Unsupported`."""
    yield "state(L)"
    for kind, expression, detail in guards:
        if kind == "SHAPE_ENV":
            yield from detail
        elif kind == "TENSOR_MATCH":
            fixed = "".join("0" if number is None else "1" for numbers in detail for number in numbers)
            yield f"layout({expression}, {fixed!r})"
        elif kind in _BY_KIND:
            yield _BY_KIND[kind].format(expression, detail)
            yield from [f"identity(type({expression}))"] if kind in ("SEQUENCE_LENGTH", "DICT_KEYS_MATCH") else ()
        elif expression and kind != _NOT_CHECKED:
            raise Unsupported(f"the guard {kind}")
