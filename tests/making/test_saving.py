"""Nothing that a user has made is lost, or comes back coarser, larger or as another model."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import comfy.sd
import comfy.supported_models
import folder_paths
import gguf
import pytest
import safetensors.torch
import torch
from comfy_extras.nodes_model_advanced import ModelSamplingDiscrete
from comfy_extras.nodes_model_merging import ModelMergeSimple, ModelSave
from zoo import ZOO

from comfyui_dyno.nodes.engine.binding import Options
from comfyui_dyno.nodes.formats.containers import gguf_writer
from comfyui_dyno.nodes.host import model_folders, numbered_files
from comfyui_dyno.nodes.loading.model_loader import load_model
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from comfyui_dyno.nodes.making import calibrating, calibration, eight_bit, plan
from comfyui_dyno.nodes.making.nodes import DynoCalibrate, DynoQuantize, DynoSaveModel
from comfyui_dyno.nodes.making.source import Source
from comfyui_dyno.profiling.quality import relative_error
from support import cards, encoders, tiny_clip
from support.making import MIB, SMALL, WEIGHTS, quantised, saved, small
from support.models import load, lora, with_lora

LAYER = "double_blocks.0.img_attn.proj.weight"
BITS = {"Q2_K": 2, "Q3_K": 3, "Q4_K": 4, "Q5_K": 5, "Q6_K": 6, "Q8_0": 8, "F16": 16, "BF16": 16, "F32": 32}


def output():
    return Path(folder_paths.get_output_directory())


def in_gguf(folder, kind):
    """By llama.cpp's quantiser, as published files are: every matrix but the first packed, the rest in F16."""

    def type_of(name, weight):
        return kind if weight.ndim == 2 and name != "img_in.weight" else "F16"

    return (path := folder / f"{kind}.gguf"), encoders.write_gguf(path, WEIGHTS, type_of)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize(("prefix", "folder"), [("diffusion_models/", "diffusion_models"), ("", ""), ("a/b/.", "a/b")])
def test_a_prefix_without_a_name_is_a_folder_and_each_save_has_its_own_file(prefix, folder):
    paths = [saved(small(), prefix=prefix) for _ in range(2)]
    assert paths == [output() / folder / f"Dyno_0000{number}_.safetensors" for number in (1, 2)]


def test_a_file_that_another_server_finishes_meanwhile_is_not_replaced():
    def slowly(part):
        part.write_text("ours")
        numbered_files.write("x", ".gguf", lambda theirs: theirs.write_text("theirs"))

    numbered_files.write("x", ".gguf", slowly)
    assert {p.name: p.read_text() for p in output().iterdir()} == {"x_00001_.gguf": "theirs", "x_00002_.gguf": "ours"}


# A server that has begun to save. The module is run alone, since importing the pack takes seconds.
WRITER = """
import runpy, sys, types
sys.modules["folder_paths"] = types.SimpleNamespace(get_output_directory=str, get_save_image_path=lambda *_: (sys.argv[2], "x", 1))
runpy.run_path(sys.argv[1])["write"]("x", ".gguf", lambda part: (part.write_text("half"), print(flush=True), input()))
"""  # noqa: E501


