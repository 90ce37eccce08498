"""Opens a diffusion model of any format as a ComfyUI patcher."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
from torch import Tensor

from ...profiling.finding import Finding
from ..engine import matmul, stand_in, stock_nodes
from ..engine.binding import Options
from ..engine.layer import Operations
from ..engine.storage import is_packed, store
from ..formats import diffusers_names
from ..formats.containers.checkpoint import Checkpoint
from ..formats.containers.sniff import open_checkpoint
from ..formats.errors import BadFile, naming
from ..formats.reading import read_state
from ..formats.state import Value, as_dense
from ..host.casting import cast_vectors
from ..kernels.packed_weight import PackedWeight
from . import depth, identify
from .origin import Origin, dense_dtypes

# What a configuration's `get_model` reads: Stable Audio's length embedders, Zero123's projection, how SDXL predicts.
_BESIDE = re.compile(r"conditioner\.conditioners\.(seconds_|prompt\.padding_)|cc_projection\.|v_pred$|ztsnr$|edm_")
# FLUX learns from this weight's shape that a control LoRA has widened it, so the host must merge into it. It is tiny.
WIDENED = "img_in.weight"


def stored(values: dict[str, Value], after_layer: Callable[[], None], unpack: bool = False) -> dict[str, Tensor]:
    """Empties `values` as it goes, so that no weight is ever held twice."""
    tensors = {}
    for name in list(values):
        value = values.pop(name)
        if unpack and isinstance(value, PackedWeight):
            value = matmul.unpacked_to_fp8(value, comfy.model_management.get_torch_device())
        tensors[name] = store(value) if isinstance(value, PackedWeight) else value
        if isinstance(value, PackedWeight):
            after_layer()
    return tensors


@dataclass
class Network:
    """A file's diffusion model, ready for the host to build."""

    tensors: dict[str, Tensor]  # by the names that ComfyUI detects, without a prefix
    beside: dict[str, Tensor]  # the few that the host reads from outside that prefix
    rest: dict[str, Any]  # a checkpoint's text encoders and VAE, as they are stored
    metadata: dict[str, str]
    findings: list[Finding]
    origin: Origin

    @property
    def model_options(self) -> dict[str, Any]:
        return {"custom_operations": Operations} if any(map(is_packed, self.tensors.values())) else {}


def read_network(checkpoint: Checkpoint, options: Options) -> Network:
    everything = checkpoint.tensors
    identify.refuse_lora(everything)
    depth.refuse_lost_layers(everything, checkpoint.metadata)
    looks_like_text_encoder = identify.is_text_encoder(everything)
    checkpoint.tensors = identify.without_prefix({n: t for n, t in everything.items() if not _BESIDE.match(n)})
    inside = set(map(id, checkpoint.tensors.values()))
    rest = {name: tensor for name, tensor in everything.items() if id(tensor) not in inside}
    beside = {name: rest.pop(name) for name in list(rest) if _BESIDE.match(name)}
    beside = {name: as_dense(value) for name, value in read_state(replace(checkpoint, tensors=beside)).values.items()}

    # What the markers say goes into the tensors, and the host would apply the header's a second time.
    metadata = {k: v for k, v in checkpoint.metadata.items() if isinstance(v, str) and k != "_quantization_metadata"}
    try:
        state = read_state(checkpoint)
        state.values = diffusers_names.to_comfy(state.values)
        if WIDENED in state.values:
            state.values[WIDENED] = as_dense(state.values[WIDENED])
        tensors = stored(state.values, checkpoint.release_pages, options.keep_unpacked)
        config = identify.detect(tensors, metadata)
    except BadFile:
        if not looks_like_text_encoder:  # asked only now, since HiDream-O1 is a language model too
            raise
        remedy = "Put it in models/text_encoders, and open it with Dyno Load Text Encoder."
        raise BadFile("is a text encoder, not a diffusion model", remedy) from None
    state.findings += depth.check_depth(config.unet_config, tensors, checkpoint.metadata)
    tensors |= beside
    state.findings += identify.conform(config, tensors)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in beside}
    origin = Origin(None, metadata, checkpoint.container == "gguf", dense_dtypes(tensors))
    return Network(tensors, beside, rest, metadata, state.findings, origin)


def finish(patcher: Any, path: Path, options: Options, network: Network) -> None:
    patcher.model.dyno_origin = replace(network.origin, file=path)
    cast_vectors(patcher.model.diffusion_model, patcher.model.get_dtype_inference())
    patcher.cached_patcher_init = (load_model, (path, options))
    if options.keep_unpacked:
        stand_in.mark_loaded(patcher, (load_model, (path, replace(options, keep_unpacked=False))))
    stock_nodes.attach(patcher, path.name, options, network.findings)


def load_model(path: Path, options: Options, disable_dynamic: bool = False) -> Any:
    with naming(path):
        checkpoint = open_checkpoint(path, disable_dynamic)
        network = read_network(checkpoint, options)
    model_options = network.model_options
    network.tensors |= network.beside
    patcher = comfy.sd.load_diffusion_model_state_dict(
        network.tensors, model_options, network.metadata, disable_dynamic=disable_dynamic
    )
    finish(patcher, path, options, network)
    checkpoint.release_pages()
    return patcher
