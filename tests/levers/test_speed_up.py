"""What the node chooses on cards that we do not have, and that its results are the stock nodes' within each promise."""

import gc
import weakref
from types import SimpleNamespace

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_model_merging import ModelMergeSimple
from torch.utils._pytree import tree_map_only

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.host.facts import SPEED_UP_OPTION
from comfyui_dyno.nodes.host.journal import Journal
from comfyui_dyno.nodes.kernels import selfcheck
from comfyui_dyno.nodes.levers import obstacles
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile import compiled_kind, regional
from comfyui_dyno.nodes.levers.compile import lever as compiling
from comfyui_dyno.nodes.levers.compile.speedup import Speedup, size_of
from comfyui_dyno.nodes.levers.speed_up import choices
from comfyui_dyno.nodes.levers.speed_up.node import DynoSpeedUp
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from comfyui_dyno.nodes.making import eight_bit
from comfyui_dyno.profiling.quality import relative_error
from comfyui_dyno.profiling.timers import time_calls
from support import cards, encoders, tiny_clip
from support.models import dense_model, load, lora, sample, weights_of, with_lora, write

RTX_20, RTX_30, RTX_40 = (7, 5), (8, 6), (8, 9)


@pytest.fixture
def card(monkeypatch):
    """Compile and attention are left out, unless a test takes that back."""
    be = cards.pretend_for_speed_up(monkeypatch)
    monkeypatch.setattr(choices, "compiling", SimpleNamespace(KEY=compiling.KEY, compiled=lambda model, _: model))
    monkeypatch.setattr(choices, "DynoAttention", SimpleNamespace(execute=lambda m, **_: SimpleNamespace(result=[m])))
    return be


def sped_up(model, quality, **more):
    output = DynoSpeedUp.execute(model, quality=quality, **more)
    return output.result[0], "\n".join(output.ui["dyno_status"])


def observed(model, **options):
    journal = model.model.dyno_journal = Journal()
    return sample(model, **options), journal


@pytest.mark.skipif(torch.cuda.is_available(), reason="is about machines without a GPU")
def test_on_a_cpu_same_gives_the_picture_and_says_what_it_left_off():
    source, vae = dense_model(), object()
    output = DynoSpeedUp.execute(source, vae)
    found, journal = observed(output.result[0])
    assert relative_error(found, sample(source)) < 1e-5 and list(journal.settings) == ["attention"]
    assert output.result[1:] == (vae, None) and not source.wrappers
    said = [line.split(".")[0] for line in output.ui["dyno_status"][:-1]]
    assert said == ["On: quicker attention", "Off: compile", "Off: fast VAE"]


def test_draft_adds_the_cache_and_levers_that_are_wired_are_kept(monkeypatch):
    monkeypatch.setattr(obstacles, "runs_triton", lambda device: False)
    assert observed(sped_up(dense_model(), "draft")[0])[1].settings["cache"]["method"] == "forecast"
    wired = DynoCache.execute(DynoAttention.execute(dense_model(), "flash").result[0], "first_block", 0.5).result[0]
    model, said = sped_up(wired, "draft")
    settings = observed(model)[1].settings
    assert (settings["cache"]["threshold"], settings["attention"]["backend"]) == (0.5, "flash")
    assert said.count("An earlier node has set it") == 2
    easy = EasyCacheNode.execute(dense_model(), 0.2, 0.15, 0.95, False).result[0]
    assert "On: cache. An earlier node" in sped_up(easy, "draft")[1]


def test_after_a_bolder_speed_up_it_names_all_that_runs(tmp_path, card, monkeypatch):
    card(RTX_30)
    monkeypatch.setattr(choices, "DynoAttention", DynoAttention)
    path, _, kind = tiny_clip.write(tmp_path, monkeypatch, "t5")
    first = DynoSpeedUp.execute(dense_model(), clip=load_text_encoder((path,), kind), quality="draft").result
    model, said = sped_up(first[0], "same", clip=first[2])
    assert observed(model)[1].settings.keys() >= {"cache", "attention", "loader"} and "Off: " not in said
    for lever in ("cache", "quicker attention", "int8 matmuls", "8-bit text encoder"):
        assert f"On: {lever}. An earlier node" in said
    assert said.startswith("An earlier Dyno Speed Up is at draft")
    assert model.model_options[SPEED_UP_OPTION]["quality"] == "draft"


@pytest.mark.parametrize(("quality", "backend"), [("same", "auto"), ("close", "8bit"), ("draft", "sparse")])
def test_lossy_attention_is_never_forced(card, monkeypatch, quality, backend):
    card(RTX_20)
    monkeypatch.setattr(choices, "DynoAttention", DynoAttention)
    found, journal = observed(sped_up(dense_model(), quality)[0])
    assert journal.settings["attention"]["backend"] == backend
    assert relative_error(found, sample(dense_model())) < 1e-5  # the sequence is too short for it to pay


