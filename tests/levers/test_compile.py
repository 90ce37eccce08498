"""Most of these trace with Dynamo and skip Inductor's code generation, which takes half a minute a model."""

import itertools
import os
import subprocess
import sys

import comfy.model_management
import comfy.sd
import host
import pytest
import torch
from architectures import TINY
from comfy.ldm.modules import attention as host_attention
from comfy_extras.nodes_torch_compile import TorchCompileModel

from comfyui_dyno.nodes.host import cards
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile import compiled_kind, regional
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.nodes.making.nodes import DynoQuantize
from comfyui_dyno.profiling.quality import relative_error
from support import encoders
from support.models import FORMATS, dense_model, load, lora, weights_of, with_lora, write
from support.profiles import findings, lever, profile, profiler

FLUX = TINY["flux"]
LORA = lora(weights_of("flux"), 0.2)


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(regional, "_kinds", {})
    torch._dynamo.reset()


def assert_clean(run, graphs):
    section = run["compile"]
    assert (section["graphs"], section["graph_breaks"], section["fallbacks"]) == (graphs, [], []), section["recompiles"]


@pytest.mark.parametrize("family", TINY)
def test_each_kind_of_block_compiles_once_with_no_break(traced, family):
    model = (
        dense_model(family)
        if family == "sdxl"
        else lever(DynoQuantize, dense_model(family), format="int8", compute="exact")
    )
    picture, run = profile(TINY[family], lever(DynoCompile, lever(DynoAttention, model)))
    # H3 has one timestep in its first step and two from then on, which takes a second graph.
    assert_clean(run, {"flux": 2, "flux2": 2, "z_image": 3, "minimax_h3": 2}.get(family, 1))
    assert relative_error(picture, TINY[family].sample(model)) < 1e-3
    assert run["steps"][0]["compile_ms"] > 0 and not any(
        step["compile_ms"] for step in run["steps"][1 + (family == "minimax_h3") :]
    )


def test_a_video_of_another_size_and_a_second_expert_compile_nothing(traced):
    wan = TINY["wan"]
    larger, second = wan.changed(((1, 16, 3, 8, 12),), wan.context), wan.patcher(dict(wan.weights(seed=1)))
    assert_clean(profile(wan, lever(DynoCompile, dense_model("wan")), steps=1)[1], 1)
    video, run = profile(larger, lever(DynoCompile, second), steps=1)
    assert_clean(run, 0)
    assert relative_error(video, larger.sample(second, steps=1)) < 1e-3


@pytest.fixture(params=["attention_sub_quad", "attention_split"])
def chunked(request, monkeypatch):
    """As in a server that was started with --cpu. Each model's module holds the function under its own name."""
    usual, instead = host_attention.optimized_attention, getattr(host_attention, request.param)
    for module in [module for name, module in sys.modules.items() if name.startswith("comfy.ldm.")]:
        for name in ("optimized_attention", "optimized_attention_masked"):
            if vars(module).get(name) is usual:
                monkeypatch.setattr(module, name, instead)


@pytest.mark.parametrize(("family", "graphs"), [("flux", 2), ("z_image", 3), ("qwen_image", 1), ("sdxl", 1)])
def test_attention_that_sizes_itself_by_free_memory_compiles_once(traced, chunked, family, graphs):
    model = dense_model(family)
    picture, run = profile(TINY[family], lever(DynoCompile, model))
    assert_clean(run, graphs)
    assert relative_error(picture, TINY[family].sample(model)) < 1e-3


def test_a_masked_call_that_dyno_attention_declines_compiles_once(traced, chunked):
    model = dense_model("qwen_image")
    positive = [[torch.randn(1, 12, 256), {"attention_mask": torch.tensor([[1] * 9 + [0] * 3])}]]
    picture, run = profile(TINY["qwen_image"], lever(DynoCompile, lever(DynoAttention, model)), positive=positive)
    assert_clean(run, 1)
    assert "attention_unused" in findings(run)
    assert relative_error(picture, TINY["qwen_image"].sample(model, positive=positive)) < 1e-3


def test_every_format_and_its_loras_share_the_same_graphs(traced, tmp_path):
    graphs = []
    for format in FORMATS:
        model = with_lora(load(write(tmp_path, format, "flux")[0]), LORA)
        picture, run = profile(FLUX, lever(DynoCompile, model))
        graphs.append(run["compile"]["graphs"])
        assert not run["compile"]["graph_breaks"] and relative_error(picture, FLUX.sample(model)) < 1e-3
    assert graphs == [2, 0, 0, 0, 0]


