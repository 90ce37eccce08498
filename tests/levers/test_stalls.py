"""What an artist changes between prompts, and what that compiles. Graphs are traced, rewritten and run as they are."""

import comfy.model_management
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.compile import compiled_kind, regional
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.nodes.levers.compile.speedup import Speedup
from comfyui_dyno.nodes.making.nodes import DynoQuantize
from comfyui_dyno.profiling.quality import relative_error
from support.models import dense_model, lora, weights_of, with_lora
from support.profiles import lever


@pytest.fixture
def graphs(monkeypatch):
    """The shapes of each compiled graph's inputs, with None for a dynamic axis."""
    seen = []

    def generate(graph, *_):
        inputs = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
        shapes = (t.shape for t in inputs if isinstance(t, torch.Tensor))
        seen.append(
            [[None if isinstance(n, torch.SymInt) and n.node.expr.free_symbols else int(n) for n in s] for s in shapes]
        )
        return graph

    torch._dynamo.reset()
    monkeypatch.setattr(regional, "_kinds", {})
    monkeypatch.setattr(compiled_kind, "generate_code", generate)
    monkeypatch.setattr(compiled_kind, "time_speedup", lambda *_: Speedup(0.0, 0.0, 0.0, 1))  # seven more calls
    return seen


# FLUX is in test_compile.py. Of Z-Image's three kinds of block, one sees the picture alone.
@pytest.mark.parametrize(("family", "for_a_size"), [("z_image", 1), ("qwen_image", 1), ("wan", 0), ("minimax_h3", 0)])
def test_only_a_new_size_compiles_and_that_once(graphs, family, for_a_size):
    tiny, factors = TINY[family], lora(weights_of(family), 0.2)
    base = lever(DynoAttention, lever(DynoQuantize, dense_model(family), format="fp8", compute="exact"))

    def compiles(text=12, side=16, seed=0, strength=1.0):
        latents = ((*tiny.latents[0][:-2], side, 16), *tiny.latents[1:])
        architecture, before = tiny.changed(latents, (1, text, tiny.context[2])), len(graphs)
        model = with_lora(base, factors, strength)
        picture = architecture.sample(lever(DynoCompile, model), seed, steps=1)
        assert relative_error(picture, architecture.sample(model, seed, steps=1)) < 1e-3
        return len(graphs) - before

    assert compiles()
    # 64 is also the picture's length, and half a head's width.
    assert [compiles(5, seed=1), compiles(64, strength=0.3)] == [0, 0]
    assert [compiles(side=8), compiles(33, side=24)] == [for_a_size, 0]


def test_a_prompt_too_short_for_the_fast_product_compiles_nothing(graphs):
    tiny = TINY["qwen_image"]
    model = lever(DynoQuantize, dense_model("qwen_image"), format="fp8", compute="fast", product="fp8")
    for text in (12, 5):
        architecture = tiny.changed(tiny.latents, (1, text, 256))
        picture = architecture.sample(lever(DynoCompile, model), steps=1)
        assert relative_error(picture, architecture.sample(model, steps=1)) < 0.03  # FP8's rounding
    (shapes,) = graphs
    # The picture's 16 tokens and every width stay static. Only the text, and the positions of both, are dynamic.
    assert {tuple(shape) for shape in shapes if None in shape} == {(1, 1, None, 64, 2, 2), (1, None, 256)}
    assert [1, 16, 256] in shapes


def test_cancel_ends_a_compile_at_its_next_stage_and_the_next_run_compiles(graphs, monkeypatch):
    wan, model, lines = TINY["wan"], dense_model("wan"), []

    def show(line):
        lines.append(line)
        if len(lines) == 2:
            comfy.model_management.interrupt_current_processing()

    monkeypatch.setattr(compiled_kind, "show_progress", show)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        wan.sample(lever(DynoCompile, model), steps=1)
    assert not graphs
    assert relative_error(wan.sample(lever(DynoCompile, model), steps=1), wan.sample(model, steps=1)) < 1e-4
    stages = ["tracing", "checking", "blocks", "tracing", "checking", "generating", "timing", "blocks"]
    assert len(graphs) == 1 and [line.split()[2] for line in lines] == stages
