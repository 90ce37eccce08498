"""Tiny random models in real patchers, dense and in each format."""

import functools

import comfy.sd
import torch
from architectures import TINY
from diffusers.loaders import single_file_utils

from comfyui_dyno.nodes.engine.binding import Options
from comfyui_dyno.nodes.loading.model_loader import load_model
from comfyui_dyno.profiling.quality import relative_error
from support import encoders, svdquant

FLUX2 = TINY["flux2"]
FORMATS = ("gguf", "nvfp4", "svdquant", "int8_rotated", "fp8")


@functools.cache
def _weights(family):
    return dict(TINY[family].weights())


def weights_of(family):
    return dict(_weights(family))


def dense_model(family="flux2", weights=None):
    return TINY[family].patcher(weights or weights_of(family))


def load(path, compute="exact", product="auto"):
    return load_model(path, Options(compute, product))


def diffusers_names(family, weights):
    """By diffusers' own converters."""
    weights = {name: weight.clone() for name, weight in weights.items()}
    if family in ("flux", "flux2"):
        weights = {name.replace("_norm.weight", "_norm.scale"): weight for name, weight in weights.items()}
    if family == "flux":
        return _flux1_by_the_hosts_map(weights)
    convert = {
        "flux2": single_file_utils.convert_flux2_transformer_checkpoint_to_diffusers,
        "z_image": single_file_utils.convert_z_image_transformer_checkpoint_to_diffusers,
        "wan": single_file_utils.convert_wan_transformer_to_diffusers,
        "qwen_image": dict,
    }[family]
    return convert(weights)


def _flux1_by_the_hosts_map(weights):
    """diffusers' converter has FLUX.1's true width built in."""
    weights = {name.replace("_norm.scale", "_norm.weight"): weight for name, weight in weights.items()}
    converted = {}
    for theirs, ours in comfy.utils.flux_to_diffusers(
        {"depth": 2, "depth_single_blocks": 2, "hidden_size": 256}
    ).items():
        name, place, *change = (ours, None) if isinstance(ours, str) else ours
        if name in weights and not any(
            flux2 in theirs for flux2 in ("linear_in", "linear_out", "qkv_mlp", "to_out.weight")
        ):
            weight = weights[name].narrow(*place) if place else weights[name]
            converted[theirs] = change[0](weight) if change else weight
    return converted


@functools.cache
def nunchaku_tensors(family, fp4):
    weights = weights_of(family)
    return svdquant.nunchaku_model(family, weights, fp4, diffusers_names(family, weights))


@functools.cache
def _native(family, format):
    return encoders.native(weights_of(family), format)


def write(folder, format, family="flux2"):
    """A file in this format, and the dense weights that it stands for."""
    path = folder / f"{family}-{format}.{'gguf' if format == 'gguf' else 'safetensors'}"
    if format == "gguf":
        return path, encoders.write_gguf(path, weights_of(family), encoders.blocks_as("Q4_K"))
    if format == "svdquant":
        tensors, dense = nunchaku_tensors(family, False)
        return encoders.save(path, tensors), dense
    tensors, markers, dense = _native(family, format)
    return encoders.save(path, encoders.with_markers(tensors, markers)), dict(dense)


def sample(model, family="flux2", **options):
    return TINY[family].sample(model, **{"steps": 1} | options)


def assert_stands_for(model, dense, family="flux2", tolerance=2e-4):
    """The model samples what the stock network samples from the dense weights."""
    assert relative_error(sample(model, family), sample(dense_model(family, dense), family)) < tolerance


def lora(weights, size, seed=0, rank=4, only=lambda name: "blocks." in name or "layers." in name):
    """A LoRA file's tensors. `size` is each change's norm as a share of its weight's."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in weights.items():
        if weight.ndim == 2 and name.endswith(".weight") and only(name):
            up, down = (
                torch.randn(shape, generator=generator) for shape in ((len(weight), rank), (rank, weight.shape[1]))
            )
            layer = f"diffusion_model.{name.removesuffix('.weight')}"
            tensors[f"{layer}.lora_up.weight"] = up * (2 * size * weight.norm() / (up @ down).norm())
            tensors[f"{layer}.lora_down.weight"] = down
            tensors[f"{layer}.alpha"] = torch.tensor(rank / 2)
    return tensors


def control_lora():
    """For the tiny FLUX.1, named as Black Forest Labs' Canny and Depth LoRAs are."""
    generator = torch.Generator().manual_seed(0)
    shapes = {
        "img_in.lora_A.weight": (4, 128), "img_in.lora_B.weight": (256, 4), "img_in.lora_B.bias": (256,),
        "single_blocks.0.linear2.lora_A.weight": (4, 1280), "single_blocks.0.linear2.lora_B.weight": (256, 4),
        "single_blocks.0.norm.key_norm.scale": (128,),
    }  # fmt: skip
    return {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}


def with_lora(model, tensors, strength=1.0):
    """What the stock LoRA nodes call."""
    return comfy.sd.load_lora_for_models(model, None, dict(tensors), strength, 0)[0]
