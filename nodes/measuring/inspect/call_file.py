"""One model call as a safetensors file: its tensors, and a JSON outline of how they were arranged."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ....profiling.report import write_atomically
from ...formats.containers.safetensors_file import parse_json
from ...formats.containers.sniff import open_checkpoint
from ...formats.errors import BadFile, naming

SUFFIX = ".call.safetensors"
VERSION = "1"
MAX_NESTING = 16
_REBUILT = ("layout",)  # MiniMax H3 makes this again when it is missing


def _outline(value: Any, tensors: dict[str, Tensor], name: str) -> Any:
    if isinstance(value, Tensor):
        tensors[name] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": name}
    if isinstance(value, dict):
        return {
            "dict": {
                key: _outline(item, tensors, f"{name}.{key}") for key, item in value.items() if key not in _REBUILT
            }
        }
    if isinstance(value, (list, tuple)):
        return [_outline(item, tensors, f"{name}.{i}") for i, item in enumerate(value)]
    if value is None or isinstance(value, (str, int, float)):
        return value
    raise ValueError(f"This call cannot be saved: {name} is a {type(value).__name__}. Bypass the node that adds it.")


def save(path: Path, call: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    outline = json.dumps(_outline(call, tensors, "call"))
    write_atomically(path, safetensors.torch.save(tensors, {"dyno_call": VERSION, "outline": outline}))


def load(path: Path, device: torch.device) -> dict[str, Any]:
    remedy = "Make one with Dyno Capture."

    def rebuilt(outline: Any, depth: int) -> Any:
        match outline:
            case {"tensor": str(name)} if name in checkpoint.tensors:
                return checkpoint.tensors[name].to(device, copy=True)
            case {"dict": dict(items)} if depth < MAX_NESTING:
                return {key: rebuilt(item, depth + 1) for key, item in items.items()}
            case list() if depth < MAX_NESTING:
                return [rebuilt(item, depth + 1) for item in outline]
            case dict() | list():
                raise BadFile("is damaged: its outline does not match its tensors", remedy)
        return outline

    with naming(path):
        checkpoint = open_checkpoint(path)
        if (version := checkpoint.metadata.get("dyno_call")) != VERSION:
            raise (
                BadFile("is not a captured call", remedy)
                if version is None
                else BadFile("is from a newer Dyno", "Update Dyno.")
            )
        match rebuilt(parse_json(checkpoint.metadata.get("outline"), "its outline"), 0):
            case {
                "model": str(),
                "args": [Tensor(), Tensor(), *_],
                "kwargs": dict(),
                "options": dict(),
                "output": Tensor(),
            } as call:
                return call
        raise BadFile("is damaged: it lacks a part of the call", remedy)
