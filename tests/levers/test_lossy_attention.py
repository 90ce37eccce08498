"""`8bit` and `sparse`: the error budget on its own, then inside real networks."""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import comfy_kitchen
import pytest
import torch
from architectures import TINY
from comfy.ldm.modules.attention import attention_basic
from comfy.model_management import get_torch_device
from zoo import ZOO

from comfyui_dyno.nodes.engine.streaming import add_streaming
from comfyui_dyno.nodes.host import cards
from comfyui_dyno.nodes.kernels import attention, selfcheck
from comfyui_dyno.nodes.kernels.attention import PRECISIONS, REFERENCE
from comfyui_dyno.nodes.levers.attention import budget as budgets
from comfyui_dyno.nodes.levers.attention import budget_report, lossy, override
from comfyui_dyno.nodes.levers.attention.budget import Budget, Settings
from comfyui_dyno.nodes.levers.attention.context import Context
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.attention.sample import Sample
from comfyui_dyno.nodes.levers.attention.token_order import token_order
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.profiling.quality import relative_error
from comfyui_dyno.tuning.levers import BOUNDED, DEFAULT_MAX_ERROR
from support import pager
from support.attention import in_float64, local
from support.models import dense_model, lora, weights_of, with_lora
from support.profiles import before_each_call, findings, lever, profile

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this card is modelled on the CPU")

GRID, TEXT = (4, 384), 20
TOKENS = TEXT + 4 * 384
LOCAL, DIFFUSE = local(GRID, TEXT, sharpness=12.0), local(GRID, TEXT, sharpness=2.0)
EXACT_MS = 10.0


@pytest.fixture
def card(monkeypatch):
    """An RTX 40, on which the reference stands in for Triton. A kernel takes the time that `card.ms` gives it."""
    card = SimpleNamespace(ms={"8bit": 8.0, "sparse": 3.0, "int8+fp16": 1.15}, gain=1.0, calls=[])

    def triton(precision, q, k, v, scale, selection):
        card.calls.append(q.shape[2])
        return attention.attend(REFERENCE, precision, q, k, v, scale, selection) * card.gain

    def judge(path, trial, *rest):
        verdict, ms = real(path, trial._replace(candidate=None), *rest), 1.0
        for word, factor in card.ms.items():
            ms *= factor if word in path else 1
        return verdict if verdict.problem else replace(verdict, ms=ms if ", " in path else EXACT_MS)

    real = selfcheck._judge
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(selfcheck, "_judge", judge)
    monkeypatch.setattr(cards, "capability", lambda _: (8, 9))
    monkeypatch.setattr(lossy, "_triton", triton)
    monkeypatch.setattr(budgets, "LEAST_TOKENS", 300)
    return card


def started(*settings, **more):
    budget = Budget(Settings(*settings, **more), Context(grid=GRID), grid_last=True)
    budget.start_call(TOKENS)
    return budget


def called(budget, inputs, step=0, block="a"):
    """The true error, or None if exact attention has to run, and what the report says."""
    budget.context.step, budget.context.block = step, block
    out = budget.attend(*inputs, None, EXACT_MS)
    layers = {layer["name"]: layer for layer in budget_report.settings_of(budget)["measured"]["layers"]}
    said = {key: layers[block][key][step] for key in ("kernel", "density", "error")} if block in layers else {}
    return None if out is None else relative_error(out, in_float64(*inputs)), SimpleNamespace(**said)


def said_by(budget):
    return {finding.id: f"{finding.title}. {finding.evidence}" for finding in budget_report.findings_of(budget)}


def test_the_forecast_is_what_each_density_then_gives():
    order, densities = token_order(TOKENS, GRID, True, torch.device("cpu")), (0.1, 0.3, 0.6)
    sample, ranking = Sample(*DIFFUSE, 0.3, 0), lossy.rank(*DIFFUSE, 0.3, order)
    for density, forecast in zip(densities, sample.forecast(ranking, densities), strict=True):
        out = attention.attend(REFERENCE, PRECISIONS["int8+fp16"], *DIFFUSE, 0.3, ranking.select(density))
        assert forecast == pytest.approx(sample.error(sample.rows_of(out)), rel=0.02)
        assert forecast == pytest.approx(relative_error(out, in_float64(*DIFFUSE, 0.3)), rel=0.2)


