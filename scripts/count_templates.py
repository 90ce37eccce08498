"""Counts the official templates in which Dyno's loaders can stand in for the stock ones. It takes some minutes.

For each model file that a template names, a tiny file of the same network and format goes through the Dyno node, and
must sample what the stock network samples from the dense weights. ComfyUI recognises many networks at true size
only, so the tiny file's detection is pinned, and a header of the size that it expects must be read too, unpinned.
"""

from __future__ import annotations

import functools
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any
from unittest import mock

import host

host.enter(["--cpu"])

import comfy.model_detection  # noqa: E402
import comfy.model_management  # noqa: E402
import comfy.supported_models  # noqa: E402
import folder_paths  # noqa: E402
import templates  # noqa: E402
import torch  # noqa: E402
from architectures import Architecture  # noqa: E402
from comfy.quant_ops import QuantizedTensor  # noqa: E402
from full_size import RECOGNISABLE, header, metadata  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from torch import Tensor  # noqa: E402
from zoo import ZOO  # noqa: E402

from comfyui_dyno.nodes.engine.binding import Options, engine_of  # noqa: E402
from comfyui_dyno.nodes.formats import markers  # noqa: E402
from comfyui_dyno.nodes.formats.containers.checkpoint import Checkpoint  # noqa: E402
from comfyui_dyno.nodes.loading import checkpoint_loader  # noqa: E402
from comfyui_dyno.nodes.loading.loader_nodes import DynoLoadCheckpoint, DynoLoadModel  # noqa: E402
from comfyui_dyno.nodes.loading.model_loader import read_network  # noqa: E402
from comfyui_dyno.profiling.quality import relative_error  # noqa: E402

TARGET, TOLERANCE = 0.97, 1e-3
OURS = {"UNETLoader": DynoLoadModel, "CheckpointLoaderSimple": DynoLoadCheckpoint}


def formats_of(file_name: str) -> tuple[str, ...]:
    """A name that says only fp8 may be either kind."""
    name = file_name.lower()
    if "int8" in name:
        return ("int8_convrot",)
    if "fp8" in name:
        return ("fp8_scaled",) if "scaled" in name or "mixed" in name else ("fp8", "fp8_scaled")
    return ("bf16",)


def encode(weights: dict[str, Tensor], format: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By torch or comfy-kitchen: what is stored, and the dense weights that it stands for."""
    stored, dense = {}, {}
    for name, weight in weights.items():
        is_layer = weight.ndim == 2 and name.endswith(".weight") and "embed" not in name
        if format in ("bf16", "fp8") or not is_layer or (format == "int8_convrot" and weight.shape[1] % 64):
            stored[name] = weight.to(torch.float8_e4m3fn if format == "fp8" else torch.bfloat16)
            dense[name] = stored[name].float()
            continue
        if format == "fp8_scaled":
            marker: dict[str, Any] = {"format": "float8_e4m3fn"}
            quantised = QuantizedTensor.from_float(weight, "TensorCoreFP8E4M3Layout", scale="recalculate")
        else:
            rotation = {"convrot": True, "convrot_groupsize": 64 if weight.shape[1] % 256 else 256}
            marker = {"format": "int8_tensorwise"} | rotation
            quantised = QuantizedTensor.from_float(weight, "TensorWiseINT8Layout", per_channel=True, **rotation)
        stored |= quantised.state_dict(name) | {name.removesuffix("weight") + "comfy_quant": markers.encode(marker)}
        dense[name] = quantised.dequantize()
    return stored, dense


def try_tiny_file(node: Any, architecture: Architecture, format: str, folder: Path) -> None:
    stored, dense = encode(dict(architecture.weights()), format)
    prefix = "model.diffusion_model." if node is DynoLoadCheckpoint else ""
    tensors = {prefix + name: tensor.contiguous() for name, tensor in stored.items()} | architecture.beside()
    if node is DynoLoadCheckpoint and architecture.kind == "ACEStep15":  # ComfyUI must see which encoder it holds
        tensors["text_encoders.qwen3_2b.transformer.model.norm.weight"] = torch.ones(2048, dtype=torch.bfloat16)
    save_file(tensors, folder / "tiny.safetensors")
    with (
        mock.patch.object(comfy.model_detection, "model_config_from_unet", lambda *_, **__: architecture.config()),
        mock.patch.object(checkpoint_loader, "check_text_encoders", lambda *_: []),  # which would refuse that stub
    ):
        model = node.execute("tiny.safetensors", "exact").result[0]
    if format != "bf16" and not engine_of(model).layers:
        raise ValueError("no layer stayed packed")
    error = relative_error(architecture.sample(model), architecture.sample(architecture.patcher(dense)))
    comfy.model_management.unload_all_models()
    (folder / "tiny.safetensors").unlink()
    if not error < TOLERANCE:
        raise ValueError(f"{error:.2%} off")


def try_header(network: str) -> None:
    found = read_network(Checkpoint([], "safetensors", metadata(network), header(network)), Options())
    config = comfy.model_detection.model_config_from_unet(found.tensors | found.beside, "", metadata=found.metadata)
    kind = type(config).__name__
    findings = [finding for finding in found.findings if finding.id != "unusual_depth"]  # most have three blocks
    if kind != RECOGNISABLE[network].kind or findings:
        raise ValueError(f"read as {kind}, with the findings {findings}")


@functools.cache
def fault_of(trial: Any, *arguments: Any) -> str:
    try:
        trial(*arguments)
    except Exception as fault:  # each is a result
        return f"{type(fault).__name__}: {str(fault)[:300]}"
    return ""


def main() -> int:
    logging.disable(logging.WARNING)  # that each tiny checkpoint has no VAE
    folder = Path(tempfile.mkdtemp())
    for kind in ("checkpoints", "diffusion_models"):
        folder_paths.add_model_folder_path(kind, str(folder))

    def try_file(loader: str, network: str, format: str) -> None:
        try_tiny_file(OURS[loader], ZOO[network], format, folder)

    def fault(file: templates.ModelFile) -> str:
        if file.loader not in OURS:
            return f"no Dyno node has the outputs of {file.loader}"
        formats = () if file.network in templates.DETECTORS else formats_of(file.name)
        faults = [fault_of(try_header, file.network)]
        faults += [fault_of(try_file, file.loader, file.network, format) for format in formats]
        return next((f"{file.network}: {fault}" for fault in faults if fault), "")

    everything = templates.files_by_template()
    runnable = [
        files for files in everything.values() if not {f.network for f in files} & templates.NOT_IN_THIS_HOST.keys()
    ]
    with torch.inference_mode():
        faults = Counter(next(filter(None, map(fault, files)), "") for files in runnable)
        others = {network: fault_of(try_header, network) for network in RECOGNISABLE}
    folder.rmdir()
    served = faults.pop("", 0)
    print(f"{len(everything)} templates have a stock sampler; this ComfyUI has the networks of {len(runnable)}.")
    print(f"Dyno's loaders stand in for the stock ones in {served} of those: {served / len(runnable):.1%}.")
    for reason, count in faults.most_common():
        print(f"  {count} do not: {reason}")
    untried = {kind.__name__ for kind in comfy.supported_models.models} - {a.kind for a in RECOGNISABLE.values()}
    others |= dict.fromkeys(sorted(untried), "scripts/full_size.py has no header for it")
    print(f"{list(others.values()).count('')} of {len(others)} full-size headers are read.")
    for network, reason in others.items():
        if reason:
            print(f"  {network}: {reason}")
    return int(served < TARGET * len(runnable) or any(others.values()))


if __name__ == "__main__":
    sys.exit(main())
