"""From a file to tensors and packed weights, whatever its format."""

from __future__ import annotations

import comfy.model_management
from comfy.quant_ops import QUANT_ALGOS

from ...profiling.finding import Finding
from . import bitsandbytes, gguf_blocks, markers, native, nunchaku, sd_cpp
from .containers.checkpoint import Checkpoint
from .errors import BadFile
from .state import State


def _leave_to_core(checkpoint: Checkpoint, formats: dict[str, str], found: markers.Markers, foreign: set[str]) -> State:
    if unknown := foreign - QUANT_ALGOS.keys():
        remedy = "Update ComfyUI, or use another file of this model."
        raise BadFile(f"is in the format {min(unknown)[:80]}, which neither Dyno nor this ComfyUI knows", remedy)
    state = State(dict(checkpoint.tensors))
    for layer, format in formats.items():
        if layer in found or f"{layer}.weight_scale" in state.values:
            state.values[f"{layer}.comfy_quant"] = markers.encode(found.get(layer, {}) | {"format": format})
    state.findings.append(
        Finding(
            "core_loader",
            f"{', '.join(sorted(foreign))} was left to ComfyUI's own loader",
            (
                "Dyno has no kernel for these layers, so the model runs as it "
                "does from the stock node, and compute has no effect."
            ),
            "For Dyno's fast path use an FP8, int8, NVFP4, SVDQuant or GGUF file.",
        )
    )
    return state


def read_state(checkpoint: Checkpoint) -> State:
    tensors = checkpoint.tensors
    if checkpoint.container == "gguf":
        state = gguf_blocks.read(tensors)
        state.values = sd_cpp.to_comfy(state.values)
        return state
    if nunchaku.is_nunchaku(tensors):
        return nunchaku.read(
            tensors, checkpoint.metadata, comfy.model_management.get_torch_device(), checkpoint.release_pages
        )
    four_bit = bitsandbytes.extract(tensors)
    found = markers.extract(tensors, checkpoint.metadata)
    formats = native.formats_of(tensors, found)
    # Banks of experts are marked like layers, but have three dimensions.
    foreign = {f for layer, f in formats.items() if f not in native.READERS or "num_experts" in found.get(layer, {})}
    if foreign:
        return _leave_to_core(checkpoint, formats, found, foreign)
    state = native.read(tensors, formats, found, checkpoint.metadata, checkpoint.release_pages)
    state.values |= four_bit
    return state
