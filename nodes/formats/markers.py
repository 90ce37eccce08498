"""The three ways in which a safetensors file marks its quantised layers, reduced to one."""

from __future__ import annotations

import json
from typing import Any

import torch
from torch import Tensor

from .containers.safetensors_file import parse_json
from .errors import BadFile

Markers = dict[str, dict[str, Any]]

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "transformer.", "model.", "net.")
_LEGACY_NAMES = {".scale_weight": ".weight_scale", ".scale_input": ".input_scale"}


def encode(marker: dict[str, Any]) -> Tensor:
    return torch.tensor(list(json.dumps(marker).encode()), dtype=torch.uint8)


def _from_header(tensors: dict[str, Tensor], metadata: dict[str, Any]) -> Markers:
    layers = parse_json(metadata.get("_quantization_metadata", "{}"), "its quantisation header").get("layers", {})
    if not isinstance(layers, dict):
        raise BadFile("is damaged: its quantisation header has no list of layers")
    markers = {}
    for name, marker in layers.items():
        # Tools add or drop a prefix on the tensors and leave the header as it was, and the reverse.
        spellings = [name, *(name.removeprefix(p) for p in _PREFIXES), *(p + name for p in _PREFIXES)]
        layer = next((s for s in spellings if f"{s}.weight" in tensors), None)
        if layer is not None:
            markers[layer] = marker if isinstance(marker, dict) else {"format": marker}
    return markers


def _from_legacy(tensors: dict[str, Tensor]) -> Markers:
    flags = [tensors.pop(name) for name in list(tensors) if name.split(".")[-1] == "scaled_fp8"]
    marker = {"full_precision_matrix_mult": any(flag.numel() == 2 for flag in flags)}
    markers = {}
    for name in list(tensors):
        for old, new in _LEGACY_NAMES.items():
            if name.endswith(old) and f"{(layer := name.removesuffix(old))}.weight" in tensors:
                tensors[layer + new] = tensors.pop(name)
                if flags:
                    markers[layer] = marker
    return markers


def extract(tensors: dict[str, Tensor], metadata: dict[str, Any]) -> Markers:
    """Remove every kind of marker from `tensors`, and give what they said about each layer."""
    markers = _from_legacy(tensors)
    for name in [name for name in tensors if name.endswith(".comfy_quant")]:
        text = tensors.pop(name).reshape(-1).view(torch.uint8).numpy().tobytes()
        markers[name.removesuffix(".comfy_quant")] = parse_json(text, name)
    for layer, marker in _from_header(tensors, metadata).items():
        markers[layer] = markers.get(layer, {}) | marker
    # Some writers nest the options.
    return {k: (m["params"] if isinstance(m.get("params"), dict) else {}) | m for k, m in markers.items()}
