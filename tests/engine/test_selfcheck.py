"""Fast paths on GPUs that we do not have. The reference stands in for Triton, with faults planted in it."""

import contextlib
import time

import comfy.model_management
import comfy_kitchen
import pytest
import torch
from architectures import is_block_matrix

from comfyui_dyno.nodes.engine import dispatch
from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.kernels import dequantise, scaled_mm, selfcheck
from comfyui_dyno.profiling.quality import relative_error
from support import encoders
from support.cards import RIVALS, outcome, pretend
from support.models import FLUX2, assert_stands_for, load, lora, weights_of, with_lora, write


@pytest.fixture
def gpu(monkeypatch):
    return pretend(monkeypatch)


@pytest.mark.parametrize(
    ("capability", "product"), [((7, 5), "fp16"), ((8, 6), "int8"), ((8, 9), "fp8"), ((9, 0), "fp8"), ((12, 0), "fp8")]
)
@pytest.mark.parametrize("format", ["svdquant", "nvfp4", "int8_rotated"])
def test_every_format_runs_on_every_generation(tmp_path, gpu, capability, product, format):
    gpu(capability)
    path, dense = write(tmp_path, format)
    model = load(path, "auto")
    paths, findings = outcome(model)
    assert paths == [f"{product.replace('fp8', 'int8') if format == 'int8_rotated' else product} (Triton)"]
    assert not findings
    assert_stands_for(model, dense, tolerance=0.1)


@pytest.mark.parametrize("capability", [(8, 9), (9, 0), (12, 0)])
@pytest.mark.parametrize(
    ("kind", "finer", "product"),
    [("Q8_0", "Q8_0", "int8"), ("Q5_K", "Q6_K", "int8"), ("Q4_K", "Q6_K", "fp8"), ("Q3_K", "Q8_0", "fp8")],
)
def test_fp8_runs_only_where_the_weights_own_error_hides_it(tmp_path, gpu, capability, kind, finer, product):
    """Every other layer is of the finer type. The errors are against the dense weights, in float64."""
    gpu(capability)
    weights, path = weights_of("flux2"), tmp_path / "mixed.gguf"
    names = [name for name, weight in weights.items() if is_block_matrix(name, weight.shape)]
    encoders.write_gguf(path, weights, lambda n, _: (kind, finer)[names.index(n) % 2] if n in names else "F32")

    def error(model):
        layers, squares = engine_of(model).layers, []
        for name in names:
            x = torch.randn(32, weights[name].shape[1], generator=torch.manual_seed(0))
            found = layers[f"diffusion_model.{name.removesuffix('.weight')}"](x.to(model.load_device)).cpu()
            squares.append(relative_error(found, x.double() @ weights[name].double().T) ** 2)
        return sum(squares) ** 0.5

    exact, fast, forced = load(path), load(path, "fast"), load(path, "fast", "fp8")
    assert outcome(fast)[0] == [f"{product} (Triton)"] and outcome(forced)[0] == ["fp8 (Triton)"]
    assert (error(forced) < 1.3 * error(exact)) == (product == "fp8")


def test_auto_is_exact_for_gguf(tmp_path, gpu):
    gpu((9, 0))
    path, _ = write(tmp_path, "gguf")
    assert outcome(load(path, "auto")) == (["exact (Triton)"], {})
    assert outcome(load(path, "fast")) == (["fp8 (Triton)"], {})


def test_the_quicker_of_two_products_wins_and_a_slow_one_loses(tmp_path, gpu):
    path, _ = write(tmp_path, "fp8")
    machine = gpu((8, 9))
    machine.times["int8 (Triton)"] = 1.0
    assert outcome(load(path, "fast"))[0] == ["int8 (Triton)"]

    selfcheck.verdicts.clear()
    machine.times |= {"int8 (Triton)": 4.0, "fp8 (Triton)": 5.0} | dict.fromkeys(RIVALS, 6.0)
    paths, findings = outcome(load(path, "fast"))
    assert paths == ["exact (Triton)"] and "took 5.000 ms" in findings["fast_unavailable"].evidence
    assert outcome(load(path, "fast", "fp8"))[0] == ["fp8 (Triton)"]


@pytest.mark.parametrize("format", ["gguf", "svdquant", "int8_rotated"])
@pytest.mark.parametrize(
    ("capability", "rival"), [((8, 6), "int8 (comfy-kitchen)"), ((8, 9), "fp8 (torch._scaled_mm)")]
)
def test_a_quicker_rival_runs_in_place_of_our_kernel_and_gives_its_result(tmp_path, gpu, capability, rival, format):
    machine, (path, dense) = gpu(capability), write(tmp_path, format)
    x, patch = torch.randn(12, 256), lora(dense, 0.3)

    def result():
        model = with_lora(load(path, "fast", rival.split()[0] if format == "int8_rotated" else "auto"), patch)
        return outcome(model), engine_of(model).layers["diffusion_model.single_blocks.0.linear1"](x)

    _, ours = result()
    selfcheck.verdicts.clear()
    machine.times[rival] = 0.5
    chosen, theirs = result()
    assert chosen == ([rival], {}) and relative_error(theirs, ours) < 2e-3


