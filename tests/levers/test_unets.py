"""Dyno Compile on all of a UNet, held to the stock model. Without a GPU, CUDA graphs are modelled, and the quicker
layers run their plain references."""

import itertools

import comfy.hooks
import comfy.model_management
import comfy.ops
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from zoo import ZOO

from comfyui_dyno.nodes.blocks.discovery import find_blocks
from comfyui_dyno.nodes.host.torch_modules import modules_in
from comfyui_dyno.nodes.kernels import vae as reference
from comfyui_dyno.nodes.kernels.selfcheck import Verdict, afresh
from comfyui_dyno.nodes.levers import conv_layers
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile import compiled_kind, convolutions, cuda_graphs, regional, text_projections
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.nodes.making.nodes import DynoQuantize
from comfyui_dyno.profiling.quality import relative_error
from support import pager, unets
from support.graphs import Graph, model_cuda_graphs
from support.models import dense_model, lora, weights_of, with_lora
from support.profiles import before_each_call, findings, lever, profile
from support.unets import SDXL

pytestmark = pytest.mark.also_gpu
GPU = torch.cuda.is_available()
ROUNDING = 1e-4
SAMPLING = {"steps": 4, "cfg": 2.0}
_kinds, _real_check = {}, convolutions.check  # each kind of block is traced once for the whole file


@pytest.fixture(autouse=True)
def norms(monkeypatch):
    """For each call of the fused norm, whether its input was channels-last."""
    model_cuda_graphs(monkeypatch)
    monkeypatch.setattr(regional, "_kinds", _kinds)
    monkeypatch.setattr(compiled_kind, "generate_code", lambda graph, *_: graph)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    kernels, seen = conv_layers._kernels() if GPU else reference, []
    group_norm = kernels.group_norm
    monkeypatch.setattr(kernels, "group_norm", lambda x, *rest: seen.append(x.stride(1) == 1) or group_norm(x, *rest))
    monkeypatch.setattr(conv_layers, "_kernels", lambda: kernels)
    for module in (conv_layers, convolutions):
        monkeypatch.setattr(module, "runs_triton", lambda device: True)
    monkeypatch.setattr(convolutions, "check", lambda *_: Verdict("passed"))  # float32 may lose its race
    return seen


def sped_up(model, **inputs):
    return lever(DynoCompile, lever(DynoAttention, model), **inputs)


def blocks_in(model):
    return len(find_blocks(model.model.diffusion_model))


@pytest.mark.parametrize("family", ["sd15", "sdxl", pytest.param("sdxl_refiner", marks=pytest.mark.gpu)])
def test_every_block_is_replayed_and_gives_the_stock_picture(norms, family):
    unet = ZOO[family]
    model = unet.patcher(dict(unet.weights()))
    first = unet.sample(sped_up(model), **SAMPLING)
    assert norms and all(norms)
    picture, run = profile(unet, sped_up(model), **SAMPLING)
    assert run["compile"]["replayed_blocks"] == 4 * blocks_in(model) and torch.equal(picture, first)
    assert torch.equal(picture, unet.sample(sped_up(model, cuda_graphs=False), **SAMPLING))
    assert relative_error(picture, unet.sample(model, **SAMPLING)) < ROUNDING


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(("family", "patch"), [("sd15", None), ("sdxl", None), ("sdxl", unets.ip_adapter)])
def test_in_sixteen_bits_it_is_as_close_to_float32_as_stock(monkeypatch, family, patch, dtype):
    monkeypatch.setattr(convolutions, "check", _real_check)
    unet, weights = ZOO[family].changed(((1, 4, 36, 28),), ZOO[family].context), dict(ZOO[family].weights())
    wide, model = (patch(each)[0] if patch else each for each in (unet.patcher(weights), unet.patcher(weights, dtype)))
    exact = unet.sample(wide, **SAMPLING)
    picture, run = profile(unet, sped_up(model), **SAMPLING)
    assert run["compile"]["replayed_blocks"] and not {"fusion_refused", "cuda_graphs_refused"} & set(findings(run))
    assert relative_error(picture, exact) < 1.5 * relative_error(unet.sample(model, **SAMPLING), exact)


