"""Fast paths on GPUs that we do not have. The reference stands in for Triton, with faults planted in it."""

import contextlib
import time
from types import SimpleNamespace

import comfy.model_management
import comfy_kitchen
import pytest
import torch

from comfyui_dyno.nodes.engine import dispatch
from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.kernels import dequantise, scaled_mm, selfcheck
from comfyui_dyno.nodes.kernels.backends import REFERENCE
from comfyui_dyno.profiling.quality import relative_error
from support.models import FLUX2, assert_stands_for, load, write

TIMES = {"exact (PyTorch)": 9.0, "exact (Triton)": 3.0, "fp8 (Triton)": 2.0, "int8 (Triton)": 2.5, "fp4 (Triton)": 1.0}


def emulated_fp4_product(a, b, a_scale, b_scale, a_blocks, b_blocks, bias, dtype):
    a, b = (comfy_kitchen.dequantize_nvfp4(*side, dtype) for side in ((a, a_scale, a_blocks), (b, b_scale, b_blocks)))
    return torch.nn.functional.linear(a, b, bias)


@pytest.fixture
def gpu(monkeypatch):
    """Pretends to be a GPU of some generation, whose kernels and clock the test can change."""
    kernels, times = SimpleNamespace(**REFERENCE._asdict() | {"name": "Triton"}), dict(TIMES)
    monkeypatch.setattr(comfy_kitchen, "scaled_mm_nvfp4", emulated_fp4_product)
    monkeypatch.setattr(selfcheck, "verdicts", {})
    monkeypatch.setattr(dispatch, "runs_triton", lambda device: True)
    monkeypatch.setattr(dispatch, "triton_backend", lambda: kernels)
    monkeypatch.setattr(selfcheck, "time_calls", lambda call, device, **_: times[call.args[0].name])

    def be(capability):
        monkeypatch.setattr(dispatch, "capability", lambda device: capability)
        return SimpleNamespace(kernels=kernels, times=times)

    return be


def outcome(model):
    engine = engine_of(model)
    return list(engine.describe()["paths"]), {finding.id: finding for finding in engine.bind(model).findings}


@pytest.mark.parametrize(
    ("capability", "product"), [((7, 5), "exact"), ((8, 6), "int8"), ((8, 9), "fp8"), ((9, 0), "fp8"), ((12, 0), "fp8")]
)
@pytest.mark.parametrize("format", ["svdquant", "nvfp4", "int8_rotated"])
def test_every_format_runs_on_every_generation(tmp_path, gpu, capability, product, format):
    gpu(capability)
    path, dense = write(tmp_path, format)
    model = load(path, "auto")
    paths, findings = outcome(model)
    assert paths == [f"{product} (Triton)"]
    assert ("fast_unavailable" in findings) == (product == "exact")
    if format == "nvfp4" and capability == (12, 0):  # 4-bit activations cost a tenth, twice the bound
        said = findings["product_refused"].evidence.removeprefix(
            "fp4 (Triton) was tried on a real layer, and its result was off by "
        )
        assert 8 < float(said.partition("%")[0]) < 12
    assert_stands_for(model, dense, tolerance=0.1)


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
    machine.times |= {"int8 (Triton)": 4.0, "fp8 (Triton)": 5.0}
    paths, findings = outcome(load(path, "fast"))
    assert paths == ["exact (Triton)"] and "took 5.000 ms" in findings["fast_unavailable"].evidence
    assert outcome(load(path, "fast", "fp8"))[0] == ["fp8 (Triton)"]


def raises(*_):
    raise RuntimeError("no kernel image for this device")


@pytest.mark.parametrize(
    ("operation", "fault", "path", "said"),
    [
        ("dequantise_into", raises, "exact (PyTorch)", "no kernel image"),
        ("dequantise_into", lambda out, *_: out.fill_(torch.nan), "exact (PyTorch)", "off by"),
        (
            "dequantise_into",
            lambda out, segment, scale, _: dequantise.dequantise_into(out, segment, scale),
            "exact (PyTorch)",
            "off by",
        ),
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
