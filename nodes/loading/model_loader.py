"""Opens a diffusion model of any format as a ComfyUI patcher."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sd
from torch import Tensor

from ..engine import binding, export, matmul
from ..engine.binding import Options
from ..engine.layer import Operations
from ..engine.storage import is_packed, store
from ..formats import diffusers_names
from ..formats.containers.sniff import open_checkpoint
from ..formats.errors import BadFile, naming
from ..formats.reading import read_state
from ..formats.state import Value
from ..host.casting import cast_vectors
from ..kernels.packed_weight import PackedWeight
from . import identify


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


def load_model(path: Path, options: Options, disable_dynamic: bool = False) -> Any:
    with naming(path):
        checkpoint = open_checkpoint(path)
        identify.refuse_lora(checkpoint.tensors)
        if identify.is_text_encoder(checkpoint.tensors):
            remedy = "Put it in models/text_encoders, and open it with Dyno Load Text Encoder."
            raise BadFile("is a text encoder, not a diffusion model", remedy)
        checkpoint.tensors = identify.without_prefix(checkpoint.tensors)
        state = read_state(checkpoint)
        state.values = diffusers_names.to_comfy(state.values)
        tensors = stored(state.values, checkpoint.release_pages, options.keep_unpacked)

        # What the markers said is in the tensors by now, and the host would apply the header's a second time.
        metadata = {
            k: v for k, v in checkpoint.metadata.items() if isinstance(v, str) and k != "_quantization_metadata"
        }
        config = identify.detect(tensors, metadata, checkpoint.container == "gguf")
        if config.quant_config is None:
            state.findings += identify.conform(config, tensors)

    model_options = {"custom_operations": Operations} if any(map(is_packed, tensors.values())) else {}
    patcher = comfy.sd.load_diffusion_model_state_dict(
        tensors, model_options, metadata, disable_dynamic=disable_dynamic
    )
    cast_vectors(patcher.model.diffusion_model, patcher.model.get_dtype_inference())
    checkpoint.release_pages()
    patcher.cached_patcher_init = (load_model, (path, options))
    export.install(patcher.model, binding.attach(patcher, path.name, options, state.findings))
    return patcher
