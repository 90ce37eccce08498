"""The inside of comfy-kitchen's `QuantizedTensor`."""

from __future__ import annotations

from comfy.quant_ops import QuantizedTensor
from torch import Tensor


def codes_of(tensor: Tensor) -> Tensor:
    """What it stores, without its scales. Any other tensor stores itself."""
    return tensor._qdata if isinstance(tensor, QuantizedTensor) else tensor


def has_layout(tensor: object, layout: str) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor._layout_cls == layout
