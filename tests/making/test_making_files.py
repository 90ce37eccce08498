"""Any source, to a size, calibrated, and saved for other readers."""

import itertools
import json
import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import comfy.model_management
import comfy.sd
import diffusers
import folder_paths
import gguf
import pytest
import safetensors.torch
import torch
from architectures import TINY
from comfy_extras.nodes_model_merging import ModelMergeSimple
from zoo import ZOO

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.making import calibrating, calibration, plan
from comfyui_dyno.nodes.making.nodes import DynoCalibrate, DynoQuantize
from comfyui_dyno.nodes.making.source import Source
from comfyui_dyno.profiling.quality import relative_error
from support import encoders
from support.making import MIB, SMALL, WEIGHTS, quantised, saved, small
from support.models import (
    FORMATS,
    dense_model,
    load,
    lora,
    nunchaku_tensors,
    sample,
    weights_of,
    with_lora,
    write,
)
from support.profiles import lever


def matrices(model):
    source = Source(model)
    return {name: source.in_float32(name).cpu() for name in source.shapes}


def worst_error(found, expected):
    assert found.keys() == expected.keys()
    return max(relative_error(found[name], expected[name]) for name in expected)


@pytest.mark.parametrize("format", FORMATS)
def test_a_packed_source_is_read_with_its_lora(tmp_path, format):
    path, dense = write(tmp_path, format)
    patch = lora(dense, 0.3)
    model = quantised(with_lora(load(path), patch), "gguf", gguf_type="Q8_0")
    assert (
        not model.patches and relative_error(sample(model), sample(with_lora(dense_model(weights=dense), patch))) < 0.01
    )


@pytest.mark.parametrize(
    ("format", "options"), [("int8_rotated", {}), ("nvfp4", {}), ("fp8", {}), (None, {"dtype": torch.float8_e4m3fn})]
)
def test_the_stock_loaders_quantised_models_are_sources_and_can_be_saved(tmp_path, format, options):
    path, dense = (
        write(tmp_path, format) if format else (encoders.save(tmp_path / "d.safetensors", weights_of("flux2")), None)
    )
    stock = comfy.sd.load_diffusion_model(str(path), options)
    dense = dense or {name: weight.to(torch.float8_e4m3fn).float() for name, weight in weights_of("flux2").items()}
    expected = sample(dense_model(weights=dense))
    assert relative_error(sample(quantised(stock, "int8")), expected) < 0.02
    assert relative_error(sample(load(saved(stock))), expected) < 0.01


def test_a_merge_is_baked_in(tmp_path):
    other = dict(SMALL.weights(seed=1))
    merged = ModelMergeSimple().merge(small(), quantised(small(other), "int8"), 0.25)[0]
    model, expected = quantised(merged, "int8"), {name: 0.25 * WEIGHTS[name] + 0.75 * other[name] for name in WEIGHTS}
    assert not model.patches and worst_error(matrices(model), expected) < 0.02


@pytest.mark.parametrize(
    ("name", "is_packed"),
    [
        ("language_model.layers.0.mlp.up_proj", True),
        ("blocks.0.mlp.gate", True),
        ("blocks.0.mlp.vid.proj_in_gate", True),
    ]
    + [("double_blocks.0.img_mod.lin", False), ("blocks.0.adaln_proj.linear", False), ("txt_in.blocks.0.mlp.0", False)],
)
def test_which_layers_a_name_keeps_dense(name, is_packed):
    assert plan.is_sensitive(f"{name}.weight") != is_packed


@pytest.mark.parametrize(
    ("format", "mebibytes"),
    [("gguf", 1.3), ("gguf", 2.0), ("gguf", 3.5), ("nvfp4", 3.2), ("fp8", 4.0)],
)
def test_a_file_is_no_larger_than_asked_and_close_to_it(format, mebibytes):
    size = saved(quantised(small(), format, size_gib=mebibytes * MIB)).stat().st_size / 2**20
    assert 0.97 * mebibytes <= size <= mebibytes


def test_svdquant_takes_the_largest_rank_that_fits():
    """Nunchaku has one rank for a file, in sixteens, and one such step is a twentieth of this tiny model."""
    outputs = [DynoQuantize.execute(small(), "svdquant", size_gib=size * MIB) for size in (5.0, 5.25)]
    smaller, larger = (saved(output.result[0]).stat().st_size / 2**20 for output in outputs)
    assert smaller <= 5.0 < larger <= 5.25 and "largest svdquant file" in " ".join(outputs[0].ui["dyno_status"])


def test_a_size_that_cannot_be_reached_is_refused_before_any_weight_is_read(monkeypatch):
    monkeypatch.setattr(Source, "in_float32", None)
    with pytest.raises(ValueError, match=r"smallest nvfp4 file of this model has 0\.00\d+ GiB.*take gguf"):
        quantised(small(), "nvfp4", size_gib=1.2 * MIB)


