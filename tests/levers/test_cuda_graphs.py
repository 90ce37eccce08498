"""Each picture is held to the one from the same compiled blocks, called as usual. Without a GPU, CUDA graphs are
modelled."""

import gc

import comfy.model_management
import comfy.sd
import pytest
import torch
from architectures import TINY
from torch.multiprocessing.reductions import StorageWeakRef

from comfyui_dyno.nodes.blocks.discovery import find_blocks
from comfyui_dyno.nodes.blocks.hooks import Depth, around_blocks
from comfyui_dyno.nodes.engine.binding import COMPUTE_OPTION, PRODUCT_OPTION, engine_of
from comfyui_dyno.nodes.engine.streaming import feed_forward
from comfyui_dyno.nodes.engine.streaming import run as streaming
from comfyui_dyno.nodes.kernels import selfcheck
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile import compiled_kind, cuda_graphs, regional
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.nodes.making.nodes import DynoQuantize
from support import pager
from support.graphs import model_cuda_graphs
from support.models import FLUX2, dense_model, load, lora, weights_of, with_lora, write
from support.profiles import findings, lever, profile

pytestmark = pytest.mark.also_gpu


@pytest.fixture(autouse=True)
def traced(monkeypatch):
    model_cuda_graphs(monkeypatch)
    torch._dynamo.reset()
    monkeypatch.setattr(regional, "_kinds", {})
    monkeypatch.setattr(compiled_kind, "generate_code", lambda graph, *_: graph)


def replayed(model, architecture=FLUX2, **sampling):
    """The run, after checking its picture."""
    picture, run = profile(architecture, lever(DynoCompile, model), **{"steps": 4} | sampling)
    assert torch.equal(
        picture, architecture.sample(lever(DynoCompile, model, cuda_graphs=False), **{"steps": 4} | sampling)
    )
    return run


# The model of CUDA graphs is slow, and FLUX.2 is in most of the tests below.
@pytest.mark.parametrize(
    "family",
    [
        name if name in ("z_image", "qwen_image", "wan", "sdxl") else pytest.param(name, marks=pytest.mark.gpu)
        for name in TINY
    ],
)
def test_each_family_replays(family):
    model = dense_model(family)
    model = lever(
        DynoAttention, model if family == "sdxl" else lever(DynoQuantize, model, format="int8", product="fp8")
    )
    for seed in (0, 1):
        run = replayed(model, TINY[family], seed=seed)
        assert run["compile"]["replayed_blocks"] >= 9
        assert not {"cuda_graphs_refused", "attention_unused"} & set(findings(run)), run["findings"]
    blocks = [b for b in find_blocks(model.model.diffusion_model) if "token_refiner" not in b.stack]
    assert run["compile"]["replayed_blocks"] == 4 * len(blocks)


@pytest.mark.parametrize(
    "format", ["fp8", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("int8_rotated", "nvfp4"))]
)
def test_the_stock_loaders_quantised_layers_are_replayed_and_follow_a_lora(tmp_path, format):
    base = comfy.sd.load_diffusion_model(str(write(tmp_path, format)[0]))
    for model in (base, with_lora(base, lora(weights_of("flux2"), 0.3)), base):
        run = replayed(model)
        assert run["compile"]["replayed_blocks"] and not run["compile"]["graph_breaks"], run["findings"]


def test_a_compiled_block_keeps_no_argument_alive_and_garbage_does_not_stop_replays():
    model = dense_model("wan")
    kind, stream = compiled_kind.CompiledKind("block", "", compiled_kind.CompileSettings()), torch.ones(1, 8, 4)
    kind(torch.nn.ReLU(), (torch.ones(1, 8, 4),), {}, [], False)
    memory = StorageWeakRef(stream.untyped_storage())

    def littering(_, proceed, x, *args, **kwargs):
        cycle = [x]
        cycle.append(cycle)
        return proceed(x, *args, **kwargs)

    gc.disable()
    try:
        kind(torch.nn.ReLU(), (stream,), {}, [], False)
        del stream
        assert memory.expired()
        with around_blocks(find_blocks(model.model.diffusion_model), Depth.LABEL, littering):
            assert replayed(model, TINY["wan"])["compile"]["replayed_blocks"]
    finally:
        gc.enable()


def test_no_graph_outlives_its_lora_its_size_or_its_weights(tmp_path):
    base, patch = load(write(tmp_path, "gguf")[0]), lora(weights_of("flux2"), 0.3)
    for model in (base, with_lora(base, patch), with_lora(base, patch, 0.5), base):
        assert replayed(model)["compile"]["replayed_blocks"]
    longer = FLUX2.changed(FLUX2.latents, (1, 21, 256))
    assert replayed(base, cfg=3.0, negative=longer.conditioning())["compile"]["replayed_blocks"]
    comfy.model_management.unload_all_models()
    assert not base.model.dyno_graphs.shapes
    run = replayed(lever(DynoCache, base, method="first_block", threshold=10.0, max_skips=1))
    assert run["compile"]["replayed_blocks"] and any(step["cached"] for step in run["steps"])


def test_no_graph_reads_scales_that_were_dropped_while_another_clone_ran(tmp_path):
    """An 8-bit product works its row scales out in a layer's first call, which may be the one that is recorded."""
    exact = load(write(tmp_path, "gguf")[0])
    fast = exact.clone()
    fast.model_options |= {COMPUTE_OPTION: "fast", PRODUCT_OPTION: "int8"}
    expected, layers = FLUX2.sample(lever(DynoCompile, fast, cuda_graphs=False), steps=3), engine_of(fast).layers
    dropped = []  # kept, so that nothing else comes to lie there
    for _ in range(3):
        dropped += [layer.scale.fill_(torch.nan) for layer in layers.values() if layer.scale is not None]
        engine_of(exact).bind(exact)
        picture, run = profile(FLUX2, lever(DynoCompile, fast), steps=3)
        assert torch.equal(picture, expected) and run["compile"]["replayed_blocks"]