def test_a_packed_unet_follows_a_lora_and_a_size_and_compiles_nothing_for_them(norms):
    wide = SDXL.changed(SDXL.latents, (1, 12, 256), model_channels=128, context_dim=256)
    weights, odd = dict(wide.weights()), wide.changed(((1, 4, 11, 14),), (1, 20, 256))
    base, patch = lever(DynoQuantize, wide.patcher(weights), format="int8", compute="exact"), lora(weights, 0.3)
    wide.sample(sped_up(base), steps=2, cfg=2.0)
    for unet, model in ((wide, with_lora(base, patch)), (odd, with_lora(base, patch, 0.5))):
        picture, run = profile(unet, sped_up(model), steps=2, cfg=2.0)
        assert relative_error(picture, unet.sample(model, steps=2, cfg=2.0)) < ROUNDING
        assert (run["compile"]["graphs"], run["compile"]["replayed_blocks"]) == (0, 2 * blocks_in(base))
    patched = unets.ip_adapter(model)[0]
    assert relative_error(odd.sample(sped_up(patched), **SAMPLING), odd.sample(patched, **SAMPLING)) < ROUNDING
    assert norms


@pytest.mark.parametrize("name", unets.PATCHES)
def test_another_packs_patch_keeps_its_effect_and_the_rest_is_replayed(name):
    (patched, settings), plain = unets.PATCHES[name](dense_model("sdxl")), SDXL.sample(dense_model("sdxl"), **SAMPLING)
    expected = SDXL.sample(patched, **SAMPLING | settings)
    assert relative_error(expected, plain) > 100 * ROUNDING
    picture, run = profile(SDXL, sped_up(patched), **SAMPLING | settings)
    assert relative_error(picture, expected) < ROUNDING
    assert not run["compile"]["fallbacks"] and "cuda_graphs_refused" not in findings(run)
    replayable = 8 if name == "tiling one way" else blocks_in(patched)
    assert run["compile"]["replayed_blocks"] >= 2 * replayable


def _watched(model, kinds, seen, act=lambda: None):
    """Patches that note all that they are given, and then spoil it. At low noise they give other strides and sizes."""

    def note(kind, tensors, options):
        act()
        names = sorted(key for key in options if key not in ("optimized_attention_override", "prefetch_dynamic_vbars"))
        place = [options[key] for key in ("block", "block_index", "n_heads", "dim_head", "activations_shape")]
        seen.append(((kind, names, place, [t.stride() for t in tensors]), [t.clone() for t in tensors]))

    def replacement(q, k, v, options):
        note("replacement", (q, k, v), options)
        out = unets.optimized_attention(q, k.mul_(0.5), v.mul_(2), options["n_heads"])
        q.zero_()
        return out if options["sigmas"][0] > 1 else out.mT.contiguous().mT

    def inputs(n, k, v, options):
        note("inputs", (n, k, v), options)
        return n.mul_(2), *(text if options["sigmas"][0] > 1 else text[:, :3] for text in (k, -v))

    def output(n, options):
        note("output", (n,), options)
        return n.mul_(3)

    for place in (("input", 3), ("middle", 0, 1), ("output", 1, 0)) if "replacement" in kinds else ():
        model.set_model_attn2_replace(replacement, *place)
    for name, patch in (("attn2_patch", inputs), ("attn2_output_patch", output), ("attn1_output_patch", output)):
        if name in kinds:
            model.set_model_patch(patch, name)
    return model


CROSS_ATTENTION = [
    ["replacement"],
    ["attn2_patch"],
    ["attn2_output_patch"],
    ["replacement", "attn2_patch", "attn2_output_patch"],
]


@pytest.mark.parametrize("kinds", [*CROSS_ATTENTION, ["replacement", "attn1_output_patch"]], ids=" and ".join)
def test_a_patch_on_cross_attention_is_called_just_as_the_host_calls_it(kinds):
    hosts, ours, settings = [], [], {"steps": 6, "cfg": 2.0}
    expected = SDXL.sample(_watched(dense_model("sdxl"), kinds, hosts), **settings)
    picture = SDXL.sample(sped_up(_watched(dense_model("sdxl"), kinds, ours)), **settings)
    assert relative_error(picture, expected) < ROUNDING
    assert hosts and [call for call, _ in ours] == [call for call, _ in hosts]
    pairs = (zip(own, stock, strict=True) for (_, own), (_, stock) in zip(ours, hosts, strict=True))
    assert max(relative_error(*pair) for pair in itertools.chain(*pairs)) < 10 * ROUNDING


