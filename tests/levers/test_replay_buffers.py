"""A network cannot tell that its blocks are replayed or skipped, however it treats their arguments and results.
Each picture is held to that of the same network without Dyno."""

import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.host import other_packs
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile import compiled_kind
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.profiling.quality import relative_error
from support.graphs import model_cuda_graphs
from support.models import dense_model
from support.profiles import findings, lever, profile

pytestmark = pytest.mark.also_gpu

WAN, WIDTH = TINY["wan"], 16


class Block(torch.nn.Module):
    def __init__(self, works):
        super().__init__()
        self.works, self.up, self.down = works, torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x, memo):
        change = self.down(self.up(x + memo).tanh())
        if self.works == "on its memo":
            memo += change.mean(dim=1, keepdim=True)
        return x.add_(change) if self.works == "in place" else x + change


def passing_results_on(blocks, x, memo):
    for block in blocks:
        x = block(x, memo)
    return x + memo


def ignoring_results(blocks, x, memo):
    for block in blocks:
        block(x, memo)
    return x


def ignoring_results_of_a_view(blocks, x, memo):
    wide = torch.cat([x, x], dim=2)
    ignoring_results(blocks, wide[..., :WIDTH], memo)
    return wide[..., :WIDTH]


def reading_the_first_argument(blocks, x, memo):
    passing_results_on(blocks, x, memo)
    return x


def changing_the_memo_between_blocks(blocks, x, memo):
    for block in blocks:
        x = block(x, memo.mul_(0.5))
    return x


def keeping_each_result(blocks, x, memo):
    return sum([x := block(x, memo) for block in blocks])


def running_them_twice(blocks, x, memo):
    results = []
    for start in (-x, x):
        for block in blocks:
            start = block(start, memo)
        results.append(start)
    return results[0] - 2 * results[1]


class Network(torch.nn.Module):
    dtype = torch.float32

    def __init__(self, works, loop):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.loop = torch.nn.ModuleList(Block(works) for _ in range(4)), loop

    def forward(self, latent, timestep, **_):
        x = latent.flatten(2).mT.contiguous()
        return self.loop(self.blocks, x, x.mean(dim=1, keepdim=True) + 1).mT.reshape(latent.shape)


@pytest.fixture
def model_of(traced, monkeypatch):
    def build(works, loop):
        model = dense_model("wan")
        model.model.diffusion_model, model.model.concat_cond = Network(works, loop), lambda **_: None
        return model

    model_cuda_graphs(monkeypatch)
    monkeypatch.setattr(compiled_kind, "generate_code", lambda graph, *_: graph)
    monkeypatch.setattr(other_packs, "_KNOWN", (*other_packs._KNOWN, __name__))  # as if these were the host's
    return build


@pytest.mark.parametrize("surveyed_uncompiled", [False, True])
@pytest.mark.parametrize(
    ("works", "loop", "is_replayed"),
    [
        ("on a copy", passing_results_on, True),
        ("on a copy", changing_the_memo_between_blocks, True),
        ("on a copy", running_them_twice, False),
        ("on a copy", keeping_each_result, False),
        ("on its memo", passing_results_on, True),
        ("in place", passing_results_on, True),
        ("in place", ignoring_results, True),
        ("in place", ignoring_results_of_a_view, None),  # only a survey of uncompiled blocks sees its stream
        ("in place", reading_the_first_argument, True),
    ],
)
def test_replayed_blocks_do_what_called_ones_do(model_of, works, loop, is_replayed, surveyed_uncompiled):
    expected, model = WAN.sample(model_of(works, loop), steps=4), model_of(works, loop)
    if surveyed_uncompiled:
        WAN.sample(lever(DynoCache, model, method="first_block"), steps=1)
    for _ in range(2):
        picture, run = profile(WAN, lever(DynoCompile, model), steps=4)
        assert relative_error(picture, expected) < 1e-5 and "cuda_graphs_refused" not in findings(run)
    larger = WAN.changed(((1, 16, 2, 8, 12),), WAN.context)  # recorded on the strength of what the first size showed
    found = larger.sample(lever(DynoCompile, model), steps=2)
    assert relative_error(found, larger.sample(model_of(works, loop), steps=2)) < 1e-5
    assert bool(run["compile"]["replayed_blocks"]) == (surveyed_uncompiled if is_replayed is None else is_replayed)


@pytest.mark.parametrize("loop", [passing_results_on, ignoring_results, reading_the_first_argument])
def test_skipped_blocks_that_work_in_place_keep_their_effect(model_of, loop):
    sigmas = {"sigmas": torch.linspace(0.9, 0.8999, 5), "steps": 4}
    model, without = model_of("in place", loop), model_of("in place", lambda blocks, x, memo: blocks[0](x, memo))
    expected = WAN.sample(model, **sigmas)
    picture, run = profile(WAN, lever(DynoCache, model, method="first_block", threshold=10.0), **sigmas)
    assert any(step["cached"] for step in run["steps"])
    assert (picture - expected).norm() < 0.05 * (WAN.sample(without, **sigmas) - expected).norm()


@pytest.mark.parametrize("fault", [AssertionError("vr must not be None"), KeyError("s31"), NotImplementedError()])
@pytest.mark.parametrize("when", ["compiling", "half-way through the block"])
def test_no_failure_to_compile_fails_a_prompt(model_of, monkeypatch, fault, when):
    def function(module, x, memo):
        if when != "compiling":
            x += 1
        raise fault

    monkeypatch.setattr(compiled_kind.CompiledKind, "_function", staticmethod(function))
    monkeypatch.setattr(compiled_kind.CompiledKind, "_time", lambda *_: None)
    model = model_of("in place", ignoring_results)
    picture, run = profile(WAN, lever(DynoCompile, model))
    assert torch.equal(picture, WAN.sample(model)) and type(fault).__name__ in run["compile"]["fallbacks"][0]


def test_a_block_that_fails_uncompiled_too_raises_its_own_error_and_is_not_given_up(model_of):
    model = model_of("on a copy", lambda blocks, x, memo: passing_results_on(blocks, x, memo[..., :3]))
    with pytest.raises(RuntimeError, match="must match the size"):
        WAN.sample(lever(DynoCompile, model))
    assert not profile(WAN, lever(DynoCompile, model_of("on a copy", passing_results_on)))[1]["compile"]["fallbacks"]
