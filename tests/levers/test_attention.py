import sys
import types
from dataclasses import astuple, replace

import pytest
import torch
from architectures import TINY
from comfy.ldm.modules.attention import attention_basic

from comfyui_dyno.nodes.blocks.discovery import find_blocks
from comfyui_dyno.nodes.kernels import selfcheck
from comfyui_dyno.nodes.levers.attention import backends as attention_backends
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.profiling.quality import relative_error
from support.models import dense_model
from support.profiles import findings, lever, profile

FLUX = TINY["flux"]
ANYWHERE = dict.fromkeys(("cpu", "cuda"), (torch.float32,))  # as the tests' models are


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(selfcheck, "verdicts", {})


@pytest.fixture
def sage(monkeypatch):
    """A SageAttention that wins every race."""
    module = types.ModuleType("sageattention")
    module.__spec__ = types.SimpleNamespace()
    module.sageattn = lambda q, k, v, **_: torch.nn.functional.scaled_dot_product_attention(q, k, v) * module.gain
    module.gain = 1.03
    monkeypatch.setitem(sys.modules, "sageattention", module)
    real = attention_backends.BACKENDS["sage"]
    monkeypatch.setitem(attention_backends.BACKENDS, "sage", replace(real, dtypes=ANYWHERE))
    monkeypatch.setattr(selfcheck, "time_calls", lambda call, **_: 1.0 if call.func is real.attend else 2.0)
    return module


@pytest.mark.parametrize("family", TINY)
def test_every_family_gives_the_same_picture_and_other_models_are_left_alone(family):
    architecture, model = TINY[family], dense_model(family)
    baseline = architecture.sample(model)
    picture, run = profile(architecture, lever(DynoAttention, model))
    assert relative_error(picture, baseline) < 1e-3
    assert run["settings"]["attention"]["races"] and "default" not in run["settings"]["attention"]["chosen"]
    assert torch.equal(architecture.sample(model), baseline)


@pytest.mark.parametrize(
    ("inputs", "chosen"), [({}, False), ({"allow_lossy": True}, True), ({"backend": "sage"}, True)]
)
def test_a_lossy_back_end_runs_only_when_asked(sage, inputs, chosen):
    _, run = profile(FLUX, lever(DynoAttention, dense_model("flux"), **inputs))
    assert (run["settings"]["attention"]["chosen"] == ["sage"]) == chosen


def test_a_quick_back_end_that_is_wrong_loses(sage):
    sage.gain = 1.5
    _, run = profile(FLUX, lever(DynoAttention, dense_model("flux"), allow_lossy=True))
    (race,) = run["settings"]["attention"]["races"]
    assert race["chosen"] != "sage" and "off by 50" in race["tried"][-1]["problem"]


def test_a_missing_back_end_falls_back_and_says_so(monkeypatch):
    monkeypatch.setitem(sys.modules, "sageattention", None)
    picture, run = profile(FLUX, lever(DynoAttention, dense_model("flux"), backend="sage"))
    assert "sageattention" in findings(run)["attention_fell_back"]["evidence"]
    assert relative_error(picture, FLUX.sample(dense_model("flux"))) < 1e-3


@pytest.mark.parametrize("extra", [{"mask": torch.randn(5, 7)}, {"scale": 0.3}, {"skip_output_reshape": True}])
def test_masks_and_options_are_honoured(extra):
    options = lever(DynoAttention, dense_model("flux")).model_options["transformer_options"]
    q, k, v = torch.randn(2, 5, 64), torch.randn(2, 7, 64), torch.randn(2, 7, 64)
    expected = attention_basic(q, k, v, 2, **extra)
    torch.testing.assert_close(
        attention_basic(q, k, v, 2, transformer_options=options, **extra), expected, atol=1e-5, rtol=1e-4
    )