def test_a_rival_that_is_wrong_loses_without_a_word_and_hopper_races_none(tmp_path, gpu, monkeypatch):
    path, _ = write(tmp_path, "fp8")
    gpu((9, 0)).times["fp8 (torch._scaled_mm)"] = gpu((9, 0)).times["int8 (comfy-kitchen)"] = 0.5
    assert outcome(load(path, "fast")) == (["fp8 (Triton)"], {})
    gpu((8, 6))
    monkeypatch.setattr(comfy_kitchen, "int8_linear", lambda x, weight, *_: x.new_zeros(len(x), len(weight)))
    assert outcome(load(path, "fast")) == (["int8 (Triton)"], {})


def test_without_triton_a_rival_can_still_win(tmp_path, gpu, monkeypatch):
    gpu((8, 6))
    monkeypatch.setattr(dispatch, "triton_backend", lambda: __import__("no_such_triton"))
    assert outcome(load(write(tmp_path, "int8_rotated")[0], "auto"))[0] == ["int8 (comfy-kitchen)"]


def test_rtx_20_multiplies_in_fp16_what_fp16_could_not_hold(tmp_path, gpu):
    gpu((7, 5))
    path, dense = write(tmp_path, "gguf")
    assert outcome(load(path, "exact"))[0] == ["exact (Triton)"]
    assert outcome(model := load(path, "auto"))[0] == ["fp16 (Triton)"]
    x = torch.randn(12, 256) * torch.logspace(-9, 9, 12)[:, None]
    found = engine_of(model).layers["diffusion_model.single_blocks.0.linear1"](x)
    for row, expected in zip(found, x.double() @ dense["single_blocks.0.linear1.weight"].double().T, strict=True):
        assert relative_error(row, expected) < 1e-3


def test_forcing_what_a_card_lacks_says_so(tmp_path, gpu):
    gpu((8, 6)).kernels.scaled_mm = raises
    path, dense = write(tmp_path, "fp8")
    paths, findings = outcome(model := load(path, "fast", "fp8"))
    assert paths == ["exact (Triton)"] and "RTX 40 or later" in findings["product_missing"].evidence
    assert_stands_for(model, dense)


def raises(*_):
    raise RuntimeError("no kernel image for this device")


@pytest.mark.parametrize(
    ("operation", "fault", "path", "said"),
    [
        ("dequantise_into", raises, "exact (PyTorch)", "no kernel image"),
        ("dequantise_into", lambda out, *_: out.fill_(torch.nan), "exact (PyTorch)", "off by"),
        ("scaled_mm", raises, "exact (Triton)", "no kernel image"),
        ("scaled_mm", lambda *a: scaled_mm.scaled_mm(*a) * 1.05, "exact (Triton)", "off by"),
    ],
)
def test_a_path_that_raises_or_disagrees_is_not_used(tmp_path, gpu, operation, fault, path, said):
    setattr(gpu((9, 0)).kernels, operation, fault)
    file, dense = write(tmp_path, "nvfp4")
    model = load(file, "fast")
    paths, findings = outcome(model)
    assert paths == [path] and any(said in finding.evidence for finding in findings.values())
    assert_stands_for(model, dense)


def test_a_path_that_loses_a_lora_is_not_used_once_there_is_one(tmp_path, gpu):
    gpu((9, 0)).kernels.dequantise_into = lambda out, segment, scale, _: dequantise.dequantise_into(out, segment, scale)
    file, dense = write(tmp_path, "nvfp4")
    model = load(file, "fast")
    assert outcome(model)[0] == ["fp8 (Triton)"]
    paths, findings = outcome(with_lora(model, lora(dense, 0.3)))
    assert paths == ["exact (PyTorch)"] and any("off by" in finding.evidence for finding in findings.values())


@pytest.mark.parametrize(
    "fault", [torch.OutOfMemoryError("full"), comfy.model_management.InterruptProcessingException()]
)
def test_a_passing_failure_refuses_nothing_for_good(tmp_path, gpu, fault):
    kernels, (path, _) = gpu((9, 0)).kernels, write(tmp_path, "nvfp4")
    working = kernels.scaled_mm

    def fail(*_):
        raise fault

    kernels.scaled_mm = fail
    with contextlib.suppress(comfy.model_management.InterruptProcessingException):
        assert outcome(load(path, "fast"))[0] == ["exact (Triton)"]
    kernels.scaled_mm = working
    assert outcome(load(path, "fast"))[0] == ["fp8 (Triton)"]


def test_without_triton_the_reference_runs_and_says_so(tmp_path, gpu, monkeypatch):
    gpu((9, 0))
    monkeypatch.setattr(dispatch, "triton_backend", lambda: __import__("no_such_triton"))
    path, dense = write(tmp_path, "gguf")
    model = load(path)
    assert "Install the Triton" in outcome(model)[1]["reference_path"].remedy
    assert_stands_for(model, dense)


@pytest.mark.gpu
@pytest.mark.alone
def test_a_slow_launch_does_not_count_against_a_path():
    def launch():
        time.sleep(0.0002)
        torch.cuda._sleep(1000)

    device = torch.device("cuda")
    assert selfcheck.time_calls(launch, device, device_only=True) < 0.5 * selfcheck.time_calls(launch, device)


@pytest.mark.gpu
@pytest.mark.parametrize("product", ["fp8", "int8"])
@pytest.mark.parametrize("format", ["gguf", "nvfp4", "svdquant", "int8_rotated", "fp8"])
def test_real_kernels_pass_the_check(tmp_path, format, product):
    path, _ = write(tmp_path, format)
    model = load(path, "fast", product)
    assert outcome(model)[0] == [f"{product} (Triton)"]
    assert 0 < relative_error(FLUX2.sample(model, steps=1), FLUX2.sample(load(path), steps=1)) < 0.1
