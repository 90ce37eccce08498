"""A quantised copy has all that other packs and newer hosts have put into the model, or is not made."""

import json
from types import MethodType

import comfy.ldm.flux.layers
import pytest
import torch
from architectures import TINY
from torch.nn import Conv2d, Module, Parameter
from zoo import ZOO

from comfyui_dyno.nodes.making import eight_bit, plan, quantising
from comfyui_dyno.nodes.making.nodes import DynoSaveModel
from comfyui_dyno.profiling.quality import relative_error
from support import cards
from support.making import SMALL, quantised, saved, small
from support.models import load

UNET = TINY["sdxl"].changed(
    TINY["sdxl"].latents, TINY["sdxl"].context, transformer_depth=[0, 1], transformer_depth_middle=1,
    transformer_depth_output=[0, 0, 1, 1],
)  # fmt: skip
WEIGHTS = dict(UNET.weights())


@pytest.fixture(params=["quantize", "speed up"])
def copy_of(request, monkeypatch):
    monkeypatch.setattr(plan, "NARROWEST", 128)
    if request.param == "quantize":
        return lambda model: quantised(model, "int8")
    cards.pretend_for_speed_up(monkeypatch)((8, 6))
    return lambda model: eight_bit.in_eight_bits(model, "auto")


def convolutions(model):
    return [module for module in model.modules() if isinstance(module, Conv2d)]


def circular(model, mode="circular"):
    for layer in convolutions(model):
        layer.padding_mode = mode


def circular_along_one_axis(model):
    def convolve(layer, x, weight, bias):
        x = torch.nn.functional.pad(x, layer.sideways, "circular")
        return torch.nn.functional.conv2d(x, weight, bias, layer.stride, (layer.padding[0], 0))

    for layer in convolutions(model):
        layer.sideways, layer._conv_forward = (*[layer.padding[1]] * 2, 0, 0), MethodType(convolve, layer)


def another_latent_scale(model):
    model.latent_format.scale_factor *= 2


@pytest.mark.parametrize("change", [circular, circular_along_one_axis, another_latent_scale])
def test_what_a_pack_changed_in_place_is_in_the_copy(copy_of, change):
    source = UNET.patcher(WEIGHTS)
    plain = UNET.sample(source, steps=1)
    change(source.model)
    expected, copy = UNET.sample(source, steps=1), copy_of(source)
    factory, arguments = copy.cached_patcher_init  # as the stock compile node builds it again
    for model in (copy, factory(*arguments, disable_dynamic=True)):
        assert model.model is not source.model
        assert relative_error(UNET.sample(model, steps=1) - plain, expected - plain) < 0.1


def test_a_change_that_is_made_or_taken_back_later_reaches_the_next_copy(copy_of):
    source = UNET.patcher(WEIGHTS)
    for mode in ("zeros", "circular", "zeros"):
        circular(source.model, mode)
        assert {layer.padding_mode for layer in convolutions(copy_of(source).model)} == {mode}


def test_what_a_run_has_left_in_the_network_is_not_taken_for_a_change():
    anima = ZOO["anima"]  # it keeps the last call's embeddings
    anima.sample(source := anima.patcher(dict(anima.weights())), steps=1)
    assert source.model.diffusion_model.crossattn_emb is not None
    assert not hasattr(quantised(source, "int8").model.diffusion_model, "crossattn_emb")


def test_a_hook_is_in_the_copy_and_save_model_says_that_it_is_not_in_the_file():
    source = small()
    source.get_model_object("diffusion_model.single_blocks.0.linear2").register_forward_hook(lambda *call: 3 * call[2])
    expected, copy = SMALL.sample(source), quantised(source, "int8")
    assert relative_error(SMALL.sample(copy), expected) < 0.03 < relative_error(SMALL.sample(small()), expected)
    assert "cannot hold _forward_hooks" in DynoSaveModel.execute("x", copy).ui["dyno_status"][-1]


def wrapped_forward(patcher, block):
    original = block.forward
    block.forward = lambda *args, **kwargs: original(*args, **kwargs)


def wrapped_by_the_patcher(patcher, block):
    patcher.add_object_patch("diffusion_model.single_blocks.0", torch.nn.Sequential(block))


def another_class(patcher, block):
    block.__class__ = type("TheirBlock", (type(block),), {})


def another_module(patcher, block):
    block.adapter = torch.nn.Linear(2, 2)


def another_weight(patcher, block):
    block.gain = Parameter(torch.ones(1), False)


def another_linear_layer(patcher, block):
    block.linear1.forward = MethodType(lambda layer, x: x @ layer.weight.T, block.linear1)


@pytest.mark.parametrize(
    "change",
    [wrapped_forward, wrapped_by_the_patcher, another_class, another_module, another_weight, another_linear_layer],
)
def test_a_change_that_cannot_be_carried_is_refused_before_any_work(copy_of, monkeypatch, change):
    source = small()
    change(source, source.get_model_object("diffusion_model.single_blocks.0"))
    monkeypatch.setattr(quantising, "encode", None)
    with pytest.raises((ValueError, eight_bit.DoesNotPay), match="another node"):
        copy_of(source)


def test_another_branchs_object_patch_does_not_reach_the_copy():
    source = small()
    expected, branch = SMALL.sample(source), source.clone()
    branch.add_object_patch("diffusion_model.single_blocks.0.pre_norm", torch.nn.Tanh())
    branch.add_object_patch("diffusion_model.process_img", source.model.diffusion_model.process_img)
    changed = SMALL.sample(branch)  # its patch is now in the network that both share
    assert relative_error(SMALL.sample(quantised(source, "int8")), expected) < 0.02 < relative_error(changed, expected)
    assert len(DynoSaveModel.execute("x", source).ui["dyno_status"]) == 1  # it names nothing as left out


class ComfyAttention(Module):
    """As newer hosts have it: the setting is JSON in a tensor of bytes, and is no parameter or buffer."""

    __module__, config = "comfy.ldm.modules.attention", None

    def _load_from_state_dict(self, tensors, prefix, *_):
        text = tensors.pop(f"{prefix}config", None)
        self.config = None if text is None else json.loads(text.numpy().tobytes())

    def _save_to_state_dict(self, tensors, prefix, _):
        if self.config is not None:
            tensors[f"{prefix}config"] = torch.tensor(list(json.dumps(self.config).encode()), dtype=torch.uint8)


SETTING = {"attention": "comfy_kitchen_sol", "tau": 1.5}


@pytest.fixture
def with_attention(monkeypatch):
    def build(block, *args, **kwargs):
        stock(block, *args, **kwargs)
        block.comfy_attention = ComfyAttention()

    stock = comfy.ldm.flux.layers.SingleStreamBlock.__init__
    monkeypatch.setattr(comfy.ldm.flux.layers.SingleStreamBlock, "__init__", build)
    model = small()
    model.get_model_object("diffusion_model.single_blocks.0.comfy_attention").config = SETTING
    return model


def setting_of(model):
    return model.get_model_object("diffusion_model.single_blocks.0.comfy_attention").config


def test_a_checkpoints_attention_setting_is_in_the_copy(with_attention, copy_of):
    assert setting_of(copy_of(with_attention)) == SETTING


@pytest.mark.parametrize("format", [None, "gguf", "int8", "svdquant"])
def test_a_checkpoints_attention_setting_is_in_the_file(with_attention, format):
    model = quantised(with_attention, format, gguf_type="Q8_0") if format else with_attention
    path, said = saved(model), DynoSaveModel.execute("x", model).ui["dyno_status"]
    assert setting_of(load(path)) == SETTING and len(said) == 1
