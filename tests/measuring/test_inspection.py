import json

import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.nodes.host import outputs
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.measuring.inspect.block_inputs import layer_inputs
from comfyui_dyno.nodes.measuring.inspect.nodes import DynoCapture, DynoLayerBench, DynoReplay
from comfyui_dyno.nodes.measuring.sampling_setup import Setup
from comfyui_dyno.profiling.quality import relative_error
from support import encoders
from support.models import dense_model, load, lora, weights_of, with_lora, write
from support.profiles import lever, strict

FLUX = TINY["flux"]


def setup_of(family):
    return {"positive": TINY[family].conditioning(), "latent_image": {"samples": TINY[family].latent()}, "steps": 3}


def bench(model, family, **inputs):
    return strict(DynoLayerBench.execute(model, repeats=3, **setup_of(family), **inputs).result[0])["layer_bench"]


def test_the_inputs_are_those_of_the_chosen_block_and_step():
    model, seen = dense_model("flux"), []
    with model.model.diffusion_model.single_blocks[1].linear2.register_forward_pre_hook(
        lambda _, args: seen.append(args[0].clone())
    ):
        FLUX.sample(model)
    cached = lever(DynoCache, model, method="first_block", threshold=10.0)
    assert torch.equal(layer_inputs(cached, Setup(**setup_of("flux")), "single_blocks.1", 2)["linear2"][1], seen[1])


@pytest.mark.newest
def test_h3_in_nvfp4_on_the_layer_bench(tmp_path):
    model = with_lora(
        load(write(tmp_path, "nvfp4", "minimax_h3")[0], "fast", "fp8"), lora(weights_of("minimax_h3"), 0.1)
    )
    result = bench(model, "minimax_h3", block="1", step=2)
    assert result["block"] == "blocks.1"
    assert [layer["name"] for layer in result["layers"]] == ["attn.qkv_proj", "attn.out_proj", "mlp.fc1", "mlp.fc2"]
    for layer in result["layers"]:
        timed = {stage["name"]: stage for stage in layer["stages"] if stage["mean"] is not None}
        assert timed.keys() == {"reshape", "activation quantise", "unpack", "product", "low rank"}
        assert all(
            0 < s["min"] <= s["p50"] <= s["p90"] <= s["p95"] <= s["p99"] <= s["max"]
            for s in [timed["product"], layer["total"]]
        )
        reference, *_, fp8, int8 = layer["paths"]
        assert (
            reference["bit_equal"]
            and not fp8["bit_equal"]
            and 0 < int8["relative_error"] < fp8["relative_error"] < 0.05
        )
        assert fp8["proof"] and layer["kernels"]["rows"]
        # Last are Dyno's two on a GPU, and comfy-kitchen's on the CPU.
        assert [row["bit_equal"] for row in layer["quantisers"][-2:]] == [True, True]
        assert all(row["mean_error"] < 0.05 for row in layer["quantisers"])
        if torch.cuda.is_available():
            assert (
                "dyno_gemm" in int8["proof"] and "dyno_gemm" not in reference["proof"] and len(layer["quantisers"]) == 4
            )


def test_a_stock_layer_on_the_bench():
    (first, *_) = bench(dense_model("z_image"), "z_image")["layers"]
    assert first["name"] == "attention.qkv" and first["paths"][1]["relative_error"] < 1e-5


@pytest.mark.parametrize(
    ("inputs", "said"),
    [({"block": "99"}, "from 0 to 3"), ({"block": "txt_in"}, "no block"), ({"step": 4}, "no step 4")],
)
def test_a_block_or_step_that_is_not_there(inputs, said):
    with pytest.raises(ValueError, match=said):
        bench(dense_model("flux"), "flux", **inputs)


def capture(model, family, call=2):
    output = DynoCapture.execute(model, call=call)
    TINY[family].sample(output.result[0])
    return output.ui["dyno_capture"][0]["filename"]


def replay(model, name):
    return json.loads(DynoReplay.execute(model, name, 2).result[0])


@pytest.mark.parametrize("family", TINY)
def test_a_call_replayed_on_its_own_model_has_no_error(family):
    result = replay(dense_model(family), capture(dense_model(family), family))
    assert result["relative_error"] == 0 and len(result["samples_ms"]) == 2


def test_replaying_on_svdquant_gives_the_error_that_sampling_shows(tmp_path):
    dense, quantised = dense_model("flux"), load(write(tmp_path, "svdquant", "flux")[0])
    # One Euler step from sigma 1 to 0 gives the first call's answer.
    noise = torch.randn(FLUX.latents[0], generator=torch.manual_seed(0))
    theirs, ours = (model.model.process_latent_in(FLUX.sample(model, steps=1)) - noise for model in (dense, quantised))
    assert replay(quantised, capture(dense, "flux", 1))["relative_error"] == pytest.approx(
        relative_error(ours, theirs), rel=1e-3
    )


def test_bad_captures_are_refused():
    name = capture(dense_model("flux"), "flux")
    for family in ("wan", "flux2"):
        with pytest.raises(ValueError, match="another kind of model"):
            replay(dense_model(family), name)
    with pytest.raises(ValueError, match="Call 9 was never computed"):
        capture(dense_model("flux"), "flux", 9)
    for metadata, said in (
        ({}, "not a captured call"),
        ({"dyno_call": "2"}, "newer Dyno"),
        ({"dyno_call": "1", "outline": '{"dict": {}}'}, "lacks a part"),
    ):
        encoders.save(outputs.folder() / "x.call.safetensors", {"a": torch.ones(1)}, metadata)
        with pytest.raises(ModelFileError, match=said):
            replay(dense_model("flux"), "x.call.safetensors")
