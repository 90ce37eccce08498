"""Every network, quantised, saved and opened again by two readers, is the model that the stock loader made of it.

Each network is tried in one format. DYNO_EVERY_FORMAT=1 tries it in all five, which takes several minutes.
"""

import json
import os
from dataclasses import replace

import comfy.model_detection
import comfy.sd
import comfy.utils
import gguf
import pytest
import safetensors.torch
import torch
from torch.nn import Parameter
from zoo import ZOO

from comfyui_dyno.nodes.making import plan
from comfyui_dyno.profiling.quality import relative_error
from support.making import quantised, saved
from support.models import load


def marked(name, **markers):
    return replace(ZOO[name], beside=lambda: dict(markers))


def changed(name, kind=None, **settings):
    return replace(ZOO[name], kind=kind or ZOO[name].kind, settings=ZOO[name].settings | settings)


EMPTY, CHANNELS = torch.tensor([]), torch.ones(1, 4, 1, 1)
# What the host tells from its plain network by a marker, a buffer or the header.
VARIANTS = {
    "sdxl_v_pred": marked("sdxl", v_pred=EMPTY),
    "sdxl_ztsnr": marked("sdxl", v_pred=EMPTY, ztsnr=EMPTY),
    "cosxl": marked("sdxl", **{"edm_vpred.sigma_max": torch.tensor(90.0), "edm_vpred.sigma_min": torch.tensor(0.01)}),
    "playground": marked("sdxl", edm_mean=CHANNELS, edm_std=CHANNELS + 1),
    "chroma_radiance_sequential": changed("chroma_radiance", use_x0=False, use_sequential_txt_ids=True),
    "wan_flow_rvs": changed("wan", "WAN21_FlowRVS"),
    "minimax_h3_pruned": changed("minimax_h3", adaln_curve_grid=33, time_embed_dim=8),
}
DEPTHS = {
    "depth", "depth_single_blocks", "num_layers", "n_layers", "layers", "num_blocks", "patch_depth",
    "num_double_stream_layers", "num_text_blocks", "num_visual_blocks", "num_dit_layers",
}  # fmt: skip
# Their blocks differ by their place, or their width follows from their depth.
KEEP_DEPTH = {"sd3", "wan_vace", "wan_s2v", "wan_dancer", "wan_animate", "seedvr2", "hunyuan3d21", "hidream"}


def shallow(name, network):
    """One block of each kind is as hard to save as many."""
    less = {} if name in KEEP_DEPTH else {key: 1 for key in DEPTHS if network.settings.get(key)}
    if "transformer_depth" in network.settings:
        less = {"transformer_depth": [0, 1], "transformer_depth_middle": 1, "transformer_depth_output": [0] * 4}
    elif "blocks" in network.settings:
        less = {"blocks": [[1, 1], [1, 1]]}
    return replace(network, settings=network.settings | less)


NETWORKS = {name: shallow(name, network) for name, network in (ZOO | VARIANTS).items()}
HEADERS = {
    "wan_causal": {"causal_ar": True},
    "wan_flow_rvs": {"model_type": "flow_rvs"},
    "ltx23": {"cross_attention_adaln": True},
}
# How far each format may move a random matrix.
FORMATS = {"gguf": 0.01, "int8": 0.015, "nvfp4": 0.11, "fp8": 0.03, "svdquant": 0.11}
# At this size they have no layer whose sides are multiples of 128, as SVDQuant needs.
NO_WHOLE_TILES = {"cascade_b", "lumina2", "newbie", "hidream_o1", "omnigen2", "boogu"}
QUICK = ("gguf", "int8", "gguf", "fp8")
# Pairs that each have a way of their own to go wrong.
ALWAYS = {
    "qwen_image_edit": ("gguf", "svdquant"), "chroma_radiance": ("gguf",), "cosxl": ("gguf",), "sdxl": ("nvfp4",),
    "ltxv": ("nvfp4",), "stable_audio3": ("nvfp4",), "flux_fill": ("svdquant",), "pixeldit": ("svdquant",),
}  # fmt: skip