def test_a_killed_servers_part_is_removed_and_a_living_ones_is_not():
    (folder := output() / "made").mkdir(parents=True)
    old, recent, users = (folder / name for name in (f".{'a' * 32}.part", f".{'b' * 32}.part", ".mine.part"))
    for path in (old, recent, users):
        path.touch()
        os.utime(path, (time.time() - 7200 * (path != recent),) * 2)
    command = [sys.executable, "-c", WRITER, numbered_files.__file__, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        numbered_files.remove_abandoned_parts(output())
        assert [path.read_text() for path in set(folder.glob(".*.part")) - {recent, users}] == ["half"]
        writer.kill()
    (folder / f".{'c' * 32}.lock").touch()  # of a server that was killed before it had written a byte
    path = saved(small())
    assert set(folder.iterdir()) == {path, recent, users}


@pytest.mark.parametrize("kind", ["Q6_K", "Q8_0"])
@pytest.mark.parametrize("change", ["lora", "merge"])
def test_a_layer_is_never_saved_coarser_than_it_was(tmp_path, kind, change):
    base = load(in_gguf(tmp_path, kind)[0])
    other = quantised(small(dict(SMALL.weights(seed=1))), "gguf", gguf_type="Q3_K")
    model = with_lora(base, lora(WEIGHTS, 0.5)) if change == "lora" else ModelMergeSimple().merge(base, other, 0.5)[0]
    types = types_in(path := saved(model))
    assert types[LAYER] == kind and min(map(BITS.get, types.values())) == BITS[kind]
    assert relative_error(SMALL.sample(load(path)), SMALL.sample(model)) < {"Q6_K": 0.02, "Q8_0": 0.006}[kind]


@pytest.mark.parametrize(("format", "finer"), [("gguf", {"gguf_type": "Q8_0"}), ("nvfp4", None)])
def test_a_merge_is_saved_as_finely_as_the_finer_of_its_models(format, finer):
    weights = dict(SMALL.weights(seed=1))
    other = quantised(small(weights), "gguf" if finer else "int8", **finer or {})
    merged = ModelMergeSimple().merge(quantised(small(), format), other, 0.0)[0]
    assert relative_error(Source(load(saved(merged))).in_float32(LAYER).cpu(), weights[LAYER]) < 0.02


def test_a_size_that_holds_the_dense_model_still_gives_a_gguf():
    path = saved(quantised(small(), "gguf", size_gib=1.0))
    assert path.suffix == ".gguf" and types_in(path)[LAYER] == "BF16"
    assert types_in(saved(load(path))) == types_in(path)
    assert relative_error(SMALL.sample(load(path)), SMALL.sample(small())) < 0.01


@pytest.mark.parametrize("asked", [{"size_gib": 1.0}, {"gguf_type": "Q8_0"}, {"gguf_type": "Q4_K"}])
def test_a_gguf_that_is_no_larger_than_asked_keeps_its_very_weights(tmp_path, asked):
    source, _ = in_gguf(tmp_path, "Q4_K")
    path = saved(quantised(load(source), "gguf", **asked))
    before, after = ({t.name: t.data.tobytes() for t in gguf.GGUFReader(file).tensors} for file in (source, path))
    assert after == before


@pytest.mark.parametrize(("format", "has_lora"), [("gguf", True), ("nvfp4", False), ("svdquant", False)])
def test_a_quantised_source_does_not_grow_to_fill_a_size(tmp_path, format, has_lora):
    source, _ = in_gguf(tmp_path, "Q8_0") if format != "svdquant" else (saved(quantised(small(), "int8")), None)
    model = with_lora(load(source), lora(WEIGHTS, 0.3), float(has_lora))
    assert saved(quantised(model, format, size_gib=100 * MIB)).stat().st_size <= source.stat().st_size


def test_the_stock_loaders_plain_fp8_is_saved_in_eight_bits(tmp_path):
    dense = encoders.save(tmp_path / "dense.safetensors", WEIGHTS)
    model = comfy.sd.load_diffusion_model(str(dense), {"dtype": torch.float8_e4m3fn})
    found = safetensors.torch.load_file(saved(model))[LAYER]
    assert found.itemsize == 1 and torch.equal(found.float(), WEIGHTS[LAYER].to(torch.float8_e4m3fn).float())


def test_the_stock_loaders_quantised_model_is_saved_when_half_of_it_is_offloaded(offloaded):
    first = saved(quantised(small(), "int8"))
    before, after = map(safetensors.torch.load_file, (first, saved(comfy.sd.load_diffusion_model(str(first)))))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_the_stock_loaders_quantised_model_is_saved_with_its_own_lora_and_not_the_last_that_ran():
    stock = comfy.sd.load_diffusion_model(str(saved(quantised(small(), "int8"))))
    model = with_lora(stock, lora(WEIGHTS, 0.3))
    SMALL.sample(with_lora(stock, lora(WEIGHTS, 0.3, seed=1)), steps=1)
    expected = SMALL.sample(with_lora(small(), lora(WEIGHTS, 0.3)))
    assert relative_error(SMALL.sample(load(saved(model))), expected) < 0.015


@pytest.mark.parametrize(("kind", "qkv", "down"), [("Q4_K_M", "Q5_K", "Q6_K"), ("Q4_K_S", "Q4_K", "Q5_K")])
def test_a_mix_gives_each_layer_the_type_that_published_files_have(kind, qkv, down):
    network = ZOO["z_image"]
    model = network.patcher(dict(network.weights()))
    kinds = plan.smallest(Source(model), plan.Request("gguf", kind)).kinds
    layers = "attention.qkv", "attention.out", "feed_forward.w1", "feed_forward.w2"
    assert [kinds[f"layers.1.{layer}.weight"] for layer in layers] == [qkv, "Q4_K", "Q4_K", down]


@pytest.mark.parametrize("is_source_kept", [True, False])
def test_after_speed_up_the_model_is_saved_and_not_its_rounded_copy(tmp_path, monkeypatch, is_source_kept):
    cards.pretend_for_speed_up(monkeypatch)((8, 6))
    source = comfy.sd.load_diffusion_model(str(encoders.save(tmp_path / "dense.safetensors", WEIGHTS)))
    patch = lora(WEIGHTS, 0.3)
    model = with_lora(eight_bit.in_eight_bits(source, "auto"), patch)
    if not is_source_kept:
        del source
    ModelSave().save(with_lora(small(), patch), "expected")
    ModelSave().save(model, "stock")
    expected, stock = (safetensors.torch.load_file(path) for path in sorted(output().glob("*.safetensors")))
    ours = {f"model.diffusion_model.{name}": t for name, t in safetensors.torch.load_file(saved(model)).items()}
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(stock, expected)
    after, without = (saved(quantised(each, "gguf", gguf_type="Q8_0")) for each in (model, with_lora(small(), patch)))
    assert after.read_bytes() == without.read_bytes()


def test_a_model_that_is_kept_unpacked_is_saved_as_its_file_has_it(tmp_path):
    source, _ = in_gguf(tmp_path, "Q8_0")
    assert types_in(saved(load_model(source, Options(keep_unpacked=True)))) == types_in(source)


@pytest.mark.parametrize("format", [None, "gguf", "int8"])
@pytest.mark.parametrize("name", ["txt_in.weight", LAYER])
def test_infinity_is_never_saved(format, name):
    model = quantised(small(), format, gguf_type="Q8_0") if format else small()
    model.add_patches({f"diffusion_model.{name}": ("diff", (torch.full_like(WEIGHTS[name], torch.inf),))})
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
        saved(model)
    with pytest.raises(ValueError, match=f"{name} holds NaN or infinity"):
        quantised(model, "gguf", gguf_type="Q8_0")
    assert not any(path.is_file() for path in output().rglob("*"))


def test_a_merged_weight_that_overflows_its_16_bits_is_not_saved():
    model = SMALL.patcher(WEIGHTS, torch.float16)
    model.add_patches({f"diffusion_model.{LAYER}": ("diff", (torch.full_like(WEIGHTS[LAYER], 1e5),))})
    with pytest.raises(ValueError, match="Lower the strength"):
        saved(model)


def test_each_model_has_its_own_calibration_under_one_label(monkeypatch):
    monkeypatch.setattr(calibrating, "MOST_PROBES", 0)
    tuned = WEIGHTS | {LAYER: WEIGHTS[LAYER] * 1.01}
    models = small(), small(tuned), with_lora(small(), lora(WEIGHTS, 0.3))
    outputs = [DynoCalibrate.execute(model) for model in models]  # all are set up before any has run
    for each in outputs:
        SMALL.sample(each.result[0], steps=1)
    calibrating._promised.clear()  # as after a restart
    SMALL.sample(DynoCalibrate.execute(small(tuned)).result[0], steps=2)
    first, second, third = (each.ui["dyno_calibration"][0]["filename"] for each in outputs)
    calls = [calibration.read(output() / "dyno" / n, SMALL.shapes()).layers[LAYER].calls for n in (first, second)]
    assert first == third == "model.calibration.safetensors" and calls == [2, 3]
    for name, is_others in ((first, False), (second, True)):
        said = " ".join(DynoQuantize.execute(small(), "int8", calibration=name).ui["dyno_status"])
        assert ("made with other weights" in said) == is_others


@pytest.mark.parametrize(("label", "calls"), [("model", 1), ("mine", 2)])
def test_a_calibration_that_names_no_model_is_added_to_only_under_a_label_of_the_users(monkeypatch, label, calls):
    monkeypatch.setattr(calibrating, "MOST_PROBES", 0)
    path = output() / "dyno" / f"{label}{calibration.SUFFIX}"
    calibration.Calibration({LAYER: calibration.Layer(torch.eye(256)[None], 1)}).write(path)
    SMALL.sample(DynoCalibrate.execute(small(), label).result[0], steps=1)
    assert calibration.read(path, SMALL.shapes()).layers[LAYER].calls == calls


def test_nunchaku_gets_flux_fill_as_a_flux_in_bf16_from_an_fp16_model():
    fill = ZOO["flux_fill"]
    fill = fill.changed(fill.latents, fill.context, depth=1, depth_single_blocks=1)
    with safetensors.safe_open(
        saved(quantised(fill.patcher(dict(fill.weights()), torch.float16), "svdquant")), "pt"
    ) as file:
        types = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
        config = json.loads(file.metadata()["comfy_config"])
    assert types == {"BF16", "I8", "I32"} and config["model_class"] == "Flux"
    # As ComfyUI-nunchaku builds it, before it puts its own network in.
    model = comfy.supported_models.Flux(config["model_config"]).get_model({})
    assert not hasattr(model, "diffusion_model") and model.model_config.unet_config["in_channels"] == 96


def test_a_gguf_whose_empty_marker_was_given_an_element_opens(tmp_path, detect_as):
    detect_as(network := ZOO["qwen_image_edit"])
    weights = dict(network.weights())
    tensors = weights | {"__index_timestep_zero__": torch.zeros(1)}
    gguf_writer.write(path := tmp_path / "edit.gguf", tensors.items, "qwen_image", {})
    assert relative_error(network.sample(load(path), steps=1), network.sample(network.patcher(weights), steps=1)) < 1e-5


@pytest.mark.parametrize(("sampling", "markers"), [("v_prediction", {"v_pred", "ztsnr"}), ("lcm", set())])
def test_a_sampling_node_is_saved_as_markers_or_named_on_the_node(sampling, markers):
    weights = dict(ZOO["sdxl"].weights())
    model = ModelSamplingDiscrete().patch(ZOO["sdxl"].patcher(weights), sampling, True)[0]
    said = " ".join(DynoSaveModel.execute("x", model).ui["dyno_status"])
    assert safetensors.torch.load_file(next(output().iterdir())).keys() - weights.keys() == markers
    assert ("cannot hold model_sampling" in said) == (not markers)


def test_ltx_2_without_its_connectors_is_saved_without_them(tmp_path, detect_as):
    detect_as(network := ZOO["ltx2"])
    weights = {name: weight for name, weight in network.weights() if "_embeddings_connector." not in name}
    encoders.write_gguf(path := tmp_path / "ltx.gguf", weights, encoders.blocks_as("Q8_0"))
    assert types_in(saved(load(path))).keys() == weights.keys()


def test_a_model_whose_settings_were_in_a_file_that_has_gone_is_not_saved_without_them(tmp_path):
    path = encoders.save(tmp_path / "wan.safetensors", dict(ZOO["wan"].weights()))
    model = comfy.sd.load_diffusion_model(str(path))
    path.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="wan.safetensors, which is gone"):
        saved(model)


@pytest.mark.parametrize("listed_before", [None, "{", "[1]", '["../outside.gguf", "gone.gguf"]'])
def test_a_saved_text_encoder_is_listed_by_its_own_loader_whatever_the_list_held(tmp_path, monkeypatch, listed_before):
    path, _, kind = tiny_clip.write(tmp_path, monkeypatch, "t5")
    (tmp_path / "outside.gguf").touch()
    if listed_before:
        (tmp_path / "output" / "dyno" / "saved").mkdir(parents=True)
        (tmp_path / "output" / "dyno" / "saved" / "text_encoders.json").write_text(listed_before)
    file = saved(clip=load_text_encoder((path,), kind), prefix="diffusion_models/Dyno")
    (name,) = (name for name in model_folders.list_files("text_encoders") if name.endswith("[output]"))
    assert model_folders.find_file("text_encoders", name) == file and model_folders.version_of("text_encoders", name)
