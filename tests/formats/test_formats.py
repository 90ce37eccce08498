import json

import comfy.sd
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.engine.binding import Options, engine_of
from comfyui_dyno.nodes.engine.storage import packed
from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.nodes.formats.marked_layer import MarkedLayer
from comfyui_dyno.nodes.formats.native import READERS
from comfyui_dyno.nodes.formats.native import write as write_layer
from comfyui_dyno.nodes.kernels import dequantise
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.nodes.loading.model_loader import load_model
from comfyui_dyno.profiling.quality import relative_error
from support import bitsandbytes, encoders
from support.encoders import as_modelopt, native, save, with_markers
from support.models import (
    assert_stands_for,
    dense_model,
    diffusers_names,
    load,
    lora,
    sample,
    weights_of,
    with_lora,
    write,
)

PREFIX = "model.diffusion_model."


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def prefixed(mapping, prefix=PREFIX):
    return {prefix + name: value for name, value in mapping.items()}


def header(markers):
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": markers})}


def test_a_dense_file_gives_the_stock_loaders_output_bit_for_bit(path):
    save(path, weights_of("flux2"))
    assert torch.equal(sample(load(path)), sample(comfy.sd.load_diffusion_model(str(path))))


def test_a_whole_checkpoint_gives_its_diffusion_model(path):
    others = {"vae.decoder.conv_in.weight": torch.ones(4), "text_encoders.t5.shared.weight": torch.ones(4, 4).char()}
    assert_stands_for(load(save(path, prefixed(weights_of("flux2")) | others)), weights_of("flux2"))


@pytest.mark.parametrize("format", encoders.NATIVE)
@pytest.mark.newest
def test_native_formats(tmp_path, format):
    path, dense = write(tmp_path, format)
    model = load(path)
    assert len(engine_of(model).layers) == 20
    assert_stands_for(model, dense)


@pytest.mark.parametrize("family", ["minimax_h3", "hunyuan_video", "wan", "flux"])
@pytest.mark.parametrize("format", ["nvfp4", "int8_rotated"])
def test_other_families(tmp_path, family, format):
    path, dense = write(tmp_path, format, family)
    assert_stands_for(load(path), dense, family)


DIALECTS = {
    "header only": lambda t, m: (t, header(m)),
    "header of plain strings": lambda t, m: (with_markers(t, m), header({k: v["format"] for k, v in m.items()})),
    "prefix on keys only": lambda t, m: (prefixed(t), header(m)),
    "prefix in header only": lambda t, m: (t, header(prefixed(m))),
    "short prefix on both": lambda t, m: (prefixed(t, "diffusion_model."), header(prefixed(m, "diffusion_model."))),
    "markers without a format": lambda t, m: (
        with_markers(t, {k: dict(list(v.items())[1:]) for k, v in m.items()}),
        None,
    ),
    "nested options": lambda t, m: (
        with_markers(t, {k: {"format": v["format"], "params": v} for k, v in m.items()}),
        None,
    ),
}


@pytest.mark.parametrize("format", ["nvfp4", "int8_rotated", "fp8"])
@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects(path, format, dialect):
    tensors, markers, dense = native(weights_of("flux2"), format)
    assert_stands_for(load(save(path, *DIALECTS[dialect](tensors, markers))), dense)


@pytest.mark.parametrize("format", ["nvfp4", "int8_tensor", "fp8"])
def test_scales_alone(path, format):
    tensors, _, dense = native(weights_of("flux2"), format)
    assert_stands_for(load(save(path, tensors)), dense)


@pytest.mark.parametrize("format", ["int8_row", "int8_rotated"])
def test_unmarked_int8_by_row_has_two_readings(path, format):
    with pytest.raises(ModelFileError, match="two ways.*may or may not be rotated"):
        load(save(path, native(weights_of("flux2"), format)[0]))


@pytest.mark.parametrize("metadata", [None, {"quantization": "nvfp4"}])
def test_modelopt_nvfp4_with_input_smoothing(path, metadata):
    tensors, markers, dense = native(weights_of("flux2"), "nvfp4")
    for layer in list(markers)[::2]:
        smoothing = torch.rand(dense[f"{layer}.weight"].shape[1], generator=torch.Generator().manual_seed(0)) + 0.5
        tensors |= {f"{layer}.pre_quant_scale": smoothing, f"{layer}.input_scale": torch.tensor(0.01)}
        dense[f"{layer}.weight"] = dense[f"{layer}.weight"] * smoothing
    assert_stands_for(load(save(path, as_modelopt(tensors, markers), metadata)), dense)