def test_each_picture_of_a_batch_is_held_to_the_budget_by_itself():
    q, k, v = (torch.cat([x, x]) for x in LOCAL)
    sample = Sample(q, k, v * torch.tensor([100.0, 1.0]).view(2, 1, 1, 1), None, 0)
    assert sample.error(sample.expected * torch.tensor([1.0, 1.2]).view(2, 1, 1, 1)) == pytest.approx(0.2)
    assert sample.error(sample.expected * torch.nan) == float("inf")


@on_the_cpu
def test_each_layer_gets_the_density_that_its_budget_needs(card):
    densities = []
    for max_error in (0.06, 0.2):
        error, said = called(budget := started("sparse", max_error), LOCAL)
        assert max_error / 4 < error < 1.25 * max_error and said.error == pytest.approx(error, rel=0.25)
        densities.append(said.density)
    assert densities[1] < densities[0] < 0.7 and said_by(budget) == {}
    error, said = called(budget := started("sparse", 0.06), DIFFUSE)
    assert error < 0.06 and said.density == 1 and "attention_not_sparse" in said_by(budget)


@on_the_cpu
def test_a_result_over_the_budget_is_never_used_and_the_layer_comes_back(card):
    budget = started("sparse", 0.06)
    (_, first), (error, second), (_, third) = (
        called(budget, x, step) for step, x in enumerate((LOCAL, DIFFUSE, LOCAL))
    )
    assert first.density < 0.7 and third.density < 0.7 and second.density == 1 and error < 0.06 and budget.misses


@on_the_cpu
def test_the_quickest_precision_that_fits_runs_and_exact_attention_if_none_does(card):
    noise = tuple(torch.randn(3, 1, 2, 300, 64, generator=torch.manual_seed(0)))
    kernels = [called(started("8bit", max_error), noise)[1].kernel for max_error in (0.05, 0.02)]
    assert kernels == ["int8+fp8 (Triton)", "int8+fp16 (Triton)"]
    card.calls.clear()
    assert called(budget := started("8bit", 0.002), noise)[0] is None and max(card.calls) == 128
    assert "within 0.2%" in said_by(budget)["attention_stepped_aside"]


@on_the_cpu
def test_a_model_that_nothing_suits_is_looked_at_ever_less(card):
    budget, noise = started("8bit", 0.002), tuple(torch.randn(3, 1, 1, 300, 64))
    for step, block in ((step, block) for step in range(4) for block in range(40)):
        budget.context.step, budget.context.block = step, str(block)
        assert budget.attend(*noise, None, EXACT_MS) is None
    assert card.calls.count(128) <= 10 * len(PRECISIONS)  # of 160 calls


@on_the_cpu
@pytest.mark.parametrize("backend", BOUNDED)
def test_a_slower_or_a_wrong_kernel_steps_aside_unless_speed_is_waived(card, backend):
    card.ms |= {"8bit": 12.0, "sparse": 11.0}
    assert called(budget := started(backend), LOCAL)[0] is None
    assert "ms against exact attention's 10.00" in said_by(budget)["attention_stepped_aside"]
    assert called(budget := started(backend, force=True), LOCAL)[0] < 0.06
    assert "times as long" in said_by(budget)["forced_attention"]
    selfcheck.verdicts.clear()
    card.gain = 1.02
    assert called(budget := started(backend, force=True), LOCAL)[0] is None
    assert "off by 2.0%" in said_by(budget)["attention_stepped_aside"]


@on_the_cpu
def test_a_density_that_would_take_longer_than_every_block_is_not_used(card):
    card.ms["sparse"] = 7.9
    assert called(started("sparse", 0.06), LOCAL)[1].density == 1


@on_the_cpu
def test_a_fixed_density_holds_whatever_the_error_which_is_still_measured(card):
    error, said = called(started("sparse", density=0.25), DIFFUSE)
    assert said.density == pytest.approx((12 * 3 + 13 + 12) / 13**2, abs=1e-5)  # the text's block is dense both ways
    assert error > 0.1 and said.error == pytest.approx(error, rel=0.2)


