import comfy.model_management
import comfy.model_prefetch
import comfy.sample
import comfy.samplers
import node_helpers
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.blocks.discovery import find_blocks, main_stacks
from comfyui_dyno.nodes.demo import nodes as demo
from comfyui_dyno.nodes.demo import space
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.measuring.sampling_setup import Setup
from comfyui_dyno.profiling.quality import psnr, relative_error
from support.models import dense_model, diffusers_names, weights_of
from support.profiles import before_each_call, findings, lever, profile

FLUX = TINY["flux"]
FAMILIES = list(TINY)
METHODS = ["first_block", "forecast"]


def cached(model, method, threshold=10.0, **inputs):
    return lever(DynoCache, model, method=method, threshold=threshold, **inputs)


def skips(run):
    return [step["cached"] for step in run["steps"]]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", FAMILIES)
def test_zero_reproduces_the_baseline_and_a_generous_threshold_skips(family, method):
    architecture, model, evaluated = TINY[family], dense_model(family), []
    baseline = architecture.sample(model, steps=6)
    assert torch.equal(architecture.sample(cached(model, method, 0.0), steps=6), baseline)

    network = model.model.diffusion_model
    last_block = main_stacks(find_blocks(network))[-1][-1].module
    last_block.register_forward_hook(lambda *_: evaluated.append(1))
    picture, run = profile(architecture, cached(model, method), steps=6)
    assert sum(skips(run)) >= 2 and len(evaluated) == 6 - sum(skips(run))
    assert 0 < relative_error(picture, baseline) < 1.5


@pytest.mark.parametrize("family", FAMILIES)
def test_a_skipped_call_gives_the_computed_answer_when_nothing_has_changed(family):
    """Any mistake in what is stored, or in which stream is which, would show."""
    answers = []

    def twice(model, x, sigmas, extra_args, **_):
        answers.extend(model(x, sigma.expand(len(x)), **extra_args) for sigma in (sigmas[0], sigmas[0] * (1 - 1e-7)))
        return x

    architecture, latent = TINY[family], TINY[family].latent()
    model, conditioning = cached(dense_model(family), "first_block"), architecture.conditioning()
    noise, sigmas = comfy.sample.prepare_noise(latent, 0), torch.tensor([0.9, 0.0])
    comfy.sample.sample_custom(
        model, noise, 1.0, comfy.samplers.KSAMPLER(twice), sigmas, conditioning, conditioning, latent, seed=0
    )
    assert 0 < relative_error(answers[1], answers[0]) < 1e-4


@pytest.mark.parametrize("threshold", [0.25, 0.4, 0.6])
def test_first_block_decides_as_diffusers_does(threshold):
    from diffusers import FirstBlockCacheConfig, FluxTransformer2DModel

    weights = {
        name: weight * (0.05 if name.startswith("time_in.in") else 1) for name, weight in weights_of("flux").items()
    }
    model, steps = dense_model("flux", weights), 20
    picture, run = profile(FLUX, cached(model, "first_block", threshold), steps=steps)

    theirs = FluxTransformer2DModel(
        num_layers=2, num_single_layers=2, num_attention_heads=2, joint_attention_dim=256, guidance_embeds=True
    )
    theirs.load_state_dict(diffusers_names("flux", weights))
    theirs.enable_cache(FirstBlockCacheConfig(threshold=threshold))
    computed, decisions = [], []
    theirs.single_transformer_blocks[-1].proj_out.register_forward_hook(lambda *_: computed.append(1))
    ((context, extras),) = FLUX.conditioning()
    x = torch.nn.functional.pixel_unshuffle(comfy.sample.prepare_noise(FLUX.latent(), 0), 2).flatten(2).mT
    positions = torch.cartesian_prod(torch.zeros(1), torch.arange(4.0), torch.arange(4.0))
    sigmas = comfy.samplers.calculate_sigmas(model.model.model_sampling, "simple", steps)
    for sigma, following in zip(sigmas, sigmas[1:], strict=False):
        computed.clear()
        with theirs.cache_context("cond"):
            velocity = theirs(
                x, context, extras["pooled_output"], sigma[None], positions, torch.zeros(12, 3), torch.tensor([3.5])
            ).sample
        x = x + (following - sigma) * velocity
        decisions.append(not computed)

    assert skips(run) == decisions and 0 < sum(decisions) < steps - 1
    expected = model.model.process_latent_out(torch.nn.functional.pixel_shuffle(x.mT.unflatten(2, (4, 4)), 2))
    assert relative_error(picture, expected) < 1e-3


def test_the_forecast_is_exact_for_a_straight_line():
    model = dense_model("flux")
    start, slope = torch.randn(2, *FLUX.latents[0], device=model.load_device)
    model.add_wrapper("diffusion_model", lambda executor, x, sigma, *_, **__: start + slope * sigma.view(-1, 1, 1, 1))
    picture, run = profile(FLUX, cached(model, "forecast", 1e-3, max_skips=100), steps=10)
    assert skips(run) == [False] * 3 + [True] * 7
    assert relative_error(picture, FLUX.sample(model, steps=10)) < 1e-4


def test_the_corrector_takes_back_all_that_the_line_misses_of_a_parabola():
    model = dense_model("flux")
    start, bend = torch.randn(2, *FLUX.latents[0], device=model.load_device)
    model.add_wrapper("diffusion_model", lambda _, x, sigma, *__, **___: start + bend * sigma.view(-1, 1, 1, 1) ** 2)
    expected = FLUX.sample(model, steps=10)
    for corrector in (False, True):
        picture, run = profile(FLUX, cached(model, "forecast", end_percent=0.9, corrector=corrector), steps=10)
        assert "".join(".x"[skip] for skip in skips(run)) == "...xxx.xx."
        error = relative_error(picture, expected)
        assert error < 1e-4 if corrector else error > 1e-2


