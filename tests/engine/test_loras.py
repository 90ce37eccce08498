"""LoRAs through the host's own machinery. The dense stock model says what each should do."""

import comfy.hooks
import comfy.lora
import comfy.model_management
import comfy.sd
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.host.journal import Journal
from comfyui_dyno.profiling.quality import relative_error
from support import encoders
from support.models import FLUX2, FORMATS, control_lora, dense_model, load, lora, sample, weights_of, with_lora, write

WEIGHTS = weights_of("flux2")
QKV = "diffusion_model.double_blocks.0.img_attn.qkv"


def assert_same_change(model, dense, apply, tolerance=0.1):
    change, expected = (sample(apply(m)) - sample(m) for m in (model, dense))
    assert expected.norm() > 0
    assert relative_error(change, expected) < tolerance


@pytest.fixture
def pair(tmp_path, request):
    path, dense = write(tmp_path, getattr(request, "param", "gguf"))
    return load(path), dense_model("flux2", dense)


@pytest.mark.parametrize("pair", FORMATS, indirect=True)
@pytest.mark.parametrize("size", [0.002, 0.2], ids=["below a quantisation step", "large"])
def test_a_lora_does_what_it_does_to_the_dense_model(pair, size):
    assert_same_change(*pair, lambda model: with_lora(model, lora(WEIGHTS, size)), 0.02)


@pytest.mark.parametrize("pair", FORMATS, indirect=True)
@pytest.mark.newest
def test_offloaded(pair, offloaded):
    assert_same_change(*pair, lambda model: with_lora(model, lora(WEIGHTS, 0.002)), 0.02)


@pytest.mark.parametrize("product", ["fp8", "int8"])
def test_a_fast_product_keeps_a_small_lora_whole(tmp_path, product):
    path, _ = write(tmp_path, "nvfp4")
    model, tensors = load(path, "fast", product), lora(WEIGHTS, 0.002)
    layer, x = engine_of(model).layers[QKV], torch.randn(64, 256, device=model.load_device)
    outputs = []
    for patcher in (model, with_lora(model, tensors)):
        comfy.model_management.load_models_gpu([patcher])
        outputs.append(layer(x).cpu())
    expected = x.cpu() @ (tensors[f"{QKV}.lora_up.weight"] @ tensors[f"{QKV}.lora_down.weight"] / 2).T
    assert layer.path.precision == product
    assert relative_error(outputs[1] - outputs[0], expected) < 0.01


@pytest.mark.parametrize("pair", ["gguf", "svdquant"], indirect=True)
def test_stacked_loras_and_slices_of_a_fused_layer(pair):
    on_k = lora({"transformer_blocks.1.attn.to_k.weight": torch.ones(256, 256) / 16}, 0.5, seed=2, rank=3)
    on_k = {name.replace("diffusion_model.", "transformer."): tensor for name, tensor in on_k.items()}
    assert_same_change(*pair, lambda model: with_lora(model, on_k), 0.01)
    assert_same_change(
        *pair,
        lambda m: with_lora(with_lora(with_lora(m, lora(WEIGHTS, 0.1)), on_k, -1), lora(WEIGHTS, 0.1, 1), 0.5),
        0.01,
    )


