"""Streaming on a model of dynamic VRAM, held to the same model when it is resident."""

import gc

import comfy.model_management
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.blocks.discovery import find_blocks
from comfyui_dyno.nodes.engine.streaming import add_streaming, feed_forward
from comfyui_dyno.nodes.engine.streaming import run as streaming
from comfyui_dyno.nodes.host import facts
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.profiling.quality import relative_error
from support import pager
from support.models import FORMATS, dense_model, load, lora, with_lora, write
from support.profiles import before_each_call, findings, lever, profile

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, real servers test the real pager")

DEEP = TINY["flux2"].changed(TINY["flux2"].latents, TINY["flux2"].context, depth=3, depth_single_blocks=9)
WEIGHTS = dict(DEEP.weights())
LORA = lora(WEIGHTS, 0.3)


def dense():
    model = DEEP.patcher(dict(WEIGHTS))
    add_streaming(model)
    return model


@pytest.fixture(params=["at once", "late"])
def link(request, monkeypatch):
    """An early copy shows a slot that is overwritten too soon, and a late one a block that does not wait."""
    if request.param == "late":
        monkeypatch.setattr(streaming, "Link", pager.LateLink)


def streamed(run):
    return run["memory"]["streaming"]


@on_the_cpu
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_with_a_lora_gives_the_resident_output(tmp_path, monkeypatch, format):
    flux, (path, weights) = TINY["flux2"], write(tmp_path, format)
    patch = lora(weights, 0.3)
    expected, model = flux.sample(with_lora(load(path), patch), steps=2), load(path)
    monkeypatch.setattr(streaming, "Link", pager.LateLink)
    pager.small_card(monkeypatch, model, 0.1)
    picture, run = profile(flux, with_lora(model, patch), steps=2)
    assert torch.equal(picture, expected) and streamed(run)["streamed_blocks"]


@on_the_cpu
def test_dense_weights_follow_their_loras_and_are_merged_once(monkeypatch, link):
    turns = [lambda m: m, lambda m: with_lora(m, LORA), lambda m: with_lora(m, LORA, 0.5), lambda m: m]
    expected = [DEEP.sample(turn(dense()), steps=2) for turn in turns]
    model, merges, merge = dense(), [], comfy.lora.calculate_weight
    pager.small_card(monkeypatch, model, 0.75)
    monkeypatch.setattr(comfy.lora, "calculate_weight", lambda *args: merges.append(args[2]) or merge(*args))
    for turn, picture in zip(turns, expected, strict=True):
        merges.clear()
        patched = turn(model)
        assert torch.equal(DEEP.sample(patched, steps=2), picture)
        assert sorted(merges) == sorted(patched.patches)


@on_the_cpu
@pytest.mark.parametrize(("share", "pins", "reapplied"), [(0.6, True, False), (0.6, False, True), (2.0, False, False)])
def test_a_lora_is_called_reapplied_only_where_neither_the_card_nor_a_pinned_copy_holds_it(
    monkeypatch, share, pins, reapplied
):
    model = dense()
    pager.small_card(monkeypatch, model, share).pins = pins
    monkeypatch.setattr(facts, "_streamed_bytes", lambda patcher: 1)  # only a dynamic patcher counts its pages
    in_blocks = {key: value for key, value in LORA.items() if "blocks." in key}
    assert ("lora_reapplied" in findings(profile(DEEP, with_lora(model, in_blocks), steps=2)[1])) == reapplied


@on_the_cpu
def test_the_report_gives_the_bytes_and_a_size_that_really_fits(monkeypatch):
    model = dense()
    size, card = model.model_size(), pager.small_card(monkeypatch, model, 0.75)
    DEEP.sample(model, steps=1)
    _, run = profile(DEEP, model, steps=3)
    facts, blocks = streamed(run), find_blocks(model.model.diffusion_model)
    assert facts["resident_bytes"] + facts["streamed_bytes"] == size and 0 < facts["streamed_blocks"] < len(blocks)
    assert facts["streamed_bytes"] == sum(card.pinned.values()) - sum(
        bundle.size for bundle in model.model.dyno_placement.bundles[: -facts["streamed_blocks"]]
    )
    assert 3 <= facts["fetched_bytes"] / facts["streamed_bytes"] < 4 and "blocks_streamed" in findings(run)
    card.room = size
    assert "streaming" not in profile(DEEP, model, steps=1)[1]["memory"]


