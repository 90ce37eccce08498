# mypy: ignore-errors
"""The passes over the tokens that choose sparse attention's blocks. `sparsity` has the reference of each, and says what
it gives. They only steer a choice, so their matmuls are in float16."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..host import cards
from . import attention, sparsity
from .launcher import launch

BLOCK, SAMPLED = tl.constexpr(attention.BLOCK), tl.constexpr(sparsity.SAMPLED)
POWER_STEPS, POSITIONS = tl.constexpr(sparsity.POWER_STEPS), tl.constexpr(sparsity.POSITIONS)
REGION, CHUNK, TINY = tl.constexpr(sparsity.REGION), tl.constexpr(64), tl.constexpr(1e-30)


@triton.jit
def _rows(x, token, x_token, WIDTH: tl.constexpr):
    return tl.load(x + token.to(tl.int64)[:, None] * x_token + tl.arange(0, WIDTH)[None, :]).to(tl.float32)


@triton.jit(do_not_specialize=["padded"])
def dyno_sparsity_axes(axes, offsets, k, order, parts, padded, k_head, k_token, WIDTH: tl.constexpr):
    """At a part's first block. A key's product with the axis, plus the offset, is its position."""
    block, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    if tl.load(parts + 2 * block) == block:
        stride = tl.load(parts + 2 * block + 1) * BLOCK // SAMPLED
        token = tl.load(order + head * padded + block * BLOCK + tl.arange(0, SAMPLED) * stride)
        sample = _rows(k + head * k_head, token, k_token, WIDTH)
        mean = tl.sum(sample, axis=0) / SAMPLED
        sample -= mean[None, :]
        distances = tl.sum(sample * sample, axis=1)
        axis = tl.sum(tl.where((distances == tl.max(distances))[:, None], sample, 0.0), axis=0)
        for _ in range(POWER_STEPS):
            axis = tl.sum(tl.sum(sample * axis[None, :], axis=1)[:, None] * sample, axis=0)
            axis /= tl.maximum(tl.sqrt(tl.sum(axis * axis)), TINY)
        along = tl.sum(sample * axis[None, :], axis=1)
        axis *= (POSITIONS / 8) / tl.maximum(tl.sqrt(tl.sum(along * along) / SAMPLED), TINY)
        line = head * tl.num_programs(0) + block
        tl.store(axes + line * WIDTH + tl.arange(0, WIDTH), axis)
        tl.store(offsets + line, -tl.sum(mean * axis) + POSITIONS / 2)


@triton.jit(do_not_specialize=["padded"])
def dyno_sparsity_positions(out, axes, offsets, k, order, parts, padded, k_head, k_token, WIDTH: tl.constexpr):
    block, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    first, place = tl.load(parts + 2 * block), head * padded + block * BLOCK + tl.arange(0, BLOCK)
    line = head * tl.num_programs(0) + first
    keys = _rows(k + head * k_head, tl.load(order + place), k_token, WIDTH)
    position = tl.sum(keys * tl.load(axes + line * WIDTH + tl.arange(0, WIDTH))[None, :], axis=1) + tl.load(
        offsets + line
    )
    position = tl.minimum(tl.maximum(position.to(tl.int32), 0), POSITIONS - 1)
    tl.store(out + place, (position + first % REGION * POSITIONS).to(tl.int16))


@triton.jit(do_not_specialize=["tokens"])
def dyno_sparsity_moments(means, variances, x, order, tokens, x_head, x_token, WIDTH: tl.constexpr):
    block, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    tile = _rows(
        x + head * x_head, tl.load(order + head * tokens + block * BLOCK + tl.arange(0, BLOCK)), x_token, WIDTH
    )
    mean, at = tl.sum(tile, axis=0) / BLOCK, (head * tl.num_programs(0) + block) * WIDTH + tl.arange(0, WIDTH)
    tile -= mean[None, :]
    tl.store(means + at, mean)
    tl.store(variances + at, tl.sum(tile * tile, axis=0) / BLOCK)


@triton.jit
def _scores(tile, means, other, blocks):
    """Of a block's tokens with the means of some others."""
    WIDTH: tl.constexpr = tile.shape[1]
    means += tl.minimum(other, blocks - 1)[None, :] * WIDTH + tl.arange(0, WIDTH)[:, None]
    return tl.dot(tile, tl.load(means))


