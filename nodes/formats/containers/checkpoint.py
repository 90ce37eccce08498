"""A model file, mapped into memory. Tensors are views of the mapping, so opening one reads no weights."""

from __future__ import annotations

import math
import mmap
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import BadFile

# Well above any real model, and low enough that no header takes long to refuse. The largest whole checkpoints
# have under 10,000 tensors and about 10 MB of header.
MAX_HEADER_BYTES = 100 << 20
MAX_HEADER_VALUES = 1_000_000
MAX_TENSORS = 30_000
MAX_BLOCKS = 128  # in one list; the deepest networks have 60 to 80
MAX_NAME_LENGTH, MAX_NAME_PARTS = 512, 24
MAX_DIMENSIONS = 8
MAX_TENSOR_ELEMENTS = 1 << 40


class Blocks(NamedTuple):
    """A GGUF tensor in one of GGML's block types."""

    type: str
    shape: tuple[int, ...]
    data: Tensor  # uint8, flat


class Span(NamedTuple):
    """Where a tensor lies in its file."""

    start: int
    end: int
    name: str
    shape: tuple[int, ...]
    slack: int = 0  # bytes by which a row's end may be off, where rows share blocks


@dataclass
class Checkpoint:
    memories: list[mmap.mmap]  # one for each shard
    container: str  # gguf or safetensors
    metadata: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Any] = field(default_factory=dict)  # Tensor or Blocks

    def release_pages(self) -> None:
        """Stop counting what has been read against this process. Views stay valid."""
        for memory in self.memories if hasattr(mmap, "MADV_DONTNEED") else ():
            memory.madvise(mmap.MADV_DONTNEED)


def view(memory: mmap.mmap, span: Span, dtype: torch.dtype) -> Tensor:
    if span.end > len(memory):
        raise BadFile(f"is truncated: {span.name[:200]} ends at byte {span.end:,} of {len(memory):,}")
    if span.start == span.end:
        return torch.empty(0, dtype=dtype)
    data = torch.frombuffer(memory, dtype=torch.uint8, count=span.end - span.start, offset=span.start)
    return (data.clone() if span.start % dtype.itemsize else data).view(dtype)


def absurd(what: str) -> BadFile:
    return BadFile(f"has a damaged header: it claims {what}")


def element_count(name: str, shape: Any) -> int:
    if len(name) > MAX_NAME_LENGTH or name.count(".") > MAX_NAME_PARTS:
        raise absurd(f"the absurd name {name[:200]}")
    valid = isinstance(shape, (list, tuple)) and len(shape) <= MAX_DIMENSIONS
    if not valid or not all(type(n) is int and n >= 0 for n in shape):
        raise absurd(f"that {name[:200]} has the shape {str(shape)[:80]}")
    if math.prod(max(n, 1) for n in shape) > MAX_TENSOR_ELEMENTS:
        raise absurd(f"that {name[:200]} has the absurd size {str(shape)[:80]}")
    return math.prod(shape)


def in_file_order(spans: list[Span]) -> list[Span]:
    """Without the empty ones. Tensors that share bytes mean a damaged header, and would give a wrong picture."""
    spans = sorted(span for span in spans if span.end > span.start)
    for span, following in pairwise(spans):
        if following.start < span.end:
            raise absurd(f"that {span.name[:200]} and {following.name[:200]} share their bytes")
    return spans


def refuse_gaps(spans: list[Span], data_start: int, alignment: int) -> None:
    """Tensors lie end to end. A gap means that the header has lost one, or in a GGUF that it has the wrong type."""
    for span, following in pairwise([Span(0, data_start, "the header", ()), *spans]):
        if following.start - span.end >= alignment:
            raise absurd(f"places that leave {following.start - span.end:,} bytes unused after {span.name[:200]}")


def numbered_lists(names: Iterable[str]) -> dict[str, set[int]]:
    """For each list of modules, such as `single_blocks`, the numbers that occur in it."""
    lists = defaultdict(set)
    for name in names:
        for match in re.finditer(r"\.([0-9]{1,9})(?=\.)", name[:MAX_NAME_LENGTH]):
            lists[name[: match.start()]].add(int(match[1]))
    return lists


def refuse_endless_lists(names: Iterable[str]) -> None:
    """ComfyUI would build every block that a header names, before anything could be checked against them."""
    sizes = {name: len(numbers) for name, numbers in numbered_lists(names).items() if not name.endswith("experts")}
    in_a_unet = sum(size for name, size in sizes.items() if name.endswith(".transformer_blocks"))
    for name, size in (sizes | {"its lists of transformer blocks": in_a_unet}).items():
        if size > MAX_BLOCKS:
            raise absurd(f"{size:,} blocks in {name[:200]}, and Dyno reads up to {MAX_BLOCKS}")