@pytest.mark.parametrize(
    ("capability", "quality", "product"),
    [(RTX_20, "close", "fp16"), (RTX_30, "same", "exact"), (RTX_30, "close", "int8"), (RTX_40, "close", "fp8")],
)
def test_a_packed_model_takes_the_cards_product_and_its_input_keeps_its_own(
    tmp_path, card, capability, quality, product
):
    card(capability)
    source = load(write(tmp_path, "gguf")[0], "auto")
    before = sample(source)
    found, journal = observed(sped_up(source, quality)[0])
    assert {path.split()[0] for path in journal.settings["loader"]["paths"]} == {product}
    assert (0 < relative_error(found, before) < 0.05) == (product in ("int8", "fp8"))
    assert torch.equal(sample(source), before)


@pytest.mark.parametrize(("quality", "ms", "taken"), [("draft", 1.0, True), ("draft", 2.8, False), ("close", 1, False)])
def test_only_draft_takes_four_bits_and_only_where_they_are_quicker(tmp_path, card, quality, ms, taken):
    card(RTX_30).times["4bit (comfy-kitchen)"] = ms
    model, said = sped_up(load(write(tmp_path, "svdquant")[0], "auto"), quality)
    assert ("4bit (comfy-kitchen)" in cards.outcome(model)[0]) == ("On: 4-bit" in said) == taken


@pytest.mark.parametrize("format", ["dense", "int8_rotated"])
@pytest.mark.parametrize("capability", [RTX_40, (9, 0)])
def test_close_takes_int8_from_good_weights_and_only_draft_takes_fp8(tmp_path, card, capability, format):
    card(capability)
    source = dense_model() if format == "dense" else load(write(tmp_path, format)[0], "auto")
    for quality, product in (("close", "int8"), ("draft", "fp8"), ("close", "int8")):
        model, said = sped_up(source, quality)
        assert f"On: {product} matmuls" in said and cards.outcome(model)[0] == [f"{product} (Triton)"]


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16])
def test_a_file_of_another_type_than_the_model_computes_in_gets_its_products(card, stored):
    card(RTX_30)
    source = dense_model("wan")
    for layer in source.model.modules():  # as dynamic VRAM leaves them, until they are paged in
        if hasattr(layer, "in_features"):
            layer.weight.data = layer.weight.data.to(stored)
    assert "On: int8 matmuls" in sped_up(source, "close")[1]


@pytest.mark.parametrize("capability", [RTX_30, RTX_40])
def test_a_dense_model_is_quantised_once_for_every_lora(card, capability, monkeypatch):
    card(capability)
    base, patch = dense_model(), lora(weights_of("flux2"), 0.3)
    first, said = sped_up(with_lora(base, patch), "close")
    assert "On: int8 matmuls" in said
    monkeypatch.setattr(eight_bit, "encode", None)
    second = sped_up(with_lora(base, patch, -1.0), "close")[0]
    for model, strength in ((first, 1.0), (second, -1.0), (first, 1.0)):
        assert 0 < relative_error(sample(model), sample(with_lora(base, patch, strength))) < 0.05
    assert first.model is second.model is not base.model


def test_a_model_that_has_run_with_every_lever_can_still_be_copied(card, traced, monkeypatch):
    card(RTX_40)
    source = dense_model("wan")
    levers = DynoCache.execute(DynoAttention.execute(source, "flash").result[0], "first_block").result[0]
    with monkeypatch.context() as real_clock:
        real_clock.setattr(compiled_kind, "generate_code", lambda graph, *_: graph)
        real_clock.setattr(selfcheck, "time_calls", time_calls)
        observed(compiling.compiled(levers, compiled_kind.CompileSettings()), family="wan")
    assert "On: int8 matmuls" in sped_up(source, "close")[1]


def test_the_host_does_not_take_the_kept_copy_for_a_leak(card):
    """It would warn, and collect garbage twice, at every load from then on."""
    card(RTX_40)
    base, patch = dense_model(), lora(weights_of("flux2"), 0.3)
    for strength in (1.0, 0.5):
        sample(sped_up(with_lora(base, patch, strength), "close")[0])
        gc.collect()
        assert not any(loaded.is_dead() for loaded in comfy.model_management.current_loaded_models)


def test_running_the_node_again_leaves_a_packed_models_layers_as_they_are(tmp_path, card):
    card(RTX_40)
    source = load(write(tmp_path, "gguf")[0], "auto")
    sample(sped_up(source, "close")[0])
    scales = [layer.scale for layer in engine_of(source).layers.values()]
    sped_up(source, "close")
    assert all(
        layer.scale is scale is not None for layer, scale in zip(engine_of(source).layers.values(), scales, strict=True)
    )


def test_the_copy_goes_with_its_source(card):
    card(RTX_40)
    source = dense_model()
    made = weakref.ref(sped_up(source, "close")[0].model)
    gc.collect()
    assert made() is not None
    del source
    for _ in range(2):
        gc.collect()
    assert made() is None


