"""Writes a GGUF as ComfyUI-GGUF's converter does, a tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from ...host.outputs import require_disk
from ...kernels.packed_weight import PackedWeight
from .checkpoint import Blocks

_PLAIN = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
_PLAIN |= {torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64"}
_PLAIN |= dict.fromkeys((torch.uint8, torch.bool), "I8")  # GGUF has neither. Text in bytes is read the same
# ComfyUI-GGUF refuses a label that it does not know, and then goes by the tensors' names, as Dyno does.
_LABELS = {"hunyuan_video": "hyvid", "wan2.1": "wan", "ltxav": "ltxv", "cosmos_predict2": "cosmos"}
_LABELS |= {name: name for name in ("hidream", "cosmos", "ltxv", "lumina2", "qwen_image")}
_LABELS |= {"SD15": "sd1", "SDXL": "sdxl", "SD3": "sd3", "AuraFlow": "aura"}


def stored_dtype(dtype: torch.dtype, is_linear: bool) -> torch.dtype:
    """ComfyUI-GGUF decodes bf16 only where a layer does it."""
    is_kept = dtype == torch.float16 or (dtype == torch.bfloat16 and is_linear) or not dtype.is_floating_point
    return dtype if is_kept else torch.float32


def can_hold(weight: PackedWeight) -> bool:
    """As it is. A tensor has one type, and no scale beside its blocks."""
    kind = weight.segments[0].codec
    return weight.format == "gguf" and all(
        s.codec == kind and not s.left and s.row_scale is None for s in weight.segments
    )


def blocks_of(weight: PackedWeight) -> Blocks:
    return Blocks(weight.segments[0].codec, weight.shape, torch.cat([s.codes for s in weight.segments]).view(-1))


def label_of(config: Any) -> str:
    return _LABELS.get(config.unet_config.get("image_model", type(config).__name__), "flux")


def _blocks(value: Tensor | Blocks) -> Blocks:
    if isinstance(value, Blocks):
        return value
    shape = tuple(value.shape) or (1,)  # ComfyUI-GGUF cannot read a tensor without axes
    return Blocks(_PLAIN[value.dtype], shape, value.contiguous().view(-1).view(torch.uint8))


def write(
    path: Path, values: Callable[[], Iterable[tuple[str, Tensor | Blocks]]], label: str, metadata: dict[str, str]
) -> None:
    """`values` is gone through twice, since the header comes first. The caller sees to it that the file is whole."""
    with closing(gguf.GGUFWriter(None, label)) as writer:
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for key, text in metadata.items():
            writer.add_string(key, text)
        size = 0
        for name, value in values():
            kind, shape, data = _blocks(value)
            writer.add_tensor_info(
                name, shape, torch.empty(0).numpy().dtype, data.nbytes, gguf.GGMLQuantizationType[kind]
            )
            size += data.nbytes
        require_disk(path, size)
        writer.write_header_to_file(path)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for _, value in values():
            writer.write_tensor_data(_blocks(value).data.cpu().numpy())