@triton.jit(do_not_specialize=["tokens"])
def dyno_sparsity_weights(
    by_query, by_key, q, k, order, q_means, k_means, centre, scale, tokens, q_head, q_token, k_head, k_token,
    WIDTH: tl.constexpr,
):  # fmt: skip
    block, blocks, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    token = tl.load(order + head * tokens + block * BLOCK + tl.arange(0, BLOCK))
    q_means, k_means, line = q_means + head * blocks * WIDTH, k_means + head * blocks * WIDTH, head * blocks + block
    scale = tl.cast(scale, tl.float32)

    tile = (_rows(q + head * q_head, token, q_token, WIDTH) * scale).to(tl.float16)
    top, total = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for first in range(0, blocks, CHUNK):
        other = first + tl.arange(0, CHUNK)
        scores = tl.where((other < blocks)[None, :], _scores(tile, k_means, other, blocks), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        top, total = new_top, total * tl.exp2(top - new_top) + tl.sum(tl.exp2(scores - new_top[:, None]), axis=1)
    top += tl.log2(total * BLOCK)
    for first in range(0, blocks, CHUNK):
        other = first + tl.arange(0, CHUNK)
        weights = tl.sum(tl.exp2(_scores(tile, k_means, other, blocks) - top[:, None]), axis=0)
        tl.store(by_query + line * blocks + other, weights, mask=other < blocks)

    centre = tl.load(centre + head * WIDTH + tl.arange(0, WIDTH))[None, :]
    keys = tl.trans(((_rows(k + head * k_head, token, k_token, WIDTH) - centre) * scale).to(tl.float16))
    for first in range(0, blocks, CHUNK):
        other = first + tl.arange(0, CHUNK)
        means = tl.load(q_means + tl.minimum(other, blocks - 1)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
        with_keys = tl.dot(means, keys)
        peak = tl.max(with_keys, axis=1)
        sums = peak + tl.log2(tl.sum(tl.exp2(with_keys - peak[:, None]), axis=1))
        tl.store(by_key + line * blocks + other, sums, mask=other < blocks)


@triton.jit(do_not_specialize=["tokens", "queries"])
def dyno_sparsity_blockwise(
    sums, out, q, k, v, order, k_centre, v_centre, scale, tokens, queries, k_head, k_token, v_head, v_token,
    ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Laid out as flash attention is. With the keys as the matmuls' rows, ptxas 12.8 gave Hopper's tensor cores an
    address that it had never set."""
    block, blocks, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    line, col = head * queries + tl.minimum(tl.arange(0, ROWS), queries - 1), tl.arange(0, WIDTH)[None, :]
    tile = (_rows(q, line, WIDTH, WIDTH) * tl.cast(scale, tl.float32)).to(tl.float16)
    top, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    result = tl.zeros((ROWS, WIDTH), tl.float32)
    for first in range(0, BLOCK, KEYS):
        place = block * BLOCK + first + tl.arange(0, KEYS)
        token = tl.load(order + head * tokens + tl.minimum(place, tokens - 1))
        keys = _rows(k + head * k_head, token, k_token, WIDTH) - tl.load(k_centre + head * WIDTH + col)
        scores = tl.where((place < tokens)[None, :], tl.dot(tile, tl.trans(keys.to(tl.float16))), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - new_top[:, None]).to(tl.float16), tl.exp2(top - new_top)
        top, total = new_top, total * fade + tl.sum(weights.to(tl.float32), axis=1)
        if out is not None:
            values = _rows(v + head * v_head, token, v_token, WIDTH) - tl.load(v_centre + head * WIDTH + col)
            result = tl.dot(weights, values.to(tl.float16), result * fade[:, None])
    tl.store(sums + line * blocks + block, top + tl.log2(total))
    if out is not None:
        result *= (1.0 / total)[:, None]
        tl.store(out + (line * blocks + block)[:, None] * WIDTH + col, result.to(out.dtype.element_ty))


def _by_rows(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()


def positions_into(out: Tensor, k: Tensor, order: Tensor, parts: Tensor) -> None:
    k, grid = _by_rows(k), (len(parts), len(k), 1)
    axes, offsets = (k.new_empty((len(k), len(parts), width), dtype=torch.float32) for width in (k.shape[2], 1))
    sizes = order.shape[1], *k.stride()[:2], k.shape[2]
    launch(dyno_sparsity_axes, grid, (axes, offsets, k, order, parts), sizes, warps=2)
    launch(dyno_sparsity_positions, grid, (out, axes, offsets, k, order, parts), sizes)


def moments_into(means: Tensor, variances: Tensor, x: Tensor, order: Tensor) -> None:
    (heads, blocks, width), x = means.shape, _by_rows(x)
    sizes = x.shape[1], *x.stride()[:2], width
    launch(dyno_sparsity_moments, (blocks, heads, 1), (means, variances, x, order), sizes, warps=2)


def weights_into(
    by_query: Tensor, by_key: Tensor, q: Tensor, k: Tensor, order: Tensor, q_means: Tensor, k_means: Tensor,
    centre: Tensor, scale: float,
) -> None:  # fmt: skip
    (heads, blocks, width), q, k = q_means.shape, _by_rows(q), _by_rows(k)
    tensors = by_query, by_key, q, k, order, q_means.half(), (k_means - centre[:, None]).to(torch.float16), centre
    sizes = scale, q.shape[1], *q.stride()[:2], *k.stride()[:2], width
    launch(dyno_sparsity_weights, (blocks, heads, 1), tensors, sizes, stages=2)


def blockwise_into(
    sums: Tensor, out: Tensor | None, q: Tensor, k: Tensor, v: Tensor, order: Tensor, centres: tuple[Tensor, Tensor],
    scale: float,
) -> None:  # fmt: skip
    """Of up to a block of queries."""
    (heads, queries, blocks), k, v = sums.shape, _by_rows(k), _by_rows(v)
    rows = 64 if queries <= 64 else attention.BLOCK
    keys = 64 if cards.capability(k.device)[0] == cards.HOPPER else 32  # other cards hold them in registers
    sizes = scale, k.shape[1], queries, *k.stride()[:2], *v.stride()[:2], rows, keys, k.shape[2]
    tensors = sums, out, q.contiguous(), k, v, order, *centres
    launch(dyno_sparsity_blockwise, (blocks, heads, 1), tensors, sizes, warps=rows // 16, stages=1)


TRITON = sparsity.Kernels(positions_into, moments_into, weights_into, blockwise_into)
