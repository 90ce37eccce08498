"""The doctor on cards that we do not have. Triton's kernels run in its interpreter."""

import getpass
import re
import subprocess

import pytest
import torch

from comfyui_dyno.nodes.engine import dispatch, selfcheck
from comfyui_dyno.nodes.host import cards, remedies
from comfyui_dyno.nodes.kernels import dequantise, fused, launcher, rope
from comfyui_dyno.nodes.kernels import selfcheck as verdicts
from comfyui_dyno.nodes.levers import obstacles
from comfyui_dyno.nodes.levers.compile import compiled_kind
from comfyui_dyno.nodes.measuring.doctor import samples, summary
from comfyui_dyno.nodes.measuring.doctor.checks import NEEDS_CUDA_13, Checks
from comfyui_dyno.nodes.measuring.doctor.node import DynoDoctor
from comfyui_dyno.nodes.measuring.doctor.table import Row, anonymous
from support.cards import pretend

on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="these cards are modelled on the CPU")


def examined():
    (text,) = DynoDoctor.execute().result
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.split("\n\n")[1].splitlines()[2:]]
    return text, {path: verdict for path, verdict, *_ in rows}


@pytest.fixture
def quickly(monkeypatch, traced):
    """Each path takes half the time of what it is timed beside."""
    for module in (rope, fused):
        monkeypatch.setattr(module, "TOKENS", 16)
    monkeypatch.setattr(selfcheck, "COMPARED_ROWS", 16)
    monkeypatch.setattr(verdicts, "verdicts", {})
    for module in (obstacles, summary):
        monkeypatch.setattr(module, "runs_triton", lambda device: True)
    judge = verdicts._judge

    def untimed(path, trial, *rest):
        verdict = judge(path, trial._replace(candidate=None, baseline=None), *rest)
        ms = 0.5 if path.startswith(("8bit", "sparse")) else 1.0  # these are held to exact attention's own verdict
        return verdict if verdict.problem else verdicts.Verdict(path, None, verdict.error, ms, 2 * ms)

    monkeypatch.setattr(verdicts, "_judge", untimed)


def test_each_sample_keeps_activations_at_their_size():
    for name, weight in samples.layers(256, torch.float16).items():
        assert 0.5 < float((torch.randn(64, 256) @ dequantise.dense(weight).T).std()) < 2, name


@on_the_cpu
def test_on_an_rtx_40_every_kernel_is_checked(monkeypatch, quickly):
    pytest.importorskip("triton")
    real = dispatch.triton_backend
    pretend(monkeypatch)((8, 9))
    monkeypatch.setattr(dispatch, "triton_backend", real)
    text, found = examined()
    products = "fp8 (Triton)", "fp8 (torch._scaled_mm)", "int8 (Triton)", "int8 (comfy-kitchen)"
    expected = {f"{name}, {product}" for name in ("GGUF", "int8") for product in products}
    expected |= {f"{name}, unpacking" for name in ("GGUF", "int8", "SVDQuant", "NVFP4")}
    expected |= {f"fused {name}" for name in ("rotary embedding", "gated norms", "quantising", "SwiGLU")}
    expected |= {"SVDQuant, 4bit (comfy-kitchen)", "repeated launches", "compile", "attention, comfyui"}
    expected |= {
        f"attention, {way}, {types} (Triton)" for way in ("8bit", "sparse") for types in ("int8+fp8", "int8+fp16")
    }
    assert {path: found.get(path) for path in expected} == dict.fromkeys(expected, "works"), text
    assert text.startswith("This install is fine.")
    assert "failed" not in found.values() and "2.00x exact" in text and "NVFP4, 4bit: only on an RTX 50" in text


@on_the_cpu
@pytest.mark.parametrize(("card", "path"), [((7, 5), "GGUF, fp16 (Triton)"), ((12, 0), "NVFP4, 4bit (comfy-kitchen)")])
def test_other_cards_have_other_products(monkeypatch, quickly, card, path):
    pretend(monkeypatch)(card)
    monkeypatch.setattr(Checks, "fused_kernels", lambda _: [])
    assert examined()[1][path] == "works"


