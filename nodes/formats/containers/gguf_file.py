"""Reads GGUF. The `gguf` package's reader trusts the counts in a header, so a damaged one can hang it."""

from __future__ import annotations

import mmap
import struct
from typing import Any

import gguf
import torch

from ..errors import BadFile
from .checkpoint import (
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    MAX_TENSORS,
    Blocks,
    Checkpoint,
    absurd,
    check_apart,
    element_count,
)

MAX_ARRAY_LENGTH = 1 << 22  # the largest vocabularies have 2**18 tokens
MAX_NESTING = 4

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN_TYPES = {
    0: torch.float32, 1: torch.float16, 30: torch.bfloat16, 28: torch.float64,
    24: torch.int8, 25: torch.int16, 26: torch.int32, 27: torch.int64,
}  # fmt: skip


class _Header:
    def __init__(self, memory: mmap.mmap) -> None:
        self.memory = memory
        self.at = 4

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > MAX_HEADER_BYTES:
            raise absurd(f"the absurd size of {self.at:,} bytes")
        if self.at > len(self.memory):
            raise BadFile(f"is truncated: it ends inside its header, at byte {len(self.memory):,}")
        return self.memory[self.at - size : self.at]

    def numbers(self, code: str, count: int) -> list[Any]:
        return list(struct.unpack(f"<{count}{code}", self.take(count * struct.calcsize("<" + code))))

    def count(self, code: str, limit: int, what: str) -> int:
        (count,) = self.numbers(code, 1)
        if count > limit:
            raise absurd(f"the absurd number of {count:,} {what}")
        return count

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode("utf-8", errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind], 1)[0]
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth == MAX_NESTING:
            raise absurd(f"a value of type {kind}, {depth} arrays deep")
        (kind,) = self.numbers("I", 1)
        length = self.count("Q", MAX_ARRAY_LENGTH, "items in an array")
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind], length)
        return [self.value(kind, depth + 1) for _ in range(length)]


def _block_type(name: str, type_id: int) -> tuple[str, int, int]:
    """Its name, and the weights and bytes in a block."""
    if type_id not in gguf.GGML_QUANT_SIZES:
        raise BadFile(
            f"stores {name[:200]} as GGML type {type_id}, which the installed gguf package does not know",
            "Run `pip install -U gguf` in ComfyUI's Python, or use a Q4_K_M or Q8_0 file of this model.",
        )
    kind = gguf.GGMLQuantizationType(type_id)
    return kind.name, *gguf.GGML_QUANT_SIZES[kind]


def read(memory: mmap.mmap) -> Checkpoint:
    header = _Header(memory)
    (version,) = header.numbers("I", 1)
    if version not in (2, 3):
        raise BadFile(
            f"is GGUF version {version}; Dyno reads 2 and 3, little-endian", "Use another file of this model."
        )
    tensor_count = header.count("Q", MAX_TENSORS, "tensors")
    checkpoint = Checkpoint(memory, "gguf")
    for _ in range(header.count("Q", MAX_TENSORS, "metadata entries")):
        key = header.text()
        checkpoint.metadata[key] = header.value(*header.numbers("I", 1))

    entries: list[tuple[Any, ...]] = []
    for _ in range(tensor_count):
        name = header.text()
        shape = header.numbers("Q", header.count("I", MAX_DIMENSIONS, "dimensions"))[::-1]
        entries.append((name, shape, *header.numbers("I", 1), *header.numbers("Q", 1)))
    alignment = checkpoint.metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise absurd(f"an alignment of {str(alignment)[:40]}")
    data_start = header.at + -header.at % alignment

    spans = []
    for name, shape, type_id, offset in entries:
        count = element_count(name, shape)
        # Converters flatten tensors whose rows do not hold whole blocks, and note the true shape.
        shape = checkpoint.metadata.get(f"comfy.gguf.orig_shape.{name}", shape)
        if element_count(name, shape) != count or name in checkpoint.tensors:
            raise absurd(f"two different things about {name[:200]}")
        if type_id in _PLAIN_TYPES:
            dtype = _PLAIN_TYPES[type_id]
            size = count * dtype.itemsize
            checkpoint.tensors[name] = checkpoint.view(name, data_start + offset, size, dtype).view(shape)
        else:
            kind, weights, block_size = _block_type(name, type_id)
            if count % weights or not count:
                raise absurd(f"that {name[:200]} has {count} weights in blocks of {weights}")
            size = count // weights * block_size
            data = checkpoint.view(name, data_start + offset, size, torch.uint8)
            checkpoint.tensors[name] = Blocks(kind, tuple(shape), data)
        spans.append((offset, offset + size, name))
    check_apart(spans)
    return checkpoint