@pytest.mark.parametrize("format", ["fp8", "int8_rotated", "fast cast"])
def test_the_stock_loaders_quantised_layers_break_no_graph(traced, tmp_path, monkeypatch, format):
    """As on a card that multiplies in FP8, where the host's layer makes a quantised tensor of its input."""
    monkeypatch.setattr(comfy.model_management, "supports_fp8_compute", lambda *_: True)
    if format == "fast cast":
        path = encoders.save(tmp_path / "dense.safetensors", weights_of("wan"))
        model = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float8_e4m3fn, "fp8_optimizations": True})
    else:
        model = comfy.sd.load_diffusion_model(str(write(tmp_path, format, "wan")[0]))
    picture, run = profile(TINY["wan"], lever(DynoCompile, model), steps=2)
    assert_clean(run, 1)
    assert relative_error(picture, TINY["wan"].sample(model, steps=2)) < 1e-3


@pytest.mark.parametrize("family", ["wan", "flux"])
def test_on_an_rtx_30_no_generated_kernel_would_read_fp8(monkeypatch, tmp_path, family):
    def keep(graph, *_):
        fp8 = [n for n in graph.graph.nodes if getattr(n.meta.get("example_value"), "dtype", 0) == torch.float8_e4m3fn]
        readers.update(str(user.target).split(".")[1:2] == ["widen"] for node in fp8 for user in node.users)
        return graph

    readers, path = set(), encoders.save(tmp_path / "dense.safetensors", weights_of(family))
    monkeypatch.setattr(cards, "capability", lambda device: (8, 6))
    monkeypatch.setattr(compiled_kind, "generate_code", keep)
    model = comfy.sd.load_diffusion_model(str(path), {"dtype": torch.float8_e4m3fn})
    picture = TINY[family].sample(lever(DynoCompile, model), steps=1)
    assert readers == {True} and relative_error(picture, TINY[family].sample(model, steps=1)) < 1e-5


def test_what_compiles_again_and_what_does_not(traced, tmp_path):
    base = load(write(tmp_path, "nvfp4", "flux")[0])

    def run(architecture=FLUX, strength=1.0, seed=0):
        model = with_lora(base, LORA, strength)
        picture, run = profile(architecture, lever(DynoCompile, model), seed=seed)
        assert relative_error(picture, architecture.sample(model, seed)) < 1e-3
        return run

    assert_clean(run(), 2)
    assert_clean(run(seed=1), 0)
    assert_clean(run(strength=0.3), 0)
    assert_clean(run(FLUX.changed(FLUX.latents, (1, 21, 256))), 0)
    larger = run(FLUX.changed(((1, 16, 10, 10),), FLUX.context))
    assert_clean(larger, 1)  # the single blocks' one stream has been dynamic from the start
    assert "its inputs changed from" in findings(larger)["recompiled"]["evidence"]
    assert_clean(run(FLUX.changed(((1, 16, 12, 10),), (1, 33, 256))), 0)
    assert_clean(run(), 0)


def test_every_order_gives_one_picture_and_bypassing_restores_the_one_without(traced, tmp_path):
    path = write(tmp_path, "int8_row", "flux")[0]  # the quickest to unpack, and this samples 131 times
    base = load(path)
    names = list(base.model.state_dict())
    steps = {
        "lora": lambda m: with_lora(m, LORA),
        "compile": lambda m: lever(DynoCompile, m),
        "attention": lambda m: lever(DynoAttention, m),
        "cache": lambda m: lever(DynoCache, m, method="first_block", threshold=10.0),
        "profiler": lambda m: profiler(m)[0],
    }

    def sample(order, model=base):
        for name in order:
            model = steps[name](model)
        return FLUX.sample(model, steps=2)

    without = {name: [other for other in steps if other != name] for name in steps}
    expected = {name: sample(order, load(path)) for name, order in without.items()}
    everything = sample(steps)
    for order in itertools.permutations(steps):
        assert torch.equal(sample(order), everything), order
    for name, order in without.items():
        assert torch.equal(sample(order), expected[name]), name
    assert min(relative_error(everything, expected[name]) for name in ("lora", "cache")) > 0.01
    assert list(base.model.state_dict()) == names


