"""Opens an all-in-one checkpoint. The diffusion model is ours to run; the host builds the text encoder and VAE."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import comfy.model_detection
import comfy.model_management
import comfy.sd
import folder_paths
import torch
from torch import Tensor

from ..engine.binding import Options
from ..formats import bitsandbytes, markers
from ..formats.containers.checkpoint import Checkpoint
from ..formats.containers.sniff import open_checkpoint
from ..formats.errors import ModelFileError, in_one_line, naming
from ..formats.reading import read_state
from ..formats.state import as_dense
from ..host.load_results import load_results
from .checkpoint_parts import check_text_encoders, check_vae
from .model_loader import finish, read_network


def _for_the_host(rest: Checkpoint) -> dict[str, Tensor]:
    """The text encoders and VAE. The host runs its own formats; GGUF and NF4 weights are unpacked for it."""
    if rest.container == "gguf":
        values = read_state(rest).values
    else:
        values = bitsandbytes.extract(rest.tensors) | rest.tensors
        weights = {name: tensor for name, tensor in rest.tensors.items() if name.endswith(".weight")}
        for layer, marker in markers.extract(weights, rest.metadata).items():  # the header's, which we do not pass on
            values[f"{layer}.comfy_quant"] = markers.encode(marker)
    return {name: as_dense(value, torch.float16) for name, value in values.items()}


def load_checkpoint(
    path: Path, options: Options, disable_dynamic: bool = False, with_model: bool = True
) -> tuple[Any, Any, Any]:
    with naming(path):
        checkpoint = open_checkpoint(path, disable_dynamic)
        network = read_network(checkpoint, options)
        tensors = _for_the_host(replace(checkpoint, tensors=network.rest)) | network.beside
    # The host knows SAM 3 by its lack of a prefix.
    prefix = comfy.model_detection.unet_prefix_from_state_dict(network.tensors) and "model.diffusion_model."
    tensors |= {prefix + name: tensor for name, tensor in network.tensors.items()}
    model_options = network.model_options
    names = list(tensors)
    network.tensors.clear()  # the host lets go of each tensor that it has copied
    try:
        with load_results() as results:
            model, clip, vae, _ = comfy.sd.load_state_dict_guess_config(
                tensors,
                embedding_directory=folder_paths.get_folder_paths("embeddings"),
                output_model=with_model,
                model_options=model_options,
                metadata=network.metadata,
                disable_dynamic=disable_dynamic,
            )
    except (RuntimeError, LookupError, ValueError, NameError) as fault:
        if isinstance(fault, comfy.model_management.OOM_EXCEPTION):
            raise
        raise ModelFileError(
            f'"{path.name}" has a text encoder or a VAE that ComfyUI cannot build: {in_one_line(fault)}. '
            "Download it again, or open only its diffusion model, with Dyno Load Model."
        ) from fault
    if model is not None:
        in_the_vae = [name for name in names if name.startswith(tuple(model.model.model_config.vae_key_prefix))]
        with naming(path):
            network.findings += check_vae(vae, in_the_vae, results)
            network.findings += check_text_encoders(clip, results) if clip else []
        finish(model, path, options, network)
    for index, part in ((1, clip), (2, vae)):
        if getattr(part, "patcher", None) is not None:
            part.patcher.cached_patcher_init = (_load_patcher, (path, index))
    checkpoint.release_pages()
    return model, clip, vae


def _load_patcher(path: Path, index: int, disable_dynamic: bool = False) -> Any:
    return load_checkpoint(path, Options(), disable_dynamic, with_model=False)[index].patcher
