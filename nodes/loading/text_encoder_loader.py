"""Opens text encoders, GGUF ones among them, as a ComfyUI CLIP."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
import comfy.utils
import folder_paths
import torch
from torch import Tensor

from ..engine import binding, stock_nodes
from ..engine.embedding import EncoderOperations, tie_output_layers
from ..engine.layer import Operations
from ..engine.storage import is_packed
from ..formats import bitsandbytes, gguf_blocks, llama_cpp, mmproj, sd_cpp
from ..formats.containers.checkpoint import Checkpoint
from ..formats.containers.shards import first_shard
from ..formats.containers.sniff import open_checkpoint
from ..formats.errors import BadFile, ModelFileError, in_one_line, naming
from ..formats.reading import read_state
from ..formats.state import as_dense
from ..kernels.packed_weight import PackedWeight
from . import completeness, depth, encoder_parts, identify
from .model_loader import stored

_LOOKED_UP = re.compile(r"shared|embed|relative_attention_bias|mm_input_projection")  # tables, not linear layers
_VOCABULARIES = ("shared.weight", "model.embed_tokens.weight")
_SLAB = 1 << 24  # weights at a time, so that they need little of a GPU's memory


@dataclass(eq=False)
class _File:
    path: Path
    tensors: dict[str, Tensor]
    stated_blocks: int  # by a GGUF's header
    tower: Path | None = None  # the mmproj file whose tensors have joined them


def _open(path: Path, disable_dynamic: bool) -> Checkpoint:
    with naming(path):
        checkpoint = open_checkpoint(path, disable_dynamic)
        identify.refuse_lora(checkpoint.tensors)
        return checkpoint


def _decoded_table(table: PackedWeight, device: torch.device) -> Tensor:
    """Gemma's has up to a billion weights, which take a CPU seconds to decode."""
    out, step = torch.empty(table.shape, dtype=torch.float16), max(1, _SLAB // table.shape[1])
    try:
        for rows in (slice(start, start + step) for start in range(0, len(out), step)):
            out[rows] = as_dense(table.take_rows(rows).to(device), out.dtype)
    except comfy.model_management.OOM_EXCEPTION:
        return as_dense(table, out.dtype)
    return out


def _stays_packed(name: str, checkpoint: Checkpoint) -> bool:
    """Gemma, and kinds that we know nothing of, may have an embedding layer of their own."""
    is_gemma = str(checkpoint.metadata.get("general.architecture")).startswith("gemma")
    is_known = "token_embd.weight" in checkpoint.tensors and not is_gemma
    return is_known and name in _VOCABULARIES


def _read(checkpoint: Checkpoint, own_layers: bool, device: torch.device) -> dict[str, Tensor]:
    if checkpoint.container == "gguf":
        values = llama_cpp.to_comfy(
            sd_cpp.text_encoder(gguf_blocks.read(checkpoint.tensors).values), checkpoint.metadata
        )
    elif own_layers:
        values = read_state(checkpoint).values
        if any(name.endswith(".comfy_quant") for name in values):
            raise BadFile("is in a format that cannot run beside a GGUF file", "Use a dense, FP8 or GGUF file for it.")
    else:
        return comfy.utils.convert_old_quants(checkpoint.tensors, "", checkpoint.metadata)[0]
    for name, value in values.items():
        if _LOOKED_UP.search(name) and isinstance(value, PackedWeight):
            stays = _stays_packed(name, checkpoint)
            values[name] = replace(value, activations="never") if stays else _decoded_table(value, device)
    return stored(values, checkpoint.release_pages)


def _with_towers(files: list[_File]) -> list[_File]:
    """The encoders, each with its vision tower's tensors."""
    towers = [file for file in files if file.tensors and all(n.startswith(mmproj.PREFIXES) for n in file.tensors)]
    encoders = [file for file in files if file not in towers]
    for tower in towers:
        owner = next((encoder for encoder in encoders if mmproj.attach(tower.tensors, encoder.tensors)), None)
        if owner is None:
            raise ModelFileError(f'"{tower.path.name}" is only a vision tower. Choose its own encoder as well.')
        owner.tower = tower.path
    return encoders


def _refuse_strangers(encoders: list[_File]) -> None:
    for file in encoders:
        with naming(file.path):
            completeness.refuse_missing_block([name for name in file.tensors if name.startswith(encoder_parts.STACKS)])
            open_clip = "transformer.resblocks.0.ln_1.weight" in file.tensors
            # A second file may hold only a projection.
            if len(encoders) == 1 and not open_clip and comfy.sd.detect_te_model(file.tensors) is None:
                remedy = "Open a diffusion model with Dyno Load Model. If it is a new encoder, update ComfyUI."
                raise BadFile("is not a text encoder that this ComfyUI knows", remedy)


def _names(encoders: list[_File]) -> str:
    return " with ".join(f'"{file.path.name}"' for file in encoders)


def _build(encoders: list[_File], kind: str, options: dict[str, Any], disable_dynamic: bool) -> Any:
    embeddings, clip_type = folder_paths.get_folder_paths("embeddings"), comfy.sd.CLIPType[kind.upper()]
    states = [file.tensors for file in encoders]
    try:
        clip = comfy.sd.load_text_encoder_state_dicts(states, embeddings, clip_type, options, disable_dynamic)
    except (RuntimeError, TypeError, ValueError) as fault:
        if isinstance(fault, comfy.model_management.OOM_EXCEPTION):
            raise
        cause = in_one_line(fault)
        remedy = "Check `type`, the encoder's size, and that the file holds its tokenizer."
        if "MistralConverter" in cause:  # transformers changed its arguments, and the stock loader fails alike
            remedy = "This ComfyUI cannot build Mistral's tokenizer with the installed transformers. Update ComfyUI."
        raise ModelFileError(f"{_names(encoders)} does not load as {kind}: {cause}. {remedy}") from fault
    for file, tensors in zip(encoders, states, strict=True):  # the host has renamed some
        file.tensors = tensors
    return clip


def _complete(clip: Any, encoders: list[_File], kind: str) -> None:
    """Holds each of the host's networks against the file that it took its weights from."""
    for name, encoder in encoder_parts.encoders_of(clip).items():
        shapes = completeness.parameter_shapes(network := encoder.transformer)
        fits = {file: sum(shapes.get(key) == t.shape for key, t in file.tensors.items()) for file in encoders}
        if not fits[file := max(fits, key=fits.__getitem__)]:
            raise ModelFileError(
                f"{_names(encoders)} does not load as {kind}: ComfyUI built a {type(network).__name__}, and no file "
                "has its weights. Check `type`, and choose each encoder that the model needs."
            )
        with naming(file.path, file.tower):
            encoder_parts.check_encoder(clip, name, file.tensors)
            completeness.fill_encoder(network)
    clip.patcher.size = 0  # so that it is counted again


@contextmanager
def _blaming_lost_blocks(encoders: list[_File]) -> Iterator[None]:
    """The host knows T5 and Gemma by their last blocks. Without those it builds another encoder, which then fails."""
    try:
        yield
    except ModelFileError:
        for file in encoders:
            for blocks, found in depth.depths_of(file.tensors).items():
                if blocks in encoder_parts.STACKS and found < file.stated_blocks:
                    with naming(file.path):
                        raise depth.too_shallow(blocks, found, file.stated_blocks) from None
        raise


def load_text_encoder(
    paths: tuple[Path, ...], kind: str, on_cpu: bool = False, compute: str = "exact", disable_dynamic: bool = False
) -> Any:
    # Any shard opens them all, so several count once.
    chosen = {first_shard(path) or index: path for index, path in enumerate(paths)}.values()
    opened = [(path, _open(path, disable_dynamic)) for path in chosen]
    # The host reads its own formats itself. Its layers and ours cannot be mixed.
    own_layers = any(file.container == "gguf" or bitsandbytes.is_in(file.tensors) for _, file in opened)
    files, device = [], comfy.model_management.text_encoder_device()
    device = device if device.type == "cuda" and not on_cpu else torch.device("cpu")
    for path, checkpoint in opened:
        with naming(path):
            files.append(_File(path, _read(checkpoint, own_layers, device), depth.block_count(checkpoint.metadata)))
    encoders = _with_towers(files)
    _refuse_strangers(encoders)

    options: dict[str, Any] = dict.fromkeys(("load_device", "offload_device") if on_cpu else (), torch.device("cpu"))
    if own_layers:
        tables = (file.tensors.get(name) for file in encoders for name in _VOCABULARIES)
        options["custom_operations"] = EncoderOperations if any(map(is_packed, tables)) else Operations
    with _blaming_lost_blocks(encoders):
        clip = _build(encoders, kind, options, disable_dynamic)
        _complete(clip, encoders, kind)
    tie_output_layers(clip.cond_stage_model)
    clip.patcher.cached_patcher_init = (_load_patcher, (paths, kind, on_cpu, compute))
    stock_nodes.attach(clip.patcher, paths[0].name, binding.Options(compute), [])
    return clip


def _load_patcher(*arguments: Any, disable_dynamic: bool = False) -> Any:
    return load_text_encoder(*arguments, disable_dynamic=disable_dynamic).patcher  # type: ignore[misc]