def test_nothing_sticks_and_nothing_is_lost(tmp_path):
    path, _ = write(tmp_path, "gguf")
    a, b = lora(WEIGHTS, 0.1), lora(WEIGHTS, 0.1, seed=1, only=lambda name: "single_blocks" in name)
    recipes = [({}, 1), (a, 1), (a, 1), (a, 0.5), (b, 1), ({}, 1), (a, 0)]
    fresh = [sample(with_lora(load(path), *recipe)) for recipe in recipes]
    assert torch.equal(fresh[0], fresh[-1]) and not torch.equal(fresh[1], fresh[3])
    base = load(path)
    for recipe, expected in zip(recipes, fresh, strict=True):
        model = with_lora(base, *recipe)
        assert torch.equal(sample(model), expected)
        model.partially_unload(model.offload_device, model.model_size() // 2)
        assert torch.equal(sample(model), expected)
    assert not any(layer.adapter.patches for layer in engine_of(base).layers.values())  # strength 0 costs nothing


def _adapters():
    torch.manual_seed(0)
    plain = lora(WEIGHTS, 0.1, only=lambda name: name in f"{QKV}.weight")
    loha = {
        f"hada_w{i}_{side}": torch.randn(shape) / 8
        for i in (1, 2)
        for side, shape in (("a", (768, 4)), ("b", (4, 256)))
    }
    return {
        "lokr": {f"{QKV}.lokr_w1": torch.randn(12, 4) / 8, f"{QKV}.lokr_w2": torch.randn(64, 64) / 8},
        "loha": {f"{QKV}.{name}": tensor for name, tensor in loha.items()},
        "dora": plain | {f"{QKV}.dora_scale": torch.rand(768, 1) + 0.5},
        "diff": {f"{QKV}.diff": torch.randn(768, 256) / 100},
    }


@pytest.mark.parametrize("pair", ["svdquant", "int8_rotated"], indirect=True)
@pytest.mark.parametrize("kind", ["lokr", "loha", "dora", "diff"])
def test_other_adapters_are_applied(pair, kind):
    assert_same_change(*pair, lambda model: with_lora(model, _adapters()[kind]), 0.02)


def _oddities():
    torch.manual_seed(0)
    fits = lora(WEIGHTS, 0.1, only=lambda name: "single_blocks.0" in name)
    mlp = "diffusion_model.double_blocks.0.img_mlp"

    def factors(layer, rows, cols, inner=4):
        up, down = torch.randn(rows, 4) / 8, torch.randn(inner, cols) / 8
        return {f"{layer}.lora_up.weight": up, f"{layer}.lora_down.weight": down}

    def wider(layer, *shape):
        return factors(layer, *shape) | {f"{layer}.reshape_weight": torch.tensor(shape)}

    return {
        "a layer of another size is skipped": (fits | factors(QKV, 128, 256), 1),
        "factors of two ranks are skipped": (fits | factors(QKV, 768, 256, inner=3), 1),
        "a diff of another size is skipped": (fits | {f"{QKV}.diff": torch.ones(8, 8)}, 1),
        "a product of the right size is reshaped": (factors(QKV, 256, 768), 1),
        "factors stored as convolutions": ({k: t[..., None, None] for k, t in factors(QKV, 768, 256).items()}, 1),
        "a weight is replaced even at no strength": ({f"{QKV}.set_weight": torch.randn(768, 256) / 16}, 0),
        "a hidden layer is widened": (wider(f"{mlp}.0", 1536 + 64, 256) | wider(f"{mlp}.2", 256, 768 + 32), 1),
    }


@pytest.mark.parametrize("case", _oddities())
def test_what_the_host_accepts_pads_or_skips(pair, case):
    tensors, strength = _oddities()[case]
    assert_same_change(*pair, lambda model: with_lora(model, tensors, strength), 1e-3)


def test_another_models_lora_is_skipped_with_a_finding(pair):
    model, _ = pair
    before, model.model.dyno_journal = sample(model), Journal()
    misfit = lora({name: weight[:128] for name, weight in WEIGHTS.items()}, 0.1, only=lambda name: "img_attn" in name)
    assert torch.equal(sample(with_lora(model, misfit)), before)
    (finding,) = (f for f in model.model.dyno_journal.findings if f.id == "lora_skipped")
    assert "does not fit 4 of the 4" in finding.title and "double_blocks.0.img_attn.qkv" in finding.evidence


def test_a_control_lora_widens_the_input_of_a_plain_fp8_flux(tmp_path):
    flux = TINY["flux"]
    weights = {name: weight.to(torch.float8_e4m3fn) for name, weight in weights_of("flux").items()}
    model = load(encoders.save(tmp_path / "fp8.safetensors", weights))
    dense = dense_model("flux", {name: weight.float() for name, weight in weights.items()})
    control, picture = control_lora(), flux.conditioning()
    picture[0][1]["concat_latent_image"] = torch.ones(flux.latents[0])
    plain, expected = flux.sample(dense), flux.sample(with_lora(dense, control), positive=picture)
    assert relative_error(flux.sample(with_lora(model, control), positive=picture), expected) < 1e-4
    assert relative_error(flux.sample(with_lora(model, control)), expected) > 0.05  # so the picture is what counts
    assert relative_error(flux.sample(model), plain) < 1e-4


def test_a_model_hooked_as_a_lora(pair):
    target = {f"{QKV}.weight": ("model_as_lora", (WEIGHTS[f"{QKV.partition('.')[2]}.weight"].flip(0),))}

    def hooked(model):
        hooks = comfy.hooks.create_hook_lora(None, 0.5, 0.0)
        hooks.hooks[0].need_weight_init, hooks.hooks[0].weights = False, target
        return sample(model, steps=1, positive=comfy.hooks.set_hooks_for_conditioning(FLUX2.conditioning(), hooks))

    model, dense = pair
    assert relative_error(hooked(model), hooked(dense)) < 1e-3 < relative_error(hooked(model), sample(model))


def test_a_bypass_lora_follows_the_model_when_it_is_loaded_again(pair):
    tensors = lora(WEIGHTS, 0.2)
    model, dense = (comfy.sd.load_bypass_lora_for_models(m, None, tensors, 1, 0)[0] for m in pair)
    assert relative_error(sample(model), sample(dense)) < 1e-4
    assert relative_error(sample(model.clone(force_deepcopy=True)), sample(dense)) < 1e-4


def test_a_lora_hooked_to_one_prompt(pair):
    tensors = lora(WEIGHTS, 0.2)

    def hooked(model):
        hooks = comfy.hooks.create_hook_lora(tensors, 1.0, 0.0)
        return sample(
            model, steps=2, cfg=2.0, positive=comfy.hooks.set_hooks_for_conditioning(FLUX2.conditioning(), hooks)
        )

    model, dense = pair
    before = sample(model, steps=2, cfg=2.0)
    assert relative_error(hooked(model), hooked(dense)) < 1e-3 < relative_error(hooked(model), before)
    assert torch.equal(sample(model, steps=2, cfg=2.0), before)


def test_merging_two_models(pair, tmp_path):
    from comfy_extras.nodes_model_merging import ModelMergeSimple

    other_path, other_dense = write(tmp_path, "nvfp4")
    (merged,) = ModelMergeSimple().merge(pair[0], load(other_path), 0.3)
    (expected,) = ModelMergeSimple().merge(pair[1], dense_model("flux2", other_dense), 0.3)
    assert relative_error(sample(merged), sample(expected)) < 2e-3


def test_a_patcher_without_our_callbacks_refuses_a_lora(pair):
    model = with_lora(pair[0], lora(WEIGHTS, 0.1))
    model.callbacks = {}
    with pytest.raises(RuntimeError, match="A LoRA cannot reach this model"):
        sample(model)
