"""A model file, mapped into memory. Tensors are views of the mapping, so opening one reads no weights."""

from __future__ import annotations

import math
import mmap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import BadFile

# Far above any real model: the largest have a few thousand tensors and about 10 MB of header.
MAX_HEADER_BYTES = 256 << 20
MAX_TENSORS = 200_000
MAX_DIMENSIONS = 8
MAX_TENSOR_ELEMENTS = 1 << 40


class Blocks(NamedTuple):
    """A GGUF tensor in one of GGML's block types."""

    type: str
    shape: tuple[int, ...]
    data: Tensor  # uint8, flat


@dataclass
class Checkpoint:
    memory: mmap.mmap
    container: str  # gguf or safetensors
    metadata: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)  # Tensor or Blocks

    def view(self, name: str, start: int, size: int, dtype: torch.dtype) -> Tensor:
        if start + size > len(self.memory):
            raise BadFile(f"is truncated: {name[:200]} ends at byte {start + size:,} of {len(self.memory):,}")
        if size == 0:
            return torch.empty(0, dtype=dtype)
        data = torch.frombuffer(self.memory, dtype=torch.uint8, count=size, offset=start)
        return (data.clone() if start % dtype.itemsize else data).view(dtype)

    def release_pages(self) -> None:
        """Stop counting what has been read against this process. Views stay valid."""
        if hasattr(mmap, "MADV_DONTNEED"):
            self.memory.madvise(mmap.MADV_DONTNEED)


def absurd(what: str) -> BadFile:
    return BadFile(f"has a damaged header: it claims {what}")


def element_count(name: str, shape: Any) -> int:
    valid = isinstance(shape, (list, tuple)) and len(shape) <= MAX_DIMENSIONS
    if not valid or not all(type(n) is int and n >= 0 for n in shape):
        raise absurd(f"that {name[:200]} has the shape {str(shape)[:80]}")
    if math.prod(max(n, 1) for n in shape) > MAX_TENSOR_ELEMENTS:
        raise absurd(f"that {name[:200]} has the absurd size {str(shape)[:80]}")
    return math.prod(shape)


def check_apart(spans: list[tuple[int, int, str]]) -> None:
    """Tensors that share bytes mean a damaged header, and would give a wrong picture."""
    spans = sorted(span for span in spans if span[1] > span[0])
    for (_, end, name), (start, _, following) in zip(spans, spans[1:], strict=False):
        if start < end:
            raise absurd(f"that {name[:200]} and {following[:200]} share their bytes")