def test_nvfp4_whose_markers_contradict_its_scales_is_refused(path):
    tensors, markers, _ = native(weights_of("flux2"), "nvfp4")
    with pytest.raises(ModelFileError, match="two ways.*ModelOpt"):
        load(save(path, with_markers(as_modelopt(tensors, markers), markers)))


def test_nvfp4_that_shows_neither_layout_is_refused(path):
    tensors, markers, _ = native(weights_of("flux2"), "nvfp4")
    for layer in markers:
        tensors[f"{layer}.weight"] = torch.randint_like(tensors[f"{layer}.weight"], 256)
    with pytest.raises(ModelFileError, match="two ways: nothing in it tells"):
        load(save(path, tensors))


@pytest.mark.parametrize("format", ["nvfp4", "int8_row"])
def test_layers_that_detection_reads_may_be_packed(path, format):
    tensors, markers, dense = native(weights_of("flux2"), format, packs=lambda name, shape: len(shape) == 2)
    model = load(save(path, with_markers(tensors, markers)))
    assert model.model.diffusion_model.params.context_in_dim == 256
    assert_stands_for(model, dense)


@pytest.mark.parametrize("extra", [1, 65, 4096])
def test_bytes_after_the_last_tensor(tmp_path, extra):
    path, dense = write(tmp_path, "nvfp4")
    path.write_bytes(path.read_bytes() + b"x" * extra)
    assert_stands_for(load(path), dense)


@pytest.mark.parametrize("flag_size", [0, 2])
def test_legacy_scaled_fp8(path, flag_size):
    tensors, markers, dense = native(weights_of("flux2"), "fp8")
    legacy = {name.replace("weight_scale", "scale_weight"): tensor for name, tensor in tensors.items()}
    legacy |= {f"{layer}.scale_input": torch.ones(()) for layer in markers}
    save(path, legacy | {"scaled_fp8": torch.zeros(flag_size, dtype=torch.float8_e4m3fn)})
    assert_stands_for(load(path), dense)
    paths = engine_of(load(path, "fast", "int8")).describe()["paths"]
    assert [name.split()[0] for name in paths] == ["exact" if flag_size == 2 else "int8"]


def test_a_plain_cast_to_fp8(path):
    cast = {name: weight.to(torch.float8_e4m3fn) for name, weight in weights_of("flux").items()}
    assert_stands_for(load(save(path, cast)), {name: weight.float() for name, weight in cast.items()}, "flux")


def test_full_precision_layers_are_never_given_quantised_activations(path):
    tensors, markers, dense = native(weights_of("flux2"), "nvfp4")
    markers = {layer: marker | {"full_precision_matrix_mult": True} for layer, marker in markers.items()}
    assert_stands_for(load(save(path, with_markers(tensors, markers)), "fast", "fp8"), dense)


@pytest.mark.parametrize("stray", ["weight_scale_inv", "zero_point"])
def test_scales_are_never_discarded(path, stray):
    tensors, markers, _ = native(weights_of("flux2"), "fp8")
    tensors[f"double_blocks.0.img_attn.qkv.{stray}"] = torch.ones(6, 2)
    with pytest.raises(ModelFileError, match=f"{stray}, which Dyno cannot apply"):
        load(save(path, with_markers(tensors, markers)))


@pytest.mark.newest
def test_a_format_that_only_core_has_goes_to_core(tmp_path, monkeypatch):
    monkeypatch.delitem(READERS, "mxfp8")  # as with a format that a newer ComfyUI adds
    path, _ = write(tmp_path, "mxfp8")
    model = load(path)
    assert [finding.id for finding in engine_of(model).findings] == ["core_loader"]
    assert torch.equal(sample(model), sample(comfy.sd.load_diffusion_model(str(path))))


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_layers_that_the_encoder_padded(path, format):
    """Their sizes are no multiples of a block."""
    network = TINY["wan"].changed(((1, 16, 2, 8, 8),), (1, 12, 4096), ffn_dim=500, num_layers=1)
    tensors, markers, dense = native(dict(network.weights()), format, lambda name, shape: name.endswith("ffn.2.weight"))
    expected = network.sample(network.patcher(dense), steps=1)
    assert relative_error(network.sample(load(save(path, with_markers(tensors, markers))), steps=1), expected) < 2e-4