@on_the_cpu
def test_a_triton_whose_launcher_is_unknown_is_said_to_be(monkeypatch, quickly):
    monkeypatch.setattr(launcher, "can_relaunch", lambda: False)
    checks = Checks(torch.device("cpu"))
    checks.kernels = dispatch.triton_backend()
    assert next(checks.routine())[:2] == ("quick launcher", "unavailable")


@on_the_cpu
def test_a_broken_machine_gets_the_whole_table_with_remedies_and_without_its_users_name(monkeypatch, quickly):
    def build(*_):
        raise subprocess.CalledProcessError(1, [r"C:\Users\Ada O'Neill\triton\tcc.exe", "-I/home/ada/include"])

    def no_streams(_):
        raise RuntimeError("no streams for ada")

    monkeypatch.setattr(getpass, "getuser", lambda: "Ada")
    monkeypatch.setattr(cards, "capability", lambda _: (8, 6))
    monkeypatch.setattr(dispatch, "runs_triton", lambda _: True)
    monkeypatch.setattr(dispatch, "triton_backend", build)
    monkeypatch.setattr(compiled_kind, "generate_code", build)
    monkeypatch.setattr(Checks, "streaming", no_streams)
    text, found = examined()
    assert [found[path] for path in ("GGUF, unpacking", "compile", "streaming")] == ["failed"] * 3
    assert (found["fused kernels"], found["int8, int8 (comfy-kitchen)"]) == ("unavailable", "works")
    assert text.startswith("This install needs mending: Triton")
    advice = [line for line in text.splitlines() if line.startswith("- ")]
    assert all(any(path in line for line in advice) for path, verdict in found.items() if verdict != "works")
    assert "CalledProcessError" in text and not any(word in text.lower() for word in ("ada", "neill", "users", "home"))


@pytest.mark.parametrize(
    ("rows", "verdict", "remedy"),
    [
        ([Row("a", "slower", remedy="None."), Row("b", "unavailable", remedy="None.")], "is fine", "Speed up this"),
        ([Row("a", "slower", remedy=NEEDS_CUDA_13)], "could be quicker", "CUDA 13"),
        ([Row("compile", "failed", remedy="Free disk."), Row("b", "failed")], "compile and 1 more failed", "Free disk"),
    ],
)
def test_the_verdict_names_the_one_thing_that_would_help_most(quickly, rows, verdict, remedy):
    first, second = summary.summary(rows, torch.device("cpu"), is_whole=True)
    assert verdict in first and remedy in second


@on_the_cpu
def test_compile_is_not_said_to_work_where_speed_up_leaves_it_off(monkeypatch, quickly):
    monkeypatch.setattr(remedies, "_has_headers", lambda: False)
    (text,) = DynoDoctor.execute("compile").result
    why = obstacles.why_no_triton(torch.device("cpu")).rstrip(".")
    assert re.search(r"\| compile +\| unused", text) and f"Dyno Speed Up leaves it off, because {why}" in text
    assert "headers" in text.splitlines()[1]


@pytest.mark.parametrize(
    "place", [r"C:\Users\Jo Smith\a.h", "C:/Users/Jo Smith/a", r"\\nas\Jo Smith", "'/home/Jo Smith/a'", "-L~/Jo Smith"]
)
def test_no_kind_of_path_is_left(place):
    assert anonymous(f"cannot open {place}\nby Smith") == "cannot open (a path, and what followed it)"


@pytest.mark.gpu
@pytest.mark.rtx
def test_on_a_real_gpu_nothing_fails():
    text, found = examined()
    assert "failed" not in found.values() and found["CUDA graphs"] == found["streaming 64 MiB"] == "works", text
    assert text.startswith(("This install is fine.", "This install works")), text