@pytest.mark.parametrize(("patch", "pieces"), [(unets.ip_adapter, 2), (unets.attention_couple, 3)])
def test_around_a_patch_on_cross_attention_no_layer_is_called(monkeypatch, patch, pieces):
    model, called = sped_up(patch(dense_model("sdxl"))[0]), []
    blocks = [block for block in find_blocks(model.model.diffusion_model) if "transformer" in block.name]
    SDXL.sample(model, **SAMPLING)
    call = torch.nn.Module._call_impl
    monkeypatch.setattr(torch.nn.Module, "_call_impl", lambda m, *a, **k: called.append(m) or call(m, *a, **k))
    run = profile(SDXL, before_each_call(model, lambda _: called.clear()), **SAMPLING)[1]
    assert called and not set(called) & {part for block in blocks for part in block.parts}
    assert run["compile"]["replayed_blocks"] == 4 * (blocks_in(model) + (pieces - 1) * len(blocks))
    assert "patch runs inside them (attn2" in findings(run)["blocks_not_compiled"]["evidence"]


def test_regional_attention_traces_each_piece_once(monkeypatch):
    monkeypatch.setattr(regional, "_kinds", {})
    with afresh():
        SDXL.sample(sped_up(unets.attention_couple(dense_model("sdxl"))[0]), **SAMPLING)
    traces = [kind.traces_made for kind in regional._kinds.values() if kind.name == "attn2"]
    assert traces and set(traces) == {1}


@pytest.mark.parametrize("kinds", CROSS_ATTENTION[::3], ids=" and ".join)
@pytest.mark.parametrize("share", [0.3, 2.0])
def test_a_block_whose_graphs_go_during_its_patch_is_finished_with_its_weights(monkeypatch, kinds, share):
    def run_short():
        if len(ours) == len(hosts) // 2:
            assert model.model.dyno_graphs.shapes
            model.model.dyno_graphs._step_aside()

    hosts, ours, patch = [], [], lora(weights_of("sdxl"), 0.3, only=lambda name: "transformer_blocks" in name)
    expected = SDXL.sample(_watched(with_lora(dense_model("sdxl"), patch), kinds, hosts), steps=8)
    model = _watched(with_lora(dense_model("sdxl"), patch), kinds, ours, run_short)
    pager.small_card(monkeypatch, model, share)
    picture, run = profile(SDXL, sped_up(model), steps=8)
    assert relative_error(picture, expected) < ROUNDING and len(ours) == len(hosts)
    assert "cuda_graphs_no_room" in findings(run) and bool(run["memory"].get("streaming")) == (share < 1)


def test_a_norm_that_another_pack_has_replaced_in_its_class_is_called(monkeypatch, norms):
    model, stock = dense_model("sdxl"), comfy.ops.disable_weight_init.GroupNorm.forward
    SDXL.sample(sped_up(model), **SAMPLING)
    monkeypatch.setattr(comfy.ops.disable_weight_init.GroupNorm, "forward", lambda norm, x: stock(norm, x) / 2)
    assert relative_error(SDXL.sample(sped_up(model), **SAMPLING), SDXL.sample(model, **SAMPLING)) < ROUNDING


@pytest.mark.parametrize("room", [text_projections.MOST_BYTES, 0])
def test_the_texts_keys_and_values_are_computed_once_where_they_fit(monkeypatch, room):
    def spoil(call):
        for name, weight in model.model.named_parameters() if call == 1 else ():
            if name.endswith(("attn2.to_k.weight", "attn2.to_v.weight")):
                weight.zero_()

    monkeypatch.setattr(text_projections, "MOST_BYTES", room)
    model, expected = dense_model("sdxl"), SDXL.sample(dense_model("sdxl"), **SAMPLING)
    picture = SDXL.sample(sped_up(before_each_call(model, spoil)), **SAMPLING)
    assert (relative_error(picture, expected) < ROUNDING) == bool(room)


