"""Writes a model in the dialect that others read: GGUF, Nunchaku's, or ComfyUI's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import comfy.lora
import comfy.model_management
import comfy.sd1_clip
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ..engine import export, stand_in
from ..formats import nunchaku_layout, nunchaku_writer
from ..formats.containers import gguf_writer, safetensors_file
from ..formats.containers.checkpoint import Blocks
from ..host import detection, numbered_files, other_packs, prediction
from ..host.changed_in_place import CannotBeCarried
from ..kernels import ggml_encode
from ..kernels.packed_weight import PackedWeight
from . import rebuilding
from .source import PREFIX, Source, finite

Value = TypeVar("Value", bound=Tensor | Blocks)
Values = Callable[[], Iterator[tuple[str, Value]]]  # a writer goes through them twice
# CLIP's files often lack it, and the stock loader then leaves whatever its memory held.
_NEVER_READ = "text_projection.weight"


def _checked(values: Values[Value], count: int) -> Values[Value]:
    """With progress and Cancel. A value that is not finite ends the first pass, before a byte is written."""
    progress, seen = comfy.utils.ProgressBar(2 * count), set()

    def checked() -> Iterator[tuple[str, Value]]:
        for name, value in values():
            comfy.model_management.throw_exception_if_processing_interrupted()
            if isinstance(value, Tensor) and name not in seen and not name.endswith(_NEVER_READ):
                finite(name, value)
            seen.add(name)
            yield name, value
            progress.update(1)

    return checked


def _whole(source: Source, network: Values[Value], beside: dict[str, Tensor]) -> Iterator[tuple[str, Value | Tensor]]:
    """The network has no prefix such as a checkpoint's, or Load Diffusion Model would drop all that is beside it."""
    prefix = detection.prefix_of(source.patcher.model.model_config)
    yield from ((prefix + name, value) for name, value in network())
    yield from beside.items()


def _gguf_value(source: Source, name: str) -> Tensor | Blocks:
    dtype = gguf_writer.stored_dtype(source.dtype(name), name in source.layers)
    if (weight := source.packed(name)) is None:
        return source.dense(name, dtype)
    if name not in source.merged:
        return gguf_writer.blocks_of(weight) if gguf_writer.can_hold(weight) else source.dense(name, dtype)
    merged, patches = source.in_float32(name), source.patcher.patches[PREFIX + name]
    encoded = export.encoded_again(merged, source.unpatched(name), patches, ggml_encode.TYPES)
    return gguf_writer.blocks_of(encoded) if encoded else merged.to("cpu", dtype)


def _write_gguf(source: Source, path: Path) -> None:
    beside = {name: t.to(gguf_writer.stored_dtype(t.dtype, False)) for name, t in source.beside().items()}
    values = partial(_whole, source, lambda: ((name, _gguf_value(source, name)) for name in source.shapes), beside)
    label = gguf_writer.label_of(source.patcher.model.model_config)
    gguf_writer.write(path, _checked(values, len(source.shapes)), label, source.metadata())


def _stock_layer(source: Source, name: str) -> dict[str, Tensor]:
    """A layer that the stock loader holds quantised, by its parts. Its LoRAs go in as they do for sampling."""
    key, layer = PREFIX + name, source.module_of(name)
    weight: Any = source.unpatched(name)
    if name in source.merged:
        matrix = layer.convert_weight(weight.to(source.device, torch.float32))
        matrix = finite(name, comfy.lora.calculate_weight(source.patcher.patches[key], matrix, key))
        weight = layer.set_weight(matrix, seed=comfy.utils.string_to_seed(key), return_weight=True)
    parts = layer.state_dict() | weight.state_dict("weight")
    return {part: tensor.detach().cpu() for part, tensor in parts.items() if part != "bias"}


def _as_comfys(source: Source) -> Iterator[tuple[str, Tensor]]:
    for name in source.shapes:
        if isinstance(stored := source.unpatched(name), QuantizedTensor):
            layer = name.removesuffix(".weight")
            if source.packed(name):
                parts = export.layer_tensors(source.patcher, PREFIX + layer, source.layers[name])
            else:
                parts = _stock_layer(source, name)
            yield from ((f"{layer}.{part}", tensor) for part, tensor in parts.items())
        else:
            is_plain_fp8 = source.is_quantised(name) and name not in source.merged
            yield name, source.dense(name, stored.dtype if is_plain_fp8 else None)


