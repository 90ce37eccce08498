"""The block mechanism on networks made for the purpose, outside any sampler."""

import random

import pytest
import torch
from comfy.text_encoders.t5 import T5
from torch import nn

from comfyui_dyno.nodes.blocks.discovery import find_blocks
from comfyui_dyno.nodes.blocks.hooks import Depth, around_blocks
from comfyui_dyno.nodes.blocks.streams import known_layout, surveying


class Double(nn.Module):
    def __init__(self, swapped=False):
        super().__init__()
        self.a, self.b, self.swapped = nn.Linear(8, 8), nn.Linear(8, 8), swapped

    def forward(self, img, txt, other):
        img, txt = img + self.a(other), txt + self.b(txt)
        return (txt, img) if self.swapped else (img, txt)


class Network(nn.Module):
    def __init__(self, swapped=False, between=lambda img, i: img, by_name=False):
        super().__init__()
        self.blocks = nn.ModuleList(Double(swapped) for _ in range(4))
        self.between, self.by_name = between, by_name

    def forward(self, img, txt, other):
        for i, block in enumerate(self.blocks):
            out = block(other=other, txt=txt, img=img) if self.by_name else block(img, txt, other)
            img, txt = out[::-1] if block.swapped else out
            del out
            img = self.between(img, i)
        return img


def layout_of(network, *inputs, **named):
    blocks = find_blocks(network)
    with surveying(network, blocks):
        network(*inputs, **named)
    return known_layout(network, blocks)


@pytest.mark.parametrize("seed", range(12))
def test_streams_of_one_shape_are_told_apart_however_they_are_passed(seed):
    draw = random.Random(seed)
    swapped, hinted = draw.random() < 0.5, {i for i in range(4) if draw.random() < 0.6}
    network = Network(swapped, lambda img, i: img + 1 if i in hinted else img, by_name=draw.random() < 0.5)
    layout = layout_of(network, *torch.randn(3, 1, 5, 8))
    streams = layout.streams["blocks"]
    assert [name for name, _ in streams.addresses] == (["txt", "img"] if swapped else ["img", "txt"])
    assert streams.generated == [int(swapped)] and streams.is_regular and layout.trunk == ("blocks",)


@pytest.mark.parametrize("keep", [lambda img: img, lambda img: img[:, :2]])
def test_a_result_that_the_network_keeps_is_noticed(keep):
    kept = []
    layout = layout_of(Network(between=lambda img, i: kept.append(keep(img)) or img), *torch.randn(3, 1, 5, 8))
    assert not layout.streams["blocks"].is_regular


def test_blocks_that_run_twice_are_no_trunk():
    class Twice(Network):
        def forward(self, img, txt, other):
            return super().forward(super().forward(img, txt, other), txt, other)

    assert layout_of(Twice(), *torch.randn(3, 1, 5, 8)).trunk == ()


def test_a_hooked_block_is_still_itself_and_hooks_nest_by_depth():
    network, order = Network(), []
    blocks, modules, names = find_blocks(network), list(network.blocks), list(network.state_dict())

    def noting(what):
        def hook(block, proceed, *args):
            assert type(network.blocks[block.index]) is Double and "forward" not in vars(block.module)
            order.append(what)
            return proceed(*args)

        return hook

    with (
        around_blocks(blocks[:1], Depth.COMPILE, noting("inner")),
        around_blocks(blocks[:1], Depth.LABEL, noting("outer")),
    ):
        assert list(network.blocks) == modules and list(network.state_dict()) == names
        network(*torch.randn(3, 1, 5, 8))
    network(*torch.randn(3, 1, 5, 8))
    assert order == ["outer", "inner"]


def test_a_block_that_someone_else_compiled_in_place_stays_so():
    network, calls = Network(), []
    network.blocks[0].compile(backend=lambda graph, _: lambda *inputs: calls.append(1) or graph(*inputs))
    layout_of(network, *torch.randn(3, 1, 5, 8))
    network(*torch.randn(3, 1, 5, 8))
    assert len(calls) == 2


def test_a_text_encoder_has_blocks_and_streams():
    import comfy.ops

    settings = {"num_layers": 3, "d_model": 32, "d_kv": 16, "num_heads": 2, "d_ff": 64, "vocab_size": 50}
    settings |= {"dense_act_fn": "relu", "is_gated_act": False, "model_type": "umt5"}
    encoder, seen = T5(settings, torch.float32, "cpu", comfy.ops.manual_cast), []
    for parameter in encoder.parameters():
        parameter.normal_(std=0.1)
    tokens = torch.randint(50, (1, 7))
    expected = encoder(tokens, None)[0]
    with around_blocks(find_blocks(encoder), Depth.LABEL, lambda b, go, *a, **k: seen.append(b.name) or go(*a, **k)):
        assert torch.equal(encoder(tokens, None)[0], expected)
    assert seen == [f"encoder.block.{i}" for i in range(3)]
    assert layout_of(encoder, tokens, None) is not None
