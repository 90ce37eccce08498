"""Named stages of a layer's work, which cost nothing unless someone is watching."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

Observer = Callable[[str], AbstractContextManager[Any]]

_UNWATCHED = nullcontext()
_observers: list[Observer] = []


def stage(name: str) -> AbstractContextManager[Any]:
    return _observers[-1](name) if _observers else _UNWATCHED


@contextmanager
def watching(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
