"""Traces on disk. A restart is a process whose Dynamo and kinds of block remember nothing."""

import random

import comfy.ldm.lumina.model as lumina
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.host.store import Store
from comfyui_dyno.nodes.kernels import fused, rope, selfcheck
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.compile import compiled_kind, fusion, regional
from comfyui_dyno.nodes.levers.compile.kept.expressions import MISSING, Expressions, Unsupported
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.nodes.making.nodes import DynoQuantize
from comfyui_dyno.profiling.quality import relative_error
from support.models import dense_model
from support.profiles import lever, profile

pytestmark = pytest.mark.also_gpu

Z_IMAGE = TINY["z_image"].changed(TINY["z_image"].latents, (1, 12, 256), n_layers=1, n_refiner_layers=1)


@pytest.fixture
def restart(monkeypatch, tmp_path):
    def start():
        torch._dynamo.reset()
        monkeypatch.setattr(regional, "_kinds", {})
        monkeypatch.setattr(selfcheck, "_store", Store(tmp_path))

    monkeypatch.setattr(compiled_kind.CompiledKind, "_time", lambda *_: None)
    start()
    return start


@pytest.fixture
def fused_away(monkeypatch):
    """Dyno's kernels leave Inductor nothing of Z-Image. Their references stand in for them on the CPU."""
    monkeypatch.setattr(compiled_kind, "generate_code", None)
    if not torch.cuda.is_available():
        monkeypatch.setattr(fusion._Rewriter, "_proven", lambda self, *_: self.passes(_passing))
        for name in ("gate_quantise", "norm_quantise", "gate"):
            monkeypatch.setattr(fused._kernels(), name, getattr(fused, f"{name}_reference"))
        monkeypatch.setattr(fused._kernels(), "add_norm", lambda *inputs: fused.add_norm_reference(*inputs[:5]))
        monkeypatch.setattr(rope._kernels(), "norm_rope", lambda out, *i: out.copy_(rope.norm_rope_reference(*i[:4])))


def _passing():
    return selfcheck.Verdict("")


_passing.args = [torch.device("cpu")]


def z_image():
    return Z_IMAGE.patcher(dict(Z_IMAGE.weights()))


def traced_and_picture(model, architecture=Z_IMAGE, **sampling):
    picture, run = profile(architecture, lever(DynoCompile, lever(DynoAttention, model)), steps=2, **sampling)
    assert not run["compile"]["fallbacks"], run["compile"]
    return run["compile"]["graphs"], picture


@pytest.mark.parametrize("product", ["dense", "fp8", "int8"])
def test_z_image_needs_no_inductor_and_a_restart_traces_nothing(restart, fused_away, product):
    model = z_image()
    if product != "dense":
        model = lever(DynoQuantize, model, format=product, compute="fast", product=product)
    traced, picture = traced_and_picture(model)
    assert traced == 3 and relative_error(picture, Z_IMAGE.sample(model, steps=2)) < (
        1e-4 if product == "dense" else 0.03
    )
    restart()
    traced, again = traced_and_picture(model)
    assert traced == 0 and torch.equal(again, picture)
    assert traced_and_picture(model, Z_IMAGE.changed(Z_IMAGE.latents, (1, 70, 256)))[0] == 0


def _other_function(monkeypatch, model):
    monkeypatch.setattr(lumina, "modulate", lambda x, scale, timestep_zero_index=None: x * (2 + scale.unsqueeze(1)))


def _other_method(monkeypatch, model):
    forward = lumina.FeedForward.forward
    monkeypatch.setattr(lumina.FeedForward, "forward", lambda self, x: forward(self, 2 * x))


def _other_setting(monkeypatch, model):
    model.model.diffusion_model.layers[0].ffn_norm1.eps = 0.5


def _other_size(monkeypatch, model):
    return Z_IMAGE.changed(((2, 16, 8, 20),), Z_IMAGE.context)


@pytest.mark.parametrize("change", [_other_function, _other_method, _other_setting, _other_size])
def test_a_trace_is_not_used_where_it_no_longer_holds(restart, fused_away, monkeypatch, change):
    model = z_image()
    traced_and_picture(model)
    restart()
    del model.model.dyno_graphs  # its CUDA graphs end with the process too
    monkeypatch.setattr(compiled_kind, "generate_code", lambda graph, *_: graph)
    architecture = change(monkeypatch, model) or Z_IMAGE
    traced, picture = traced_and_picture(model, architecture)
    assert traced and relative_error(picture, architecture.sample(model, steps=2)) < 1e-4


def test_a_damaged_trace_costs_only_time(restart, fused_away, tmp_path):
    model = z_image()
    _, picture = traced_and_picture(model)
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"tanh", b"sinh").replace(b"1e-05", b"1e-01"))
    restart()
    traced, again = traced_and_picture(model)
    assert traced == 3 and torch.equal(again, picture)


@pytest.mark.parametrize("family", ["wan", pytest.param("qwen_image", marks=pytest.mark.gpu)])
def test_inductors_code_is_kept_too(restart, family):
    model = dense_model(family)
    traced, picture = traced_and_picture(model, TINY[family])
    restart()
    found = traced_and_picture(model, TINY[family])
    assert (traced, found[0]) == (1, 0) and torch.equal(found[1], picture)
    longer = TINY[family].changed(TINY[family].latents, (1, 21, TINY[family].context[2]))
    traced, picture = traced_and_picture(model, longer)
    assert traced == 0 and relative_error(picture, longer.sample(model, steps=2)) < 1e-3


class Counting(torch.nn.Module):
    def forward(self, x, seen):
        seen["calls"] = seen["calls"] + 1
        return x + 1


def test_a_block_that_changes_more_than_tensors_is_traced_each_time(restart, monkeypatch):
    monkeypatch.setattr(compiled_kind, "generate_code", lambda graph, *_: graph.forward)
    for _ in range(2):
        restart()
        kind, seen = compiled_kind.CompiledKind("block", "", compiled_kind.CompileSettings()), {"calls": 0}
        kind(Counting(), (torch.ones(2), seen), {}, [], False)
        assert seen == {"calls": 1}


def test_expressions_give_what_python_gives():
    draw, call = random.Random(0), {"x": torch.ones(3, 5), "n": [7, {"a": 2}]}

    def number(depth):
        if not depth:
            return draw.choice(["L['x'].size()[1]", "L['x'].stride()[0]", "L['n'][1]['a']", "L['x'].ndim", "3", "-4"])
        form = draw.choice(["({} + {})", "({} * {})", "({} - {})", "({} // ({} ** 2 + 1))", "max({}, {})"])
        return form.format(number(depth - 1), number(draw.randrange(depth)))

    forms = ["{}", "{} <= {}", "{} < {} <= {}", "{} != {} and {} >= 2", "not {} % 3 == 0"]
    texts = [draw.choice(forms).format(*(number(draw.randrange(4)) for _ in range(3))) for _ in range(300)]
    assert Expressions(texts, {"max": max})(call, {}) == [eval(text, {"L": call}) for text in texts]
    assert Expressions(["L['y'].a", "L['x'].nothing[0] + 1", "L['n'][5]"], {})(call, {}) == [MISSING] * 3
    for text in ("open('x')", "L['x'].zero_()", "(lambda: 0)()", "[a for a in L]"):
        with pytest.raises(Unsupported):
            Expressions([text], {})