def test_one_setting_fits_the_card(monkeypatch):
    room = comfy.model_management.minimum_inference_memory() + (2 << 20)
    monkeypatch.setattr(comfy.model_management, "get_total_memory", lambda *_: room)
    output = DynoQuantize.execute(small(), "auto", size_gib=-1)
    assert (
        0.97 * (2 << 20) < saved(output.result[0]).stat().st_size <= 2 << 20
        and "Uncalibrated." in output.ui["dyno_status"]
    )


@pytest.mark.parametrize("seed", range(20))
def test_bits_are_allotted_nearly_as_well_as_by_trying_every_way(seed):
    draw = random.Random(seed)
    scales = {str(layer): (draw.randint(1, 4), 10 ** draw.uniform(-2, 2)) for layer in range(6)}
    options = {
        n: [plan.Option(str(b), b * size, effect * 4.0**-b) for b in (2, 3, 4, 6)]
        for n, (size, effect) in scales.items()
    }
    least = sum(its[0].size for its in options.values())
    spare = draw.randint(0, 2 * least)
    chosen = [next(o for o in options[name] if o.kind == kind) for name, kind in plan.allot(options, spare).items()]
    ways = (way for way in itertools.product(*options.values()) if sum(o.size for o in way) <= least + spare)
    assert sum(o.size for o in chosen) <= least + spare
    assert sum(o.cost for o in chosen) <= 1.5 * min(sum(o.cost for o in way) for way in ways)


def calibrated_on(model, label="test", steps=1, seed=0):
    SMALL.sample(lever(DynoCalibrate, model, label=label), seed, steps=steps)
    return f"{label}{calibration.SUFFIX}"


def read_calibration(name, model):
    return calibration.read(Path(folder_paths.get_output_directory(), "dyno", name), Source(model).shapes)


def test_calibration_leaves_the_picture_alone_and_adds_up_each_layers_real_inputs(monkeypatch):
    monkeypatch.setattr(calibrating, "MOST_PROBES", 1)
    model, seen, name = small(), [], "single_blocks.0.linear2"
    with model.get_model_object(f"diffusion_model.{name}").register_forward_pre_hook(
        lambda _, a: seen.append(a[0][0].double())
    ):
        expected = [SMALL.sample(model, seed, steps=2) for seed in (0, 1)]
    watched = lever(DynoCache, lever(DynoCalibrate, model, label="../a b"), method="first_block", threshold=0.0)
    assert all(torch.equal(SMALL.sample(watched, seed, steps=2), expected[seed]) for seed in (0, 1))
    moments = read_calibration(f"a-b{calibration.SUFFIX}", model).moments(f"{name}.weight", torch.device("cpu"))
    whole = sum(x.T @ x / len(x) for x in seen).cpu() / 4
    assert relative_error(moments.blocks[1], whole[256:512, 256:512]) < 1e-5


def test_bits_go_to_the_layers_that_the_picture_feels():
    """The text's last feed-forward is given a gate of almost nothing."""
    weights = dict(WEIGHTS)
    weights["double_stream_modulation_txt.lin.weight"] = (
        WEIGHTS["double_stream_modulation_txt.lin.weight"] * torch.tensor([1.0] * 1280 + [1e-3] * 256)[:, None]
    )
    model = small(weights)
    output = DynoQuantize.execute(model, "gguf", "exact", size_gib=2 * MIB, calibration=calibrated_on(model, steps=3))
    bits = {row["name"]: row["bits"] for row in output.ui["dyno_layers"]}
    assert bits["double_blocks.0.txt_mlp.0"] < 3 < 4 < bits["double_blocks.0.img_mlp.0"]
    expected, blind = SMALL.sample(model, 5), quantised(model, "gguf", size_gib=2 * MIB)
    assert relative_error(SMALL.sample(output.result[0], 5), expected) < 0.8 * relative_error(
        SMALL.sample(blind, 5), expected
    )


def test_a_large_model_is_probed_in_groups():
    names = [f"blocks.{i}.{layer}.weight" for i in range(60) for layer in range(14)] + ["final.weight"]
    groups = calibrating.groups_of(names)
    assert sorted(itertools.chain(*groups)) == sorted(names) and 70 < len(groups) <= calibrating.MOST_GROUPS


def test_another_models_calibration_and_another_kind_of_file_are_refused(monkeypatch):
    monkeypatch.setattr(calibrating, "MOST_PROBES", 0)
    name = calibrated_on(small())
    with pytest.raises(ModelFileError, match=f"{name}.* was made for another model.*under a new label"):
        quantised(dense_model("wan"), "gguf", calibration=name)
    encoders.save(Path(folder_paths.get_output_directory(), "dyno", name), WEIGHTS)
    with pytest.raises(ModelFileError, match="is not a calibration"):
        quantised(small(), "gguf", calibration=name)


