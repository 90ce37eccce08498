"""One layer of a ComfyUI file: `weight` beside `weight_scale`, and a marker that names the format."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ..kernels.packed_weight import PackedWeight, Segment
from .errors import ANOTHER_FILE, BadFile

Marker = dict[str, Any]


class Written(NamedTuple):
    marker: Marker
    tensors: dict[str, Tensor]  # by the last part of their names


def by_the_host(matrix: Tensor, marker: Marker, layout: str, **options: Any) -> Written:
    """Quantised by one of comfy-kitchen's encoders, which divide by the largest weight."""
    matrix = matrix if matrix.any() else matrix + 1e-20
    return Written(marker, QuantizedTensor.from_float(matrix.contiguous(), layout, **options).state_dict("weight"))


def as_vector(name: str, tensor: Tensor, length: int) -> Tensor:
    if tensor.shape not in ((length,), (length, 1)) and tensor.numel() != 1:
        raise BadFile(f"has {name} in the shape {list(tensor.shape)}, a scheme that Dyno does not know", ANOTHER_FILE)
    if not tensor.is_floating_point() or not tensor.float().isfinite().all():
        raise BadFile(f"is damaged: {name} holds something other than finite numbers")
    return tensor.float().reshape(-1).expand(length).contiguous()


def one_scale(segment: Segment) -> Tensor | None:
    """The scale that all rows share, if they do."""
    scale = segment.row_scale
    return scale[0] if scale is not None and bool((scale == scale[0]).all()) else None


@dataclass
class MarkedLayer:
    """Its tensors leave the file's as they are read, so that one which nobody applied is noticed."""

    tensors: dict[str, Tensor]  # the whole file's
    name: str
    format: str
    marker: Marker | None

    def get(self, part: str) -> Tensor | None:
        return self.tensors.get(f"{self.name}.{part}")

    def take(self, part: str) -> Tensor:
        if self.get(part) is None:
            raise BadFile(f"lacks {self.name}.{part}, which {self.format} needs", ANOTHER_FILE)
        return self.tensors.pop(f"{self.name}.{part}")

    def vector(self, part: str, length: int) -> Tensor:
        return as_vector(f"{self.name}.{part}", self.take(part), length)

    def codes(self, dtype: torch.dtype) -> Tensor:
        weight = self.take("weight")
        if weight.dtype not in (torch.uint8, dtype) or not weight.numel():
            cause = f"can be read in two ways: {self.name} is marked {self.format} but stored as {weight.dtype}"
            raise BadFile(cause, ANOTHER_FILE)
        return weight.view(torch.uint8)

    def rotation(self, cols: int) -> int:
        group = (self.marker or {}).get("convrot_groupsize", 256)
        if group not in (4, 16, 64, 256, 1024, 4096) or cols % group:
            raise BadFile(f"is damaged: {self.name} has {cols} columns, rotated in groups of {str(group)[:40]}")
        return int(group)

    def weight(self, format: str, segment: Segment, rotation: int = 0) -> PackedWeight:
        """The segment, with what any of these formats may say about the layer's input."""
        if self.get("pre_quant_scale") is not None:
            if rotation:
                cause = f"can be read in two ways: {self.name} may scale its input before or after rotating it"
                raise BadFile(cause, ANOTHER_FILE)
            segment = replace(segment, col_scale=self.vector("pre_quant_scale", segment.cols))
        input_scale = None if self.get("input_scale") is None else float(self.vector("input_scale", 1))
        exact = (self.marker or {}).get("full_precision_matrix_mult")
        return PackedWeight(format, (segment,), "never" if exact else "intended", rotation, input_scale=input_scale)
