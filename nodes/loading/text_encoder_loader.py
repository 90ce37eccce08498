"""Opens text encoders, GGUF ones among them, as a ComfyUI CLIP."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import comfy.sd
import comfy.utils
import folder_paths
import torch
from torch import Tensor

from ..engine import binding
from ..engine.layer import Operations
from ..engine.storage import is_packed
from ..formats import gguf_blocks, llama_cpp
from ..formats.containers.sniff import open_checkpoint
from ..formats.errors import BadFile, ModelFileError, naming
from ..formats.reading import read_state
from ..formats.state import as_dense
from . import identify
from .model_loader import stored

_LOOKED_UP = re.compile(r"shared|embed|relative_attention_bias")  # tables, not linear layers


def _read(path: Path, own_layers: bool) -> dict[str, Tensor]:
    with naming(path):
        checkpoint = open_checkpoint(path)
        identify.refuse_lora(checkpoint.tensors)
        if checkpoint.container == "gguf":
            values = llama_cpp.to_comfy(gguf_blocks.read(checkpoint.tensors).values, checkpoint.metadata)
        elif own_layers:
            values = read_state(checkpoint).values
            if any(name.endswith(".comfy_quant") for name in values):
                raise BadFile(
                    "is in a format that cannot run beside a GGUF file", "Use a dense, FP8 or GGUF file for it."
                )
        else:
            return comfy.utils.convert_old_quants(checkpoint.tensors, "", checkpoint.metadata)[0]
        for name, value in values.items():
            if _LOOKED_UP.search(name):
                values[name] = as_dense(value, torch.float16)
        return stored(values, checkpoint.release_pages)


def _is_gguf(path: Path) -> bool:
    with naming(path), path.open("rb") as file:
        return file.read(4) == b"GGUF"


def load_text_encoder(paths: tuple[Path, ...], kind: str, on_cpu: bool = False, disable_dynamic: bool = False) -> Any:
    own_layers = any(map(_is_gguf, paths))
    encoders: list[dict[str, Tensor]] = []
    towers: dict[Path, dict[str, Tensor]] = {}
    for path in paths:
        tensors = _read(path, own_layers)
        if tensors and all(name.startswith("visual.") for name in tensors):
            towers[path] = tensors
        elif (
            comfy.sd.detect_te_model(tensors) is None
            and "transformer.resblocks.0.ln_1.weight" not in tensors
            and len(paths) == 1
        ):
            remedy = "Open a diffusion model with Dyno Load Model. If it is a new encoder, update ComfyUI."
            raise ModelFileError(f'"{path.name}" is not a text encoder that this ComfyUI knows. {remedy}')
        else:
            encoders.append(tensors)
    for path, tower in towers.items():
        owner = next((tensors for tensors in encoders if "model.layers.0.self_attn.k_proj.bias" in tensors), None)
        if owner is None:
            raise ModelFileError(f'"{path.name}" is only a vision tower. Choose its Qwen2.5-VL encoder too.')
        owner |= tower

    options: dict[str, Any] = dict.fromkeys(("load_device", "offload_device") if on_cpu else (), torch.device("cpu"))
    if any(is_packed(tensor) for tensors in encoders for tensor in tensors.values()):
        options["custom_operations"] = Operations
    embeddings, clip_type = folder_paths.get_folder_paths("embeddings"), comfy.sd.CLIPType[kind.upper()]
    clip = comfy.sd.load_text_encoder_state_dicts(encoders, embeddings, clip_type, options, disable_dynamic)
    clip.patcher.cached_patcher_init = (_load_patcher, (paths, kind, on_cpu))
    binding.attach(clip.patcher, paths[0].name, binding.Options("exact"), [])
    return clip


def _load_patcher(*arguments: Any, disable_dynamic: bool = False) -> Any:
    return load_text_encoder(*arguments, disable_dynamic=disable_dynamic).patcher  # type: ignore[misc]
