"""Files as stable-diffusion.cpp's converter writes them: src/convert.cpp, model_loader.cpp and name_conversion.cpp."""

import re

import comfy.model_detection
import pytest
import torch
from architectures import TINY
from zoo import ZOO

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats import sd_cpp
from comfyui_dyno.profiling.quality import relative_error
from support import encoders
from support.models import assert_stands_for, diffusers_names, load, weights_of

KEPT = re.compile(
    r"\.(bias|scale|weight_scale)$|(img|txt|time|vector|guidance)_in\.|final_layer\.|_embedder\.|pos_embed"
    r"|time_embed\.|label_emb\.|embedding"
)


def in_ggml(weight):
    """GGML has four axes, and does not keep leading ones of length 1."""
    shape = list((weight.flatten(0, 1) if weight.ndim == 5 else weight).shape) or [1]
    while len(shape) > 1 and shape[0] == 1:
        del shape[0]
    return weight.reshape(shape)


def convert(path, weights, prefix="model.diffusion_model."):
    """It quantises whatever has rows of whole blocks, norms too, and writes no metadata."""
    stored = {prefix + name: in_ggml(weight) for name, weight in weights.items()}
    dense = encoders.write_gguf(
        path, stored, lambda n, w: "F32" if KEPT.search(n) or w.shape[-1] % 32 else "Q8_0", None
    )
    return {name: dense[prefix + name].view(weight.shape) for name, weight in weights.items()}


def test_wan_whose_tables_lose_an_axis_and_whose_norms_are_quantised(tmp_path):
    dense = convert(tmp_path / "m.gguf", weights_of("wan"))
    assert_stands_for(load(tmp_path / "m.gguf"), dense, "wan")


@pytest.mark.parametrize("network", ["sd3", "krea2", "wan_i2v", "hunyuan_video"])
def test_the_host_detects_the_same_network_as_in_the_original(network):
    original = {name: torch.empty(shape, device="meta") for name, shape in ZOO[network].shapes().items()}
    converted = {name: in_ggml(weight) for name, weight in original.items()}
    expected = comfy.model_detection.detect_unet_config(original, "")
    assert comfy.model_detection.detect_unet_config(sd_cpp.to_comfy(converted), "") == expected is not None


def test_an_sdxl_whose_linear_projections_were_made_convolutions(tmp_path, monkeypatch):
    sdxl = TINY["sdxl"].changed(((1, 4, 8, 8),), (1, 12, 2048), context_dim=2048)
    weights, detected = dict(sdxl.weights()), []

    def detect(tensors, *_, **__):  # the host knows SDXL at true size only
        detected.append(comfy.model_detection.detect_unet_config(tensors, "")["use_linear_in_transformer"])
        return sdxl.config()

    monkeypatch.setattr(comfy.model_detection, "model_config_from_unet", detect)
    stored = {
        n: w[..., None, None] if n.endswith(("proj_in.weight", "proj_out.weight")) else w for n, w in weights.items()
    }
    dense = {name: weight.view(weights[name].shape) for name, weight in convert(tmp_path / "m.gguf", stored).items()}
    assert (
        relative_error(sdxl.sample(load(tmp_path / "m.gguf"), steps=1), sdxl.sample(sdxl.patcher(dense), steps=1))
        < 2e-4
    )
    assert detected == [True, True]


def test_flux_renamed_from_diffusers(tmp_path):
    """A fused layer comes in numbered parts, and the last modulation stays in diffusers' order."""
    weights, parts = weights_of("flux"), {}
    for name, weight in weights.items():
        pieces = (
            weight.tensor_split([256, 512, 768][: 2 + ("linear1" in name)])
            if re.search("qkv|linear1", name)
            else [weight]
        )
        parts |= {f"{name}.{i}" if i else name: piece for i, piece in enumerate(pieces)}
    theirs = diffusers_names("flux", weights)
    parts |= {
        f"final_layer.adaLN_modulation.1.{part}": theirs[f"norm_out.linear.{part}"] for part in ("weight", "bias")
    }
    stored = convert(tmp_path / "m.gguf", parts)
    dense = {name: torch.cat([part for n, part in stored.items() if n.startswith(name)]) for name in weights}
    model = load(tmp_path / "m.gguf")
    assert len(engine_of(model).layers) == 26
    assert_stands_for(
        model, dense | {name: weight for name, weight in weights.items() if "final_layer" in name}, "flux"
    )


def test_a_file_made_from_scaled_fp8_keeps_its_scales(tmp_path):
    tensors, markers, _ = encoders.native(weights_of("flux2"), "fp8")
    stored = convert(tmp_path / "m.gguf", {name: tensor.float() for name, tensor in tensors.items()})
    for layer in markers:
        stored[f"{layer}.weight"] = stored[f"{layer}.weight"] * stored.pop(f"{layer}.weight_scale")
    assert_stands_for(load(tmp_path / "m.gguf"), stored)


def test_animas_own_prefix_inside_the_converters(tmp_path):
    dense = convert(tmp_path / "m.gguf", weights_of("flux2"), "model.diffusion_model.net.")
    assert_stands_for(load(tmp_path / "m.gguf"), dense)
