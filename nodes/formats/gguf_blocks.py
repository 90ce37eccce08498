"""GGUF's tensors as packed weights."""

from __future__ import annotations

import time

import gguf
import torch
from torch import Tensor

from ...profiling.finding import Finding
from ..kernels import dequantise
from ..kernels.ggml import BLOCK_TYPES
from ..kernels.packed_weight import PackedWeight, Segment
from .containers.checkpoint import Blocks
from .errors import BadFile
from .state import State, Value


def _common(blocks: Blocks) -> Value:
    block = BLOCK_TYPES[blocks.type]
    whole_rows = len(blocks.shape) == 2 and blocks.shape[1] % block.weights == 0
    cols = blocks.shape[1] if whole_rows else block.weights
    segment = Segment(blocks.type, blocks.data.view(-1, cols // block.weights * block.size), cols)
    weight = PackedWeight("gguf", (segment,), activations="allowed")
    return weight if whole_rows else dequantise.dense(weight).view(blocks.shape)


def _rare(name: str, blocks: Blocks) -> Tensor:
    kind = gguf.GGMLQuantizationType[blocks.type]
    try:
        values = gguf.quants.dequantize(blocks.data.view(-1, gguf.GGML_QUANT_SIZES[kind][1]).numpy(), kind)
    except NotImplementedError:
        raise BadFile(
            f"stores {name} as {blocks.type}, which neither Dyno nor the installed gguf package can decode",
            "Run `pip install -U gguf` in ComfyUI's Python, or use a Q4_K_M or Q8_0 file of this model.",
        ) from None
    return torch.from_numpy(values).to(torch.float16).view(blocks.shape)


def read(tensors: dict[str, Tensor | Blocks]) -> State:
    state = State({})
    rare: dict[str, Blocks] = {}
    for name, tensor in tensors.items():
        if not isinstance(tensor, Blocks):
            state.values[name] = tensor
        elif tensor.type in BLOCK_TYPES:
            state.values[name] = _common(tensor)
        else:
            rare[name] = tensor
    if rare:
        start = time.perf_counter()
        decoded = {name: _rare(name, blocks) for name, blocks in rare.items()}
        state.values.update(decoded)
        state.findings.append(
            Finding(
                "slow_gguf_type",
                f"{', '.join(sorted({b.type for b in rare.values()}))} is slow to load and saves no memory",
                f"Dyno has no kernel for it. The gguf package took {time.perf_counter() - start:.1f} s to decode "
                f"{len(rare)} tensors, which now fill {sum(t.nbytes for t in decoded.values()) / 2**20:.0f} MiB.",
                "Use a file whose types are Q2_K to Q6_K, Q4_0 to Q8_0 or IQ4: those stay packed.",
            )
        )
    return state
