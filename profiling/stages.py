"""Named stages of a layer's work, which cost nothing unless someone is watching."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

Observer = Callable[..., AbstractContextManager[Any]]

_UNWATCHED = nullcontext()
_observers: list[Observer] = []


def kind_of_layer(name: str) -> str:
    """What the same layer is called in every block: `layers.3.attention.qkv` is an `attention.qkv`."""
    return re.sub(r"^.*(blocks|layers|refiner)\.\d+\.|^diffusion_model\.", "", name.rstrip("."))


def is_watched() -> bool:
    return bool(_observers)


def stage(name: str, *details: object) -> AbstractContextManager[Any]:
    return _observers[-1](name, *details) if _observers else _UNWATCHED


@contextmanager
def watching(observer: Observer) -> Iterator[None]:
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)
