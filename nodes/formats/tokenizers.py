"""Tokenizers that ComfyUI expects inside a text encoder's file, rebuilt from GGUF's vocabulary."""

from __future__ import annotations

import base64
import json
import struct
from typing import Any

import torch
from torch import Tensor

from .errors import BadFile

_CONTROL, _BYTE = 3, 6  # token types, numbered alike in GGUF and SentencePiece


def _vocabulary(metadata: dict[str, Any], *names: str) -> list[Any]:
    lists: list[Any] = [metadata.get(f"tokenizer.ggml.{name}") for name in names]
    if not all(isinstance(items, list) and len(items) == len(lists[0]) for items in lists):
        raise BadFile("holds no vocabulary, and ComfyUI has none for this encoder", "Convert it again with llama.cpp.")
    return list(zip(*lists, strict=True))


def _varint(number: int) -> bytes:
    number &= 2**64 - 1
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def _field(number: int, value: bytes | float | int) -> bytes:
    """One protobuf field. ComfyUI does not install protobuf, and writing needs only these three cases."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    if isinstance(value, float):
        return _varint(number << 3 | 5) + struct.pack("<f", value)
    return _varint(number << 3) + _varint(value)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def sentencepiece_model(metadata: dict[str, Any]) -> Tensor:
    """Field numbers are those of SentencePiece's `ModelProto`."""
    pieces = _vocabulary(metadata, "tokens", "scores", "token_type")

    def setting(name: str, default: Any) -> Any:
        return metadata.get(f"tokenizer.ggml.{name}", default)

    model = b"".join(
        _field(1, _field(1, text.encode()) + _field(2, float(score)) + _field(3, kind)) for text, score, kind in pieces
    )
    trainer = _field(3, 1) + _field(35, any(kind == _BYTE for *_, kind in pieces))  # unigram; byte fallback
    for number, name in ((46, "bos"), (47, "eos"), (48, "padding")):
        if 0 <= (token := setting(f"{name}_token_id", -1)) < len(pieces):
            trainer += _field(number, pieces[token][0].encode())
    normaliser = _field(2, bytes(setting("precompiled_charsmap", []))) + _field(3, setting("add_space_prefix", True))
    normaliser += _field(4, setting("remove_extra_whitespaces", True))
    return _as_tensor(model + _field(2, trainer) + _field(3, normaliser))


def tekken_model(metadata: dict[str, Any]) -> Tensor:
    """GGUF spells a token's bytes as GPT-2 does: each unprintable one is moved up to 256 and beyond."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(moved)}
    tokens = _vocabulary(metadata, "tokens", "token_type")
    ordinary = [bytes(byte_of[c] for c in text) for text, kind in tokens if kind != _CONTROL]
    model = {
        "config": {"default_vocab_size": len(tokens)},
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(data).decode()} for i, data in enumerate(ordinary)],
        "special_tokens": [{"rank": i, "token_str": text} for i, (text, kind) in enumerate(tokens) if kind == _CONTROL],
    }
    return _as_tensor(json.dumps(model).encode())