def write_rare(path, format):
    if format == "nf4":
        tensors, dense = bitsandbytes.model(weights_of("flux2"))
    else:
        tensors, markers, dense = native(weights_of("flux2"), format)
        tensors = with_markers(tensors, markers)
    save(path, tensors)
    return dense


@pytest.mark.newest
def test_the_levers_reach_the_rarer_formats(tmp_path, traced):
    def tuned(model):
        return DynoCache.execute(model, "first_block", 10.0).result[0]

    for format in ("mxfp8", "convrot_w4a4", "nf4"):  # one graph serves them all
        dense = dense_model("flux2", write_rare(tmp_path / format, format))
        model, expected = DynoCompile.execute(tuned(load(tmp_path / format))).result[0], sample(tuned(dense), steps=6)
        assert relative_error(sample(model, steps=6), expected) < 2e-4
        assert relative_error(sample(dense, steps=6), expected) > 1e-3  # so the cache did skip


@pytest.mark.parametrize("format", ["mxfp8", "convrot_w4a4", "nf4"])
def test_loras_and_eight_bit_products_reach_the_rarer_formats(path, format):
    dense = write_rare(path, format)
    style = lora(dense, 0.2)
    expected = sample(with_lora(dense_model("flux2", dense), style))
    assert relative_error(sample(with_lora(load(path), style)), expected) < 2e-4
    for product, bound in (("int8", 0.01), ("fp8", 0.03)):
        model = load(path, "fast", product)
        assert [name.split()[0] for name in engine_of(model).describe()["paths"]] == [product]
        assert 1e-4 < relative_error(sample(with_lora(model, style)), expected) < bound


@pytest.mark.parametrize("format", encoders.NATIVE)
@pytest.mark.newest
def test_a_layer_is_written_as_the_host_would_write_it(format):
    tensors, markers, _ = native({"w.weight": torch.randn(160, 512)}, format, lambda *_: True)
    marker = markers["w"] | ({"linear_dtype": "int8"} if format == "convrot_w4a4" else {})
    written = write_layer(READERS[marker["format"]](MarkedLayer(dict(tensors), "w", marker["format"], marker)))
    assert json.loads(bytes(written.pop("comfy_quant"))).items() >= marker.items()
    assert {f"w.{part}" for part in written} == tensors.keys()
    for part, tensor in written.items():
        theirs = tensors[f"w.{part}"]
        assert (
            tensor.view(torch.uint8) == theirs.view(torch.uint8) if tensor.itemsize == 1 else tensor == theirs
        ).all()


def test_a_format_that_nobody_has_is_named(path):
    tensors, markers, _ = native(weights_of("flux2"), "int8_row")
    with pytest.raises(ModelFileError, match="int8_blockwise, which neither Dyno nor this ComfyUI knows"):
        load(save(path, with_markers(tensors, dict.fromkeys(markers, {"format": "int8_blockwise"}))))


@pytest.mark.parametrize("family", ["flux2", "flux", "z_image", "wan"])
def test_diffusers_names(path, detect_as, family):
    if family == "z_image":
        detect_as(TINY[family])
    save(path, diffusers_names(family, weights_of(family)))
    assert_stands_for(load(path), weights_of(family), family, 1e-6)


@pytest.mark.parametrize("format", ["gguf", "svdquant", "int8_rotated"])
def test_keep_unpacked_holds_what_the_fp8_product_would_unpack(tmp_path, format):
    path, dense = write(tmp_path, format)
    kept = load_model(path, Options("fast", "fp8", keep_unpacked=True))
    for name, layer in engine_of(kept).layers.items():
        assert [segment.codec for segment in packed(layer.weight).segments] == ["e4m3"]
        weight = dense[f"{name.removeprefix('diffusion_model.')}.weight"]
        assert relative_error(dequantise.dense(packed(layer.weight)).cpu(), weight) < 0.03  # three bits of mantissa
    assert relative_error(sample(kept), sample(load(path, "fast", "fp8"))) < 0.02
