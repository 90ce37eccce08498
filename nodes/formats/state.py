"""A model's tensors on their way from the file's conventions to ComfyUI's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...profiling.finding import Finding
from ..kernels import dequantise
from ..kernels.packed_weight import PackedWeight, can_join, join

Value = Tensor | PackedWeight


@dataclass
class State:
    values: dict[str, Value]
    findings: list[Finding] = field(default_factory=list)


def as_dense(value: Value, dtype: torch.dtype = torch.float32) -> Tensor:
    return dequantise.dense(value, dtype) if isinstance(value, PackedWeight) else value


def take_rows(value: Value, index: slice | Tensor) -> Value:
    return value.take_rows(index) if isinstance(value, PackedWeight) else value[index]


def concatenate(values: Sequence[Value], dim: int = 0) -> Value:
    if len(values) == 1:
        return values[0]
    if can_join(values):
        return join([v for v in values if isinstance(v, PackedWeight)], dim)
    return torch.cat([as_dense(v) for v in values], dim)
