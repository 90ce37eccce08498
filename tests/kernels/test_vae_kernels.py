"""Without a GPU the kernels run in Triton's interpreter. test_other_gpus.py compiles them."""

import random

import pytest
import torch

from comfyui_dyno.nodes.kernels import vae as reference
from comfyui_dyno.profiling.quality import relative_error

kernels = pytest.importorskip("comfyui_dyno.nodes.kernels.vae_triton")
convolution = pytest.importorskip("comfyui_dyno.nodes.kernels.causal_conv_triton")

pytestmark = [pytest.mark.also_gpu, pytest.mark.rtx]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LAYOUTS = {
    "channels first": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "with gaps": lambda x: x.movedim(1, -1).repeat_interleave(2, 1).movedim(-1, 1)[:, :, ::2],
}


def inputs(shape, dtype, layout, mean=0.0):
    generator = torch.Generator().manual_seed(0)
    x, offsets, weight, bias = (torch.randn(size, generator=generator) for size in (shape, *[shape[1]] * 3))
    x = (x.movedim(1, -1) + offsets + mean).movedim(-1, 1).contiguous()
    return LAYOUTS[layout](x.to(DEVICE, dtype)), weight.to(DEVICE, dtype), bias.to(DEVICE, dtype)


def assert_as_in_float64(name, x, *rest):
    wide = [value.double() if isinstance(value, torch.Tensor) else value for value in (x, *rest)]
    found = getattr(kernels, name)(x, *rest)
    assert relative_error(found, getattr(reference, name)(*wide)) < (1e-3 if x.dtype == torch.float16 else 1e-4)
    assert found.dtype == x.dtype and (found.stride(1) == 1) == (x.stride(1) == 1)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "dtype", "mean", "silu"),
    [((2, 96, 13, 21), torch.float16, 0, True), ((1, 12, 3, 5, 7), torch.float32, 300, False)],
)
def test_group_norm(monkeypatch, layout, shape, dtype, mean, silu):
    monkeypatch.setattr(kernels, "MOST_CHUNKS", 2)  # so that a chunk has several tiles, as at true size
    monkeypatch.setattr(kernels, "LEAST_TILES", 3)  # more than the second shape has
    x, weight, bias = inputs(shape, dtype, layout, mean)
    assert_as_in_float64("group_norm", x, 4, weight, bias, 0.25, silu)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("shape", "silu"), [((2, 96, 2, 7, 9), True), ((1, 1024, 3, 7), False)])
def test_channel_norm(layout, shape, silu):
    x, weight, _ = inputs(shape, torch.float16, layout)
    assert_as_in_float64("channel_norm", x, weight.view(-1, 1, 1) if silu else None, 0.25, silu)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 96, 13, 21), (1, 3, 5, 7)])
def test_adding_a_bias(layout, shape):
    x, _, bias = inputs(shape, torch.float16, layout)
    expected = x + bias.view(-1, 1, 1)
    assert torch.equal(kernels.add_bias(x, bias), expected)


@pytest.mark.parametrize(("batch", "frames", "earlier"), [(1, 2, 2), (2, 2, 1), (1, 3, 0), (2, 1, 2)])
@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)])
def test_a_causal_convolution_of_frames_of_any_size(dtype, batch, frames, earlier):
    chance = random.Random(f"{batch, frames, earlier}")
    shape = batch, 96, earlier + frames, *chance.sample([chance.randint(1, 3), chance.randint(130, 150)], 2)
    video, _, bias = inputs(shape, dtype, "channels last" if earlier else "channels first")
    weight = torch.randn(96, 96, 3, 3, 3, generator=torch.Generator().manual_seed(1)).to(video) / 50
    padded = torch.nn.functional.pad(video.double(), (1, 1, 1, 1, 2 - earlier, 0))
    found = convolution.causal_conv(video[:, :, earlier:], video[:, :, :earlier] if earlier else None, weight, bias)
    expected = torch.nn.functional.conv3d(padded, weight.double(), bias.double())
    assert relative_error(found, expected) < torch.finfo(dtype).eps / 2  # one rounding
    assert found.dtype == video.dtype and found.stride(1) == 1


def test_folded_upsampling_is_doubling_and_then_convolving():
    x, weight, bias = torch.randn(2, 5, 3, 4), torch.randn(7, 5, 3, 3), torch.randn(7)
    doubled = x.double().repeat_interleave(2, 2).repeat_interleave(2, 3)
    expected = torch.nn.functional.conv2d(doubled, weight.double(), bias.double(), padding=1)
    assert relative_error(reference.upsampled_conv(x, weight, bias), expected) < 1e-6
