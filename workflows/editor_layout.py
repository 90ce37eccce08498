"""Finds a free place on the editor's canvas for a new node."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from .files import Saved

Box = tuple[float, float, float, float]  # left, top, width and height
Size = tuple[int, int]

_TITLE = 30  # a node's bar lies above its position
_GAP, _STEP = 30, 100
_REACH = 20  # steps from the place beside a node, in each direction
# The nearest first. A step to the left counts thrice, since links would then run backwards.
_STEPS = sorted(
    itertools.product(range(-_REACH, _REACH + 1), repeat=2),
    key=lambda step: max(step[0], -3 * step[0]) ** 2 + step[1] ** 2,
)


def size_of(kind: str) -> Size:
    """At least what either renderer gives it, or it would grow over its neighbours. A browser test holds that."""
    return (400, 390) if kind == "DynoSpeedUp" else (340, 230)


def _pair(value: Any) -> tuple[float, float]:
    """An older editor saved [x, y] as {"0": x, "1": y}."""
    x, y = [*value.values()][:2] if isinstance(value, dict) else (value or (0, 0))[:2]
    return x, y


def _with_title(position: Any, size: Any) -> Box:
    (x, y), (width, height) = _pair(position), _pair(size)
    return x, y - _TITLE, width, height + _TITLE


def _touching(boxes: Iterable[Box], box: Box, margin: float) -> Iterable[Box]:
    left, top, right, bottom = box[0] - margin, box[1] - margin, box[0] + box[2] + margin, box[1] + box[3] + margin
    return ((x, y, w, h) for x, y, w, h in boxes if x < right and left < x + w and y < bottom and top < y + h)


class Layout:
    """What is on one graph's canvas. A group counts as full, since a node inside it is moved and muted with it."""

    def __init__(self, graph: Saved) -> None:
        frames = [*(graph.get("groups") or ()), graph.get("inputNode"), graph.get("outputNode")]
        self.boxes: list[Box] = [_with_title(node.get("pos"), node.get("size")) for node in graph["nodes"]]
        self.boxes += [tuple(frame["bounding"]) for frame in frames if frame and len(frame.get("bounding") or ()) == 4]

    def take(self, size: Size, near: Saved) -> list[float]:
        """The position that is nearest to the left of that node, or failing that one above all."""
        x, y = _pair(near.get("pos"))
        x -= size[0] + 2 * _GAP
        around = list(_touching(self.boxes, _with_title((x, y), size), _REACH * _STEP + _GAP))
        places = ([x + _STEP * across, y + _STEP * down] for across, down in _STEPS)
        free = (place for place in places if not any(_touching(around, _with_title(place, size), _GAP)))
        place = next(free, None) or [x, min(box[1] for box in self.boxes) - size[1] - _GAP]
        self.boxes.append(_with_title(place, size))
        return place