def test_streamed_blocks_are_replayed_and_their_graphs_serve_the_next_run(tmp_path, monkeypatch):
    path, recordings, record = write(tmp_path, "gguf")[0], [], cuda_graphs.Graphs._record
    expected = [FLUX2.sample(lever(DynoCompile, load(path), cuda_graphs=False), steps=4, seed=seed) for seed in (0, 1)]
    model = lever(DynoCompile, load(path))
    card = pager.small_card(monkeypatch, model, 1.0)
    blocks = find_blocks(model.model.diffusion_model)
    card.room = int(0.8 * sum(comfy.model_management.module_size(block.module) for block in blocks))
    monkeypatch.setattr(feed_forward, "MOST_CHUNKS", 1)
    monkeypatch.setattr(streaming, "used_and_held", lambda device: (0, 0))
    monkeypatch.setattr(cuda_graphs.Graphs, "_record", lambda *args: recordings.append(1) or record(*args))
    for seed, picture in enumerate(expected):
        recordings.clear()
        card.vbar.shrink_to(0)  # for the VAE
        card.vbar.capacity = card.vbar.max_size
        found, run = profile(FLUX2, model, steps=4, seed=seed)
        assert torch.equal(found, picture) and run["memory"]["streaming"]["streamed_blocks"] > 1
    assert not recordings and run["compile"]["replayed_blocks"] == 4 * len(blocks)


def test_an_input_that_is_changed_in_place_between_calls_is_copied_again():
    model, kept = dense_model(), []

    def same_tensor_each_time(module, inputs, angles):
        kept.append(kept[-1].mul_(0.9) if len(kept) % 4 else angles)  # a run has four calls
        return kept[-1]

    with model.model.diffusion_model.pe_embedder.register_forward_hook(same_tensor_each_time):
        assert replayed(model)["compile"]["replayed_blocks"]


@pytest.mark.parametrize("family", ["qwen_image", pytest.param("z_image", marks=pytest.mark.gpu)])
def test_a_new_length_is_neither_raced_nor_proven(monkeypatch, family):
    model, usual = lever(DynoAttention, dense_model(family)), TINY[family]
    replayed(model, usual, steps=3)
    for name in ("_prove", "_call_and_record"):
        monkeypatch.setattr(cuda_graphs.Graphs, name, None)
    verdicts = len(selfcheck.verdicts)
    for tokens in (40, 75):
        run = replayed(model, usual.changed(usual.latents, (1, tokens, 256)), steps=2)
        assert run["compile"]["replayed_blocks"] == 2 * len(find_blocks(model.model.diffusion_model))
        assert not {"attention_fell_back", "cuda_graphs_refused"} & set(findings(run))
    assert len(selfcheck.verdicts) == verdicts


@pytest.mark.group("many_lengths")
def test_what_many_lengths_leave_behind_is_bounded(monkeypatch):
    wan, held = TINY["wan"].changed(((1, 16, 1, 4, 4),), TINY["wan"].context, num_layers=2), []
    model = lever(DynoCompile, lever(DynoAttention, wan.patcher(dict(wan.weights()))))
    monkeypatch.setattr(cuda_graphs, "MOST_SHAPES", 4)
    for tokens in range(2, 202 if torch.cuda.is_available() else 12):
        wan.changed(wan.latents, (1, tokens, 4096)).sample(model, steps=2)
        graphs = model.model.dyno_graphs
        held.append((len(graphs.shapes), len(graphs.habits), len(selfcheck.verdicts)))
    assert set(held[5:]) == {held[5]} and held[5][0] == 4 and not graphs.refusal


def test_each_attention_back_end_has_graphs_of_its_own():
    model = dense_model("wan")
    for backend in ("auto", "efficient", "auto"):
        run = profile(TINY["wan"], lever(DynoCompile, lever(DynoAttention, model, backend=backend)), steps=3)[1]
        tried = {row["backend"] for race in run["settings"]["attention"]["races"] for row in race["tried"]}
        assert run["compile"]["replayed_blocks"] and ("flash" in tried) == (backend == "auto")


def test_in_each_run_a_block_is_called_before_any_is_only_recorded(monkeypatch):
    """That call compiles whatever has changed since the last run, which a recording cannot."""
    model, recording, compute = lever(DynoCompile, dense_model("wan")), [], cuda_graphs.Buffers.compute
    TINY["wan"].sample(model, steps=3)
    for shape in model.model.dyno_graphs.shapes.values():
        shape.graphs.clear()  # as when its weights have moved
    monkeypatch.setattr(
        cuda_graphs.Buffers, "compute", lambda *args: recording.append(compiled_kind.is_recording()) or compute(*args)
    )
    TINY["wan"].sample(model, steps=2)
    assert recording[0] is False and recording[1:] == [True] * len(find_blocks(model.model.diffusion_model))


def test_a_graph_that_replays_wrongly_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda self: None)
    assert "was off by" in findings(replayed(dense_model()))["cuda_graphs_refused"]["evidence"]


def test_large_blocks_are_left_alone(monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_INPUT_BYTES", 1000)
    assert replayed(dense_model())["compile"]["replayed_blocks"] == 0