@pytest.mark.parametrize("method", ["forecast", "first_block"])
def test_the_whole_model_with_a_cache(traced, method):
    model = lever(DynoCache, dense_model("flux"), method=method, threshold=10.0)
    picture, run = profile(FLUX, lever(DynoCompile, model, scope="model"), steps=5)
    assert_clean(run, 1 if method == "forecast" else 2)
    assert any(step["cached"] for step in run["steps"])
    assert relative_error(picture, FLUX.sample(model, steps=5)) < 1e-3


@pytest.mark.parametrize("lora_first", [True, False])
def test_the_stock_compile_node(traced, tmp_path, lora_first):
    base = load(write(tmp_path, "svdquant", "flux")[0])
    stock = lambda model: lever(TorchCompileModel, model, backend="inductor")  # noqa: E731
    picture, run = profile(
        FLUX, stock(with_lora(base, LORA)) if lora_first else with_lora(stock(base), LORA), kernels=True
    )
    assert_clean(run, 1)
    assert run["kernels"]["status"] == "complete" and run["kernels"]["by_layer"]
    assert relative_error(picture, FLUX.sample(with_lora(base, LORA))) < 1e-3


def test_inductor_with_a_fast_product_and_a_capture(tmp_path):
    wan = TINY["wan"]
    model = lever(DynoAttention, load(write(tmp_path, "nvfp4", "wan")[0], "fast", "fp8"))
    before = (torch._inductor.config.coordinate_descent_tuning, torch._dynamo.config.recompile_limit)
    picture, run = profile(wan, lever(DynoCompile, model, coordinate_descent=True), kernels=True)
    assert_clean(run, 1)
    assert relative_error(picture, wan.sample(model)) < 0.03  # rounding to FP8 magnifies the smallest difference
    assert run["kernels"]["status"] == "complete" and len(run["kernels"]["by_block"]) == 3
    assert run["compile"]["saved_ms_per_run"] is not None
    assert (torch._inductor.config.coordinate_descent_tuning, torch._dynamo.config.recompile_limit) == before


RESTARTED = """
import importlib, sys, types, host, torch
host.enter(["--cpu"])
sys.modules[sys.argv[1]] = pack = types.ModuleType(sys.argv[1])  # ComfyUI names a pack after its path
pack.__path__ = [str(host.ROOT)]
NAMES = "levers.compile.compiled_kind", "engine.layer"
kinds, layers = (importlib.import_module(f"{sys.argv[1]}.nodes.{n}") for n in NAMES)
layer = layers.PackedLinear(256, 256, False)
making = importlib.import_module(f"{sys.argv[1]}.nodes.making.quantising")
layer.adopt(making.store(making.encode(torch.eye(256), "int8")))
with torch.inference_mode():
    kinds.CompiledKind("block", "", kinds.CompileSettings())(layer, (torch.ones(2, 256),), {}, [], False)
print(*(torch._dynamo.utils.counters["inductor"][f"fxgraph_cache_{what}"] for what in ("miss", "hit")))
"""


def test_the_compile_cache_survives_a_restart_and_a_move(tmp_path):
    options = {"cwd": host.ROOT / "scripts", "env": os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}}
    counts = [subprocess.check_output([sys.executable, "-c", RESTARTED, name], **options) for name in ("here", "there")]
    assert [count.split()[-2:] for count in counts] == [[b"1", b"0"], [b"0", b"1"]]


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU Inductor needs Triton, not a C++ compiler")
def test_without_a_compiler_the_picture_comes_with_the_remedy(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    model = dense_model("wan")
    with torch._inductor.config.patch({"cpp.cxx": (None, "no-such-compiler")}):
        picture, run = profile(TINY["wan"], lever(DynoCompile, model))
    assert torch.equal(picture, TINY["wan"].sample(model))
    assert "Install a C++ compiler" in findings(run)["eager_fallback"]["remedy"]


@pytest.mark.parametrize(
    ("fault", "remedy"),
    [
        (RuntimeError("Cannot find a working triton installation."), "Install the Triton"),
        (RuntimeError("fatal error: Python.h: No such file or directory"), "headers"),
        (OSError(36, "File name too long"), "short path"),
    ],
)
def test_other_faults_name_their_remedy(monkeypatch, fault, remedy):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: real(f, backend=lambda *_: (_ for _ in ()).throw(fault)))
    model = dense_model("wan")
    picture, run = profile(TINY["wan"], lever(DynoCompile, model))
    assert torch.equal(picture, TINY["wan"].sample(model))
    assert remedy in findings(run)["eager_fallback"]["remedy"]