@on_the_cpu
def test_a_prompt_of_another_length_needs_no_new_race_and_no_second_row(card):
    called(budget := started("8bit"), LOCAL)
    raced = len(selfcheck.verdicts)
    assert called(budget, [x[:, :, 1:] for x in LOCAL])[0] < 0.05 and len(selfcheck.verdicts) == raced == len(
        PRECISIONS
    )
    assert len(budget_report.settings_of(budget)["measured"]["layers"]) == 1


@on_the_cpu
def test_a_longer_video_needs_no_new_race_and_its_time_is_scaled(card, monkeypatch):
    monkeypatch.setattr(lossy, "LONGEST_RACED", 512)
    times = []
    for width in (256, 384):
        (budget := Budget(Settings("sparse", force=True), Context(grid=(4, width)))).start_call(4 * width)
        called(budget, [x[:, :, : 4 * width] for x in LOCAL])
        times.append(budget_report.settings_of(budget)["measured"]["kernels"][0]["ms"])
    assert times == [8.0 * 2**2, 8.0 * 3**2] and len(selfcheck.verdicts) == 2 * len(PRECISIONS)


def _sol_attn(q, k, v, tau=1.0, scale=None, sink_blocks=None, sink_q=None, key_bias=None, topk_ratio=0.0):
    """Its layout, its blocks of 64 and its ranges. This one drops the other blocks."""
    q, k, v = (x.transpose(1, 2).float() for x in (q, k, v))
    block = torch.arange(q.shape[2]) // 64
    pooled_q, pooled_k = (torch.stack([part.mean(2) for part in x.split(64, 2)], 2) for x in (q, k))
    scores = pooled_q @ pooled_k.mT + 1e9 * torch.eye(pooled_q.shape[2])
    kept = scores >= scores.topk(round(topk_ratio * sink_blocks[0])).values[..., -1:]
    kept[..., slice(*sink_blocks)] = kept[..., slice(*sink_q), :] = True
    mask = kept[:, :, block][..., block]
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=scale).transpose(1, 2).half()


def _flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None):
    return in_float64(*(x.transpose(1, 2) for x in (q, k, v)), softmax_scale).transpose(1, 2).half()


def _sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None):
    assert tensor_layout == "HND" and not is_causal
    return in_float64(q, k.sub_(k.mean(2, keepdim=True)), v, sm_scale).half()  # version 1 does change K


@pytest.fixture
def peers(monkeypatch, card):
    functions = {"sageattention": _sageattn, "flash_attn": _flash_attn_func, "flash_attn_interface": _flash_attn_func}
    for name, function in functions.items():
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        vars(module).update({"__spec__": SimpleNamespace(), function.__name__[1:]: function})
    operations = {
        "int8_attention": lambda q, k, v, *, scale=None: in_float64(q, k, v, scale).half(),
        "int8_attention_is_available": lambda device=None: True,
        "sol_attn": _sol_attn,
        "sol_attn_is_available": lambda device=None, head_dim=128: head_dim == 64,
    }
    for name, function in operations.items():
        monkeypatch.setattr(comfy_kitchen, name, function, raising=False)
    monkeypatch.setattr(lossy, "PRECISIONS", {"int8+fp8": PRECISIONS["int8+fp8"]})
    return card


@on_the_cpu
@pytest.mark.parametrize("peer", ["int8 (comfy-kitchen)", "SageAttention", "FlashAttention 2", "FlashAttention 3"])
def test_a_quicker_peer_wins(peers, peer):
    peers.ms[peer] = 0.5
    error, said = called(started("8bit"), [x[:, :, :400].half() for x in LOCAL])
    assert said.kernel == peer and error < 0.002


@on_the_cpu
def test_sol_attn_wins_only_for_as_long_as_it_keeps_the_budget(peers, monkeypatch):
    peers.ms["sol_attn"] = 0.5
    budget, inputs = started("sparse", 0.1), [x.half() for x in LOCAL]
    error, said = called(budget, inputs)
    assert said.kernel == "sol_attn (comfy-kitchen)" and error < 0.125
    monkeypatch.setattr(comfy_kitchen, "sol_attn", lambda *args, **named: 1.2 * _sol_attn(*args, **named))
    (error, _), (_, said) = called(budget, inputs, 1), called(budget, inputs, 2)
    assert error < 0.1 and said.kernel == "int8+fp8 (Triton)" and said.density < 1 and budget.misses == 1


