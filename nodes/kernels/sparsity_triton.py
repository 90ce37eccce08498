# mypy: ignore-errors
"""The passes over the tokens that choose sparse attention's blocks. `sparsity` has the reference of each, and says what
it gives. They only steer a choice, so their matmuls are in float16."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import attention, sparsity
from .launcher import launch

BLOCK, SAMPLED = tl.constexpr(attention.BLOCK), tl.constexpr(sparsity.SAMPLED)
POWER_STEPS, POSITIONS = tl.constexpr(sparsity.POWER_STEPS), tl.constexpr(sparsity.POSITIONS)
CHUNK, TINY = tl.constexpr(64), tl.constexpr(1e-30)


@triton.jit
def _rows(x, token, x_token, WIDTH: tl.constexpr):
    return tl.load(x + token.to(tl.int64)[:, None] * x_token + tl.arange(0, WIDTH)[None, :]).to(tl.float32)


@triton.jit
def dyno_sparsity_positions(out, k, order, parts, k_head, k_token, WIDTH: tl.constexpr):
    block, blocks, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    first, count = tl.load(parts + 2 * block), tl.load(parts + 2 * block + 1)
    k, start, row = k + head.to(tl.int64) * k_head, head * blocks * BLOCK, tl.arange(0, SAMPLED)
    sample = _rows(k, tl.load(order + start + first * BLOCK + row * (count * BLOCK // SAMPLED)), k_token, WIDTH)
    mean = tl.sum(sample, axis=0)[None, :] / SAMPLED
    sample -= mean
    distances = tl.sum(sample * sample, axis=1)
    axis = tl.sum(tl.where((distances == tl.max(distances))[:, None], sample, 0.0), axis=0)
    for _ in tl.static_range(POWER_STEPS):
        axis = tl.sum(tl.sum(sample * axis[None, :], axis=1)[:, None] * sample, axis=0)
        axis /= tl.maximum(tl.sqrt(tl.sum(axis * axis)), TINY)
    along = tl.sum(sample * axis[None, :], axis=1)
    deviation = tl.maximum(tl.sqrt(tl.sum(along * along) / SAMPLED), TINY)
    for half in tl.static_range(BLOCK // SAMPLED):
        place = start + block * BLOCK + half * SAMPLED + row
        along = tl.sum((_rows(k, tl.load(order + place), k_token, WIDTH) - mean) * axis[None, :], axis=1)
        position = tl.minimum(tl.maximum(((along / deviation + 4) * (POSITIONS / 8)).to(tl.int32), 0), POSITIONS - 1)
        tl.store(out + place, position + (head * blocks + first) * POSITIONS)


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
    sums, out, q, k, v, order, centre, scale, tokens, queries, k_head, k_token, v_head, v_token, WIDTH: tl.constexpr
):
    block, blocks, head = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    place, col = block * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)[None, :]
    token, inside = tl.load(order + head * tokens + place, mask=place < tokens, other=0), place < tokens
    keys = (_rows(k + head * k_head, token, k_token, WIDTH) - tl.load(centre + head * WIDTH + col)).to(tl.float16)
    if out is not None:
        values = tl.where(inside[:, None], _rows(v + head * v_head, token, v_token, WIDTH), 0.0)
        values = (values - tl.sum(values, axis=0)[None, :] / BLOCK).to(tl.float16)
    for first in range(0, queries, CHUNK // 2):
        line = head * queries + tl.minimum(first + tl.arange(0, CHUNK // 2), queries - 1)
        tile = (_rows(q, line, WIDTH, WIDTH) * tl.cast(scale, tl.float32)).to(tl.float16)
        scores = tl.where(inside[:, None], tl.dot(keys, tl.trans(tile)), -float("inf"))
        top = tl.max(scores, axis=0)
        weights = tl.exp2(scores - top[None, :])
        total = tl.sum(weights, axis=0)
        tl.store(sums + line * blocks + block, top + tl.log2(total))
        if out is not None:
            result = tl.dot(tl.trans(values), weights.to(tl.float16)) / total[None, :]
            tl.store(out + (line * blocks + block)[None, :] * WIDTH + tl.trans(col), result.to(out.dtype.element_ty))


def _by_rows(x: Tensor) -> Tensor:
    return x if x.stride(2) == 1 else x.contiguous()


def positions_into(out: Tensor, k: Tensor, order: Tensor, parts: Tensor) -> None:
    k = _by_rows(k)
    launch(dyno_sparsity_positions, (len(parts), len(k), 1), (out, k, order, parts), (*k.stride()[:2], k.shape[2]))


def moments_into(means: Tensor, variances: Tensor, x: Tensor, order: Tensor) -> None:
    (heads, blocks, width), x = means.shape, _by_rows(x)
    sizes = x.shape[1], *x.stride()[:2], width
    launch(dyno_sparsity_moments, (blocks, heads, 1), (means, variances, x, order), sizes, warps=8)


def weights_into(
    by_query: Tensor, by_key: Tensor, q: Tensor, k: Tensor, order: Tensor, q_means: Tensor, k_means: Tensor,
    centre: Tensor, scale: float,
) -> None:  # fmt: skip
    (heads, blocks, width), q, k = q_means.shape, _by_rows(q), _by_rows(k)
    tensors = by_query, by_key, q, k, order, q_means.half(), (k_means - centre[:, None]).to(torch.float16), centre
    sizes = scale, q.shape[1], *q.stride()[:2], *k.stride()[:2], width
    launch(dyno_sparsity_weights, (blocks, heads, 1), tensors, sizes, stages=2)


def blockwise_into(
    sums: Tensor, out: Tensor | None, q: Tensor, k: Tensor, v: Tensor, order: Tensor, centre: Tensor, scale: float
) -> None:
    (heads, queries, blocks), k, v = sums.shape, _by_rows(k), _by_rows(v)
    sizes = scale, k.shape[1], queries, *k.stride()[:2], *v.stride()[:2], k.shape[2]
    tensors = sums, out, q.contiguous(), k, v, order, centre
    launch(dyno_sparsity_blockwise, (blocks, heads, 1), tensors, sizes, warps=8, stages=1)


TRITON = sparsity.Kernels(positions_into, moments_into, weights_into, blockwise_into)
