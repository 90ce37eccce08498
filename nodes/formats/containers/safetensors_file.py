"""Reads and writes safetensors. The library refuses bytes after the last tensor, which published models have, and
writes only what is all in memory."""

from __future__ import annotations

import json
import math
import mmap
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...host.outputs import require_disk
from ..errors import BadFile
from .checkpoint import (
    MAX_HEADER_BYTES,
    MAX_HEADER_VALUES,
    MAX_TENSORS,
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

_MAX_CONTAINERS = 250_000  # arrays and objects, which are the slowest values to parse. A tensor needs three.
_MOST_PADDING = 1 << 16  # the format allows none, but tools that align tensors to pages add some
_TORCH_NAMES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64",
    "I64": "int64", "I32": "int32", "I16": "int16", "I8": "int8", "BOOL": "bool",
    "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
}  # fmt: skip
DTYPES = {name: getattr(torch, attribute) for name, attribute in _TORCH_NAMES.items() if hasattr(torch, attribute)}


def parse_json(text: Any, what: str) -> dict[str, Any]:
    if isinstance(text, str):
        text = text.encode(errors="replace")
    for marks, limit in ((b",", MAX_HEADER_VALUES), (b"[{", _MAX_CONTAINERS)) if isinstance(text, bytes) else ():
        if (values := sum(map(text.count, marks))) > limit:
            raise absurd(f"the absurd number of {values:,} values in {what}")
    try:
        value = json.loads(text)
    except (ValueError, TypeError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise BadFile(f"is damaged: {what} is not a JSON object")
    return value


def read(memory: mmap.mmap) -> Checkpoint:
    length = int.from_bytes(memory[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise absurd(f"the absurd size of {length:,} bytes")
    if 8 + length > len(memory):
        raise BadFile(f"is truncated: its header needs {8 + length:,} bytes and the file has {len(memory):,}")
    header = parse_json(memory[8 : 8 + length], "its header")
    metadata = header.pop("__metadata__", None)
    if len(header) > MAX_TENSORS:
        raise absurd(f"{len(header):,} tensors")
    refuse_endless_lists(header)

    checkpoint = Checkpoint([memory], "safetensors", metadata if isinstance(metadata, dict) else {})
    spans = []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(kind), "shape": shape, "data_offsets": [int(start), int(end)]} if start >= 0:
                count = element_count(name, shape)
            case _:
                raise absurd(f"a tensor {name[:200]} without a type, a shape and a place")
        if kind not in DTYPES:
            raise BadFile(
                f"stores {name[:200]} as {kind[:40]}, which Dyno cannot read", "Use another file of this model."
            )
        if end - start != count * DTYPES[kind].itemsize:
            raise absurd(f"{end - start:,} bytes for {name[:200]}, whose shape is {shape}")
        spans.append(Span(8 + length + start, 8 + length + end, name, tuple(shape)))
        checkpoint.tensors[name] = view(memory, spans[-1], DTYPES[kind]).view(shape)
    spans = in_file_order(spans)
    refuse_gaps(spans, 8 + length, _MOST_PADDING)
    refuse_unfinished(memory, spans)
    return checkpoint


def write(path: Path, tensors: Callable[[], Iterable[tuple[str, Tensor]]], metadata: dict[str, str]) -> None:
    """`tensors` is gone through twice, since the header comes first. The caller sees to it that the file is whole."""
    names = {dtype: name for name, dtype in DTYPES.items()}
    found = [(name, names[tensor.dtype], list(tensor.shape), tensor.nbytes) for name, tensor in tensors()]
    header: dict[str, Any] = {"__metadata__": metadata | {"format": "pt"}}
    size = 0
    # The format allows no gaps, so this order keeps each tensor aligned, and large ones to 16 bytes for the kernels.
    for name, kind, shape, length in sorted(found, key=lambda entry: -math.gcd(entry[3], 16)):
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [size, size := size + length]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % 16)
    require_disk(path, size)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, tensor in tensors():
            start, end = header[name]["data_offsets"]
            if end - start != tensor.nbytes:
                raise RuntimeError(f"{name} changed while it was being written. Run it again.")
            file.seek(8 + len(text) + start)
            file.write(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data if tensor.nbytes else b"")