@pytest.mark.newest
@pytest.mark.parametrize("format", ["fp8", "int8_rotated", "cast"])
def test_a_stock_loaders_eight_bit_weights_are_taken_as_they_are(tmp_path, card, format):
    card(RTX_40)
    if format == "cast":
        path = encoders.save(tmp_path / "dense.safetensors", weights_of("flux2"))
        dense = {name: weight.to(torch.float8_e4m3fn).float() for name, weight in weights_of("flux2").items()}
    else:
        path, dense = write(tmp_path, format)
    stock = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float8_e4m3fn} if format == "cast" else {})
    source = with_lora(stock, patch := lora(dense, 0.3))
    before = sample(source)  # the LoRA is now in the weights that are about to be read
    model, said = sped_up(source, "close")
    assert "On: fp8 matmuls" in said or "On: int8 matmuls" in said
    for name, layer in engine_of(model).layers.items():
        expected = dense[f"{name.removeprefix('diffusion_model.')}.weight"]
        assert relative_error(layer.weight.to(torch.float32).dequantize().cpu(), expected) < 1e-5
    assert relative_error(sample(model), sample(with_lora(dense_model(weights=dense), patch))) < 0.05
    assert torch.equal(sample(source), before)


def wrapped(model):
    model.set_model_unet_function_wrapper(lambda apply, call: apply(call["input"], call["timestep"], **call["c"]))
    return model


@pytest.mark.parametrize(
    ("case", "why"),
    [
        ("slower", "it took 2.000 ms where the plainer path took 1.000"),
        ("no memory", "of main memory"),
        ("no triton", "Without compile they can be slower"),
        ("wrapped", "might not follow a copy"),
        ("merged", "is a merge"),
        ("nvfp4", "ComfyUI multiplies its nvfp4 layers"),
    ],
)
def test_a_stock_model_is_left_as_it_is_where_a_copy_would_not_pay(tmp_path, card, monkeypatch, case, why):
    times, source = card(RTX_40).times, dense_model()
    if case == "slower":
        times["stock"] = 1.0
    elif case == "no memory":
        monkeypatch.setattr(eight_bit, "_SPARE_BYTES", 1 << 60)
    elif case == "no triton":
        monkeypatch.setattr(obstacles, "missing_for_triton", lambda: "Install it.")
    elif case == "nvfp4":
        source = comfy.sd.load_diffusion_model(str(write(tmp_path, case)[0]))
    else:
        source = wrapped(source) if case == "wrapped" else ModelMergeSimple().merge(source, dense_model(), 0.5)[0]
    model, said = sped_up(source, "close")
    assert model.model is source.model and why in said


def test_a_packed_text_encoder_takes_eight_bits_from_close_on(tmp_path, card, monkeypatch):
    card(RTX_30)
    path, _, kind = tiny_clip.write(tmp_path, monkeypatch, "t5")
    clip = load_text_encoder((path,), kind)

    def encoded(clip):
        return clip.encode_from_tokens_scheduled(clip.tokenize("a lighthouse"))[0][0]

    before = encoded(clip)
    outputs = [DynoSpeedUp.execute(dense_model(), clip=clip, quality=q) for q in ("same", "close")]
    assert ["8-bit text encoder" in str(output.ui) for output in outputs] == [False, True]
    same, close = (output.result[2] for output in outputs)
    assert torch.equal(encoded(clip), before) and relative_error(encoded(same), before) < 0.02
    assert relative_error(encoded(same), before) < relative_error(encoded(close), before) < 0.1
    assert torch.equal(encoded(clip), before)


@pytest.mark.parametrize(
    ("saved_ms", "suits_a_graph", "is_compiled"), [(1.0, False, True), (-1.0, False, False), (-1.0, True, True)]
)
def test_a_block_that_is_slower_compiled_runs_uncompiled_from_its_first_call(
    monkeypatch, saved_ms, suits_a_graph, is_compiled
):
    def rounding_otherwise(module, *args, **kwargs):
        return tree_map_only(torch.Tensor, lambda result: result * 1.01, module(*args, **kwargs))

    monkeypatch.setattr(obstacles, "why_no_triton", lambda device: None)
    monkeypatch.setattr(compiled_kind.CompiledKind, "_function", staticmethod(rounding_otherwise))
    monkeypatch.setattr(regional, "_kinds", {})
    monkeypatch.setattr(regional, "suits_a_graph", lambda *_: suits_a_graph)
    monkeypatch.setattr(
        compiled_kind, "time_speedup", lambda _, __, call: Speedup(saved_ms, saved_ms, 5.0, size_of(call))
    )
    model = sped_up(dense_model(), "same")[0]
    first, (later, journal) = sample(model), observed(model)
    assert torch.equal(first, later) and (relative_error(later, sample(dense_model())) > 1e-5) == is_compiled
    assert is_compiled != ("compile_stepped_aside" in [each.id for each in journal.findings])
