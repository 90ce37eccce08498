"""Another pack's patch has the effect that it has without our node, whichever comes first."""

import itertools
from dataclasses import replace

import comfy.model_management
import node_helpers
import pytest
import torch
from architectures import TINY
from comfy_extras.nodes_flux import FluxKVCache
from comfy_extras.nodes_torch_compile import TorchCompileModel

from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile import compiled_kind
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.profiling.quality import relative_error
from support import gguf_pack
from support.models import dense_model, lora, weights_of, with_lora
from support.profiles import findings, lever, profile

FLUX = TINY["flux"]
LEVERS = {
    "attention": lambda model: lever(DynoAttention, model),
    "compile": lambda model: lever(DynoCompile, model),
    "whole": lambda model: lever(DynoCompile, model, scope="model"),
    "cache": lambda model: lever(DynoCache, model, method="first_block", threshold=1e-9),
}


def override(model, calls):
    """It reads the options, and keeps tensors from one call to the next."""

    def attend(default, q, k, v, *args, transformer_options, **kwargs):
        assert not calls or torch.equal(*calls[-1])
        out = default(q, k, v * (1 + transformer_options["sigmas"][0]), *args, **kwargs)
        calls.append((k, k.clone()))
        return out * (1 + transformer_options["block_index"])

    model.model_options["transformer_options"]["optimized_attention_override"] = attend


def counting_patch(model, calls):
    model.set_model_patch(lambda attention, _: calls.append(1) or attention * len(calls) ** -0.5, "attn1_output_patch")


def between_blocks(model, calls):
    def patch(arguments, extra):
        calls.append(1)
        return {"img": extra["original_block"](arguments)["img"] * arguments["transformer_options"]["sigmas"][0]}

    model.set_model_patch_replace(patch, "dit", "single_block", 0)


def layers_forward(model, calls):
    layer = model.get_model_object("diffusion_model.single_blocks.1.linear2")

    def forward(x):
        calls.append(1)
        return type(layer).forward(layer, x) * len(calls)

    model.add_object_patch("diffusion_model.single_blocks.1.linear2.forward", forward)


def wrapper(model, calls):
    model.add_wrapper("diffusion_model", lambda go, *a, **k: calls.append(1) or go(*a, **k) * len(calls))


@pytest.mark.parametrize("patch", [override, counting_patch, between_blocks, layers_forward, wrapper])
def test_each_kind_of_patch_under_each_lever_in_each_order(traced, monkeypatch, patch):
    monkeypatch.setattr(compiled_kind, "generate_code", lambda graph, *_: graph)

    def sample(*order):
        model, calls = dense_model("flux"), []
        for name in order:
            model = LEVERS[name](model) if name in LEVERS else model.clone()
            if name == "patch":
                patch(model, calls)
        return FLUX.sample(model), len(calls)

    expected, calls = sample("patch")
    assert relative_error(expected, sample()[0]) > 0.02
    pairs = [order for name in LEVERS for order in itertools.permutations(("patch", name))]
    for order in (*pairs, ("attention", "patch", "cache", "compile"), ("compile", "cache", "patch", "attention")):
        picture, its_calls = sample(*order)
        assert relative_error(picture, expected) < 1e-5 and its_calls == calls, order


def test_an_override_stays_outside_the_graph_and_is_given_our_attention(traced):
    model = lever(DynoAttention, dense_model("flux"))
    override(model, [])
    _, run = profile(FLUX, lever(DynoCompile, model))
    assert (run["compile"]["graphs"], run["compile"]["graph_breaks"]) == (2, [])
    assert run["settings"]["attention"]["races"] and not {"blocks_not_compiled", "attention_unused"} & set(
        findings(run)
    )


def test_an_override_that_does_all_the_work_is_named():
    model = dense_model("flux")
    model.model_options["transformer_options"]["optimized_attention_override"] = lambda _, q, k, v, *a, **kw: (
        torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    )
    assert "Another pack's" in findings(profile(FLUX, lever(DynoAttention, model))[1])["attention_unused"]["evidence"]


@pytest.mark.parametrize("scope", ["blocks", "model"])
def test_the_stock_kv_cache_with_a_reference_latent(traced, scope):
    klein, reference = TINY["flux2"], {"reference_latents": [torch.randn(1, 128, 4, 4)]}
    positive = node_helpers.conditioning_set_values(klein.conditioning(), reference)
    expected = klein.sample(lever(FluxKVCache, dense_model()), positive=positive)
    model = lever(DynoCompile, lever(FluxKVCache, dense_model()), scope=scope)
    picture, run = profile(klein, model, positive=positive)
    assert relative_error(picture, expected) < 1e-6
    assert (
        "4 of 4 blocks, because another node's patch runs inside them (attn1_patch)"
        in (findings(run)["blocks_not_compiled"]["evidence"])
    )


def test_only_the_unet_blocks_that_a_patch_names_run_uncompiled(traced):
    sdxl, model = TINY["sdxl"], dense_model("sdxl")
    model.set_model_attn1_replace(lambda q, k, v, options: v * options["sigmas"][0], "middle", 0, 1)
    picture, run = profile(sdxl, lever(DynoCompile, model))
    assert relative_error(picture, sdxl.sample(model)) < 1e-4
    assert run["compile"]["graphs"] == 3  # the other blocks', and that one's cross-attention and feed-forward
    assert findings(run)["blocks_not_compiled"]["evidence"].startswith("1 of 18 blocks")


