"""The reference and the Triton kernels are each held to attention in float64."""

import math

import pytest
import torch

from comfyui_dyno.nodes.kernels import sparsity
from comfyui_dyno.nodes.kernels.attention import BLOCK, PRECISIONS, REFERENCE, attend
from comfyui_dyno.nodes.levers.attention.lossy import rank
from comfyui_dyno.nodes.levers.attention.token_order import token_order
from comfyui_dyno.profiling.quality import relative_error
from support.attention import in_float64, local

attention_triton = pytest.importorskip("comfyui_dyno.nodes.kernels.attention_triton")

pytestmark = [pytest.mark.also_gpu, pytest.mark.rtx]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# On noise, where nothing averages out. An FP8 operand is 2.7% off, and an int8 block under 1%.
BOUNDS = {"int8+fp16": 0.015, "int8+fp8": 0.045}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def by_both(precision, q, k, v, scale=None, selection=None):
    """The Triton kernels' result, once it has agreed with the reference's."""
    found, expected = (
        attend(kernels, PRECISIONS[precision], q, k, v, scale, selection)
        for kernels in (attention_triton.TRITON, REFERENCE)
    )
    assert found.dtype == q.dtype and relative_error(found, expected) < (0.01 if q.is_cuda else 0.002)
    return found


def with_means_for_the_rest(q, k, v, selection):
    """Sparse attention as it is defined: a key in a block that is left out becomes that block's mean."""
    out, free = torch.empty_like(q, dtype=torch.float64), selection.free
    for head, order in enumerate(selection.order[0].long()):
        for tokens, dropped in zip(order.split(BLOCK), selection.dropped[0, head, :, :free].bool(), strict=True):
            keys, values = (x[0, head, order].double() for x in (k, v))
            for blocks in (x[: free * BLOCK].view(free, BLOCK, -1) for x in (keys, values)):
                blocks[dropped] = blocks[dropped].mean(dim=1, keepdim=True)
            out[0, head, tokens] = in_float64(q[:1, head, None, tokens], keys, values)[0, 0]
    return out


@pytest.mark.parametrize(
    ("precision", "dtype", "width", "queries", "keys"),
    [
        ("int8+fp8", torch.float16, 128, 150, 300),
        ("int8+fp8", torch.float32, 64, 128, 256),
        ("int8+fp16", torch.float32, 64, 5, 7),
    ],
)
def test_every_block_in_8_bits(precision, dtype, width, queries, keys):
    q, (k, v) = noise(2, queries, 2, width).transpose(1, 2), noise(2, 2, 2, keys, width)
    q, k, v = (x.to(DEVICE, dtype) for x in (q, k, v))
    found = by_both(precision, q, k, v, 0.08)
    assert found.stride() == q.stride() and relative_error(found, in_float64(q, k, v, 0.08)) < BOUNDS[precision]


@pytest.mark.fp8
def test_large_means_and_blocks_of_very_different_sizes_cost_no_precision():
    q, k, v = noise(3, 1, 1, 384, 64).to(DEVICE)
    v[:, :, :128] *= 1e-4
    v[:, :, 256:] = 0
    found = by_both("int8+fp16", q, k + 100 * noise(64).to(DEVICE), 1e6 * (v + 30))
    assert relative_error(found / 1e6 - 30, in_float64(q, k, v)) < BOUNDS["int8+fp16"]
    assert not by_both("int8+fp8", 0 * q, 0 * k, 0 * v).any()


@pytest.mark.parametrize("tiling", [attention_triton.SMALL, attention_triton.HOPPER])
def test_blocks_that_are_left_out_count_by_their_means(monkeypatch, tiling):
    if DEVICE.type == "cpu":
        monkeypatch.setattr(attention_triton, "tiling", lambda *_: tiling)
    q, k, v = (x.to(DEVICE) for x in local((2, 16, 20), before=10, sharpness=3.0))
    v += k  # so that the means matter
    selection = rank(q, k, v, None, token_order(650, (2, 16, 20), False, DEVICE)).select(0.6)
    assert len(selection.visits[..., : selection.free].unique()) > 1
    found, expected = by_both("int8+fp16", q, k, v, None, selection), with_means_for_the_rest(q, k, v, selection)
    assert relative_error(found, expected) < 0.01 < 0.05 < relative_error(expected, in_float64(q, k, v))
    assert relative_error(found[:, :, :10], in_float64(q, k, v)[:, :, :10]) < 0.015