@on_the_cpu
def test_a_model_that_fits_is_fetched_once_and_pins_nothing(monkeypatch):
    expected, model = DEEP.sample(dense(), steps=2), dense()
    card = pager.small_card(monkeypatch, model, 1.0)
    assert all(torch.equal(DEEP.sample(model, steps=2), expected) for _ in range(2))
    assert not card.pinned and {bundle.fetches for bundle in model.model.dyno_placement.bundles} == {1}


@on_the_cpu
def test_the_pager_can_take_memory_at_any_time(monkeypatch, link):
    """For the VAE or another model between runs, and for the activations or another program within one."""
    expected, model = DEEP.sample(with_lora(dense(), LORA), steps=3), dense()
    card, size, taken = pager.small_card(monkeypatch, model, 1.0), model.model_size(), {}
    model = before_each_call(with_lora(model, LORA), lambda call: call in taken and card.vbar.shrink_to(taken[call]))
    assert torch.equal(DEEP.sample(model, steps=3), expected)
    card.vbar.shrink_to(0)
    assert not card.vbar.loaded_size()
    card.vbar.capacity, taken[4], taken[5] = 2 * size, size // 2, size // 5
    picture, run = profile(DEEP, model, steps=3)
    assert torch.equal(picture, expected) and streamed(run)["streamed_bytes"] > 0.6 * size
    card.vbar.capacity, card.room = 2 * size, size // 2
    picture, run = profile(DEEP, model, steps=3)
    assert torch.equal(picture, expected) and card.vbar.loaded_size() <= card.room


@on_the_cpu
@pytest.mark.parametrize(("share", "given_back"), [(0.0, False), (0.3, False), (0.7, False), (0.55, True)])
def test_no_page_is_pinned_between_calls_and_the_pager_may_take_any(monkeypatch, link, share, given_back):
    """There the host asks the pager what it could free, which logs a warning for each page that is pinned."""
    expected, model = DEEP.sample(dense(), steps=4), dense()
    card, pinned = pager.small_card(monkeypatch, model, 0.75), []

    def free_memory(patcher, device):
        pinned.append(sum(card.vbar.pins.values()))
        if len(pinned) == 3:
            card.vbar.shrink_to(int(share * model.model_size()))
            if given_back:  # as when another model has been loaded, and then this one again
                card.vbar.capacity, card.vbar.watermark = card.vbar.max_size, card.vbar.max_size // pager.PAGE
        return 1 << 40

    monkeypatch.setattr(type(model), "get_free_memory", free_memory)
    picture, run = profile(DEEP, model, steps=4)
    assert pinned == [0] * 4 and torch.equal(picture, expected) and streamed(run)["streamed_blocks"]


@on_the_cpu
@pytest.mark.parametrize("steps", [2, 3])
def test_what_the_pager_took_from_a_low_guess_is_not_allowed_for_twice(monkeypatch, steps):
    model = dense()
    size, card = model.model_size(), pager.small_card(monkeypatch, model, 0.9)
    activations = size // 5
    monkeypatch.setattr(streaming, "REPLAN_BYTES", 0)
    monkeypatch.setattr(streaming, "used_and_held", lambda device: (0, activations))
    card.vbar.capacity = card.room - activations
    DEEP.sample(model, steps=steps)
    second = streamed(profile(DEEP, model, steps=1)[1])
    told = dense()  # of the activations beforehand
    pager.small_card(monkeypatch, told, 0.9).room -= activations
    assert second["streamed_blocks"] == streamed(profile(DEEP, told, steps=1)[1])["streamed_blocks"]


@on_the_cpu
def test_each_blocks_weights_have_the_same_addresses_in_the_next_run(monkeypatch):
    """A CUDA graph has them built in."""
    model, seen = dense(), []
    card = pager.small_card(monkeypatch, model, 0.7)
    for block in find_blocks(model.model.diffusion_model):
        block.module.register_forward_pre_hook(lambda it, _: seen.append([p.data_ptr() for p in it.parameters()]))
    assert streamed(profile(DEEP, model, steps=1)[1])["streamed_blocks"] > 3
    card.vbar.shrink_to(0)
    card.vbar.capacity = card.vbar.max_size
    DEEP.sample(model, steps=1)
    paged = range(card.vbar.memory.data_ptr(), card.vbar.memory.data_ptr() + card.vbar.max_size)
    assert seen[:12] == seen[12:] and all(any(address in paged for address in block) for block in seen)