def test_a_back_end_is_not_tried_outside_its_constraints(monkeypatch):
    narrow = replace(attention_backends.BACKENDS["flash"], attend=None, widest_head=64)
    monkeypatch.setitem(attention_backends.BACKENDS, "flash", replace(narrow, dtypes=ANYWHERE))
    _, run = profile(FLUX, lever(DynoAttention, dense_model("flux"), backend="flash"))
    assert "it takes heads up to 64 wide" in findings(run)["attention_fell_back"]["evidence"]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("family", "grid", "last"), [("flux", (4, 4), "single_blocks.1"), ("wan", (2, 4, 4), "blocks.2")]
)
def test_a_back_end_is_told_the_step_the_block_and_the_grid(monkeypatch, traced, family, grid, last, compiled):
    told = []

    def attend(q, k, v, scale, context):
        told.append(astuple(context))
        return _by_torch(q, k, v, scale, context)

    monkeypatch.setitem(
        attention_backends.BACKENDS, "flash", attention_backends.Backend("flash", attend, ANYWHERE, capturable=False)
    )
    model = lever(DynoAttention, dense_model(family), backend="flash")
    TINY[family].sample(lever(DynoCompile, model) if compiled else model, steps=3)
    blocks = [block.name for block in find_blocks(model.model.diffusion_model)]
    assert blocks[-1] == last and set(told) == {(step, 3, block, grid) for step in range(3) for block in blocks}


def test_launching_counts_in_the_race_unless_the_model_is_compiled(monkeypatch, traced):
    def timed(call, device_only, **_):
        return 1.0 if call.func is attention_backends.BACKENDS["efficient" if device_only else "flash"].attend else 2.0

    for name in ("flash", "efficient"):
        backend = attention_backends.Backend(name, lambda *call: _by_torch(*call), ANYWHERE)
        monkeypatch.setitem(attention_backends.BACKENDS, name, backend)
    monkeypatch.setattr(selfcheck, "time_calls", timed)
    model = lever(DynoAttention, dense_model("flux"))
    for each, quickest in ((model, "flash"), (lever(DynoCompile, model, cuda_graphs=False), "efficient")):
        assert profile(FLUX, each, steps=1)[1]["settings"]["attention"]["chosen"] == [quickest]


def test_a_back_end_that_refuses_a_length_that_it_was_not_raced_at_falls_back(monkeypatch):
    def picky(q, *rest):
        if q.shape[2] % 2:
            raise RuntimeError("No available kernel.")
        return _by_torch(q, *rest)

    monkeypatch.setitem(attention_backends.BACKENDS, "flash", attention_backends.Backend("flash", picky, ANYWHERE))
    model, odd = lever(DynoAttention, dense_model("flux"), backend="flash"), FLUX.changed(FLUX.latents, (1, 13, 256))
    assert profile(FLUX, model, steps=1)[1]["settings"]["attention"]["chosen"] == ["flash"]
    picture, run = profile(odd, model, steps=1)
    assert "No available kernel" in findings(run)["attention_fell_back"]["evidence"]
    assert relative_error(picture, odd.sample(dense_model("flux"), steps=1)) < 1e-3


@pytest.fixture
def hosts_own(monkeypatch):
    """A lossy default, as a flag sets one, that is quicker than every back end."""
    calls = []

    def attention_comfy_kitchen_int8(*args, **kwargs):
        calls.append(1)
        return attention_basic(*args, **kwargs) * 1.03

    monkeypatch.setattr(attention_backends.host, "optimized_attention", attention_comfy_kitchen_int8)
    monkeypatch.setitem(attention_backends.BACKENDS, "flash", attention_backends.Backend("flash", _by_torch, ANYWHERE))
    monkeypatch.setattr(
        selfcheck, "time_calls", lambda call, **_: 1.0 if call.func is attention_backends._hosts else 2.0
    )
    return calls


def _by_torch(q, k, v, scale, _):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)


def test_the_hosts_default_wins_where_it_is_quicker(hosts_own):
    _, run = profile(FLUX, lever(DynoAttention, dense_model("flux")), steps=1)
    assert run["settings"]["attention"]["chosen"] == ["comfyui"] and "forced_attention" not in findings(run)
    assert len(hosts_own) == 1 + 4  # its trial, and each block


def test_forcing_a_slower_back_end_says_what_it_costs(hosts_own):
    _, run = profile(FLUX, lever(DynoAttention, dense_model("flux"), backend="flash"), steps=1)
    assert run["settings"]["attention"]["chosen"] == ["flash"]
    assert "2.000 ms against 1.000" in findings(run)["forced_attention"]["evidence"]


def test_a_delicate_call_does_not_get_a_lossy_default(hosts_own):
    options = lever(DynoAttention, dense_model("flux")).model_options["transformer_options"]
    q, k, v = torch.randn(3, 1, 5, 64)
    found = attention_basic(q, k, v, 2, transformer_options=options, low_precision_attention=False)
    assert relative_error(found, attention_basic(q, k, v, 2)) < 1e-5