def test_more_means_than_one_block_holds(monkeypatch):
    """As from 16,384 tokens on, which the interpreter would take minutes over: only the first rows are computed."""
    tokens, calls = 131 * BLOCK, []
    q, k, v = noise(3, 1, 1, tokens, 64).to(DEVICE)
    v += torch.arange(tokens, device=DEVICE)[:, None] // BLOCK - 65
    ungrouped = sparsity.REFERENCE._replace(positions_into=lambda positions, *_: positions.zero_())
    order = sparsity.TokenOrder(torch.arange(tokens, device=DEVICE).int(), 130)
    selection = sparsity.rank(ungrouped, q, k, v, None, order).select(0.001)
    kernels = REFERENCE._replace(attend_into=lambda *call: calls.append(call))
    attend(kernels, PRECISIONS["int8+fp16"], q, k, v, None, selection)
    ((out, queries, *rest),) = calls
    attention_triton.attend_into(out, queries[:, :BLOCK], *rest)
    for x in (k, v):
        middle = x[0, 0, BLOCK:-BLOCK].view(-1, BLOCK, 64)
        middle[:] = middle.mean(dim=1, keepdim=True)
    assert (out[:, :BLOCK] - in_float64(q[:, :, :BLOCK], k, v)).abs().max() < 0.03  # a lost block would be 0.5


@pytest.mark.parametrize(
    ("before", "after", "grid_last"), [(0, 0, False), (77, 0, True), (77, 0, False), (40, 37, False)]
)
def test_a_block_holds_neighbours_and_no_condition_token_is_in_a_free_one(before, after, grid_last):
    grid = 9, 30, 52
    order, free = token_order(tokens := before + math.prod(grid) + after, grid, grid_last, torch.device("cpu"))
    assert sorted(order.tolist()) == list(range(tokens)) and free >= math.prod(grid) // BLOCK - 1
    own = order[: free * BLOCK].long() - before
    assert own.min() >= 0 and own.max() < math.prod(grid)
    places = torch.stack(torch.unravel_index(own, grid), dim=1).view(free, BLOCK, 3)
    assert (places.amax(dim=1) - places.amin(dim=1) + 1).amax(dim=1).median() <= 8  # in rows it would be 52


def test_there_is_no_order_where_the_grid_cannot_be_found():
    cpu = torch.device("cpu")
    assert [token_order(n, grid, False, cpu) for n, grid in ((4096, None), (1024, (64, 64)), (8200, (64, 64)))] == [
        None
    ] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("density", [None, 0.25])
def test_a_videos_size_in_bfloat16_within_a_tenth_more_memory(precision, density):
    grid = 21, 30, 52
    q, k, v = (x.to(DEVICE, torch.bfloat16) for x in local(grid, sharpness=20.0, heads=10, width=128))
    order, last = token_order(q.shape[2], grid, False, DEVICE), (slice(None), slice(-1, None))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    selection = density and rank(q, k, v, None, order).select(density)
    found = attend(attention_triton.TRITON, PRECISIONS[precision], q, k, v, None, selection)
    assert torch.cuda.max_memory_allocated() - before - q.nbytes <= 0.1 * 4 * q.nbytes
    one_head = q[last], k[last], v[last]
    by_both(precision, *one_head, None, selection and selection.of(last))
    if selection:  # even in float64, leaving out three blocks in four puts these inputs off
        assert selection.share == pytest.approx(density, abs=0.02)
        assert relative_error(found[last], with_means_for_the_rest(*one_head, selection.of(last))) < BOUNDS[precision]
    else:
        assert relative_error(found[:, :, ::301], in_float64(q[:, :, ::301], k, v)) < BOUNDS[precision]