def test_a_gguf_opens_in_the_gguf_package_and_loads_to_the_same_output():
    model = quantised(small(), "gguf", size_gib=2 * MIB)
    path = saved(model)
    reader = gguf.GGUFReader(path)
    theirs = {t.name: torch.tensor(gguf.quants.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    assert worst_error(theirs, matrices(model)) < 1e-6 and len({t.tensor_type for t in reader.tensors}) > 3
    assert reader.get_field("general.architecture").contents() == "flux"
    assert torch.equal(SMALL.sample(load(path)), SMALL.sample(model))


def test_a_calibrated_mix_of_nvfp4_and_int8_opens_in_the_stock_loader(monkeypatch):
    monkeypatch.setattr(calibrating, "MOST_PROBES", 1)
    model = quantised(source := small(), "nvfp4", size_gib=3.2 * MIB, calibration=calibrated_on(source))
    assert engine_of(model).describe()["format"] == "int8+nvfp4" and safetensors.torch.load_file(path := saved(model))
    assert worst_error(matrices(comfy.sd.load_diffusion_model(str(path))), matrices(model)) < 1e-5
    assert torch.equal(SMALL.sample(load(path)), SMALL.sample(model))


@pytest.mark.parametrize(
    ("family", "network"),
    [("flux", "FluxTransformer2DModel"), ("flux2", "Flux2Transformer2DModel")]
    + [("qwen_image", "QwenImageTransformer2DModel"), ("z_image", "ZImageTransformer2DModel")],
)
def test_svdquant_has_nunchakus_names_and_a_saved_one_has_its_bytes(tmp_path, detect_as, family, network):
    detect_as(TINY[family])
    theirs, _ = nunchaku_tensors(family, False)
    again = safetensors.torch.load_file(saved(load(encoders.save(tmp_path / "theirs.safetensors", theirs))))
    assert again.keys() == theirs.keys()
    for name, tensor in theirs.items():
        exact = not tensor.is_floating_point()
        assert torch.equal(again[name], tensor) if exact else relative_error(again[name], tensor) < 2e-3, name

    model = quantised(dense_model(family), "svdquant")
    with safetensors.safe_open(path := saved(model), "pt") as file:
        shapes, config = {n: tuple(file.get_slice(n).get_shape()) for n in file.keys()}, file.metadata()["config"]  # noqa: SIM118
    assert shapes.items() >= {n: tuple(t.shape) for n, t in theirs.items() if "_refiner" not in n}.items()
    with torch.device("meta"):
        built = getattr(diffusers, network).from_config(json.loads(config)).state_dict()
    # diffusers' Z-Image embeds the time at a width of 1024, which a tiny one does not have.
    outside = {
        name: tuple(t.shape)
        for name, t in built.items()
        if not re.search(r"(blocks|layers|refiner|^t_embedder)\.", name)
    }
    assert {name: shapes.get(name) for name in outside} == outside
    assert relative_error(sample(load(path), family), sample(model, family)) < 0.005
    assert relative_error(sample(model, family), sample(dense_model(family), family)) < 0.15


@pytest.mark.parametrize(("kind", "format"), [("minimax_h3", "svdquant"), ("wan", "gguf"), ("stable_audio", "gguf")])
def test_other_networks_load_to_the_same_output(detect_as, kind, format):
    network = TINY.get(kind) or ZOO[kind]
    detect_as(network)
    model = quantised(network.patcher(dict(network.weights())), format)
    assert relative_error(network.sample(load(saved(model)), steps=1), network.sample(model, steps=1)) < 0.002


@pytest.mark.parametrize("size", [0.003, 0.3])
def test_a_lora_after_a_gguf_is_saved_into_it(size):
    base = quantised(small(), "gguf")
    model = with_lora(base, lora(WEIGHTS, size))
    without, expected = SMALL.sample(base), SMALL.sample(model)
    assert relative_error(SMALL.sample(load(saved(model))) - without, expected - without) < 0.5


def test_what_a_file_cannot_hold_is_refused():
    with pytest.raises(ValueError, match="Put Dyno Quantize after it"):
        saved(with_lora(quantised(small(), "svdquant"), lora(WEIGHTS, 0.3)))
    with pytest.raises(ValueError, match="bypass-mode"):
        saved(comfy.sd.load_bypass_lora_for_models(small(), None, lora(WEIGHTS, 0.3), 1, 0)[0])


@pytest.mark.parametrize("format", ["gguf", "int8"])
def test_a_cancelled_save_and_a_full_disk_leave_no_file(tmp_path, monkeypatch, format):
    model, calls = quantised(small(), format), itertools.count()

    def cancel_while_writing():
        if any(tmp_path.rglob("*.part")) and next(calls) == 3:
            raise comfy.model_management.InterruptProcessingException

    monkeypatch.setattr(comfy.model_management, "throw_exception_if_processing_interrupted", cancel_while_writing)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        saved(model)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
    with pytest.raises(OSError, match="Make room"):
        saved(model)
    assert not any(path.is_file() for path in tmp_path.rglob("*"))