def cases():
    for number, name in enumerate(NETWORKS):
        formats = [format for format in FORMATS if format != "svdquant" or name not in NO_WHOLE_TILES]
        in_turn = QUICK[number % len(QUICK)]
        for format in formats if os.environ.get("DYNO_EVERY_FORMAT") else ALWAYS.get(name, [in_turn]):
            yield name, format


def detected(tensors, metadata):
    """All that the host reads from a file's network. It gives up on some networks at this size."""
    try:
        return comfy.model_detection.detect_unet_config(tensors, "", metadata)
    except (LookupError, ValueError, ArithmeticError) as fault:
        return repr(fault)


def published(name, folder, monkeypatch):
    """The network's dense file. From now on the host builds the tiny network from any file in which it detects
    exactly what it does in this one, and from no other."""
    network, prefix = NETWORKS[name], "core." * (name == "pixeldit")
    tensors = {prefix + key: tensor for key, tensor in network.weights()} | network.beside()
    metadata = {"config": json.dumps({"transformer": HEADERS[name]})} if name in HEADERS else {}
    expected = detected(tensors, metadata)

    def config_of(tensors, prefix, metadata=None):
        assert detected(tensors, metadata) == expected
        config = network.config()
        config.quant_config = comfy.utils.detect_layer_quantization(tensors, prefix)
        return config

    monkeypatch.setattr(comfy.model_detection, "model_config_from_unet", config_of)
    safetensors.torch.save_file(tensors, path := folder / "dense.safetensors", metadata)
    return path


def by_the_stock_loader(path):
    if path.suffix == ".gguf":  # as ComfyUI-GGUF hands it over
        reader = gguf.GGUFReader(path)
        values = {t.name: (gguf.quants.dequantize(t.data, t.tensor_type), t.shape[::-1]) for t in reader.tensors}
        tensors = {name: torch.tensor(data).view(*map(int, shape)) for name, (data, shape) in values.items()}
        header = {"config": field.contents()} if (field := reader.get_field("config")) else {}
        return comfy.sd.load_diffusion_model_state_dict(tensors, metadata=header)
    model = comfy.sd.load_diffusion_model(str(path))
    for layer in model.model.modules():
        if getattr(layer, "layout_type", None):  # it would round the activations too
            layer.weight, layer.layout_type = Parameter(layer.convert_weight(layer.weight), False), None
    return model


def identity(patcher):
    model, sampling = patcher.model, patcher.get_model_object("model_sampling")
    return {
        "classes": (type(model), model.model_type, type(model.latent_format), type(sampling).__bases__),
        "settings": {name: value for name, value in vars(sampling).items() if not name.startswith("_")},
        "sigmas": sampling.sigmas.tolist(),
        "buffers": {name: buffer.shape for name, buffer in model.named_buffers()},
    }


def rounded_as(source, copy, tolerance):
    """Gives the stock model the copy's rounding, and nothing else of it."""
    weights = copy.model_state_dict()
    for name, weight in source.model.diffusion_model.state_dict(prefix="diffusion_model.").items():
        rounded = weights[name].to(weight)
        assert (rounded - weight).float().norm() <= tolerance * weight.float().norm(), name
        weight.copy_(rounded)
    return source


@pytest.mark.parametrize(("name", "format"), list(cases()))
def test_a_round_trip_keeps_the_model(tmp_path, monkeypatch, name, format):
    monkeypatch.setattr(plan, "NARROWEST", 32)
    network, source = NETWORKS[name], by_the_stock_loader(published(name, tmp_path, monkeypatch))
    copy = quantised(source, format, gguf_type="Q8_0")
    path, expected = saved(copy), network.sample(rounded_as(source, copy, FORMATS[format]), steps=1)
    # Only Dyno reads SVDQuant here, and that file holds each bias in 16 bits, with a shift taken out of it.
    readers, tolerance = ([load], 0.01) if format == "svdquant" else ([load, by_the_stock_loader], 1e-3)
    for model in (copy, *(read(path) for read in readers)):
        assert identity(model) == identity(source)
        assert relative_error(network.sample(model, steps=1), expected) < tolerance
