"""The functions of ComfyUI's that a block's Python calls. A replay runs none of them, so it would not notice that
another pack has replaced one since."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from functools import partial
from types import CodeType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

_serials: WeakKeyDictionary[Any, int] = WeakKeyDictionary()  # an id could pass to a freed function's successor
_next_serial = itertools.count()


def _is_the_hosts(name: str | None) -> bool:
    return str(name).partition(".")[0] == "comfy"


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _called_by(function: FunctionType) -> Iterator[Any]:
    """Whatever it could reach by name, such as `attention` or `comfy.ldm.common_dit.rms_norm`."""
    names = list(dict.fromkeys(_names(function.__code__)))
    spaces, seen = [function.__globals__], set[str]()
    for space in spaces:
        for value in (space[name] for name in names if name in space):
            if not isinstance(value, ModuleType):
                yield value
            elif _is_the_hosts(value.__name__) and value.__name__ not in seen:
                seen.add(value.__name__)
                spaces.append(vars(value))


def functions_behind(modules: Iterable[object]) -> int:
    """A number that stands for all the functions that these modules may call."""
    kinds = dict.fromkeys(map(type, modules))
    classes = dict.fromkeys(base for kind in kinds for base in kind.__mro__ if _is_the_hosts(base.__module__))
    waiting, found = [value for each in classes for value in vars(each).values()], dict[Any, int]()
    for value in waiting:
        if isinstance(value, FunctionType | partial) and value not in found:
            found[value] = _serials.setdefault(value, next(_next_serial))
            if isinstance(value, FunctionType) and _is_the_hosts(value.__globals__.get("__name__")):
                waiting += _called_by(value)
    return hash(tuple(found.values()))
