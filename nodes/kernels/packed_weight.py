"""The one description of a quantised weight that every format is read into.

A `PackedWeight` stands for exactly one dense matrix, `unrotate(segments) + up @ down`. Whatever a format
does to a layer's input is folded into that at load: a scale becomes `col_scale`, a shift joins the bias.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor

# What the file says about quantising a layer's input.
Activations = Literal["intended", "allowed", "never"]

LowRank = tuple[Tensor, Tensor]  # down [rank, cols] and up [rows, rank]

SCALE_FIELDS = ("scales", "zeros", "row_scale", "col_scale", "shifted_sums")
# What SVDQuant adds to a GELU's output, so that four unsigned bits can hold it.
GELU_SHIFT = 0.171875


@dataclass(frozen=True)
class Segment:
    """A rectangle of a weight: `(code * scales + zeros) * row_scale * col_scale`, everything row-major."""

    codec: str
    codes: Tensor  # uint8 [rows, bytes a row]
    cols: int
    top: int = 0
    left: int = 0
    scales: Tensor | None = None  # [rows, groups]; floats, or bytes that hold E4M3 (for mxfp8, E8M0)
    zeros: Tensor | None = None  # like scales
    row_scale: Tensor | None = None  # float32 [rows]
    col_scale: Tensor | None = None  # float32 [cols]
    # These two matter only to a 4-bit product.
    rows_share_scale: bool = False
    shifted_sums: Tensor | None = None  # float32 [rows]: the segment times an input of GELU_SHIFT, if it follows a GELU

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    def _mapped(self, change: Callable[[Tensor], Tensor], fields: tuple[str, ...]) -> Segment:
        changed: dict[str, Any] = {f: change(getattr(self, f)) for f in fields if getattr(self, f) is not None}
        return replace(self, **changed)

    def take_rows(self, index: slice | Tensor) -> Segment:
        by_row = "codes", "scales", "zeros", "row_scale", "shifted_sums"
        return self._mapped(lambda tensor: tensor[index].contiguous(), by_row)

    def to(self, device: torch.device) -> Segment:
        return self._mapped(lambda tensor: tensor.to(device), ("codes", *SCALE_FIELDS))


@dataclass(frozen=True)
class PackedWeight:
    format: str  # gguf, nvfp4, svdquant, int8, fp8 and so on
    segments: tuple[Segment, ...]
    activations: Activations = "intended"
    rotation: int = 0  # width of the column groups that were rotated before quantising
    # Where segments have their own, a factor has one more dimension, in front.
    down: Tensor | None = None  # [rank, cols]
    up: Tensor | None = None  # [rows, rank]
    # Calibrated beforehand, for 4-bit activations.
    # torch.compile compares weights' plans, and this differs in every block.
    input_scale: float | None = field(default=None, compare=False)

    @cached_property
    def shape(self) -> tuple[int, int]:
        last = self.segments[-1]
        return last.top + last.rows, last.left + last.cols

    @cached_property
    def device(self) -> torch.device:
        return self.segments[0].codes.device

    @property
    def factors(self) -> list[LowRank | None]:
        """For each segment. It takes its own rows and columns of their product."""
        down, up = self.down, self.up
        if down is None or up is None:
            return [None] * len(self.segments)
        return [(down[i] if down.ndim == 3 else down, up[i] if up.ndim == 3 else up) for i in range(len(self.segments))]

    def to(self, device: torch.device) -> PackedWeight:
        down, up = (None if factor is None else factor.to(device) for factor in (self.down, self.up))
        return replace(self, segments=tuple(segment.to(device) for segment in self.segments), down=down, up=up)

    def take_rows(self, index: slice | Tensor) -> PackedWeight:
        (segment,) = self.segments
        return replace(self, segments=(segment.take_rows(index),), up=None if self.up is None else self.up[index])


def can_join(weights: Sequence[object]) -> bool:
    packed = [w for w in weights if isinstance(w, PackedWeight)]
    simple = all(w.down is None for w in packed) or all(len(w.segments) == 1 for w in packed)
    return len(packed) == len(weights) and len({w.rotation for w in packed}) == 1 and simple


def _joined_factors(weights: Sequence[PackedWeight], dim: int) -> LowRank | tuple[None, None]:
    if not (known := [w.down for w in weights if w.down is not None]):
        return None, None
    rank, downs, ups = max(map(len, known)), [], []
    for weight in weights:
        rows, cols = weight.shape
        ((down, up),) = (own or (known[0].new_zeros(0, cols), known[0].new_zeros(rows, 0)) for own in weight.factors)
        downs.append(torch.nn.functional.pad(down, (0, 0, 0, rank - len(down))))
        ups.append(torch.nn.functional.pad(up, (0, rank - len(down))))
    return (torch.stack(downs), torch.cat(ups)) if dim == 0 else (torch.cat(downs, dim=1), torch.stack(ups))


def join(weights: Sequence[PackedWeight], dim: int) -> PackedWeight:
    """The weight that `torch.cat` of the dense ones would give."""
    segments: list[Segment] = []
    down, up = _joined_factors(weights, dim)
    top = left = 0
    for weight in weights:
        height, width = weight.shape
        segments += [replace(s, top=s.top + top, left=s.left + left) for s in weight.segments]
        top, left = (top + height, 0) if dim == 0 else (0, left + width)
    return replace(
        weights[0],
        segments=tuple(segments),
        activations="never" if any(w.activations == "never" for w in weights) else weights[0].activations,
        down=down,
        up=up,
        input_scale=None,
    )
