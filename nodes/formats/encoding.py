"""Quantises a dense matrix to one of GGUF's types, or to a format that ComfyUI reads."""

from __future__ import annotations

import torch
from torch import Tensor

from ..kernels import ggml_encode
from ..kernels.ggml import BLOCK_TYPES
from ..kernels.packed_weight import PackedWeight, Segment
from ..kernels.rounding import Moments
from . import fp8, int8, native, nvfp4
from .marked_layer import MarkedLayer

_ENCODERS = {"int8": int8.encode, "fp8": fp8.encode, "nvfp4": nvfp4.encode}
FORMATS = tuple(_ENCODERS)
_AT_ONCE = 1 << 24  # weights. The search for scales holds several float32 copies


def can_encode(shape: tuple[int, ...], kind: str) -> bool:
    if kind in BLOCK_TYPES:
        return shape[1] % BLOCK_TYPES[kind].weights == 0
    return not any(size % 16 for size in shape)


def encoded_bytes(shape: tuple[int, ...], kind: str) -> int:
    """In a file, with its scales."""
    rows, cols = shape
    if kind in BLOCK_TYPES:
        return rows * cols // BLOCK_TYPES[kind].weights * BLOCK_TYPES[kind].size
    if kind == "nvfp4":
        return rows * cols // 2 + (rows + -rows % 128) * (cols + -cols % 64) // nvfp4.GROUP + 4
    return rows * cols + (4 * rows if kind == "int8" else 4)


def encode(matrix: Tensor, kind: str, moments: Moments | None = None, room: Tensor | None = None) -> PackedWeight:
    """The result is on the CPU. In int8 and FP8 the error is too small for `moments` to matter.
    `room` takes the codes of those two: a byte for each weight."""
    if kind in BLOCK_TYPES:
        parts = matrix.split(max(1, _AT_ONCE // matrix.shape[1]))
        codes = torch.cat([ggml_encode.encode(part, kind, moments).cpu() for part in parts])
        return PackedWeight("gguf", (Segment(kind, codes, matrix.shape[1]),), activations="allowed")
    if kind == "nvfp4" and moments is not None:
        return nvfp4.encode_calibrated(matrix, moments).to(torch.device("cpu"))
    marker, tensors = _ENCODERS[kind](matrix)
    if room is not None:
        codes = tensors["weight"]
        tensors["weight"] = room.view(codes.dtype).view(codes.shape).copy_(codes)
    tensors = {f"layer.{part}": tensor.cpu() for part, tensor in tensors.items()}
    return native.READERS[marker["format"]](MarkedLayer(tensors, "layer", marker["format"], marker))