def test_a_blocks_own_class_reads_any_option_and_is_called_no_extra_time(traced):
    def patched():
        model, calls = dense_model("wan"), []
        for block in model.model.diffusion_model.blocks:

            class Theirs(type(block)):
                def forward(self, x, *args, transformer_options, **kwargs):
                    calls.append(None)
                    return super().forward(x * transformer_options["sigmas"][0], *args, **kwargs)

            block.__class__ = patched.kind = vars(patched).get("kind") or Theirs
        del patched.kind
        return model, calls

    (plain, expected_calls), (model, calls) = patched(), patched()
    assert relative_error(TINY["wan"].sample(lever(DynoCompile, model)), TINY["wan"].sample(plain)) < 1e-5
    assert len(calls) == len(expected_calls) == 9


def test_after_comfyui_gguf_no_lora_or_strength_compiles_again(traced, monkeypatch):
    monkeypatch.setattr(compiled_kind, "generate_code", lambda graph, *_: graph)
    wan, graphs = TINY["wan"], []
    base, dense = gguf_pack.loaded(wan, weights_of("wan"))
    first, second = lora(dense, 0.3), lora(dense, 0.2, seed=1, rank=8, only=lambda name: "blocks.1." in name)
    for loras in ([], [(first, 1.0)], [(first, 0.4)], [(first, 0.4), (second, -1.0)], []):
        model, reference = base, dense_model("wan", dense)
        for patch in loras:
            model, reference = with_lora(model, *patch), with_lora(reference, *patch)
        picture, run = profile(wan, lever(DynoCompile, model))
        assert relative_error(picture, wan.sample(reference)) < 1e-4
        assert (run["compile"]["graph_breaks"], run["compile"]["fallbacks"]) == ([], [])
        graphs.append(run["compile"]["graphs"])
    assert graphs == [1, 0, 0, 0, 0]


def with_control(model, strength):
    """A ControlNet's residuals, as the host hands them to the network. `strength` is given the sigma."""
    residuals = list(torch.randn(4, 1, 16, 256, generator=torch.Generator().manual_seed(0)).to(model.load_device))

    def call(apply, arguments):
        size = strength(float(arguments["timestep"][0]))
        control = {"input": [size * r for r in residuals[:2]], "output": [size * r for r in residuals[2:]]}
        return apply(arguments["input"], arguments["timestep"], **arguments["c"], control=control if size else None)

    model = model.clone()
    model.set_model_unet_function_wrapper(call)
    return model


def test_a_controlnet_keeps_its_effect_in_skipped_steps_and_loses_it_where_it_ends():
    steady = replace(FLUX, steps=6)
    sigmas = {"sigmas": torch.linspace(0.9, 0.8999, 7)}
    base = dense_model("flux")
    effect = steady.sample(with_control(base, lambda _: 3.0), **sigmas) - steady.sample(base, **sigmas)
    for strength, skipped in ((lambda _: 3.0, ".xxxxx"), (lambda sigma: 3.0 * (sigma > 0.89996), ".xx.xx")):
        model = with_control(base, strength)
        picture, run = profile(steady, lever(DynoCache, model, method="first_block", threshold=10.0), **sigmas)
        assert "".join(".x"[step["cached"]] for step in run["steps"]) == skipped
        assert (picture - steady.sample(model, **sigmas)).norm() < 0.05 * effect.norm()


def test_first_block_still_skips_under_the_stock_compile_node(traced):
    model = lever(DynoCache, dense_model("flux"), method="first_block", threshold=10.0)
    picture, run = profile(FLUX, lever(TorchCompileModel, model, backend="inductor"))
    assert torch.equal(picture, FLUX.sample(model)) and "stock_compile_unused" in findings(run)


def test_a_network_that_is_called_twice_in_one_model_call_is_not_skipped():
    model = dense_model("flux")
    model.add_wrapper("diffusion_model", lambda go, x, *a, **k: go(x, *a, **k) - go(x / 2, *a, **k))
    picture, run = profile(FLUX, lever(DynoCache, model, method="first_block", threshold=10.0))
    assert torch.equal(picture, FLUX.sample(model)) and "cache_unusable" in findings(run)


@pytest.mark.parametrize(
    "fault",
    [
        torch.OutOfMemoryError("full"),
        OSError(28, "No space left"),
        comfy.model_management.InterruptProcessingException(),
    ],
)
def test_a_passing_failure_does_not_refuse_the_next_compile(traced, monkeypatch, fault):
    def fail(*_):
        raise fault

    wan, model = TINY["wan"], lever(DynoCompile, dense_model("wan"))
    with monkeypatch.context() as failing:
        failing.setattr(compiled_kind, "generate_code", fail)
        if isinstance(fault, OSError):
            assert "Free some disk" in findings(profile(wan, model)[1])["eager_fallback"]["remedy"]
        else:
            with pytest.raises(type(fault)):
                wan.sample(model)
    section = profile(wan, model)[1]["compile"]
    assert (section["graphs"], section["fallbacks"]) == (1, [])
