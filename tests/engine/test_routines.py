"""A routine against the call that it stands for, bit for bit. Without a GPU, Triton's interpreter runs the kernels."""

import ctypes
import gc
import itertools
import weakref
from functools import partial

import comfy.model_prefetch
import comfy.ops
import pytest
import torch

from comfyui_dyno.nodes.engine import matmul, routines, workspace
from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.engine.matmul import Matmul
from comfyui_dyno.nodes.host.journal import Journal
from comfyui_dyno.nodes.kernels.backends import triton_backend
from comfyui_dyno.nodes.kernels.launcher import Launch
from support.models import FLUX2, FORMATS, load, lora, weights_of, with_lora, write

pytest.importorskip("triton")

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0" if GPU else "cpu")
HALF = torch.bfloat16 if GPU else torch.float16


@pytest.fixture(autouse=True)
def no_routines_yet(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(routines, "_routines", {})
    monkeypatch.setattr(routines, "_problems", {})
    if not GPU:
        monkeypatch.setattr(routines, "_stream", lambda device: 0)


@pytest.fixture(params=["by address", "through Triton"])
def relaunching(request, monkeypatch):
    start = Launch.start

    def at(address, like):
        if like is None:
            return None
        dtype, shape, stride = like
        size = (1 + sum((n - 1) * step for n, step in zip(shape, stride, strict=True))) * dtype.itemsize
        return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).as_strided(shape, stride)

    def interpreted(launch):
        start(launch)
        likes = [None if t is None else (t.dtype, t.shape, t.stride()) for t in launch.tensors]
        bare = launch._replace(tensors=())
        return lambda _, addresses: start(bare._replace(tensors=tuple(map(at, addresses, likes))))

    if request.param == "through Triton":
        monkeypatch.setattr(Launch, "start", lambda launch: start(launch) and None)
    elif not GPU:
        monkeypatch.setattr(Launch, "start", interpreted)


def counted(monkeypatch):
    calls, linear = [], matmul.linear
    monkeypatch.setattr(matmul, "linear", lambda *args: calls.append(None) or linear(*args))
    return calls


def twins(folder, format, product, rank):
    """The same layer of two blocks, each with its own weight, bias and LoRA."""
    model = load(write(folder, format)[0])
    engine = engine_of(model)
    engine.bind(with_lora(model, lora(weights_of("flux2"), 0.3, rank=rank)) if rank else model)
    # SVDQuant's linear2 has two segments. The other is smaller, and the interpreter is slow.
    name = "single_blocks.{}.linear2" if format == "svdquant" else "double_blocks.{}.img_attn.proj"
    pair = [engine.layers[f"diffusion_model.{name.format(index)}"].to(DEVICE) for index in (0, 1)]
    for layer in pair:
        layer.bias = torch.nn.Parameter(torch.randn(layer.out_features).to(DEVICE, HALF), False)
        layer.configure(Matmul(product, triton_backend()), layer.adapter)
    return pair


