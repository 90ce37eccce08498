"""Writes true-size models with random weights, in each format. Layers of one shape share their bytes, which
makes writing quick and changes nothing for the GPU: each still has its own memory."""

from __future__ import annotations

import functools
import io
import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import comfy.cldm.cldm
import comfy.ops
import gguf
import sentencepiece
import torch
from architectures import Architecture, Shape, is_block_matrix
from comfy.ldm.modules.diffusionmodules.model import Decoder, Encoder
from comfy.ldm.wan.vae import WanVAE
from comfy.quant_ops import QuantizedTensor
from comfy.sdxl_clip import SDXLClipModel
from comfy.text_encoders.llama import Qwen3_4B, Qwen25_7BVLI
from comfy.text_encoders.wan import UMT5XXlModel
from torch import Tensor

from comfyui_dyno.nodes.formats import nunchaku
from comfyui_dyno.nodes.formats.containers.safetensors_file import DTYPES
from support.encoders import NATIVE, marker

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANK = 32
EXPERTS = ("high", "low")  # of Wan 2.2, by the noise that each is for
Named = Iterator[tuple[str, Tensor]]


@functools.cache
def _normal(shape: Shape, deviation: float, mean: float = 0.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (torch.randn(shape, device=DEVICE) * deviation + mean).to(dtype).cpu()


@functools.cache
def _bytes(shape: Shape) -> Tensor:
    return torch.randint(0, 256, shape, dtype=torch.uint8, device=DEVICE).cpu()


def _dense(name: str, shape: Shape) -> Tensor:
    return (
        _normal(shape, torch.Size(shape[1:]).numel() ** -0.5)
        if len(shape) > 1
        else _normal(shape, 0.05, float("bias" not in name))
    )


@functools.cache
def _native(shape: Shape, format: str) -> dict[str, Tensor]:
    content, layout, options = NATIVE[format]
    tensors = QuantizedTensor.from_float(_dense("", shape).to(DEVICE), layout, **options).state_dict("weight")
    return {name: tensor.cpu() for name, tensor in tensors.items()} | {"comfy_quant": marker(content)}


def _svdquant_layer(layer: str, rows: int, cols: int) -> Named:
    yield f"{layer}.qweight", _bytes((rows, cols // 2)).view(torch.int8)
    yield f"{layer}.wscales", _normal((cols // 64, rows), cols**-0.5 / 6)
    yield f"{layer}.smooth_factor", _normal((cols,), 0.1, 1.0)
    yield f"{layer}.proj_down", _normal((cols, RANK), cols**-0.5)
    yield f"{layer}.proj_up", _normal((rows, RANK), 0.5 * RANK**-0.5)


def _svdquant(shapes: dict[str, Shape]) -> Named:
    stored = {ours: names.split()[1] for names, ours in nunchaku._FLUX_DOUBLE.items() if " " in names}
    stored |= {ours[0]: theirs for theirs, ours in nunchaku._Z_IMAGE_NAMES.items()}
    for name, shape in shapes.items():
        if not is_block_matrix(name, shape):
            yield (
                {"txt_in.weight": "context_embedder.weight", "img_in.weight": "x_embedder.weight"}.get(name, name),
                _dense(name, shape),
            )
            continue
        blocks, index, inner = name.removesuffix(".weight").split(".", 2)
        lists = {"double_blocks": "transformer_blocks", "single_blocks": "single_transformer_blocks"}
        block = f"{lists.get(blocks, blocks)}.{index}"
        rows, cols = shape
        if inner == "linear1":
            yield from _svdquant_layer(f"{block}.attn.qkv_proj", 3 * cols, cols)
            yield from _svdquant_layer(f"{block}.attn.mlp_fc1", rows - 3 * cols, cols)
        elif inner == "linear2":
            yield from _svdquant_layer(f"{block}.attn.out_proj", rows, rows)
            yield from _svdquant_layer(f"{block}.attn.mlp_fc2", rows, cols - rows)
        elif inner in stored:  # w1 is stored with w3
            yield from _svdquant_layer(f"{block}.{stored[inner]}", rows * (2 if inner.endswith("w3") else 1), cols)


def _tensors(shapes: dict[str, Shape], format: str) -> Named:
    if format == "svdquant":
        yield from _svdquant(shapes)
        return
    for name, shape in shapes.items():
        layer, packed = name.removesuffix(".weight"), is_block_matrix(name, shape)
        if format == "lora" and packed:
            yield f"diffusion_model.{layer}.lora_down.weight", _normal((64, shape[1]), shape[1] ** -0.5)
            yield f"diffusion_model.{layer}.lora_up.weight", _normal((shape[0], 64), 0.01)
        elif format in NATIVE and packed:
            yield from ((f"{layer}.{part}", tensor) for part, tensor in _native(shape, format).items())
        elif format != "lora":
            yield name, _dense(name, shape)


def _fill(path: Path, pieces: list[tuple[int, Tensor]]) -> None:
    def write(share: list[tuple[int, Tensor]]) -> None:
        with path.open("r+b") as file:
            for at, tensor in share:
                file.seek(at)
                file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, (pieces[::2], pieces[1::2])))


def _safetensors(path: Path, tensors: dict[str, Tensor]) -> list[tuple[int, Tensor]]:
    names, header, at = {dtype: name for name, dtype in DTYPES.items()}, {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):  # which keeps each aligned
        header[name] = {
            "dtype": names[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": [at, at := at + tensor.nbytes],
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    entries: dict[str, Any] = header
    return [(8 + len(text) + entries[name]["data_offsets"][0], tensor) for name, tensor in tensors.items()]


@functools.cache
def _ggml_blocks(shape: Shape, kind: str) -> Tensor:
    """Random codes, with scales that give weights of about the dense size."""
    size, at, scales = {
        "Q4_K": (144, 0, (1 / 250, 7.5 / 250)),
        "Q5_K": (176, 0, (1 / 500, 15.5 / 500)),
        "Q6_K": (210, 208, (1 / 1400,)),
    }[kind]
    blocks = _bytes((shape[0] * shape[1] // 256, size)).clone()
    blocks[:, at : at + 2 * len(scales)] = (torch.tensor(scales) * shape[1] ** -0.5).half().view(torch.uint8)
    return blocks.view(shape[0], -1)


def _q4_k_m(path: Path, shapes: dict[str, Shape]) -> list[tuple[int, Tensor]]:
    labels = {"cap_pad_token": "lumina2", "blk.0.attn_k.bias": "qwen2vl", "token_embd.weight": "qwen3"}
    labels |= {"head.modulation": "wan", "txt_norm.weight": "qwen_image"}
    label = next((label for name, label in labels.items() if name in shapes), "flux")
    writer, pieces, at = gguf.GGUFWriter(path, label), [], 0
    is_encoder = "token_embd.weight" in shapes
    if is_encoder:  # ComfyUI has its own copy of this vocabulary, but the header has to be read past it
        tokens = range(shapes["token_embd.weight"][0])
        writer.add_token_list([f"t{token}" for token in tokens])
        writer.add_token_types([gguf.TokenType.NORMAL for _ in tokens])
        writer.add_token_merges([f"t {token}" for token in tokens])
    for name, shape in shapes.items():
        in_encoder = is_encoder and len(shape) == 2 and not name.startswith("visual.")
        if in_encoder or (not is_encoder and is_block_matrix(name.replace("adaLN", ""), shape) and "final" not in name):
            finer = re.search(r"w2|mlp\.2|linear2|ffn\.2|ffn_down|attn_v|token_embd", name)
            kind = "Q5_K" if "qkv" in name else "Q6_K" if finer else "Q4_K"
            data = _ggml_blocks(shape, kind)
        else:
            kind, data = (
                ("BF16", _dense(name, shape))
                if 1 < len(shape) < 5 and shape[0] > 1
                else ("F32", _dense(name, shape).float())
            )
        stored = data.view(torch.uint8).numpy()
        writer.add_tensor_info(name, stored.shape, stored.dtype, stored.nbytes, gguf.GGMLQuantizationType[kind])
        pieces.append((at, data))
        at += data.nbytes + -data.nbytes % 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    start = path.stat().st_size + -path.stat().st_size % 32
    return [(start + offset, data) for offset, data in pieces]


def file_name(format: str) -> str:
    return f"{format}.{'gguf' if format == 'gguf' else 'safetensors'}"


def _forget_tensors() -> None:
    for cache in (_normal, _bytes, _native, _ggml_blocks):
        cache.cache_clear()
    torch.cuda.empty_cache()


def write_models(models: Path, architecture: Architecture, formats: list[str]) -> None:
    """`formats` may hold bf16, gguf, svdquant, lora (of rank 64), and those of `NATIVE`."""
    shapes = architecture.shapes()
    with ThreadPoolExecutor(len(formats)) as pool:
        jobs = []
        for format in formats:
            path = models / ("loras" if format == "lora" else "diffusion_models") / file_name(format)
            path.parent.mkdir(parents=True, exist_ok=True)
            pieces = _q4_k_m(path, shapes) if format == "gguf" else _safetensors(path, dict(_tensors(shapes, format)))
            jobs.append(pool.submit(_fill, path, pieces))
        for job in jobs:
            job.result()
    _forget_tensors()


def _shapes(module: torch.nn.Module, prefix: str = "") -> dict[str, Shape]:
    return {prefix + name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}


def _write_in_fp16(path: Path, shapes: dict[str, Shape], size: float = 1.0) -> None:
    path.parent.mkdir(exist_ok=True)
    half = functools.cache(lambda tensor: (tensor * size).half())
    _fill(path, _safetensors(path, {name: half(_dense(name, shape)) for name, shape in shapes.items()}))


def _write(path: Path, shapes: dict[str, Shape], format: str = "bf16") -> None:
    path.parent.mkdir(exist_ok=True)
    _fill(path, _q4_k_m(path, shapes) if path.suffix == ".gguf" else _safetensors(path, dict(_tensors(shapes, format))))


def _picture_vae(channels: int) -> dict[str, Shape]:
    settings = {"ch": 128, "ch_mult": [1, 2, 4, 4], "num_res_blocks": 2, "attn_resolutions": [], "resolution": 256}
    settings |= {"in_channels": 3, "out_ch": 3, "z_channels": channels}
    with torch.device("meta"):
        return _shapes(Encoder(**settings), "encoder.") | _shapes(Decoder(**settings), "decoder.")


def write_vae(models: Path, kind: str) -> None:
    """FLUX.1's, which is Z-Image's, or Wan 2.1's."""
    flux = _picture_vae(16)
    with torch.device("meta"):
        wan = _shapes(WanVAE(dim=96, z_dim=16, temperal_downsample=[False, True, True]))
    _write(models / "vae" / file_name("bf16" if kind == "flux" else kind), flux if kind == "flux" else wan)


def write_encoder_and_vae(models: Path, kind: str = "ZImage") -> None:
    """Z-Image's Qwen3-4B in bf16 and FLUX.1's VAE, or Qwen-Image's Qwen2.5-VL in FP8 and Wan's VAE, as their templates
    ship them. The encoder is written as Q4_K_M too."""
    network, names, format, vae = {
        "ZImage": (Qwen3_4B, gguf.MODEL_ARCH.QWEN3, "bf16", "flux"),
        "QwenImage": (Qwen25_7BVLI, gguf.MODEL_ARCH.QWEN2VL, "fp8", "wan"),
    }[kind]
    with torch.device("meta"):
        encoder = _shapes(network({}, torch.bfloat16, "meta", comfy.ops.disable_weight_init))
    table = gguf.get_tensor_name_map(names, 36)
    _write(models / "text_encoders" / file_name(format), encoder, format)
    as_in_llama_cpp = {
        name if name.startswith("visual.") else table.get_name(name, try_suffixes=(".weight", ".bias")): shape
        for name, shape in encoder.items()
    }
    _write(models / "text_encoders" / file_name("gguf"), as_in_llama_cpp)
    write_vae(models, vae)


def _umt5() -> dict[str, Tensor]:
    """In FP8, with a tokenizer that knows the alphabet."""
    with torch.device("meta"):
        shapes = _shapes(UMT5XXlModel("meta").transformer)
    sentences = iter(["the quick brown fox jumps over a lazy dog, 0123456789"])
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=sentences, model_writer=(tokenizer := io.BytesIO()), model_type="char", minloglevel=2
    )
    return dict(_tensors(shapes, "fp8")) | {"spiece_model": torch.tensor(list(tokenizer.getvalue()), dtype=torch.uint8)}


def write_wan(models: Path, network: Architecture, with_encoder: bool) -> None:
    """Both of Wan 2.2's experts in FP8, a LoRA of rank 64 for each, the VAE and the text encoder."""
    folders, shapes = {"diffusion_models": "fp8", "loras": "lora"}, network.shapes()
    files = {
        models / folder / file_name(expert): dict(_tensors(shapes, format))
        for folder, format in folders.items()
        for expert in EXPERTS
    }
    files |= {models / "text_encoders" / file_name("umt5"): _umt5() if with_encoder else {}}
    for path in files:
        path.parent.mkdir(exist_ok=True)
    with ThreadPoolExecutor(len(files)) as pool:
        list(pool.map(lambda path: _fill(path, _safetensors(path, files[path])), files))
    write_vae(models, "wan")
    _forget_tensors()


def _lora_for(shapes: dict[str, Shape], prefix: str, rank: int) -> dict[str, Shape]:
    """As kohya's trainer names it."""
    found: dict[str, Shape] = {}
    for name, shape in shapes.items():
        if len(shape) == 2 and re.search(r"transformer_blocks|proj_(in|out)|encoder\.layers", name):
            layer = f"{prefix}_{name.removesuffix('.weight').replace('.', '_')}"
            found |= {f"{layer}.lora_down.weight": (rank, shape[1]), f"{layer}.lora_up.weight": (shape[0], rank)}
    return found


def write_sdxl(models: Path, network: Architecture) -> None:
    """In fp16: a checkpoint, a ControlNet of full size, and two LoRAs for the UNet and both text encoders."""
    unet, settings = network.shapes(), network.config().unet_config | {"hint_channels": 3, "device": "meta"}
    with torch.device("meta"):
        encoders, control = SDXLClipModel("meta"), _shapes(comfy.cldm.cldm.ControlNet(**settings))
    small, large = (_shapes(encoder.transformer) for encoder in (encoders.clip_l, encoders.clip_g))
    vae = _picture_vae(4) | {"quant_conv.weight": (8, 8, 1, 1), "quant_conv.bias": (8,)}
    parts = {
        "model.diffusion_model.": unet,
        "conditioner.embedders.0.transformer.": small,
        "conditioner.embedders.1.model.transformer.": large,
        "first_stage_model.": vae | {"post_quant_conv.weight": (4, 4, 1, 1), "post_quant_conv.bias": (4,)},
    }
    checkpoint = {prefix + name: shape for prefix, shapes in parts.items() for name, shape in shapes.items()}
    _write_in_fp16(models / "checkpoints" / file_name("sdxl"), checkpoint)
    _write_in_fp16(models / "controlnet" / file_name("sdxl"), control)
    for rank in (16, 32):
        patched = {"lora_unet": unet, "lora_te1": small, "lora_te2": large}
        lora = {k: v for prefix, shapes in patched.items() for k, v in _lora_for(shapes, prefix, rank).items()}
        _write_in_fp16(models / "loras" / file_name(f"rank {rank}"), lora, 0.3)