@pytest.mark.parametrize(("sampler", "corrects"), [("euler", True), ("dpmpp_2m", True), ("uni_pc", False)])
def test_the_corrector_is_on_by_default_for_the_samplers_that_it_helps(sampler, corrects):
    setup = Setup(FLUX.conditioning(), {"samples": FLUX.latent()}, steps=6, sampler_name=sampler)
    models = (cached(dense_model("flux"), "forecast", max_skips=1, **more) for more in ({}, {"corrector": False}))
    assert torch.equal(*map(setup.sample, models)) != corrects


def test_the_range_and_the_most_skips_in_a_row():
    model = cached(dense_model("flux"), "first_block", start_percent=0.2, end_percent=0.8, max_skips=2)
    assert "".join(".x"[skip] for skip in skips(profile(FLUX, model, steps=10)[1])) == "..xx.xx..."


@pytest.mark.parametrize("method", METHODS)
def test_no_state_outlives_a_run(method):
    def cancel(call):
        if call == 2:
            raise comfy.model_management.InterruptProcessingException

    wider = FLUX.changed(((1, 16, 8, 12),), FLUX.context)
    model = cached(before_each_call(dense_model("flux"), cancel), method)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        FLUX.sample(model, steps=6)
    for architecture, seed in ((FLUX, 1), (FLUX, 2), (wider, 2)):
        fresh = architecture.sample(cached(dense_model("flux"), method), seed, steps=6)
        assert torch.equal(architecture.sample(model, seed, steps=6), fresh)
    assert not any(part._compiled_call_impl for part in model.model.modules())


@pytest.mark.parametrize("method", METHODS)
def test_prompts_in_separate_calls_are_kept_apart(method):
    model, short = cached(dense_model("flux"), method), [[torch.randn(1, 7, 256), {}]]
    together = FLUX.sample(model, steps=6, cfg=3.0)
    picture, run = profile(FLUX, _with_no_room(model), steps=6, cfg=3.0)
    assert {step["model_calls"] for step in run["steps"]} == {2} and any(skips(run))
    assert relative_error(picture, together) < 1e-3

    first, second = ({"end_percent": 0.5}, {"start_percent": 0.5})
    switch = node_helpers.conditioning_set_values(FLUX.conditioning(), first) + node_helpers.conditioning_set_values(
        short, second
    )
    _, run = profile(FLUX, model, steps=12, positive=switch)
    assert (
        skips(run)[5] and not skips(run)[6] and None in [d["distance"] for d in run["steps"][6]["cache"]]
    )  # it starts afresh


def _with_no_room(model):
    model = model.clone()
    model.add_callback("on_pre_run", lambda patcher: setattr(patcher, "get_free_memory", lambda device: 0))
    return model


@pytest.mark.parametrize("method", METHODS)
def test_heun_and_a_batch(method):
    pair, model = FLUX.changed(((2, 16, 8, 8),), FLUX.context), dense_model("flux")
    baseline = pair.sample(model, steps=8, sampler_name="heun")
    assert torch.equal(pair.sample(cached(model, method, 0.0), steps=8, sampler_name="heun"), baseline)
    picture, run = profile(pair, cached(model, method), steps=8, sampler_name="heun")
    assert any(skips(run)) and picture.isfinite().all()


def test_restless_sound_stops_a_skip_however_steady_the_picture():
    model, h3 = dense_model("minimax_h3"), TINY["minimax_h3"]
    for sound_changes in (False, True):
        patched = model.clone()

        def network(executor, x, *_, changes=sound_changes, **__):
            return [torch.ones_like(x[0]), torch.randn_like(x[1]) / 100 if changes else torch.ones_like(x[1])]

        patched.add_wrapper("diffusion_model", network)
        assert any(skips(profile(h3, cached(patched, "forecast", 0.05), steps=8)[1])) != sound_changes


@pytest.mark.parametrize("method", METHODS)
def test_a_cache_that_never_hit_names_a_threshold_that_does(method):
    model = dense_model("flux")
    _, run = profile(FLUX, cached(model, method, 1e-4), steps=6)
    suggested = float(findings(run)["cache_never_hit"]["remedy"].split("threshold of ")[1].split(". ")[0])
    _, run = profile(FLUX, cached(model, method, suggested), steps=6)
    assert any(skips(run)) and "cache_never_hit" not in findings(run)
    assert not any(skips(profile(FLUX, cached(model, method, suggested * 0.97), steps=6)[1]))


def test_the_default_skips_half_of_the_demo_at_30_db():
    model, positive, _, latent, _ = demo.DynoDemoModel.execute("sailboat").result
    architecture = TINY["flux2"].changed((latent["samples"].shape,), (1, 1, 256))
    picture, run = profile(architecture, lever(DynoCache, model), steps=30, positive=positive)
    assert sum(skips(run)) >= 15
    assert psnr(space.decode(picture), space.decode(architecture.sample(model, steps=30, positive=positive))) >= 30


@pytest.mark.parametrize("method", METHODS)
def test_a_kernel_capture_is_of_a_computed_step(method):
    def captured(steps, **inputs):
        _, run = profile(TINY["wan"], cached(dense_model("wan"), method, **inputs), kernels=True, steps=steps)
        *skipped, last = (step for step in run["steps"] if step["captured"])
        assert all(step["cached"] for step in skipped) and not last["cached"]
        assert (run["kernels"]["status"], run["kernels"]["step_ms"]) == ("complete", last["ms"])
        return len(skipped), run["steps"].index(last)

    assert any(tries for tries, _ in [captured(steps, max_skips=3) for steps in (7, 8, 9, 10)])
    assert captured(8, end_percent=0.9) == captured(8, threshold=0.0) == (0, 7)
