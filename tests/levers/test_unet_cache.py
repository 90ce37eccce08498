"""`first_block` on a UNet, and what `draft` takes where `forecast` would skip nothing."""

import comfy.sample
import comfy.samplers
import pytest
import small_unet
import torch
from architectures import TINY

from comfyui_dyno.nodes.host.wrappers import adds_noise
from comfyui_dyno.nodes.levers.cache.node import DynoCache, cached_for_any_sampler
from comfyui_dyno.nodes.levers.speed_up.node import DynoSpeedUp
from comfyui_dyno.profiling.quality import psnr, relative_error
from support import unets
from support.models import dense_model
from support.profiles import findings, lever, profile
from support.unets import SDXL


def skipping(model, **inputs):
    return lever(DynoCache, model, **{"method": "first_block", "threshold": 1e6} | inputs)


def pattern(run):
    return "".join(".x"[step["cached"]] for step in run["steps"])


@pytest.mark.also_gpu
def test_a_skipped_step_is_the_outermost_level_around_the_last_computed_features():
    """Held to the stock network, whose last upsampling is made to repeat itself."""
    odd, model, results = SDXL.changed(((2, 4, 9, 14),), SDXL.context), dense_model("sdxl"), []
    picture, run = profile(odd, skipping(model), steps=6, sampler_name="euler_ancestral")

    def repeat(module, inputs, result):
        results.append(result.clone() if len(results) % 3 == 0 else results[-1])
        return results[-1].clone()

    with model.model.diffusion_model.output_blocks[1][-1].register_forward_hook(repeat):
        assert torch.equal(picture, odd.sample(model, steps=6, sampler_name="euler_ancestral"))
    assert pattern(run) == ".xx.xx"


@pytest.mark.parametrize(
    "name", ["ControlNet", "FreeU", "Deep Shrink", "PAG", "IPAdapter", "regional masks", "inpainting"]
)
def test_what_guides_the_picture_keeps_its_effect_in_skipped_steps(name, monkeypatch):
    """The noise level hardly moves, so a skipped call has to give the computed answer."""
    base, warnings = dense_model("sdxl"), []
    monkeypatch.setattr("logging.warning", warnings.append)  # as when a ControlNet does not fit a feature
    model, settings = (
        (base, unets.guided(unets.controlnet())) if name == "ControlNet" else unets.PATCHES[name](base.clone())
    )
    steady = {"steps": 3, "cfg": 2.0, "sigmas": torch.linspace(5, 4.999, 4)}
    expected = SDXL.sample(model, **steady | settings)
    picture, run = profile(SDXL, skipping(model), **steady | settings)
    assert pattern(run) == ".xx" and not warnings
    assert (picture - expected).norm() < 0.05 * (expected - SDXL.sample(base, **steady)).norm()


def test_a_unet_that_is_called_twice_in_one_model_call_is_not_skipped():
    model = dense_model("sdxl")
    model.add_wrapper("diffusion_model", lambda go, x, *a, **k: go(x, *a, **k) - go(x / 2, *a, **k))
    picture, run = profile(SDXL, skipping(model))
    assert torch.equal(picture, SDXL.sample(model)) and "cache_unusable" in findings(run)


@pytest.mark.parametrize("sampler", ["euler_ancestral", "dpmpp_2m_sde"])
def test_on_the_trained_unet_the_default_and_draft_skip_with_new_noise_and_keep_the_picture(sampler):
    model, texts = small_unet.patcher(), map(small_unet.conditioning, ([1], [-1]))
    settings = {"steps": 25, "cfg": 4.0, "sampler_name": sampler} | dict(
        zip(("positive", "negative"), texts, strict=True)
    )
    expected = small_unet.decode(model, small_unet.NETWORK.sample(model, **settings))
    for cached in (lever(DynoCache, model, method="first_block"), lever(DynoSpeedUp, model, quality="draft")):
        picture, run = profile(small_unet.NETWORK, cached, **settings)
        assert pattern(run).count("x") >= 10 and psnr(small_unet.decode(model, picture), expected) > 24


@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_draft_takes_first_block_only_with_new_noise_and_a_dozen_steps(family):
    model = cached_for_any_sampler(dense_model(family), method="forecast", threshold=0.12)
    for sampler, steps, method in (("euler", 12, "forecast"), ("lcm", 4, "forecast"), ("er_sde", 12, "first_block")):
        run = profile(TINY[family], model, steps=steps, sampler_name=sampler)[1]
        assert run["settings"]["cache"]["method"] == method


def test_the_samplers_that_add_noise_are_those_whose_result_depends_on_their_seed():
    model, sigmas = dense_model("sdxl"), torch.tensor([8.0, 4.0, 2.0, 1.0, 0.5, 0.0])
    model.set_model_unet_function_wrapper(lambda _, given: given["input"].tanh())
    latent, text = torch.zeros(1, 4, 2, 2), SDXL.conditioning()
    samplers = {name: comfy.samplers.sampler_object(name) for name in comfy.samplers.SAMPLER_NAMES}
    samplers["no eta"] = comfy.samplers.ksampler("euler_ancestral", {"eta": 0.0})
    for name, sampler in samplers.items():
        given = model, comfy.sample.prepare_noise(latent, 0), 1.0, sampler, sigmas, text, text, latent
        results = [
            torch.manual_seed(seed) and comfy.sample.sample_custom(*given, seed=seed, disable_pbar=True)
            for seed in (1, 2)
        ]
        assert adds_noise(sampler) == (relative_error(*results) > 1e-3), name