def test_settings_out_of_range_are_refused():
    with pytest.raises(ValueError, match="max_error must be above 0"):
        lever(DynoAttention, dense_model("flux"), backend="sparse", max_error=0.0)


# Of 512 tokens, which is four blocks.
LARGER = {
    "wan": (TINY["wan"], (1, 16, 2, 32, 32)),
    "hunyuan_video": (TINY["hunyuan_video"], (1, 32, 2, 16, 16)),
    "ltxv": (ZOO["ltxv"], (1, 128, 2, 16, 16)),
    "ltx2": (ZOO["ltx2"], (1, 128, 2, 16, 16)),
    "minimax_h3": (TINY["minimax_h3"], (1, 24, 2, 32, 32)),
    "flux": (TINY["flux"], (1, 16, 32, 64)),
}
LARGER = {name: replace(tiny, latents=(latent, *tiny.latents[1:]), steps=2) for name, (tiny, latent) in LARGER.items()}
SPARSE = {"backend": "sparse", "density": 0.3}


def measured(run, key):
    return [value for layer in run["settings"]["attention"]["measured"]["layers"] for value in layer[key]]


@pytest.mark.parametrize("family", LARGER)
def test_each_family_runs_in_8_bits_and_sparsely(family):
    architecture = replace(LARGER[family], steps=1)
    model = architecture.patcher(dict(architecture.weights()))
    stock = architecture.sample(model)
    close, run = profile(architecture, lever(DynoAttention, model, backend="8bit", force=True))
    assert 0 < relative_error(close, stock) < 0.02 and set(measured(run, "density")) == {1}
    draft, run = profile(architecture, lever(DynoAttention, model, **SPARSE))
    assert relative_error(close, stock) < relative_error(draft, stock) < 0.3
    # Each free block of queries keeps its own at the least. FLUX's text is allowed for at both ends.
    free, blocks = {"hunyuan_video": (4, 5), "minimax_h3": (4, 5), "flux": (3, 5)}.get(family, (3, 4))
    pairs = blocks**2 - free**2 + max(free, SPARSE["density"] * free**2)
    assert all(abs(density * blocks**2 - pairs) <= 0.5 for density in measured(run, "density"))


@pytest.mark.parametrize("backend", BOUNDED)
def test_a_short_sequence_gets_autos_picture_and_keeps_its_cuda_graphs(backend):
    model, capturable = dense_model("flux"), []
    options = (ours := lever(DynoAttention, model, backend=backend)).model_options["transformer_options"]
    watched = before_each_call(ours, lambda _: capturable.append(override.is_capturable(options)))
    picture, run = profile(TINY["flux"], watched, steps=1)
    assert torch.equal(picture, TINY["flux"].sample(lever(DynoAttention, model), steps=1))
    assert "8,192 tokens" in findings(run)["attention_stepped_aside"]["evidence"]
    TINY["flux"].sample(lever(DynoAttention, watched, backend=backend, force=True), steps=1)
    assert capturable == [True, False]


@on_the_cpu
def test_without_a_kernel_it_steps_aside_and_says_so(monkeypatch):
    monkeypatch.setattr(budgets, "LEAST_TOKENS", 16)
    picture, run = profile(TINY["wan"], lever(DynoAttention, dense_model("wan"), backend="sparse"), steps=1)
    assert relative_error(picture, TINY["wan"].sample(dense_model("wan"), steps=1)) < 1e-5
    assert "RTX 30 or later" in findings(run)["attention_stepped_aside"]["evidence"]


