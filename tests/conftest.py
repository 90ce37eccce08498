import gc
import importlib.util
import os
import sys
from pathlib import Path

import pytest
import torch

gc.set_threshold(50_000)  # importing and tracing make millions of objects, and little garbage

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    # Inductor would otherwise build a program for each vector instruction set, and start a Python to load it.
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:  # workers that each use every core spend their time waiting for each other
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

sys.path[:0] = [str(Path(__file__).parent), str(Path(__file__).parent.parent / "scripts")]
import host  # noqa: E402

# Tests compare with float32 references, on a GPU too.
host.enter(["--fp32-unet", "--disable-cuda-malloc"] if GPU else ["--cpu", "--use-pytorch-cross-attention"])

import comfy.conds  # noqa: E402
import comfy.model_base  # noqa: E402
import comfy.model_detection  # noqa: E402
import comfy.model_management  # noqa: E402
import folder_paths  # noqa: E402

pytest.register_assert_rewrite("support")

from comfyui_dyno.nodes.host import cards  # noqa: E402
from support.overheads import (  # noqa: E402, F401
    guards_not_timed,
    pytest_itemcollected,
    survivors_set_aside,
    tokenizers_read_once,
)

if not GPU and importlib.util.find_spec("triton"):
    from support import interpreter

    interpreter.adjust()


# Handed out first, so that no worker is left with one of them when the others have finished.
LONGEST = [
    "server",
    "test_streaming_server",
    "wirings",
    "deployment",
    "test_networks",
    "test_compile",
    "many_lengths",
    "test_cuda_graphs",
    "test_installing",
    "test_stock_nodes",
    "test_search",
]


def group_of(item):
    """One worker runs a group: the tests that share the server, or a file's, which share fixtures and graphs."""
    if own := item.get_closest_marker("group"):
        return own.args[0]
    return "server" if item.get_closest_marker("server") or item.get_closest_marker("browser") else item.path.stem


def needs_fp8(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    in_fp8 = "fp8" in (given.get("product"), given.get("precision", "")[-3:])
    return in_fp8 or item.get_closest_marker("fp8") or any(value is torch.float8_e4m3fn for value in given.values())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    places = {group: place for place, group in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(group_of(item).partition("-")[0], len(places)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        elif item.get_closest_marker("also_gpu") and GPU:
            item.add_marker(pytest.mark.gpu)
        if GPU and needs_fp8(item) and cards.capability(torch.device("cuda")) < cards.SINCE["fp8"][0]:
            item.add_marker(pytest.mark.skip(reason="this card has no FP8"))


@pytest.fixture(autouse=True)
def host_state(tmp_path, monkeypatch):
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    # On a GPU the host rounds a dense weight to float16 as it merges a LoRA, which would blur what tests expect.
    monkeypatch.setattr(comfy.model_management, "lora_compute_dtype", lambda device: torch.float32)
    with torch.inference_mode():  # as in a prompt
        yield
        comfy.model_management.interrupt_current_processing(False)
        comfy.model_management.unload_all_models()


@pytest.fixture(autouse=True)
def short_padding(request, monkeypatch):
    """The host pads FLUX.2's text to 512 tokens, which would be nine tenths of a tiny model's work. It is 32 here,
    for the stock model and ours alike. Servers keep the real padding."""

    def extra_conds(model, **conds):
        found = padded(model, **conds)
        if (text := conds.get("cross_attn")) is not None:
            found["c_crossattn"] = comfy.conds.CONDRegular(found["c_crossattn"].cond[:, -max(32, text.shape[1]) :])
        return found

    padded = comfy.model_base.Flux2.extra_conds
    if not request.node.get_closest_marker("real_padding"):
        monkeypatch.setattr(comfy.model_base.Flux2, "extra_conds", extra_conds)


@pytest.fixture
def detect_as(monkeypatch):
    """ComfyUI recognises Z-Image and Qwen-Image at true width only."""

    def use(architecture):
        monkeypatch.setattr(comfy.model_detection, "model_config_from_unet", lambda *a, **k: architecture.config())

    return use


@pytest.fixture
def offloaded(monkeypatch):
    """Loads half of each model, as a small GPU would."""
    from support.pager import load_half

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", load_half)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    from support.server import Server

    base = tmp_path_factory.mktemp("server")
    (base / "elsewhere").mkdir()
    (base / "paths.yaml").write_text(f"extra:\n  diffusion_models: {base / 'elsewhere'}\n")
    with Server(base, "--extra-model-paths-config", str(base / "paths.yaml")) as running:
        yield running


@pytest.fixture
def traced(monkeypatch):
    """Traces with Dynamo, and skips Inductor's code generation, which takes half a minute a model."""
    from torch._dynamo import lookup_backend

    from comfyui_dyno.nodes.levers.compile import compiled_kind, regional

    real = torch.compile
    monkeypatch.setattr(regional, "_kinds", {})
    torch._dynamo.reset()
    monkeypatch.setattr(
        compiled_kind, "generate_code", lambda graph, inputs, _: lookup_backend("aot_eager")(graph, inputs)
    )
    # The stock node.
    monkeypatch.setattr(
        torch,
        "compile",
        lambda model, backend, dynamic=None, **_: real(
            model, dynamic=dynamic, backend="aot_eager" if backend == "inductor" else backend
        ),
    )
