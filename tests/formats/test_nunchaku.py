import json

import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.profiling.quality import relative_error
from support import svdquant
from support.encoders import save
from support.models import assert_stands_for, diffusers_names, load, nunchaku_tensors, sample, weights_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("fp4", [False, True], ids=["int4", "fp4"])
@pytest.mark.parametrize("family", ["flux2", "flux", "z_image", "qwen_image"])
def test_nunchaku_files(path, detect_as, family, fp4):
    if family in ("z_image", "qwen_image"):
        detect_as(TINY[family])
    tensors, dense = nunchaku_tensors(family, fp4)
    model = load(save(path, tensors))
    assert engine_of(model).describe()["format"] == "svdquant"
    assert_stands_for(model, dense, family, 1.5e-3)  # the file's biases and zero points are 16-bit
    for name, layer in engine_of(model).layers.items():
        expected = dense[f"{name.removeprefix('diffusion_model.')}.weight"]
        assert relative_error(layer.weight.to(torch.float32).dequantize().cpu(), expected) < 1e-3


def test_z_image_with_quantised_refiners(path, detect_as):
    detect_as(TINY["z_image"])
    weights = weights_of("z_image")
    tensors, dense = svdquant.nunchaku_model("z_image", weights, False, diffusers_names("z_image", weights), False)
    model = load(save(path, tensors))
    assert len(engine_of(model).layers) == 7 * 5
    assert_stands_for(model, dense, "z_image", 1.5e-3)


def header(**config):
    return {"quantization_config": json.dumps({"method": "svdquant", "activation": {"enabled": True}} | config)}


def assert_same_as_dense(path, tensors, dense, family, metadata=None):
    """`dense` has diffusers' names, and tests/formats/test_formats.py holds that reading against the stock network."""
    model = load(save(path, tensors, metadata))
    assert engine_of(model).describe()["format"] == "svdquant"
    expected = sample(load(save(path.with_name("dense.safetensors"), dense)), family)
    assert relative_error(sample(model, family), expected) < 1.5e-3


@pytest.mark.parametrize(
    ("family", "fp4"), [("flux", False), ("qwen_image", False), ("z_image", True), ("flux2", True)]
)
def test_nunchaku_lite(path, detect_as, family, fp4):
    if family in ("z_image", "qwen_image"):
        detect_as(TINY[family])
    assert_same_as_dense(path, *svdquant.lite_model(diffusers_names(family, weights_of(family)), fp4), family)


def test_nunchaku_lite_with_a_manifest_of_interleaved_and_split_layers(path):
    tensors, dense = svdquant.lite_model(diffusers_names("flux", weights_of("flux")), False, True, True)
    layers = [name.removesuffix(".wzeros") for name in tensors if name.endswith(".wzeros") and "blocks." in name]
    targets = [{"checkpoint_prefix": layer, "nunchaku_op": "adanorm_awq_w4a16"} for layer in layers]
    manifest = {"version": 1, "nunchaku_format_version": 1, "targets": targets}
    assert_same_as_dense(path, tensors, dense, "flux", header(runtime_manifest=manifest))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [(header(), "may or may not be tiled"), (header(runtime_manifest={"version": 2}), "manifest of a version")],
    ids=["no manifest", "a newer one"],
)
def test_a_lite_file_whose_layout_is_not_known_is_refused(path, metadata, cause):
    tensors, _ = svdquant.lite_model({"layers.0.attention.to_q.weight": torch.randn(128, 128)}, False)
    with pytest.raises(ModelFileError, match=cause):
        load(save(path, tensors, metadata))
