"""Each conditioning is held to that of the same encoder as the host runs it, in float32. Without a GPU, CUDA graphs are
modelled."""

from unittest.mock import Mock

import comfy.model_management
import comfy.sd
import comfy.utils
import nodes
import pytest
import torch
from comfy.text_encoders import llama

from comfyui_dyno.nodes.engine import dispatch
from comfyui_dyno.nodes.engine.streaming import text_encoder
from comfyui_dyno.nodes.host import cards, dynamic_vram
from comfyui_dyno.nodes.kernels import selfcheck
from comfyui_dyno.nodes.kernels.backends import REFERENCE
from comfyui_dyno.nodes.levers.compile import cuda_graphs
from comfyui_dyno.nodes.levers.text_encoder import fast_encoder, half_products, padding
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from comfyui_dyno.profiling.quality import relative_error
from support import encoders, pager, tiny_clip
from support.graphs import model_cuda_graphs
from support.llama_cpp import random_like

pytestmark = pytest.mark.also_gpu

GPU = torch.cuda.is_available()
TEXTS = ["a lighthouse", "a (red:1.3) lighthouse on a rocky coast", "dusk " * 20, "a boat", "a lighthouse"]


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """Counts them. The race is always won."""
    model_cuda_graphs(monkeypatch)
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: seen.append(replay(graph)))
    monkeypatch.setattr(cards, "sixteen_bit_products", lambda device: (torch.float16, torch.bfloat16))
    monkeypatch.setattr(fast_encoder, "has_graphs", lambda device: True)
    monkeypatch.setattr(padding, "STEP", 24)
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(selfcheck.Verdict, "slower", False)
    return seen


def encoded(clip, text):
    return nodes.CLIPTextEncode().encode(clip, text)[0][0][0]


def stock_clip(tmp_path, monkeypatch, family, dtype):
    if family == "qwen_vl":
        return tiny_clip.qwen_vl_in_fp8(tmp_path, monkeypatch)
    if family != "clip":
        _, path, kind = tiny_clip.write(tmp_path, monkeypatch, family)
        weights = comfy.utils.load_torch_file(str(path))
        encoders.save(path := tmp_path / "half.safetensors", {n: w.to(dtype) for n, w in weights.items()})
        return comfy.sd.load_clip([str(path)], None, comfy.sd.CLIPType[kind.upper()], {"dtype": dtype})
    tiny_clip.shrink(monkeypatch)
    clip = comfy.sd.load_text_encoder_state_dicts([{}], model_options={"dtype": dtype})
    clip.cond_stage_model.load_state_dict(random_like(clip.cond_stage_model))
    return clip


@pytest.mark.parametrize(
    ("family", "dtype", "bound"),
    [
        ("qwen3", torch.bfloat16, 0.02),
        ("t5", torch.float16, 0.01),
        ("clip", torch.float16, 0.004),
        ("qwen3", "gguf", 0.02),
        ("qwen_vl", "fp8", 0.02),
    ],
)
def test_every_text_gives_the_stock_conditioning_and_the_same_one_each_time(
    tmp_path, monkeypatch, replays, family, dtype, bound
):
    if dtype == "gguf":
        path, _, kind = tiny_clip.write(tmp_path, monkeypatch, family)
        stock = load_text_encoder((path,), kind)
    else:
        stock = stock_clip(tmp_path, monkeypatch, family, dtype)
    expected, fast = [encoded(stock, text) for text in TEXTS], fast_encoder.fast_encoder(stock)
    found = [encoded(fast, text) for text in TEXTS]
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and 1e-5 < relative_error(ours, theirs) < bound
    assert torch.equal(found[0], found[-1])  # the first was called, and the last replayed
    replays.clear()
    assert torch.equal(encoded(fast.clone(), TEXTS[3]), found[3])
    assert len(replays) == {"t5": 1}.get(family, 3)  # T5's first block makes the bias, and is called
    assert torch.equal(encoded(stock, TEXTS[0]), expected[0]) and type(stock) is comfy.sd.CLIP


def test_a_lora_or_another_last_layer_after_it_has_its_effect(tmp_path, monkeypatch):
    stock = stock_clip(tmp_path, monkeypatch, "qwen3", torch.bfloat16)
    fast, plain = fast_encoder.fast_encoder(stock), encoded(stock, TEXTS[0])

    def with_lora(clip):
        clip, change = clip.clone(), torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
        assert clip.add_patches({"qwen3_4b.transformer.model.layers.0.mlp.down_proj.weight": ("diff", (change,))})
        return clip

    for change in (with_lora, lambda clip: nodes.CLIPSetLastLayer().set_last_layer(clip, -1)[0]):
        expected = encoded(change(stock), TEXTS[0])
        assert relative_error(expected, plain) > 0.1
        for clip, wanted in [(fast, plain)] * 3 + [(change(fast), expected)] * 2:
            assert relative_error(encoded(clip, TEXTS[0]), wanted) < 0.02


@pytest.mark.parametrize("family", ["t5", "clip"])
def test_activations_beyond_float16_give_the_right_result(tmp_path, monkeypatch, family):
    """T5's layers have no bias, so their input is scaled. CLIP's is encoded again in float32."""
    stock = stock_clip(tmp_path, monkeypatch, family, torch.float16)
    for name, weight in stock.cond_stage_model.named_parameters():
        weight *= {"wi_0": 300, "wi_1": 300, "fc1": 20000}.get(name.split(".")[-2] if "." in name else "", 1)
    assert relative_error(encoded(fast_encoder.fast_encoder(stock), TEXTS[0]), encoded(stock, TEXTS[0])) < 0.004


