"""Without a GPU the kernels run in Triton's interpreter."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from architectures import TINY

from comfyui_dyno.nodes.engine.layer import quantise_op
from comfyui_dyno.nodes.kernels import fused, rope, selfcheck
from comfyui_dyno.nodes.levers.attention.node import DynoAttention
from comfyui_dyno.nodes.levers.compile import compiled_kind, fusion, regional
from comfyui_dyno.nodes.levers.compile.graph_nodes import name_of
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.nodes.making.nodes import DynoQuantize
from comfyui_dyno.profiling.quality import relative_error
from support.models import dense_model, lora, weights_of, with_lora
from support.profiles import findings, lever, profile

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


class Block(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.also_gpu
@pytest.mark.fp8
@pytest.mark.filterwarnings("ignore:overflow encountered in exp2")  # which gives the sigmoid its 0
@pytest.mark.parametrize(("width", "lead"), [(16, 0), (682, 0), (1280, 0), (768, 256), (1024, 48)])
def test_swiglu_and_gelu_codes_against_float64(width, lead):
    torch.manual_seed(width)
    gate, up = (3 * torch.randn(2, 5, 2 * width, device=DEVICE)).to(HALF).chunk(2, dim=-1)
    before = 40 * torch.randn(2, 5, lead, device=DEVICE).to(HALF)
    expected = torch.cat([before, gate.double() * gate.double().sigmoid() * up], dim=-1).flatten(0, 1)
    assert_codes(*fused.gate_quantise(gate, up, before if lead else None), expected)
    expected = torch.cat([before, F.gelu(gate.double(), approximate="tanh")], dim=-1).flatten(0, 1)
    assert_codes(*fused.gate_quantise(gate, None, before if lead else None), expected)


@pytest.mark.also_gpu
@pytest.mark.fp8
@pytest.mark.parametrize("seed", range(8))
def test_norms_against_float64(seed):
    draw, _ = random.Random(seed), torch.manual_seed(seed)
    batch, tokens, width = draw.randint(1, 3), draw.randint(2, 9), draw.choice([128, 200, 3840])
    residual, x = (3 * torch.randn(batch, tokens, 2 * width, device=DEVICE)).to(HALF).chunk(2, dim=-1)
    weight, vector = (
        torch.randn(width, device=DEVICE).to(HALF),
        x.new_empty(draw.choice([1, batch]), 1, width).normal_(),
    )
    plain = x.double() * (x.double().square().mean(-1, True) + 0.5).rsqrt() * weight
    for modulation, normed in ((vector, plain * vector), (None, plain)):
        assert relative_error(fused.add_norm_op(residual, x, weight, modulation, 0.5), residual + normed) < 0.004
        assert relative_error(fused.add_norm_op(None, x, weight, modulation, 0.5), normed) < 0.004
        assert_codes(*fused.norm_quantise_op(x, weight, modulation, 0.5), normed.flatten(0, 1))
    assert_codes(*fused.norm_quantise_op(x, None, None, 0.0), x.double().flatten(0, 1))
    x = x + 5
    centred = F.layer_norm(x.double(), [width], eps=0.5)
    for factor in (vector, weight):
        shift = torch.randn_like(factor)
        assert_codes(*fused.layer_norm_quantise_op(x, factor, shift, 0.5), (centred * factor + shift).flatten(0, 1))
    assert relative_error(fused.gate_op(x, residual), x.double() * x.double().sigmoid() * residual) < 0.004


@pytest.mark.also_gpu
@pytest.mark.parametrize("heads", [2, 12, 40])
def test_a_norm_across_heads_and_its_rotation_against_float64(heads):
    x, weight = (torch.randn(shape, device=DEVICE).to(HALF) for shape in ((2, 3, heads, 128), heads * 128))
    x *= torch.arange(1, heads + 1, device=DEVICE)[:, None]  # a norm of each head would undo this
    angles = torch.randn(1, 3, 1, 64, 2, 2, device=DEVICE)
    normed = x.double() * (x.double().square().mean((2, 3), True) + 0.5).rsqrt() * weight.view(heads, 128)
    expected = (angles.double() @ normed.view(2, 3, heads, 64, 2, 1)).view(x.shape)
    for turn in (rope.norm_rope, rope.norm_rope_reference):
        assert relative_error(turn(x, angles, weight, 0.5), expected) < 0.005


def test_a_blocks_last_operation_writes_where_it_is_offered_if_that_fits():
    residual, x = torch.randn(2, 2, 5, 128, device=DEVICE).to(HALF)
    inputs = residual, x, x[0, 0].clone(), x[:1, :1].clone(), 0.5
    expected, room = fused.add_norm_op(*inputs), torch.empty(2, 5, 256, dtype=HALF, device=DEVICE)
    offers = [
        (torch.empty_like(x), True),
        (room, False),
        (room[..., :128], False),
        (x.float(), False),
        (residual, True),
    ]
    for offer, taken in offers:
        with fused.ending_in(offer):
            result = fused.last_add_norm_op(*inputs)
        assert torch.equal(result, expected) and (result.data_ptr() == offer.data_ptr()) == taken
    assert fused.last_add_norm_op(*inputs).data_ptr() != residual.data_ptr()


def assert_codes(codes, scale, expected):
    assert relative_error(scale, expected.abs().amax(1) / 448) < 1e-5
    assert relative_error(codes.float() * scale[:, None], expected) < 0.03  # three bits of mantissa
    # Each is the nearest code, or at a tie its neighbour.
    nearest = (expected / scale[:, None]).float().clamp(-448, 448).to(torch.float8_e4m3fn)
    assert (codes.float() != nearest.float()).float().mean() < 0.02


@pytest.fixture
def graphs(monkeypatch):
    """Counts the operators of each rewritten graph, and runs it as it is."""
    seen = Counter()

    def rewrite(graph, *args, **kwargs):
        seen["final"] += (is_final := fusion.rewrite(graph, *args, **kwargs))
        seen.update(name_of(node).rpartition(".")[2] for node in graph.graph.nodes)
        return is_final

    torch._dynamo.reset()
    monkeypatch.setattr(regional, "_kinds", {})
    monkeypatch.setattr(compiled_kind, "generate_code", lambda graph, *_: graph)
    monkeypatch.setattr(compiled_kind, "rewrite", rewrite)
    monkeypatch.setattr(fusion, "runs_triton", lambda device: True)
    monkeypatch.setattr(selfcheck, "verdicts", {})
    for module in (rope, fused):
        monkeypatch.setattr(module, "TOKENS", 16)
    monkeypatch.setattr(selfcheck, "time_calls", lambda *_, **__: 1.0)
    monkeypatch.setattr(selfcheck.Verdict, "slower", False)
    monkeypatch.setattr(compiled_kind.CompiledKind, "_time", lambda *_: None)  # eight more calls of each kind
    return seen


# Each kind of block rotates Q and K. FLUX.2's double block has two SwiGLUs and its single block one. Z-Image has
# three kinds of block, with one each. The others have one kind, with a GELU for each stream.
@pytest.mark.parametrize(
    ("family", "ropes", "gates", "layer_norms"),
    [("flux2", 4, 3, 5), ("z_image", 6, 3, 0), ("qwen_image", 2, 2, 4), ("wan", 2, 1, 3)],
)
def test_each_family_is_fused_and_gives_the_same_picture(graphs, family, ropes, gates, layer_norms):
    model = lever(DynoAttention, lever(DynoQuantize, dense_model(family), format="fp8", compute="fast", product="fp8"))
    if family == "wan":  # which must cost it no fused kernel. Left out, this one would change the picture tenfold more
        model = with_lora(model, lora(weights_of(family), 0.5))
    picture, run = profile(TINY[family], lever(DynoCompile, model), steps=1)
    assert "fusion_refused" not in findings(run) and not run["compile"]["fallbacks"], run["findings"]
    assert (
        graphs["norm_rope"],
        graphs["apply_rope"] + graphs["apply_rope1"] + graphs["rms_rope"],
        graphs["repeat"],
    ) == (ropes, 0, 0)
    assert (graphs["gate_quantise"], graphs["layer_norm_quantise"]) == (gates, layer_norms)
    assert graphs["final"] == 3 * (family == "z_image")  # the others leave Inductor their residuals
    if family == "z_image":
        assert (graphs["add_norm"], graphs["last_add_norm"], graphs["norm_quantise"]) == (3, 3, 9)
    assert relative_error(picture, TINY[family].sample(model, steps=1)) < 0.02  # FP8 magnifies the smallest difference


def test_a_wrong_kernel_is_not_used_and_the_report_says_so(graphs, monkeypatch):
    monkeypatch.setattr(rope._kernels(), "norm_rope", lambda out, x, *_: out.copy_(x))
    model = dense_model("flux2")
    picture, run = profile(TINY["flux2"], lever(DynoCompile, model), steps=1)
    assert not graphs["norm_rope"] and "was off by" in findings(run)["fusion_refused"]["evidence"]
    assert relative_error(picture, TINY["flux2"].sample(model, steps=1)) < 1e-4


@pytest.mark.parametrize("in_place", [False, True])
def test_a_read_is_not_moved_past_a_change_in_place(graphs, in_place):
    def block(gate, up):
        gated = torch.nn.functional.silu(gate) * up
        first = quantise_op(up)
        if in_place:
            up *= 2
        return quantise_op(gated)[1], first[1], quantise_op(up)[1]

    inputs = torch.randn(2, 4, 32, device=DEVICE)
    kind = compiled_kind.CompiledKind("block", str(in_place), compiled_kind.CompileSettings())
    found = kind(Block(block), tuple(inputs.clone()), {}, [], False)
    torch.testing.assert_close(found, block(*inputs.clone()))
    assert (graphs["gate_quantise"], graphs["quantise"]) == ((0, 3) if in_place else (1, 1))


def _split_gate(x, weight):
    gate, up = F.linear(x, weight).chunk(2, dim=-1)
    return quantise_op(F.silu(gate).mul_(up))[1]


def _all_in_place(x, weight):
    rest, both = F.linear(x, weight).split([16, 48], dim=-1)
    gate, up = both.chunk(2, dim=-1)
    gated = F.silu(gate, inplace=True)
    gated *= up
    return quantise_op(gated)[1], rest + 1


def _gate_read_later(x, weight):
    both = F.linear(x, weight)
    gate, up = both.chunk(2, dim=-1)
    return quantise_op(F.silu(gate, inplace=True).mul_(up))[1], both + 1


def _gate_is_an_input(x, weight):
    return quantise_op(F.silu(x, inplace=True).mul_(F.linear(weight[:4], weight[:32])))[1]


@pytest.mark.parametrize(
    ("block", "fused_gates"), [(_split_gate, 1), (_all_in_place, 1), (_gate_read_later, 0), (_gate_is_an_input, 0)]
)
def test_a_swiglu_in_place_is_fused_unless_its_change_can_be_seen(graphs, block, fused_gates):
    x, weight = torch.randn(4, 32, device=DEVICE), torch.randn(64, 32, device=DEVICE)
    ours, theirs = x.clone(), x.clone()
    kind = compiled_kind.CompiledKind("block", block.__name__, compiled_kind.CompileSettings())
    torch.testing.assert_close(
        (kind(Block(block), (ours, weight), {}, [], False), ours), (block(theirs, weight), theirs)
    )
    assert graphs["gate_quantise"] == fused_gates