@on_the_cpu
def test_a_block_whose_pages_were_a_slot_is_filled_again(monkeypatch, link):
    expected, model = DEEP.sample(dense(), steps=1), dense()
    card = pager.small_card(monkeypatch, model, 1.0)
    for share in (1.0, 0.7, 1.0):
        card.room = int(share * model.model_size())
        assert torch.equal(DEEP.sample(model, steps=1), expected)


@on_the_cpu
def test_pages_that_the_host_has_written_are_filled_again(monkeypatch):
    expected, model = DEEP.sample(dense(), steps=1), dense()
    card = pager.small_card(monkeypatch, model, 1.0)
    DEEP.sample(model, steps=1)
    layer = model.model.diffusion_model.single_blocks[2].linear1
    card.vbar.memory[layer._v[1] - card.vbar.base_addr :][: layer._v[2]] = 0  # as for a clone with another LoRA
    layer._v_weight = None
    assert torch.equal(DEEP.sample(model, steps=1), expected)


@on_the_cpu
@pytest.mark.parametrize("method", ["first_block", "forecast"])
def test_a_cached_step_fetches_nothing(monkeypatch, method):
    def cached(model):
        return lever(DynoCache, model, method=method, threshold=10.0)

    expected, model = DEEP.sample(cached(dense()), steps=7), dense()
    pager.small_card(monkeypatch, model, 0.85)
    DEEP.sample(model, steps=1)
    picture, run = profile(DEEP, cached(model), steps=7)
    computed = sum(not step["cached"] for step in run["steps"])
    assert torch.equal(picture, expected) and computed < 7
    assert streamed(run)["fetched_bytes"] == streamed(profile(DEEP, model, steps=computed)[1])["fetched_bytes"]


@on_the_cpu
@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_compiled_code_serves_wherever_the_weights_lie(traced, monkeypatch, scope):
    flux, model = TINY["flux2"], lever(DynoCompile, dense_model(), scope=scope)
    patched = with_lora(model, lora(dict(flux.weights()), 0.3))
    expected = flux.sample(with_lora(dense_model(), lora(dict(flux.weights()), 0.3)))
    monkeypatch.setattr(feed_forward, "MOST_CHUNKS", 1)  # a split one is other code
    card, graphs = pager.small_card(monkeypatch, model, 1.0), []
    for share in (1.0, 0.5, 1.0):
        card.vbar.shrink_to(0)
        card.vbar.capacity, card.room = card.vbar.max_size, int(share * model.model_size())
        picture, run = profile(flux, patched)
        graphs.append(run["compile"]["graphs"])
        assert relative_error(picture, expected) < 1e-5 and not run["compile"]["graph_breaks"]
        assert ("compiled_by_block" in findings(run)) == (scope == "model" and share < 1)
    assert graphs == ([2, 0, 0] if scope == "blocks" else [1, 2, 0])


def test_an_offload_by_the_classic_patcher_compiles_nothing_again(traced, monkeypatch):
    flux = TINY["flux2"]
    model = with_lora(lever(DynoCompile, dense_model()), lora(dict(flux.weights()), 0.3))
    expected = flux.sample(model)
    with monkeypatch.context() as small:
        small.setattr(comfy.model_management, "load_models_gpu", pager.load_half)
        picture, offloaded = profile(flux, model)
    model.detach()
    comfy.model_management.unload_all_models()
    again, back = profile(flux, model)
    assert streamed(offloaded)["streamed_blocks"] and torch.equal(picture, expected) and torch.equal(again, expected)
    assert [run["compile"]["graphs"] for run in (offloaded, back)] == [0, 0]


@on_the_cpu
@pytest.mark.parametrize("why", ["main memory is short", "pinning is off"])
def test_without_pinning_it_goes_on_and_says_so(monkeypatch, why):
    expected, model = DEEP.sample(dense(), steps=2), dense()
    pager.small_card(monkeypatch, model, 0.6).pins = why != "pinning is off"
    monkeypatch.setattr(comfy.model_management, "ensure_pin_budget", lambda _: why != "main memory is short")
    picture, run = profile(DEEP, model, steps=2)
    assert torch.equal(picture, expected) and not streamed(run)["pinned"]
    assert why in findings(run)["streaming_unpinned"]["evidence"]