def test_a_lora_that_fades_during_the_run_reaches_the_keys_and_values():
    model, tensors = dense_model("sdxl"), lora(weights_of("sdxl"), 1.0, only=lambda name: "attn2.to_v" in name)
    hooks, keyframes = comfy.hooks.create_hook_lora(tensors, 1.0, 0.0), comfy.hooks.HookKeyframeGroup()
    for start, strength in ((0.0, 1.0), (0.3, 0.2)):
        keyframes.add(comfy.hooks.HookKeyframe(strength, start, guarantee_steps=0))
    hooks.set_keyframes_on_hooks(keyframes)
    settings = {"steps": 4, "positive": comfy.hooks.set_hooks_for_conditioning(SDXL.conditioning(), hooks)}
    expected = SDXL.sample(model, **settings)
    assert relative_error(expected, SDXL.sample(model, steps=4)) > 100 * ROUNDING
    assert relative_error(SDXL.sample(sped_up(model), **settings), expected) < ROUNDING


def test_two_controlnets_are_replayed_and_keep_their_effect_until_they_end():
    model, first, second = dense_model("sdxl"), unets.controlnet(), unets.controlnet(seed=1, union=True)
    own = len(find_blocks(first.control_model))
    for settings in (unets.guided(first, second), unets.guided(second, strength=0.5, end=0.4)):
        expected = SDXL.sample(model, **SAMPLING | settings)
        assert relative_error(expected, SDXL.sample(model, **SAMPLING)) > 100 * ROUNDING
        picture, run = profile(SDXL, sped_up(model), **SAMPLING | settings)
        assert relative_error(picture, expected) < ROUNDING
    assert run["compile"]["replayed_blocks"] == 4 * blocks_in(model) + 2 * own
    assert not any(part._compiled_call_impl for part in second.control_model.modules())


def test_a_unet_and_its_controlnet_that_do_not_fit_are_streamed(request):
    def sample(prepare):
        model = with_lora(dense_model("sdxl"), lora(weights_of("sdxl"), 0.3))
        return profile(SDXL, prepare(model), steps=2, **unets.guided(unets.controlnet()))

    expected = sample(lambda model: model)[0]
    request.getfixturevalue("offloaded")
    picture, run = sample(sped_up)
    assert relative_error(picture, expected) < ROUNDING and run["memory"]["streaming"]["streamed_blocks"]


def test_layers_that_fail_their_self_check_are_not_used(monkeypatch):
    monkeypatch.setattr(convolutions, "check", _real_check)
    monkeypatch.setattr(convolutions, "SAMPLE", (1, 64, 8, 8))
    monkeypatch.setattr(conv_layers._kernels(), "group_norm", lambda x, *_: x)
    model = dense_model("sdxl")
    with afresh():
        picture, run = profile(SDXL, sped_up(model), steps=2)
    assert relative_error(picture, SDXL.sample(model, steps=2)) < ROUNDING
    assert "was off by" in findings(run)["fusion_refused"]["evidence"]


def test_a_cancel_during_a_recording_ends_it_cleanly(monkeypatch):
    def cancel_once(x, *rest):
        if Graph.recording or (GPU and torch.cuda.is_current_stream_capturing()):
            comfy.model_management.interrupt_current_processing()
        return group_norm(x, *rest)

    model, group_norm = dense_model("sdxl"), conv_layers._kernels().group_norm
    with monkeypatch.context() as cancelling, pytest.raises(comfy.model_management.InterruptProcessingException):
        cancelling.setattr(conv_layers._kernels(), "group_norm", cancel_once)
        SDXL.sample(sped_up(model), **SAMPLING)
    picture, run = profile(SDXL, sped_up(model), **SAMPLING)
    assert relative_error(picture, SDXL.sample(model, **SAMPLING)) < ROUNDING and run["compile"]["replayed_blocks"]


