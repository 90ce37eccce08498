"""A text encoder on a model of dynamic VRAM, held to the same encoder when it is resident."""

import gc
import weakref

import comfy.ops
import comfy.sd
import pytest
import torch
from comfy.memory_management import vram_aligned_size
from comfy.text_encoders.llama import _make_scaled_embedding

from comfyui_dyno.nodes.engine.streaming import add_encoder_streaming, staging, text_encoder
from comfyui_dyno.nodes.engine.streaming.bundle import Bundle
from comfyui_dyno.nodes.engine.streaming.placement import Placement
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from support import pager, tiny_clip
from support.llama_cpp import encode

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the pager is modelled for the CPU")


def with_lora(clip):
    clip, generator = clip.clone(), torch.Generator().manual_seed(0)
    layers = clip.patcher.model.dyno_engine.layers
    changes = {name: torch.randn(layer.weight.shape, generator=generator) / 9 for name, layer in layers.items()}
    assert clip.add_patches({f"{name}.weight": ("diff", (change,)) for name, change in changes.items()})
    return clip


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("family", ["t5", "qwen3"])
def test_an_encoder_that_is_pushed_off_the_card_comes_back_by_block(tmp_path, monkeypatch, family, fits):
    path, _, kind = tiny_clip.write(tmp_path, monkeypatch, family)
    resident, clip = (load_text_encoder((path,), kind) for _ in range(2))
    expected = [encode(resident), encode(with_lora(resident))]
    assert not torch.equal(*expected)
    monkeypatch.setattr(text_encoder, "Link", pager.LateLink)
    card = pager.small_card(monkeypatch, clip.patcher, float(fits))
    for turn, patched in enumerate([clip, with_lora(clip), clip, clip]):
        card.vbar.shrink_to(0)
        card.vbar.capacity = card.vbar.max_size
        assert torch.equal(encode(patched), expected[turn == 1])
    bundles = clip.patcher.model.dyno_placement.bundles
    assert sorted(card.pinned.values()) == sorted(bundle.size for bundle in bundles) and len(bundles) > 1
    assert not any(card.vbar.pins.values())


def test_the_hooks_do_not_keep_an_encoder_alive(tmp_path, monkeypatch):
    path, _, kind = tiny_clip.write(tmp_path, monkeypatch, "t5")
    clip = load_text_encoder((path,), kind)
    with monkeypatch.context() as small:
        pager.small_card(small, clip.patcher, 1.0)
        encode(clip)
    encoder = clip.cond_stage_model.t5xxl
    assert "_compiled_call_impl" in vars(encoder)
    patcher = weakref.ref(clip.patcher)
    del clip
    gc.collect()
    assert patcher() is None and "_compiled_call_impl" not in vars(encoder)


def test_an_encoder_takes_no_main_memory_that_a_model_has_had_to_do_without(tmp_path, monkeypatch):
    path, _, kind = tiny_clip.write(tmp_path, monkeypatch, "t5")
    clip, waiting = load_text_encoder((path,), kind), Bundle("a block", {})
    expected, card, waiting.was_refused = encode(clip), pager.small_card(monkeypatch, clip.patcher, 0.0), True
    staging.note_use(Placement([waiting]), runs_every_step=True)
    assert torch.equal(encode(clip), expected) and not card.pinned


def test_a_large_table_of_embeddings_stays_off_the_card(tmp_path, monkeypatch):
    _, path, kind = tiny_clip.write(tmp_path, monkeypatch, "t5")
    clip = comfy.sd.load_clip([str(path)], None, comfy.sd.CLIPType[kind.upper()])
    expected, table = encode(clip), clip.cond_stage_model.t5xxl.transformer.shared
    add_encoder_streaming(clip.patcher)
    card = pager.small_card(monkeypatch, clip.patcher, 1.0)
    table._v = card.vbar, card.vbar.base_addr, vram_aligned_size([table.weight])
    monkeypatch.setattr(text_encoder, "LARGE_TABLE_BYTES", table.weight.nbytes)
    monkeypatch.setattr(table, "forward_comfy_cast_weights", None, raising=False)  # which would page it in
    assert torch.equal(encode(clip), expected)


def test_a_table_with_a_lora_or_a_scale_is_left_to_the_host(monkeypatch):
    ops = comfy.ops.manual_cast
    tables = ops.Embedding(50, 8), ops.Embedding(50, 8), _make_scaled_embedding(ops, 50, 8, 2.0, None, None)
    tables[1].weight_lowvram_function = torch.neg
    monkeypatch.setattr(text_encoder, "LARGE_TABLE_BYTES", 0)
    assert list(map(text_encoder._is_large_table, tables)) == [True, False, False]
