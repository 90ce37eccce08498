"""Reads GGUF. The `gguf` package's reader trusts the counts in a header, so a damaged one can hang it."""

from __future__ import annotations

import math
import mmap
import struct
from typing import Any

import gguf
import torch

from ..errors import BadFile
from .checkpoint import (
    MAX_DIMENSIONS,
    MAX_HEADER_BYTES,
    MAX_HEADER_VALUES,
    MAX_TENSORS,
    Blocks,
    Checkpoint,
    Span,
    absurd,
    element_count,
    in_file_order,
    refuse_endless_lists,
    refuse_gaps,
    view,
)
from .unfinished import refuse_unfinished

MAX_NESTING = 4
# In a whole header. The largest vocabularies have 2**18 tokens, two numbers for each, and twice as many merges.
_LIMITS = {"numbers": 2 * MAX_HEADER_VALUES, "strings": MAX_HEADER_VALUES, "arrays": MAX_TENSORS}
TRUE_SHAPE = "comfy.gguf.orig_shape."
_LENGTH = struct.Struct("<Q")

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
        self.counts = dict.fromkeys(_LIMITS, 0)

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

    def texts(self, count: int) -> list[str]:
        """`text` many times over, for a vocabulary, in a third of the time."""
        memory, at, end = self.memory, self.at, min(len(self.memory), MAX_HEADER_BYTES)
        found: list[str] = []
        for _ in range(count):
            if at + 8 > end or (following := at + 8 + _LENGTH.unpack_from(memory, at)[0]) > end:
                break
            found.append(memory[at + 8 : following].decode("utf-8", "replace"))
            at = following
        self.at = at
        return found + [self.text() for _ in range(count - len(found))]  # which says what is wrong

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind], 1)[0]
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth == MAX_NESTING:
            raise absurd(f"a value of type {kind}, {depth} arrays deep")
        (kind,), (length,) = self.numbers("I", 1), self.numbers("Q", 1)
        what = "numbers" if kind in _NUMBERS else "strings" if kind == _STRING else "arrays"
        self.counts[what] += length
        if self.counts[what] > _LIMITS[what]:
            raise absurd(f"the absurd number of {self.counts[what]:,} {what}")
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind], length)
        return self.texts(length) if kind == _STRING else [self.value(kind, depth + 1) for _ in range(length)]


def _block_type(name: str, type_id: int) -> tuple[str, int, int]:
    """Its name, and the weights and bytes in a block."""
    if type_id not in gguf.GGML_QUANT_SIZES:
        raise BadFile(
            f"stores {name[:200]} as GGML type {type_id}, which the installed gguf package does not know",
            "Run `pip install -U gguf` in ComfyUI's Python, or use a Q4_K_M or Q8_0 file of this model.",
        )
    kind = gguf.GGMLQuantizationType(type_id)
    return kind.name, *gguf.GGML_QUANT_SIZES[kind]


def _refuse_wrong_last_type(spans: list[Span], file_size: int, alignment: int) -> None:
    """Other bytes may follow the last tensor, unless they are just what another type would need."""
    if spans and file_size - (last := spans[-1]).end >= alignment:
        sizes = {math.prod(last.shape) * size / weights for weights, size in gguf.GGML_QUANT_SIZES.values()}
        if any(file_size - last.start in (size, size + -size % alignment) for size in sizes):
            raise absurd(f"a type that leaves {file_size - last.end:,} bytes unused after {last.name[:200]}")


def read(memory: mmap.mmap) -> Checkpoint:
    header = _Header(memory)
    (version,) = header.numbers("I", 1)
    if version not in (2, 3):
        raise BadFile(
            f"is GGUF version {version}; Dyno reads 2 and 3, little-endian", "Use another file of this model."
        )
    tensor_count = header.count("Q", MAX_TENSORS, "tensors")
    checkpoint = Checkpoint([memory], "gguf")
    for _ in range(header.count("Q", MAX_TENSORS, "metadata entries")):
        key = header.text()
        checkpoint.metadata[key] = header.value(*header.numbers("I", 1))

    entries: list[tuple[Any, ...]] = []
    for _ in range(tensor_count):
        name = header.text()
        shape = header.numbers("Q", header.count("I", MAX_DIMENSIONS, "dimensions"))[::-1]
        entries.append((name, shape, *header.numbers("I", 1), *header.numbers("Q", 1)))
    refuse_endless_lists(name for name, *_ in entries)
    alignment = checkpoint.metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment <= 0:
        raise absurd(f"an alignment of {str(alignment)[:40]}")
    data_start = header.at + -header.at % alignment

    spans = []
    for name, shape, type_id, offset in entries:
        count = element_count(name, shape)
        if name in checkpoint.tensors:
            raise absurd(f"two different things about {name[:200]}")
        start = data_start + offset
        if type_id in _PLAIN_TYPES or not count:
            dtype = _PLAIN_TYPES.get(type_id, torch.float32)
            spans.append(Span(start, start + count * dtype.itemsize, name, tuple(shape)))
            checkpoint.tensors[name] = view(memory, spans[-1], dtype).view(shape)
        else:
            kind, weights, block_size = _block_type(name, type_id)
            if count % weights:
                raise absurd(f"that {name[:200]} has {count} weights in blocks of {weights}")
            spans.append(Span(start, start + count // weights * block_size, name, tuple(shape)))
            checkpoint.tensors[name] = Blocks(kind, tuple(shape), view(memory, spans[-1], torch.uint8))
    spans = in_file_order(spans)
    refuse_gaps(spans, data_start, alignment)
    _refuse_wrong_last_type(spans, len(memory), alignment)
    refuse_unfinished(memory, [_with_true_rows(span, checkpoint.metadata) for span in spans])
    return checkpoint


def _with_true_rows(span: Span, metadata: dict[str, Any]) -> Span:
    """A flattened tensor's rows are not the model's, and zeros that the model has of its own follow the model's."""
    if span.shape[1:] != (256,):
        return span
    if (shape := metadata.get(TRUE_SHAPE + span.name)) is not None and element_count(span.name, shape):
        return span._replace(shape=tuple(shape), slack=(span.end - span.start) // span.shape[0])
    return span._replace(shape=(1,)) if metadata.get("split.no") else span  # only the first shard says


def restore_shapes(checkpoint: Checkpoint) -> None:
    """Converters flatten tensors whose rows do not hold whole blocks, and note the true shape."""
    for name, tensor in checkpoint.tensors.items():
        if (shape := checkpoint.metadata.get(TRUE_SHAPE + name)) is None:
            continue
        if element_count(name, shape) != math.prod(tensor.shape):
            raise absurd(f"two different things about {name[:200]}")
        checkpoint.tensors[name] = (
            tensor._replace(shape=tuple(shape)) if isinstance(tensor, Blocks) else tensor.view(shape)
        )