def test_a_product_that_is_wrong_is_not_used(tmp_path, monkeypatch):
    stock, said = stock_clip(tmp_path, monkeypatch, "t5", torch.bfloat16), []
    monkeypatch.setattr(fast_encoder, "show_progress", said.append)
    monkeypatch.setattr(half_products, "_rounded", lambda half, proceed, x: 1.1 * proceed(x))
    assert relative_error(encoded(fast_encoder.fast_encoder(stock), TEXTS[0]), encoded(stock, TEXTS[0])) < 1e-5
    assert "was off by" in said[0]


def test_a_packed_layer_keeps_no_bias_that_it_cast_while_it_was_recorded(tmp_path, monkeypatch, replays):
    """Qwen2.5's layers have biases. The model of CUDA graphs fails where the real allocator aborts."""
    monkeypatch.setattr(llama.Qwen3_4BConfig, "qkv_bias", True)
    if not GPU:  # only a layer with Triton's kernels keeps its operands
        monkeypatch.setattr(dispatch, "runs_triton", lambda device: True)
        monkeypatch.setattr(dispatch, "triton_backend", lambda: REFERENCE._replace(name="Triton"))
    path, _, kind = tiny_clip.write(tmp_path, monkeypatch, "qwen3")
    fast = fast_encoder.fast_encoder(load_text_encoder((path,), kind))
    found = [encoded(fast, TEXTS[0]) for _ in range(3)]
    assert torch.equal(found[0], found[-1]) and replays


def test_a_function_that_another_pack_replaces_is_not_replayed_as_it_was(tmp_path, monkeypatch, replays):
    fast = fast_encoder.fast_encoder(stock := stock_clip(tmp_path, monkeypatch, "qwen3", torch.bfloat16))
    before = [encoded(fast, TEXTS[0]) for _ in range(3)][-1]
    monkeypatch.setattr("comfy.text_encoders.llama.apply_rope", lambda q, k, freqs_cis: (3 * q, k))
    expected = encoded(stock, TEXTS[0])
    assert replays and relative_error(encoded(fast, TEXTS[0]), expected) < relative_error(before, expected) / 5


def test_a_replay_that_finds_no_memory_costs_only_time(tmp_path, monkeypatch):
    fast, replay = fast_encoder.fast_encoder(stock_clip(tmp_path, monkeypatch, "qwen3", torch.bfloat16)), []
    expected = [encoded(fast, TEXTS[0]) for _ in range(3)][-1]

    def the_second_fails(graph, real=torch.cuda.CUDAGraph.replay):
        replay.append(graph)
        if len(replay) == 2:
            raise torch.OutOfMemoryError("CUDA error: out of memory")
        real(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", the_second_fails)
    assert torch.equal(encoded(fast, TEXTS[0]), expected) and len(replay) == 2
    assert torch.equal(encoded(fast, TEXTS[0]), expected) and len(replay) > 2


@pytest.mark.skipif(GPU, reason="the card is modelled for the CPU")
def test_idle_models_make_room_for_the_graphs_pool_once_the_encoder_has_filled_the_card(tmp_path, monkeypatch):
    fast, taken = fast_encoder.fast_encoder(stock_clip(tmp_path, monkeypatch, "qwen3", torch.bfloat16)), []
    monkeypatch.setattr(cuda_graphs, "graph_pool_bytes", lambda device: 900 << 20)
    for _ in range(3):
        encoded(fast, TEXTS[0])
    idle, in_use = Mock(free_memory=taken.append), Mock(free_memory=None)
    with monkeypatch.context() as card:
        card.setattr(dynamic_vram, "_ranges", lambda device: {in_use: True, idle: False})
        card.setattr(comfy.model_management, "get_free_memory", lambda *_, **__: 600 << 20)
        encoded(fast, TEXTS[0])
    assert taken == [(300 << 20) + cuda_graphs.POOL_MARGIN_BYTES]


def test_another_packs_hook_sees_every_call_in_float32(tmp_path, monkeypatch):
    stock, seen = stock_clip(tmp_path, monkeypatch, "qwen3", torch.bfloat16), []
    layer = stock.cond_stage_model.qwen3_4b.transformer.model.layers[1].mlp.up_proj
    layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    for _ in range(4):
        encoded(fast_encoder.fast_encoder(stock), TEXTS[0])
    assert seen == [torch.float32] * 4


@pytest.mark.skipif(GPU, reason="the pager is modelled for the CPU")
def test_a_stock_encoder_without_room_passes_through_the_slots_once_and_is_replayed(tmp_path, monkeypatch, replays):
    expected = encoded(fast_encoder.fast_encoder(stock_clip(tmp_path, monkeypatch, "qwen3", torch.bfloat16)), TEXTS[0])
    fast, fetched = fast_encoder.fast_encoder(stock_clip(tmp_path, monkeypatch, "qwen3", torch.bfloat16)), []

    class Link(pager.LateLink):
        def copy(self, *args):
            fetched.append(1)
            return super().copy(*args)

    monkeypatch.setattr(text_encoder, "Link", Link)
    monkeypatch.setattr(text_encoder, "SLOTS", 2)
    pager.small_card(monkeypatch, fast.patcher, 0.0)
    for _ in range(3):
        for seen in (fetched, replays):
            seen.clear()
        assert torch.equal(encoded(fast, TEXTS[0]), expected)
    assert (len(fetched), len(replays)) == (3, 3)
    assert fast.cond_stage_model.qwen3_4b.dyno_graphs.refusal is None
