"""Writes a GGUF as ComfyUI-GGUF's converter does, a tensor at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from ....profiling.report import replacing
from ...host.outputs import require_disk
from .checkpoint import Blocks

_PLAIN = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}
# ComfyUI-GGUF refuses a label that it does not know, and then goes by the tensors' names, as Dyno does.
_LABELS = {"hunyuan_video": "hyvid", "wan2.1": "wan", "ltxav": "ltxv", "cosmos_predict2": "cosmos"}
_LABELS |= {name: name for name in ("hidream", "cosmos", "ltxv", "lumina2", "qwen_image")}
_LABELS |= {"SD15": "sd1", "SDXL": "sdxl", "SD3": "sd3", "AuraFlow": "aura"}


def stored_dtype(dtype: torch.dtype, is_linear: bool) -> torch.dtype:
    """ComfyUI-GGUF decodes bf16 only where a layer does it."""
    return dtype if dtype == torch.float16 or (dtype == torch.bfloat16 and is_linear) else torch.float32


def label_of(config: Any) -> str:
    return _LABELS.get(config.unet_config.get("image_model", type(config).__name__), "flux")


def _blocks(value: Tensor | Blocks) -> Blocks:
    if isinstance(value, Blocks):
        return value
    value = value if value.numel() else value.new_zeros(1)  # such as v_pred, which counts by being there
    return Blocks(_PLAIN[value.dtype], tuple(value.shape), value.contiguous().view(-1).view(torch.uint8))


def write(
    path: Path, values: Callable[[], Iterable[tuple[str, Tensor | Blocks]]], label: str, metadata: dict[str, str]
) -> None:
    """`values` is gone through twice, since the header comes first."""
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
        with replacing(path) as partial, closing(writer):
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for _, value in values():
                writer.write_tensor_data(_blocks(value).data.numpy())
