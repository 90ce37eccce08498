"""Without a GPU the kernel runs in Triton's interpreter."""

import itertools
import random

import comfy_kitchen
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.engine import binding
from comfyui_dyno.nodes.kernels import rope, selfcheck
from comfyui_dyno.profiling.quality import relative_error
from support.models import assert_stands_for, load, write
from support.profiles import findings, profile

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


@pytest.mark.parametrize("seed", range(8))
def test_rotary_embedding_against_float64(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    batch, tokens, heads, width = (
        draw.randint(1, 2),
        draw.randint(2, 9),
        draw.choice([2, 16, 30]),
        draw.choice([64, 128]),
    )
    x = torch.randn(batch, tokens, 3, heads, width, device=DEVICE).to(HALF)[:, :, 1]
    angles = torch.randn(draw.choice([1, batch]), tokens, 1, width // 2, 2, 2, device=DEVICE)
    weight = torch.randn(width, device=DEVICE).to(HALF) if seed % 2 else None
    if seed & 2:  # heads first, as FLUX has them
        x, angles = x.transpose(1, 2), angles.transpose(1, 2)
    normed = x.double() if weight is None else x.double() * (x.double().square().mean(-1, True) + 0.1).rsqrt() * weight
    expected = (angles.double() @ normed.unflatten(-1, (-1, 2, 1))).flatten(3)
    assert relative_error(rope.norm_rope(x, angles, weight, 0.1), expected) < 0.004


@pytest.fixture
def launches(monkeypatch):
    """Counts the kernel's launches, on a machine where it wins its race."""
    seen, kernel, times = [], rope._kernels().norm_rope, itertools.cycle([1.0, 2.0])
    monkeypatch.setattr(rope._kernels(), "norm_rope", lambda *args: seen.append(None) or kernel(*args))
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(rope, "TOKENS", 4)
    monkeypatch.setattr(selfcheck, "time_calls", lambda *_, **__: next(times))
    return seen


@pytest.fixture
def z_image(tmp_path, monkeypatch, detect_as):
    detect_as(TINY["z_image"])
    path, dense = write(tmp_path, "gguf", "z_image")
    model = load(path)
    monkeypatch.setattr(binding, "REFERENCE", None)  # so that the engine takes any path for Triton's
    return model, dense


@pytest.mark.newest
def test_only_dynos_own_models_take_it(z_image, launches):
    model, dense = z_image
    TINY["z_image"].sample(model, steps=1)
    once = len(launches)
    assert_stands_for(model, dense, "z_image")  # this samples both
    assert once > 1 and len(launches) == 2 * once - 1  # the first was the self-check


def test_a_wrong_kernel_is_not_used_and_the_report_says_so(z_image, launches, monkeypatch):
    monkeypatch.setattr(rope._kernels(), "norm_rope", lambda out, x, *_: out.copy_(x))
    assert_stands_for(*z_image, "z_image")
    _, run = profile(TINY["z_image"], z_image[0], steps=1)
    assert "rotary embedding was tried, and its result was off by" in findings(run)["shortcut_refused"]["evidence"]


@pytest.mark.parametrize(("width", "scales"), [(64, 1), (64, 2), (96, 2)])
@pytest.mark.newest
def test_as_a_back_end_it_gives_what_comfy_kitchens_own_gives(launches, width, scales):
    q, k = torch.randn(1, 5, 2, 3, width, device=DEVICE).unbind(2)
    inputs = q, k, torch.randn(1, 5, 1, width // 2, 2, 2, device=DEVICE), *torch.randn(scales, width, device=DEVICE)
    with rope.offered({}):
        found = comfy_kitchen.rms_rope(*inputs)
    assert max(map(relative_error, found, comfy_kitchen.rms_rope(*inputs))) < 1e-5
    assert len(launches) == (3 if width == 64 else 0)
