"""A GPU that is always idle has blocks share a graph at a new size. Each picture is held to the one from the same
compiled blocks, called as usual."""

import pkgutil
from dataclasses import replace
from types import SimpleNamespace

import comfy.sd
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.blocks.discovery import find_blocks
from comfyui_dyno.nodes.engine.layer import Linear
from comfyui_dyno.nodes.engine.storage import store
from comfyui_dyno.nodes.kernels.packed_weight import PackedWeight, Segment
from comfyui_dyno.nodes.levers.compile import compiled_kind, cuda_graphs, regional, sharing
from comfyui_dyno.nodes.levers.compile.block_state import behaviour_of
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from support import encoders
from support.graphs import model_cuda_graphs, pretend_gpu_is
from support.models import load, lora, with_lora
from support.profiles import lever

pytestmark = [pytest.mark.also_gpu, pytest.mark.group("many_lengths")]

DEPTHS = {"flux2": {"depth": 1, "depth_single_blocks": 5}, "z_image": {"n_layers": 5}}
FLUX2 = TINY["flux2"].changed(TINY["flux2"].latents, TINY["flux2"].context, **DEPTHS["flux2"])


@pytest.fixture(autouse=True)
def shared(monkeypatch):
    """The graph of each shared replay."""
    model_cuda_graphs(monkeypatch)
    pretend_gpu_is(monkeypatch, idle=True)
    torch._dynamo.reset()
    monkeypatch.setattr(regional, "_kinds", {})
    monkeypatch.setattr(compiled_kind, "generate_code", lambda graph, *_: graph)
    seen, replay = [], sharing.SharedGraph.replay_with
    monkeypatch.setattr(sharing.SharedGraph, "replay_with", lambda *args: seen.append(args[0].graph) or replay(*args))
    return seen


def check_a_new_length(model, usual=FLUX2, tokens=40):
    usual.sample(lever(DynoCompile, model), steps=3)
    longer = usual.changed(usual.latents, (1, tokens, usual.context[2]))
    picture = longer.sample(lever(DynoCompile, model), steps=2)
    assert torch.equal(picture, longer.sample(lever(DynoCompile, model, cuda_graphs=False), steps=2))
    assert not any(shape.sharing for shape in model.model.dyno_graphs.shapes.values())  # nor its copy of the weights


@pytest.mark.parametrize("family", ["z_image", pytest.param("qwen_image", marks=pytest.mark.gpu)])
def test_the_later_blocks_of_a_list_share_one_graph(shared, family):
    usual = TINY[family].changed(TINY[family].latents, TINY[family].context, **DEPTHS.get(family, {"num_layers": 5}))
    check_a_new_length(usual.patcher(dict(usual.weights())), usual)
    assert len(shared) == 4 and len(set(shared)) == 1  # the last two, in two steps


def test_each_block_brings_its_own_format_row_scales_and_lora(tmp_path, monkeypatch, shared):
    monkeypatch.setattr(sharing, "_TIMES_IDLE", 0)
    weights, path = dict(FLUX2.weights()), tmp_path / "model.gguf"
    as_q4_k, as_q4_0 = encoders.blocks_as("Q4_K"), encoders.blocks_as("Q4_0")  # which are of one size
    encoders.write_gguf(path, weights, lambda name, *rest: (as_q4_0 if "blocks.4" in name else as_q4_k)(name, *rest))
    check_a_new_length(with_lora(load(path, "fast", "int8"), lora(weights, 0.3)))
    assert len(shared) == 8 and len(set(shared)) == 2


def test_the_stock_loaders_quantised_blocks_share_too(tmp_path, shared):
    tensors, markers, _ = encoders.native(dict(FLUX2.weights()), "fp8")
    path = encoders.save(tmp_path / "model.safetensors", encoders.with_markers(tensors, markers))
    model = comfy.sd.load_diffusion_model(str(path))
    check_a_new_length(model)
    assert len(shared) == 4 and len(set(shared)) == 1


def test_blocks_with_calibrated_input_scales_of_their_own_are_not_alike():
    def block(input_scale):
        weight = PackedWeight("nvfp4", (Segment("int8", torch.zeros(16, 16, dtype=torch.uint8), 16),))
        layer = Linear(16, 16, bias=False)
        layer.load_state_dict({"weight": store(replace(weight, input_scale=input_scale))})
        return behaviour_of([layer])

    assert block(0.5) == block(0.5) != block(0.25)


def test_a_block_with_a_setting_of_its_own_does_not_take_anothers_graph(shared):
    model = FLUX2.patcher(dict(FLUX2.weights()))
    last = find_blocks(model.model.diffusion_model)[-1].module
    last.pre_norm.eps = 0.5
    check_a_new_length(model)
    assert len(set(shared)) == 2


def test_no_graph_outlives_a_setting_that_another_pack_changes():
    model, pictures = FLUX2.patcher(dict(FLUX2.weights())), []
    for eps in (1e-6, 0.5):
        find_blocks(model.model.diffusion_model)[-1].module.pre_norm.eps = eps
        pictures.append(FLUX2.sample(lever(DynoCompile, model), steps=3))
        assert torch.equal(pictures[-1], FLUX2.sample(lever(DynoCompile, model, cuda_graphs=False), steps=3))
    assert not torch.equal(*pictures)


@pytest.mark.parametrize("place", ["comfy.ldm.flux.layers.attention", "comfy.ldm.flux.math.optimized_attention"])
def test_no_graph_outlives_a_function_that_another_pack_replaces(monkeypatch, place):
    model = FLUX2.patcher(dict(FLUX2.weights()))
    before, real = FLUX2.sample(lever(DynoCompile, model), steps=3), pkgutil.resolve_name(place)
    monkeypatch.setattr(place, lambda *args, **kwargs: real(*args, **kwargs) * 0.5)
    picture = FLUX2.sample(lever(DynoCompile, model), steps=3)
    assert torch.allclose(picture, FLUX2.sample(model, steps=3), atol=1e-2) and not torch.allclose(
        picture, before, atol=1e-2
    )


def test_a_busy_gpu_and_a_full_card_share_nothing(monkeypatch, shared):
    model = FLUX2.patcher(dict(FLUX2.weights()))
    pretend_gpu_is(monkeypatch, idle=False)
    check_a_new_length(model)
    pretend_gpu_is(monkeypatch, idle=True)
    monkeypatch.setattr(cuda_graphs, "SPARE_BYTES", 1 << 50)
    check_a_new_length(model, tokens=50)
    assert not shared


def test_a_block_gets_its_own_graph_when_work_is_queued_or_its_turns_are_up(monkeypatch):
    gpu, pace = SimpleNamespace(is_idle=True), sharing.Sharing(torch.device("cpu"))
    monkeypatch.setattr(sharing, "_mark", lambda device: SimpleNamespace(query=lambda: gpu.is_idle))
    for _ in range(sharing.QUEUED_BLOCKS):
        pace.block_queued()
        pace.block_recorded()
    assert [pace.is_due("first") for _ in range(sharing.MOST_TURNS + 1)] == [True] * sharing.MOST_TURNS + [False]
    assert pace.is_due("second")
    gpu.is_idle = False
    assert not pace.is_due("second")
