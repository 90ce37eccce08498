"""product = 4bit, held to the dense weights, to comfy-kitchen's arithmetic and to Nunchaku's own packer."""

from dataclasses import replace

import comfy_kitchen
import pytest
import torch

from comfyui_dyno.nodes.engine import four_bit, matmul
from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.engine.selfcheck import MAX_FOUR_BIT_ERROR
from comfyui_dyno.nodes.formats import nunchaku_layers
from comfyui_dyno.nodes.kernels import quantise, w4a4
from comfyui_dyno.nodes.kernels.packed_weight import join
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.profiling.quality import relative_error
from support import svdquant
from support.cards import install_nunchaku, outcome, pretend
from support.models import dense_model, load, lora, sample, with_lora, write
from support.profiles import lever

CPU = torch.device("cpu")
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="these cards are modelled on the CPU")


@pytest.fixture
def gpu(monkeypatch):
    return pretend(monkeypatch)


def layer(fp4, after_gelu=False, rows=256, cols=128):
    """What deepcompressor stores, what Dyno reads from that, and the dense weight and bias."""
    torch.manual_seed(rows + cols)
    stored, *dense = svdquant.svdquant_layer(
        torch.randn(rows, cols) / cols**0.5, torch.randn(rows) / 4, fp4, after_gelu
    )
    stored = {svdquant.NEW_NAMES.get(name, name): tensor for name, tensor in stored.items() if name != "smooth_orig"}
    return stored, nunchaku_layers.read_svdquant("layer", dict(stored), after_gelu, CPU), dense


def multiply(vendor, x, weight, bias, factors=None):
    return matmul.linear(x, weight, bias, matmul.Matmul("4bit", vendor=vendor), None, factors)


