"""What the host reads of a file to tell which network it holds. A file that Dyno writes must leave all that alone.

The host's own detection is asked, so this holds for networks that are newer than Dyno too."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import comfy.model_detection
import torch

Shapes = dict[str, tuple[int, ...]]

# The host knows PixelDiT only by a prefix that its network's own names lack.
_PREFIXES = {"pixeldit_t2i": "core."}


def prefix_of(config: Any) -> str:
    return _PREFIXES.get(config.unet_config.get("image_model"), "")


class _Watched(dict):
    """Notes the keys that it is asked about."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(values)
        self.asked: set[str] = set()

    def __contains__(self, key: Any) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def _outline(shapes: Shapes) -> _Watched:
    return _Watched({name: torch.zeros(()).expand(shape) for name, shape in shapes.items()})


def _detected(tensors: dict[str, Any], metadata: dict[str, str] | None = None) -> dict[str, Any] | None:
    try:
        return comfy.model_detection.detect_unet_config(tensors, "", metadata)
    except (LookupError, AttributeError, ValueError, TypeError, ArithmeticError):  # at sizes that it does not know
        return None


def header_keys(shapes: Shapes) -> set[str]:
    """The entries of a file's header from which this network takes settings."""
    _detected(_outline(shapes), header := _Watched({}))
    return header.asked


def measured_by_width(shapes: Shapes, matrices: Collection[str]) -> set[str]:
    """Those of the matrices that would make the host build another network if they were stored half as wide."""
    tensors = _outline(shapes)
    expected = _detected(tensors)
    return {
        name
        for name in tensors.asked.intersection(matrices)
        if _detected(tensors | {name: tensors[name][:, ::2]}) != expected
    }