def plainly(layer, x, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(routines, "_stream", lambda device: None)
        return layer(x)


def by_routine(call, x):
    return routines.Operands("form", []).run(call, x)


CASES = [("svdquant", "exact", 4), *itertools.product(["gguf", "int8_rotated"], ["exact", "int8"], [0, 4])]
EVERY_CASE = itertools.product(FORMATS, ["exact", "int8", "fp8"], [0, 4])
ON_A_GPU = [pytest.param(*case, marks=pytest.mark.gpu) for case in EVERY_CASE if case not in CASES]


@pytest.mark.parametrize(("format", "product", "rank"), [*CASES, *ON_A_GPU])
def test_one_blocks_routine_gives_the_next_blocks_result(tmp_path, monkeypatch, relaunching, format, product, rank):
    first, second = twins(tmp_path, format, product, rank)
    x, y = (torch.randn(2, 5, first.in_features).to(DEVICE, HALF) for _ in range(2))
    expected = plainly(first, x, monkeypatch), plainly(second, y, monkeypatch)
    calls = counted(monkeypatch)
    with workspace.reused():
        results = first(x), second(y), first(x), second(y)
    assert all(map(torch.equal, results, 2 * expected)) and not torch.equal(*expected)
    assert len(calls) == 1


@pytest.mark.gpu
@pytest.mark.fp8
@pytest.mark.parametrize("format", ["gguf", "fp8"])
def test_a_routine_with_torchs_own_fp8_product(tmp_path, monkeypatch, format):
    monkeypatch.setattr("comfyui_dyno.nodes.kernels.scaled_mm_triton.BRIEF_OPERATIONS", 0)
    test_one_blocks_routine_gives_the_next_blocks_result(tmp_path, monkeypatch, None, format, "fp8", 0)


def test_a_routine_is_not_taken_for_a_call_that_launches_otherwise(tmp_path, monkeypatch):
    variants = [("nvfp4", "int8", 0), ("nvfp4", "exact", 0), ("nvfp4", "exact", 4), ("nvfp4", "exact", 20)]
    made = [twins(tmp_path, *variant)[0] for variant in (*variants, ("gguf", "exact", 0))]
    unbiased = twins(tmp_path, "gguf", "exact", 0)[0]
    unbiased.bias = None
    width = unbiased.in_features
    room = torch.randn(20 * width + 1).to(DEVICE, HALF)
    x = room[: 10 * width].view(10, width)
    others = x[:3], x.view(2, 5, width), room[1 : 10 * width + 1].view(10, width), room[1:].view(10, -1)[:, :width]
    for layer, input in [*((layer, x) for layer in (*made, unbiased)), *((unbiased, other) for other in others)]:
        assert torch.equal(layer(input), plainly(layer, input, monkeypatch))


def _with_the_weight_put_aside(layer, other):
    weight, layer.weight = layer.weight, other.weight
    layer.configure(layer.path, other.adapter)
    layer.weight = weight


CHANGES = {
    "weight": lambda layer, other: setattr(layer, "weight", other.weight),
    "bias": lambda layer, other: setattr(layer, "bias", other.bias),
    "no bias": lambda layer, other: setattr(layer, "bias", None),
    "the bias's data": lambda layer, other: setattr(layer.bias, "data", other.bias.float()),
    "LoRA": lambda layer, other: layer.configure(layer.path, other.adapter),
    "LoRA, with the weight put aside": _with_the_weight_put_aside,
    "no LoRA": lambda layer, other: layer.configure(layer.path, None),
    "product": lambda layer, other: layer.configure(layer.path._replace(precision="int8"), layer.adapter),
    "weight function": lambda layer, other: setattr(layer, "weight_function", [torch.neg]),
    "bias function": lambda layer, other: setattr(layer, "bias_function", [torch.neg]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_has_changed_does_not_repeat_its_last_call(tmp_path, monkeypatch, change):
    layer, other = twins(tmp_path, "gguf", "exact", 4)
    x = torch.randn(10, layer.in_features).to(DEVICE, HALF)
    before, _ = layer(x), other(x)
    with monkeypatch.context() as patch:
        patch.setattr(layer, "run", None)  # an unchanged one takes the short way
        assert torch.equal(layer(x), before)
    CHANGES[change](layer, other)
    after = layer(x)
    assert torch.equal(after, plainly(layer, x, monkeypatch)) and not torch.equal(after, before)


def test_a_paged_weight_repeats_its_call_and_keeps_no_lora_once_released(tmp_path, monkeypatch):
    layer, other = twins(tmp_path, "gguf", "exact", 4)
    x = torch.randn(10, layer.in_features).to(DEVICE, HALF)
    expected, layer._v, paged = plainly(layer, x, monkeypatch), "dynamic VRAM", [layer.weight.clone()]
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda *_, **__: (paged[-1], layer.bias, None))
    assert torch.equal(layer(x), expected)
    with monkeypatch.context() as patch:
        patch.setattr(layer, "_keep_operands", None)
        assert torch.equal(layer(x), expected)
    paged.append(other.weight.clone())
    assert not torch.equal(layer(x), expected)
    factor = weakref.ref(layer.adapter.held_factors[0])
    layer.release()
    gc.collect()
    assert factor() is None


@pytest.mark.parametrize("deed", ["reads a value", "works in place", "reads another tensor", "is random"])
def test_a_call_that_notes_cannot_describe_is_made_each_time(deed):
    other = torch.ones(4, 4, device=DEVICE)
    work = {
        "reads a value": lambda x: torch.cat([x, x]) if x[0, 0].item() > 0 else torch.cat([x]),
        "works in place": lambda x: torch.empty_like(x).copy_(x),
        "reads another tensor": lambda x: torch.mm(x, other),
        "is random": torch.rand_like,
    }[deed]
    made = []
    for value in (1.0, -1.0):
        x = torch.full((4, 4), value, device=DEVICE)
        assert by_routine(lambda x=x: made.append(work(x)) or made[-1], x) is made[-1]
    assert len(made) == 2 and not routines._problems


def test_a_launch_that_the_notes_missed_is_reported_by_the_runs_that_meet_it(tmp_path):
    def unseen(x):
        out = torch.empty_like(x)
        with torch.utils._python_dispatch._disable_current_modes():
            return out.copy_(x)

    def refusals_of(model):
        journal = model.model.dyno_journal = Journal()
        FLUX2.sample(model, steps=1)
        return [finding.evidence for finding in journal.findings if finding.id == "shortcut_refused"]

    def with_that_launch(call, *args, **kwargs):
        for x in torch.randn(3, 64, 64, device=DEVICE):
            assert torch.equal(by_routine(partial(unseen, x), x), x)
        return call(*args, **kwargs)

    model = load(write(tmp_path, "gguf")[0])
    (spoilt := model.clone()).add_wrapper("diffusion_model", with_that_launch)
    for _ in range(2):  # the second run meets the verdict of the first
        (evidence,) = refusals_of(spoilt)
        assert "its result was off by" in evidence
        assert refusals_of(model) == []


def test_a_routine_keeps_no_tensor(tmp_path, monkeypatch):
    if not GPU:  # the interpreter leaves tensors in reference cycles
        monkeypatch.setattr(Launch, "start", lambda launch: launch.tensors[0].zero_() is None or None)
    layer = twins(tmp_path, "gguf", "int8", 4)[0]
    x = torch.randn(10, layer.in_features).to(DEVICE, HALF)
    gc.disable()  # memory has to come back at once
    try:
        kept = [weakref.ref(tensor.untyped_storage()) for tensor in (layer(x), x, layer.scale)]
        x = None
        layer.release()
        assert all(routines._routines.values()) and not any(storage() is not None for storage in kept)
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("compute", ["exact", pytest.param("fast", marks=pytest.mark.fp8)])
@pytest.mark.parametrize("format", FORMATS)
def test_routines_change_no_picture(tmp_path, monkeypatch, format, compute):
    model = load(write(tmp_path, format)[0], compute, "fp8" if compute == "fast" else "auto")
    model = with_lora(model, lora(weights_of("flux2"), 0.3))
    picture = FLUX2.sample(model)
    assert routines._routines and all(routines._routines.values())
    monkeypatch.setattr(routines, "_stream", lambda device: None)
    assert torch.equal(FLUX2.sample(model), picture)


@pytest.mark.gpu
def test_a_cuda_graph_and_autocast_get_the_plain_call(tmp_path, monkeypatch):
    layer = twins(tmp_path, "gguf", "exact", 0)[0]
    x = torch.randn(10, layer.in_features).to(DEVICE, HALF)
    layer(x)
    calls = counted(monkeypatch)
    with torch.autocast("cuda", torch.float16):
        assert layer(x).dtype == torch.float16
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        layer(x)
    assert len(calls) == 2
