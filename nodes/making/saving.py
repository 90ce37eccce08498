"""Writes a model in the dialect that others read: GGUF, Nunchaku's, or ComfyUI's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import comfy.model_management
import comfy.sd1_clip
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ..engine import export
from ..engine.storage import is_packed, packed
from ..formats import encoding, nunchaku_writer
from ..formats.containers import gguf_writer, safetensors_file
from ..formats.containers.checkpoint import Blocks
from ..kernels import dequantise, ggml_encode
from ..kernels.packed_weight import PackedWeight
from .source import PREFIX, Source

T = TypeVar("T")
NewPath = Callable[[str], Path]  # from the end of a file's name


def _followed(items: Callable[[], Iterator[T]], count: int) -> Callable[[], Iterator[T]]:
    """With progress and Cancel, for a writer that goes through them twice."""
    progress = comfy.utils.ProgressBar(2 * count)

    def followed() -> Iterator[T]:
        for item in items():
            comfy.model_management.throw_exception_if_processing_interrupted()
            yield item
            progress.update(1)

    return followed


def _gguf_layer(source: Source, name: str, weight: PackedWeight) -> Tensor | Blocks:
    kinds = {segment.codec for segment in weight.segments}
    if name not in source.merged and len(kinds) == 1 and not any(segment.left for segment in weight.segments):
        return Blocks(kinds.pop(), weight.shape, torch.cat([s.codes for s in weight.segments]).view(-1).cpu())
    matrix = source.in_float32(name)
    allowed = export.MAX_ROUNDING * float((matrix - dequantise.dense(weight.to(source.device))).norm())
    # A LoRA is often smaller than a quantisation step, so take the smallest type that keeps it.
    for kind in (kind for kind in ggml_encode.TYPES[2:] if encoding.can_encode(weight.shape, kind)):
        encoded = encoding.encode(matrix, kind)
        if (dequantise.dense(encoded.to(source.device)) - matrix).norm() <= allowed:
            return Blocks(kind, weight.shape, encoded.segments[0].codes.view(-1))
    return matrix.to("cpu", source.dtype(name))


def _as_gguf(source: Source, weights: dict[str, PackedWeight]) -> Iterator[tuple[str, Tensor | Blocks]]:
    for name in source.shapes:
        if name in weights:
            yield name, _gguf_layer(source, name, weights[name])
        else:
            yield name, source.dense(name, gguf_writer.stored_dtype(source.dtype(name), name in source.layers))
    yield from ((name, tensor.float()) for name, tensor in source.beside().items())


def _as_comfys(source: Source, weights: dict[str, PackedWeight]) -> Iterator[tuple[str, Tensor]]:
    for name in source.shapes:
        if name in weights:
            layer = name.removesuffix(".weight")
            parts = export.layer_tensors(source.patcher, PREFIX + layer, source.layers[name])
            yield from ((f"{layer}.{part}", tensor) for part, tensor in parts.items())
        else:
            yield name, source.dense(name)
    yield from source.beside().items()


def _from_the_host(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """It merges a tensor's LoRAs as the tensor is moved."""
    return ((name, tensor.to("cpu")) for name, tensor in tensors.items())


def _as_nunchakus(source: Source, weights: dict[str, PackedWeight], path: Path) -> None:
    if source.merged & weights.keys():
        raise ValueError("A LoRA or a merge cannot be saved into SVDQuant layers. Put Dyno Quantize after it.")
    config, weights = source.patcher.model.model_config, {n: w.to(torch.device("cpu")) for n, w in weights.items()}
    layout = nunchaku_writer.layout_of(config, source.shapes, weights)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        yield from nunchaku_writer.tensors(layout, config, source.shapes, weights, source.dense)
        yield from source.beside().items()

    metadata = source.metadata() | nunchaku_writer.metadata(layout, config, weights)
    safetensors_file.write(path, _followed(tensors, len(source.shapes) + 5 * len(layout.layers)), metadata)


def _refuse_what_a_file_cannot_hold(source: Source) -> None:
    patcher = source.patcher
    if left_out := [key for key in patcher.patches if key.removeprefix(PREFIX) in source.shapes.keys() - source.merged]:
        raise ValueError(
            f"A LoRA widens {left_out[0]}, so it cannot be saved into this model. Load it beside the file."
        )
    if "bypass_lora" in patcher.injections:
        raise ValueError("A bypass-mode LoRA cannot be saved into a model. Load it with the plain LoRA node.")


def save_model(patcher: Any, new_path: NewPath) -> Path:
    source = Source(patcher)
    _refuse_what_a_file_cannot_hold(source)
    stored = {name: source.unpatched(name) for name in source.shapes}
    weights = {name: packed(tensor) for name, tensor in stored.items() if is_packed(tensor)}
    formats, count = {weight.format for weight in weights.values()}, len(source.shapes)
    path = new_path(".gguf" if formats == {"gguf"} else ".safetensors")
    if formats == {"gguf"}:
        label = gguf_writer.label_of(patcher.model.model_config)
        gguf_writer.write(path, _followed(partial(_as_gguf, source, weights), count), label, source.metadata())
    elif formats == {"svdquant"}:
        _as_nunchakus(source, weights, path)
    elif any(isinstance(tensor, QuantizedTensor) for name, tensor in stored.items() if name not in weights):
        comfy.model_management.load_models_gpu([patcher])  # the host's own layers, which it writes best
        tensors = patcher.state_dict_for_saving()
        safetensors_file.write(path, _followed(partial(_from_the_host, tensors), len(tensors)), source.metadata())
    else:
        tensors_in_turn = _followed(partial(_as_comfys, source, weights), count + 2 * len(weights))
        safetensors_file.write(path, tensors_in_turn, source.metadata())
    return path


def save_text_encoders(clip: Any, new_path: NewPath) -> list[Path]:
    """A file for each, as the stock loaders take them. Packed layers are written in fp16."""
    clip.load_model()
    tensors, paths = clip.state_dict_for_saving(), []
    encoders = [
        name
        for name, module in clip.cond_stage_model.named_children()
        if isinstance(module, comfy.sd1_clip.SDClipModel)
    ]
    # A tokenizer, or a projection, lies outside every encoder, and goes with the last.
    others = {name: t for name, t in tensors.items() if name.partition(".")[0] not in encoders}
    for encoder in encoders or [""]:
        own = {
            n.removeprefix(f"{encoder}.").removeprefix("transformer."): t
            for n, t in tensors.items()
            if n.startswith(f"{encoder}.")
        }
        own |= others if encoder == (encoders or [""])[-1] else {}
        paths.append(new_path(f"{encoder}.safetensors"))
        safetensors_file.write(paths[-1], _followed(partial(_from_the_host, own), len(own)), {})
    return paths