@pytest.mark.parametrize("seed", range(4))
def test_nvfp4_rounding_is_comfy_kitchens(seed):
    torch.manual_seed(seed)
    x = torch.randn(16, 64) * torch.randn(16, 64).exp() * 10.0 ** (2 * seed - 3)
    x[seed] = 0
    scale = quantise.nvfp4_scale(x)
    codes, blocks = comfy_kitchen.quantize_nvfp4(x, scale)
    expected = comfy_kitchen.dequantize_nvfp4(codes, scale, blocks, torch.float32)
    torch.testing.assert_close(w4a4.rounded_to_nvfp4(x, scale), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("fp4", [False, True])
def test_tiles_are_the_bytes_that_nunchakus_packer_wrote(fp4):
    stored, (weight, bias), _ = layer(fp4)
    (segment,) = weight.segments
    tiled = nunchaku_layers.in_tiles(segment, segment.col_scale.reciprocal().half(), weight.down, weight.up, bias)
    assert tiled.keys() == stored.keys()
    for name, tensor in tiled.items():
        assert (tensor.shape, tensor.dtype) == (stored[name].shape, stored[name].dtype), name
        assert torch.equal(tensor.view(torch.uint8), stored[name].view(torch.uint8)), name


@pytest.mark.parametrize("vendor", four_bit.VENDORS)
@pytest.mark.parametrize("fp4", [False, True])
@pytest.mark.parametrize("dim", [0, 1])
def test_joined_layers_with_a_lora_against_float64(gpu, monkeypatch, vendor, fp4, dim):
    install_nunchaku(monkeypatch)
    (_, first, first_dense), (_, second, second_dense) = layer(fp4), layer(fp4, rows=128 << dim, cols=128 << dim)
    weight, dense = join([first[0], second[0]], dim), torch.cat([first_dense[0], second_dense[0]], dim).double()
    x, bias = torch.randn(19, dense.shape[1]), torch.randn(len(dense))
    down, up = torch.randn(16, dense.shape[1]) / 16, torch.randn(len(dense), 16) / 8
    expected = x.double() @ (dense + up.double() @ down.double()).T
    # The largest of 64 normal values is about 2.6, so a step is 0.37, and rounding to it costs 0.37 / sqrt(12) = 11%.
    assert 0.02 < relative_error(multiply(vendor, x, weight, bias, (down, up)) - bias, expected) < 0.11


def test_after_a_gelu_unsigned_codes_are_closer_than_signed():
    _, (weight, bias), dense = layer(False, after_gelu=True)
    x = torch.nn.functional.gelu(2 * torch.randn(32, 128), approximate="tanh")
    expected = torch.nn.functional.linear(x, *dense)
    signed = replace(weight, segments=(replace(weight.segments[0], shifted_sums=None),))
    for vendor in (four_bit.KITCHEN, four_bit.EMULATED):
        errors = [relative_error(multiply(vendor, x, each, bias), expected) for each in (weight, signed)]
        assert errors[0] < 0.7 * errors[1] < 0.07


def test_the_bound_admits_bf16_and_refuses_other_arithmetic():
    _, (weight, _), (dense, _) = layer(False)
    weight, x = replace(weight, down=None, up=None), torch.randn(256, 128).bfloat16()
    reference = multiply(four_bit.EMULATED, x, weight, None)
    assert relative_error(multiply(four_bit.KITCHEN, x, weight, None), reference) < MAX_FOUR_BIT_ERROR
    assert relative_error(matmul.linear(x, weight, None, matmul.Matmul()), reference) > MAX_FOUR_BIT_ERROR


@on_the_cpu
@pytest.mark.parametrize(("format", "path"), [("svdquant", "4bit (comfy-kitchen)"), ("nvfp4", "4bit (emulated)")])
def test_forced_it_runs_on_the_cpu_with_a_lora_and_says_that_it_is_emulated(tmp_path, format, path):
    file, dense = write(tmp_path, format)
    patch = lora(dense, 0.5)
    model = with_lora(load(file, "auto", "4bit"), patch)
    paths, findings = outcome(model)
    assert paths == [path] and findings["forced_product"].title == "The 4bit product is emulated"
    expected = sample(with_lora(dense_model(weights=dense), patch))
    assert (
        0.005
        < relative_error(sample(model), expected)
        < 0.1
        < relative_error(sample(dense_model(weights=dense)), expected)
    )


def test_compiled_blocks_take_it_too(tmp_path, traced):
    model = load(path := write(tmp_path, "nvfp4")[0], "auto", "4bit")
    plain, exact = sample(model), sample(load(path))
    assert relative_error(sample(lever(DynoCompile, model)), plain) < 0.5 * relative_error(exact, plain)


@on_the_cpu
@pytest.mark.parametrize(
    ("format", "capability", "offered"),
    [("svdquant", (8, 6), True), ("svdquant", (9, 0), False), ("svdquant", (12, 0), False)]
    + [("nvfp4", (12, 0), True), ("nvfp4", (8, 9), False), ("gguf", (8, 6), False)],
)
def test_auto_never_takes_it_and_says_what_it_would_gain(tmp_path, gpu, format, capability, offered):
    gpu(capability).times.update({"4bit (comfy-kitchen)": 1.0, "int8 (Triton)": 2.0})
    paths, findings = outcome(load(write(tmp_path, format)[0], "fast"))
    assert paths in (["int8 (Triton)"], ["fp8 (Triton)"])
    assert [finding.title for finding in findings.values()] == [
        "product = 4bit would multiply 2.0 times as fast"
    ] * offered


@on_the_cpu
def test_nunchaku_runs_where_it_supports_the_card_and_is_quicker_and_right(tmp_path, gpu, monkeypatch):
    kernels, (path, _) = install_nunchaku(monkeypatch), write(tmp_path, "svdquant")
    gpu((9, 0)).times["4bit (Nunchaku)"] = 1.0
    assert outcome(load(path, "auto", "4bit"))[0] == ["4bit (comfy-kitchen)"]
    gpu((8, 9))
    assert outcome(load(path, "auto", "4bit")) == (["4bit (Nunchaku)"], {})

    right, _ = kernels.svdq_gemm_w4a4_cuda, pretend(monkeypatch)((8, 9)).times.update({"4bit (Nunchaku)": 1.0})
    kernels.svdq_gemm_w4a4_cuda = lambda lora_up, **others: right(lora_up=0 * lora_up, **others)
    assert outcome(load(path, "auto", "4bit"))[0] == ["4bit (comfy-kitchen)"]


def test_a_file_without_such_layers_says_so(tmp_path):
    model = load(write(tmp_path, "gguf")[0], "auto", "4bit")
    assert "SVDQuant and NVFP4" in outcome(model)[1]["product_missing"].evidence


@pytest.mark.gpu
@pytest.mark.rtx
@pytest.mark.parametrize("family", ["flux2", "flux"])  # FLUX.1 has layers after a GELU
def test_comfy_kitchens_kernel_passes_the_check(tmp_path, family):
    path, dense = write(tmp_path, "svdquant", family)
    model = load(path, "auto", "4bit")
    assert "4bit (comfy-kitchen)" in engine_of(model).describe()["paths"]
    assert "4bit (emulated)" not in engine_of(model).describe()["paths"]
    assert relative_error(sample(model, family), sample(dense_model(family, dense), family)) < 0.1