@pytest.mark.parametrize("extra", [{"mask": torch.zeros(7, 7)}, {"low_precision_attention": False}, {}])
def test_a_masked_or_a_delicate_call_is_exact(extra):
    (budget := started("8bit", force=True)).start_call(7)
    options = lever(DynoAttention, dense_model("flux"), backend="8bit").model_options["transformer_options"]
    q, k, v = torch.randn(3, 1, 7, 128, device=get_torch_device())
    extra = {name: value.to(q.device) if name == "mask" else value for name, value in extra.items()}
    with override.Sampling(budget=budget).current():
        found = attention_basic(q, k, v, 2, transformer_options=options, **extra)
    assert (relative_error(found, attention_basic(q, k, v, 2)) < 1e-5) == bool(extra)


@on_the_cpu
def test_compiled_and_streamed_with_a_lora_it_gives_the_same_video(traced, monkeypatch):
    wan, patch = LARGER["wan"], lora(weights_of("wan"), 0.3)
    expected, plain = profile(wan, lever(DynoAttention, with_lora(dense_model("wan"), patch), **SPARSE))
    add_streaming(model := dense_model("wan"))
    pager.small_card(monkeypatch, model, 0.1)
    video, run = profile(wan, lever(DynoCompile, lever(DynoAttention, with_lora(model, patch), **SPARSE)))
    assert run["memory"]["streaming"]["streamed_blocks"] and run["compile"]["graphs"] == 1
    assert not run["compile"]["graph_breaks"] and relative_error(video, expected) < 2e-3
    assert measured(run, "error") == pytest.approx(measured(plain, "error"), rel=0.02)


def test_calls_that_no_block_names_are_told_apart_by_their_order():
    """As in a model that is compiled whole."""
    budget, inputs = started("8bit", force=True), [x[:, :, :64].to(get_torch_device()) for x in LOCAL]
    for step in range(2):
        budget.context.step = step
        budget.start_call(64)
        for _ in range(2):
            budget.attend(*inputs, None, EXACT_MS)
    layers = budget_report.settings_of(budget)["measured"]["layers"]
    assert {layer["name"]: layer["density"] for layer in layers} == {"call 1": [1, 1], "call 2": [1, 1]}


@pytest.mark.parametrize(("method", "first_runs"), [("forecast", False), ("first_block", True)])
def test_a_step_that_a_cache_skips_has_no_figures(method, first_runs):
    model = lever(DynoAttention, dense_model("wan"), backend="8bit", force=True)
    _, run = profile(TINY["wan"], lever(DynoCache, model, method=method, threshold=10.0), steps=8)
    first, _, last = ([*map(bool, layer["kernel"])] for layer in run["settings"]["attention"]["measured"]["layers"])
    assert last == [not step["cached"] for step in run["steps"]] and not all(last) and all(first) == first_runs


def test_a_controlnet_and_another_packs_override_keep_their_effect():
    def halved(default, q, k, v, *args, **kwargs):
        return default(q, k, v / 2, *args, **kwargs)

    def controlled(apply, call):
        control = {"input": [torch.linspace(-3, 3, 256, device=call["input"].device).expand(1, 16, -1)], "output": []}
        return apply(call["input"], call["timestep"], **call["c"], control=control)

    flux, patched = replace(TINY["flux"], steps=1), [dense_model("flux"), dense_model("flux")]
    patched[0].model_options["transformer_options"]["optimized_attention_override"] = halved
    patched[1].set_model_unet_function_wrapper(controlled)
    for model in patched:
        expected, found = flux.sample(model), flux.sample(lever(DynoAttention, model, backend="8bit", force=True))
        assert 0 < (found - expected).norm() < 0.1 * (expected - flux.sample(dense_model("flux"))).norm()


@pytest.mark.gpu
@pytest.mark.rtx
def test_on_a_real_gpu_every_kernel_passes_and_a_videos_error_is_within_the_budget():
    grid = 21, 30, 52
    q, k, v = (x.to("cuda", torch.bfloat16) for x in local(grid, heads=10, width=128))
    budget = Budget(Settings("sparse", force=True), Context(grid=grid))
    budget.start_call(q.shape[2])
    out = budget.attend(q, k, v, None, None)
    report = budget_report.settings_of(budget)["measured"]
    assert [row for row in report["kernels"] if row["problem"]] == [] and report["layers"][0]["density"][0] < 1
    assert relative_error(out[:, :, ::301], in_float64(q[:, :, ::301], k, v)) < 1.25 * DEFAULT_MAX_ERROR
