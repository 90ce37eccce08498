"""Tokenizers that ComfyUI expects inside a text encoder's file, rebuilt from GGUF's vocabulary."""

from __future__ import annotations

import base64
import functools
import itertools
import json
import struct
from typing import Any

import torch
from torch import Tensor

from .errors import BadFile

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED, _BYTE = 1, 2, 3, 4, 6  # token types, alike in GGUF and SentencePiece
_UNIGRAM, _BPE = 1, 2
_ITEM_TYPES = {"tokens": str, "scores": float, "token_type": int}
_GEMMA_OWN = {"<pad>": _CONTROL, "<eos>": _CONTROL, "<bos>": _CONTROL, "<unk>": _UNKNOWN}
# How Tekken splits a text into words. GGUF gives only its name.
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_TEKKEN_WORDS = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_TEKKEN_PATTERN = _TEKKEN_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def _vocabulary(metadata: dict[str, Any], *names: str) -> list[Any]:
    lists: list[Any] = [metadata.get(f"tokenizer.ggml.{name}") for name in names]
    if not all(isinstance(items, list) and len(items) == len(lists[0]) for items in lists):
        raise BadFile("holds no vocabulary, and ComfyUI has none for this encoder", "Convert it again with llama.cpp.")
    for name, items in zip(names, lists, strict=True):
        if not items or not isinstance(items[0], _ITEM_TYPES[name]):
            raise BadFile(f"is damaged: tokenizer.ggml.{name} is empty or of the wrong type")
    return list(zip(*lists, strict=True))


@functools.lru_cache(maxsize=1024)  # a vocabulary needs the same few a million times
def _varint(number: int) -> bytes:
    number &= 2**64 - 1
    groups = [number >> shift & 127 for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([*(group | 128 for group in groups[:-1]), groups[-1]])


def _field(number: int, value: bytes | int) -> bytes:
    """One protobuf field. ComfyUI does not install protobuf, and writing needs only these two cases."""
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(value)


def _piece(text: str, score: float, kind: int) -> bytes:
    """Field 1, which holds these as fields 1 to 3. It is written out, since there are a quarter of a million."""
    data = text.encode()
    fields = b"\x0a%b%b\x15%b\x18%b" % (_varint(len(data)), data, struct.pack("<f", score), _varint(kind))
    return b"\x0a%b%b" % (_varint(len(fields)), fields)


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _model_proto(pieces: list[Any], algorithm: int, special: dict[str, str], normaliser: bytes) -> Tensor:
    """Field numbers are those of SentencePiece's `ModelProto`."""
    model = b"".join(itertools.starmap(_piece, pieces))
    trainer = _field(3, algorithm) + _field(35, any(kind == _BYTE for *_, kind in pieces))  # byte fallback
    trainer += b"".join(_field({"bos": 46, "eos": 47, "padding": 48}[role], t.encode()) for role, t in special.items())
    return _as_tensor(model + _field(2, trainer) + _field(3, normaliser))


def sentencepiece_model(metadata: dict[str, Any]) -> Tensor:
    """UMT5's."""
    pieces = _vocabulary(metadata, "tokens", "scores", "token_type")

    def setting(name: str, default: Any) -> Any:
        return metadata.get(f"tokenizer.ggml.{name}", default)

    try:
        tokens = {role: setting(f"{role}_token_id", -1) for role in ("bos", "eos", "padding")}
        special = {role: pieces[token][0] for role, token in tokens.items() if 0 <= token < len(pieces)}
        normaliser = _field(2, bytes(list(setting("precompiled_charsmap", []))))
    except (TypeError, ValueError):
        raise BadFile("is damaged: a setting of its tokenizer is of the wrong type") from None
    normaliser += _field(3, bool(setting("add_space_prefix", True)))
    normaliser += _field(4, bool(setting("remove_extra_whitespaces", True)))
    return _model_proto(pieces, _UNIGRAM, special, normaliser)


def gemma_model(metadata: dict[str, Any]) -> Tensor:
    """llama.cpp marks `<unk>` and words such as `<start_of_turn>` as control tokens, which SentencePiece would
    never find in a text. It also spells the spaces in such words as spaces."""
    pieces = [
        (text.replace(" ", "\u2581"), score, _GEMMA_OWN.get(text, _USER_DEFINED if kind == _CONTROL else kind))
        for text, score, kind in _vocabulary(metadata, "tokens", "scores", "token_type")
    ]
    as_written = _field(3, False) + _field(4, False)  # no space is added, and none is removed
    return _model_proto(pieces, _BPE, {"bos": "<bos>", "eos": "<eos>", "padding": "<pad>"}, as_written)


def tekken_model(metadata: dict[str, Any]) -> Tensor:
    """GGUF spells a token's bytes as GPT-2 does: each unprintable one is moved up to 256 and beyond."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    moved = [byte for byte in range(256) if byte not in printable]
    byte_of = {chr(byte): byte for byte in printable} | {chr(256 + i): byte for i, byte in enumerate(moved)}
    tokens = _vocabulary(metadata, "tokens", "token_type")
    # The special ones come first. Not all are marked as control tokens.
    special = next((i for i, (_, kind) in enumerate(tokens) if kind == _NORMAL), len(tokens))
    try:
        ordinary = [bytes(byte_of[c] for c in text) for text, _ in tokens[special:]]
    except KeyError:
        raise BadFile("has a vocabulary that is not Mistral's", "Use a safetensors file of this encoder.") from None
    model = {
        "config": {
            "default_vocab_size": len(tokens),
            "default_num_special_tokens": special,
            "pattern": _TEKKEN_PATTERN,
        },
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(data).decode()} for i, data in enumerate(ordinary)],
        "special_tokens": [{"rank": i, "token_str": text} for i, (text, _) in enumerate(tokens[:special])],
    }
    return _as_tensor(json.dumps(model).encode())
