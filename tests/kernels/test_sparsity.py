"""Choosing sparse attention's blocks. Each kernel is held to its reference, and the choice to what it is for."""

import math

import pytest
import torch

from comfyui_dyno.nodes.kernels import attention, sparsity
from comfyui_dyno.nodes.kernels.attention import BLOCK, PRECISIONS
from comfyui_dyno.nodes.kernels.sparsity import REFERENCE, TokenOrder, rank
from comfyui_dyno.nodes.levers.attention.sample import Sample
from comfyui_dyno.profiling.quality import relative_error
from support.attention import in_float64, local

TRITON = pytest.importorskip("comfyui_dyno.nodes.kernels.sparsity_triton").TRITON

pytestmark = [pytest.mark.also_gpu, pytest.mark.rtx]

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
both = pytest.mark.parametrize("kernels", [REFERENCE, TRITON], ids=["reference", "Triton"])


def as_they_lie(tokens):
    return TokenOrder(torch.arange(tokens, device=DEVICE).int(), (tokens - 1) // BLOCK)


def scattered(kinds, heads=2, width=64, seed=0):
    """q, k and v, and each token's kind. It attends to its own, which lies all over the sequence, and otherwise in
    each head. Nine tokens of text follow."""
    generator = torch.Generator().manual_seed(seed)
    kind = torch.rand(heads, kinds * BLOCK, generator=generator).argsort() // BLOCK
    centres = torch.randn(kinds, width, generator=generator) * 1.2
    q, k, v = torch.randn(3, 1, heads, kinds * BLOCK + 9, width, generator=generator)
    for x in (q, k):
        x[0, :, :-9] = centres[kind] + x[0, :, :-9] / 4
    return (*(x.transpose(1, 2).contiguous().to(DEVICE).transpose(1, 2) for x in (q, k, v)), kind.to(DEVICE))


@both
def test_like_tokens_end_up_in_one_block_wherever_they_lie(kernels):
    q, k, v, kind = scattered(5)
    order = sparsity.grouped(kernels, k[0] + 50, as_they_lie(k.shape[2])).long()
    assert (order.sort().values == torch.arange(k.shape[2], device=DEVICE)).all()
    assert (order[:, -9:] >= 5 * BLOCK).all()
    blocks = kind.take_along_dim(order[:, :-9], dim=1).view(2, 5, BLOCK)
    assert (blocks == blocks.median(dim=2, keepdim=True).values).float().mean() > 0.9  # by chance, a fifth


@both
@pytest.mark.parametrize("value", [0.0, math.nan, math.inf, 1e30])
def test_whatever_the_keys_hold_every_token_keeps_a_place(kernels, value):
    k = torch.randn(2, 3 * BLOCK + 1, 64, device=DEVICE)
    k[0], k[1, ::7] = value, value
    order = sparsity.grouped(kernels, k, as_they_lie(k.shape[1]))
    assert (order.sort().values == torch.arange(k.shape[1], device=DEVICE)).all()


def test_a_token_stays_in_its_region():
    k = torch.randn(1, 2 * sparsity.REGION * BLOCK + 1, 64, device=DEVICE)
    first = sparsity.grouped(REFERENCE, k, as_they_lie(k.shape[1]))[0, : sparsity.REGION * BLOCK]
    assert first.max() < len(first) and (first.diff() < 0).any()


@pytest.mark.parametrize(("blocks", "width"), [(3, 128), (66, 64)] if DEVICE.type == "cuda" else [(3, 64)])
def test_the_kernels_rank_and_forecast_as_the_reference_does(blocks, width):
    q, k, v = (x / 2 for x in scattered(blocks, width=width)[:3])
    k += 20
    ours, expected = (
        rank(kernels._replace(positions_into=REFERENCE.positions_into), q, k, v, 0.1, as_they_lie(q.shape[2]))
        for kernels in (TRITON, REFERENCE)
    )
    assert torch.allclose(ours.k_means, expected.k_means, atol=1e-4)
    # Where two blocks swap ranks, their importance differs by more.
    assert torch.isclose(ours.importance, expected.importance, atol=0.05).float().mean() > 0.98
    sample, densities = Sample(q, k, v, 0.1, 0), (0.1, 0.6)
    assert sample.forecast(expected._replace(kernels=TRITON), densities) == pytest.approx(
        sample.forecast(expected, densities), rel=0.01
    )


def test_a_head_that_needs_more_blocks_gets_them_from_one_that_needs_fewer():
    q, k, v, _ = scattered(8)
    q[0, 1] = torch.randn(q.shape[2:], generator=torch.Generator().manual_seed(1)).to(DEVICE)
    selection = rank(REFERENCE, q, k, v, None, as_they_lie(q.shape[2])).select(0.5)
    sharp, diffuse = selection.visits[0, :, :8].float().mean(dim=1).tolist()
    assert diffuse >= 3 * sharp and sharp + diffuse == 8
    assert selection.share == pytest.approx((32 + 17) / 81)  # the text's block sees and is seen by all


def test_attention_that_no_tile_could_hold_is_sparse_once_grouped():
    q, k, v, _ = scattered(8)
    ungrouped, errors = REFERENCE._replace(positions_into=lambda positions, *_: positions.zero_()), []
    for kernels in (REFERENCE, ungrouped):
        selection = rank(kernels, q, k, v, None, as_they_lie(q.shape[2])).select(0.4)
        found = attention.attend(attention.REFERENCE, PRECISIONS["int8+fp16"], q, k, v, None, selection)
        errors.append(relative_error(found, in_float64(q, k, v)))
    assert errors[0] < 0.1 and errors[1] > 0.5


def test_a_head_that_attends_by_place_keeps_its_tiles_beside_one_that_is_grouped():
    q, k, v, _ = scattered(8)
    for x, by_place in zip((q, k), local((1, 8 * BLOCK), after=9), strict=False):
        x[0, 0] = by_place[0, 0]
    tiles = as_they_lie(q.shape[2])
    assert (rank(REFERENCE, q, k, v, None, tiles).order[0] == tiles.tokens).all(dim=1).tolist() == [True, False]


def test_each_picture_of_a_batch_gets_the_blocks_that_it_would_get_alone():
    pictures = [scattered(4, seed=seed)[:3] for seed in (0, 1)]
    pictures[1][2].mul_(100)
    order = as_they_lie(4 * BLOCK + 9)
    together = rank(REFERENCE, *map(torch.cat, zip(*pictures, strict=True)), None, order).select(0.5)
    for dropped, picture in zip(together.dropped, pictures, strict=True):
        assert torch.equal(dropped, rank(REFERENCE, *picture, None, order).select(0.5).dropped[0])