def _write_comfys(source: Source, path: Path) -> None:
    tensors = partial(_whole, source, partial(_as_comfys, source), source.beside())
    count = sum(3 if source.is_quantised(name) else 1 for name in source.shapes)
    safetensors_file.write(path, _checked(tensors, count), source.metadata())


def _write_nunchakus(source: Source, weights: dict[str, PackedWeight], path: Path) -> None:
    if source.merged & weights.keys():
        raise ValueError("A LoRA or a merge cannot be saved into SVDQuant layers. Put Dyno Quantize after it.")
    config, weights = source.patcher.model.model_config, {n: w.to(torch.device("cpu")) for n, w in weights.items()}
    layout = nunchaku_writer.layout_of(config, source.shapes, weights)
    if layout.family is None:
        markers: dict[str, Tensor] = {}
        network = partial(nunchaku_writer.tensors, layout, config, source.shapes, weights, source.dense)
        tensors: Any = partial(_whole, source, network, source.beside())
    else:
        markers = {name: source.dense(name) for name, shape in source.shapes.items() if 0 in shape} | source.settings
        shapes = {name: shape for name, shape in source.shapes.items() if name not in markers}
        dense = partial(source.dense, dtype=nunchaku_layout.DTYPE)
        tensors = partial(nunchaku_writer.tensors, layout, config, shapes, weights, dense)
    metadata = source.metadata() | nunchaku_writer.metadata(layout, config, weights, markers)
    safetensors_file.write(path, _checked(tensors, len(source.shapes) + 5 * len(layout.layers)), metadata)


def _refuse_what_a_file_cannot_hold(source: Source, wired: Any) -> None:
    if widened := [key for key in wired.patches if key.removeprefix(PREFIX) in source.shapes.keys() - source.merged]:
        raise ValueError(f"A LoRA widens {widened[0]}, so it cannot be saved into this model. Load it beside the file.")
    if "bypass_lora" in wired.injections:
        raise ValueError("A bypass-mode LoRA cannot be saved into a model. Load it with the plain LoRA node.")


def left_out(patcher: Any) -> list[str]:
    """Names of what other nodes have set on the model that is no weight, and so is in no file."""
    named = {key.rpartition(".")[2] for key in patcher.object_patches}
    if prediction.is_in_the_markers(patcher):
        named -= set(prediction.PARTS)
    named |= {key for key in patcher.model_options if key != "transformer_options" and not key.startswith("dyno_")}
    source = Source(patcher)
    with_settings = {(PREFIX + name).rpartition(".")[0] for name in source.settings}
    try:
        named |= {name for path, name in rebuilding.changes_in_place(source) if path not in with_settings}
    except CannotBeCarried:
        named.add("another pack's changes to the network")
    return sorted(named | set(other_packs.patch_names(patcher.model_options["transformer_options"])))


def save_model(patcher: Any, prefix: str) -> Path:
    source = Source(stand_in.original_of(patcher))
    _refuse_what_a_file_cannot_hold(source, patcher)
    weights = {name: weight for name in source.layers if (weight := source.packed(name))}
    formats = {weight.format for weight in weights.values()}
    if source.origin.is_gguf and formats <= {"gguf"}:
        return numbered_files.write(prefix, ".gguf", partial(_write_gguf, source))
    if formats == {"svdquant"}:
        return numbered_files.write(prefix, ".safetensors", partial(_write_nunchakus, source, weights))
    return numbered_files.write(prefix, ".safetensors", partial(_write_comfys, source))


def _from_the_host(tensors: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """It merges a tensor's LoRAs as the tensor is moved."""
    for name, tensor in tensors.items():
        if hasattr(tensor, "caster"):  # a part of a quantised weight, which can be moved only once
            tensor = tensors[name] = tensor.to("cpu")
        yield name, tensor.to("cpu")


def save_text_encoders(clip: Any, prefix: str) -> list[Path]:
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
        write = partial(safetensors_file.write, tensors=_checked(partial(_from_the_host, own), len(own)), metadata={})
        paths.append(numbered_files.write(prefix, f"{encoder}.safetensors", write))
    return paths