def failing_in(monkeypatch, model, fault, calls):
    """In a streamed block's layer, with copies under way. Dyno's own code cannot tell it from the host's."""
    layer, count = model.model.diffusion_model.single_blocks[-2].linear2, iter(range(10**6))
    real = torch.nn.functional.linear

    def linear(x, weight, bias=None):
        if weight is layer.weight and next(count) in calls:
            raise fault
        return real(x, weight, bias)

    monkeypatch.setattr(torch.nn.functional, "linear", linear)


@on_the_cpu
def test_a_cancel_leaks_nothing(monkeypatch, link):
    expected, model = DEEP.sample(dense(), steps=2), dense()
    card, parameters = pager.small_card(monkeypatch, model, 0.6), list(model.model.parameters())
    failing_in(monkeypatch, model, comfy.model_management.InterruptProcessingException, {0})
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        DEEP.sample(model, steps=2)
    assert not any(card.vbar.pins.values()) and streaming.run_of(model.model) is None
    assert all(a is b for a, b in zip(parameters, model.model.parameters(), strict=True))
    assert torch.equal(DEEP.sample(model, steps=2), expected) and card.pinned
    model.detach()
    gc.collect()
    assert not card.pinned


@on_the_cpu
def test_running_out_of_memory_makes_a_smaller_plan_and_goes_on(monkeypatch, link):
    expected, model = DEEP.sample(dense(), steps=3), dense()
    pager.small_card(monkeypatch, model, 1.0)
    failing_in(monkeypatch, model, torch.OutOfMemoryError, {1, 2})
    picture, run = profile(DEEP, model, steps=3)
    assert relative_error(picture, expected) < 1e-5 and streamed(run)["resident_bytes"] < model.model_size() / 3
    assert "ran out 2 times" in findings(run)["memory_replanned"]["evidence"]
    assert "streaming" not in profile(DEEP, model, steps=1)[1]["memory"]


@on_the_cpu
def test_a_call_with_another_packs_code_is_not_repeated_but_the_next_run_plans_smaller(monkeypatch):
    calls, model = [], dense()
    pager.small_card(monkeypatch, model, 1.0)
    failing_in(monkeypatch, model, torch.OutOfMemoryError, {0})
    model = before_each_call(model, calls.append)
    with pytest.raises(torch.OutOfMemoryError):
        DEEP.sample(model, steps=1)
    assert calls == [0] and streamed(profile(DEEP, model, steps=1)[1])["streamed_blocks"]


@on_the_cpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_feed_forward_that_does_not_fit_is_split_along_the_tokens(traced, monkeypatch, compiled):
    wan, model, rows = TINY["wan"].changed(((1, 16, 8, 16, 16),), TINY["wan"].context), dense_model("wan"), []
    expected = wan.sample(model, steps=1)
    add_streaming(model)
    pager.small_card(monkeypatch, model, 1.0).room = 1 << 20
    gelu = torch.nn.functional.gelu
    if not compiled:
        monkeypatch.setattr(torch.nn.functional, "gelu", lambda x, **k: rows.append(x.shape[-2:]) or gelu(x, **k))
    picture, run = profile(wan, lever(DynoCompile, model) if compiled else model, steps=1)
    # Two copies of 512 tokens by 512 floats are 2 MiB, and half of the room is a quarter of that.
    assert streamed(run)["feed_forward_chunks"] == 4 and relative_error(picture, expected) < 1e-5
    assert not run["compile"]["graph_breaks"] if compiled else rows.count((128, 512)) == 12


@pytest.mark.parametrize(
    ("family", "names"),
    [("wan", ["ffn"]), ("z_image", ["feed_forward"]), ("qwen_image", ["img_mlp", "txt_mlp"]), ("minimax_h3", ["mlp"])],
)
def test_feed_forwards_are_found(family, names):
    block = find_blocks(dense_model(family).model.diffusion_model)[-1]
    assert [found.name for found in feed_forward.feed_forwards(block.module)] == names