def test_lone_blocks_share_their_memory_and_give_it_back_in_mid_run():
    model = dense_model("sdxl")
    SDXL.sample(sped_up(model), **SAMPLING)
    lone = [s.buffers for s in model.model.dyno_graphs.shapes.values() if not s.buffers.stream_places]
    pieces = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for b in lone for t in b.inputs[:1]}
    assert len(lone) == blocks_in(model) - 8 and sum(pieces.values()) < 4 * max(b.inputs[0].nbytes for b in lone)
    first = StorageWeakRef(lone[0].inputs[0].untyped_storage())
    del lone

    def run_short(call):
        if call == 3:
            model.model.dyno_graphs._step_aside()
            assert first.expired()

    picture, run = profile(SDXL, sped_up(before_each_call(model, run_short)), **SAMPLING)
    assert relative_error(picture, SDXL.sample(model, **SAMPLING)) < ROUNDING and "cuda_graphs_no_room" in findings(run)


def _hook(layer):
    layer.register_forward_hook(lambda _, __, result: result * 3)


def _new_forward(layer):
    layer.forward = lambda x: type(layer).forward(layer, x) * 3


def _new_weight(layer):
    layer.weight = torch.nn.Parameter(layer.weight * 3, False)


def _moved_weight(layer):
    layer.weight.data = layer.weight * 3


def _weight_function(layer):
    layer.weight_function = [lambda weight: weight * 3]


@pytest.mark.parametrize("change", [_hook, _new_forward, _new_weight, _moved_weight, _weight_function])
def test_a_layer_that_is_changed_in_mid_run_is_not_replayed_as_it_was(change):
    def changed():
        def act(call):
            for layer in (middle[0].emb_layers[1], middle[1].transformer_blocks[1].ff.net[2]) if call == 4 else ():
                change(layer)

        middle = (model := dense_model("sdxl")).model.diffusion_model.middle_block
        return before_each_call(model, act)

    expected = SDXL.sample(changed(), steps=6)
    assert relative_error(expected, SDXL.sample(dense_model("sdxl"), steps=6)) > 10 * ROUNDING
    assert relative_error(SDXL.sample(sped_up(changed()), steps=6), expected) < ROUNDING


def test_a_layer_that_is_changed_in_the_middle_of_a_call_is_not_replayed_as_it_was():
    def changed():
        def act(h, options):
            if options["block"] == ("input", 1) and next(calls) == 4:
                _new_weight(middle[1].transformer_blocks[1].ff.net[2])
            return h

        model, calls = dense_model("sdxl"), itertools.count()
        middle = model.model.diffusion_model.middle_block
        model.set_model_input_block_patch(act)
        return model

    expected = SDXL.sample(changed(), steps=6)
    assert relative_error(expected, SDXL.sample(dense_model("sdxl"), steps=6)) > 10 * ROUNDING
    assert relative_error(SDXL.sample(sped_up(changed()), steps=6), expected) < ROUNDING


def test_the_quick_walk_finds_the_modules_that_torch_finds_in_its_order():
    network = dense_model("sdxl").model.diffusion_model
    network.shared, network.out[1] = network.middle_block[0], None
    assert modules_in(network) == list(network.modules())


def test_later_steps_repeat_the_replays_without_walking_the_modules(monkeypatch):
    model, walks, weights_of = sped_up(dense_model("sdxl")), [], cuda_graphs.weights_of
    SDXL.sample(model, **SAMPLING)
    monkeypatch.setattr(cuda_graphs, "weights_of", lambda *given: walks.append(1) or weights_of(*given))
    assert profile(SDXL, model, **SAMPLING)[1]["compile"]["replayed_blocks"] == 4 * len(walks) == 4 * blocks_in(model)


def test_first_block_skips_between_replays():
    model = lever(DynoCache, unets.PATCHES["FreeU"](dense_model("sdxl"))[0], method="first_block", threshold=1e6)
    settings = {"steps": 8, "sampler_name": "euler_ancestral"} | unets.guided(unets.controlnet())
    picture, run = profile(SDXL, sped_up(model), **settings)
    assert relative_error(picture, SDXL.sample(model, **settings)) < ROUNDING
    assert run["compile"]["replayed_blocks"] and sum(step["cached"] for step in run["steps"]) == 5
