# mypy: ignore-errors
"""Flash attention on 8-bit codes, over listed blocks. `attention` has the reference, and what launches these."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..host import cards
from . import attention
from .attention import Kernels, Packed, Selection, blocks_of
from .decode_triton import narrow
from .launcher import launch
from .quantise import LARGEST, SMALLEST_PEAK

BLOCK, HEADROOM = tl.constexpr(attention.BLOCK), tl.constexpr(attention.HEADROOM)
LOG2_BLOCK, SMALLEST = tl.constexpr(math.log2(attention.BLOCK)), tl.constexpr(SMALLEST_PEAK)


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    sparse_stages: int  # half of them go to fetching the list of blocks


# Two programs share a multiprocessor, so that one's softmax runs beside the other's products.
HOPPER = Tiling(64, 128, 4, 3, 3)
# Other cards hold K and V in registers too, so a block of wide heads would spill. With fewer rows than the head is
# wide, Triton would split each row among the warps there, and the loop would be half as long again.
SMALL = Tiling(128, 64, 8, 3, 5)


def tiling(device: torch.device, values: torch.dtype, width: int) -> Tiling:
    if cards.capability(device)[0] != cards.HOPPER:
        return SMALL if width > 64 else SMALL._replace(keys=128)
    return HOPPER._replace(keys=64) if values == torch.float16 else HOPPER


@triton.jit
def _narrow(values, dtype: tl.constexpr, ADA: tl.constexpr):
    """On the RTX 40 Triton goes to FP8 by way of float16. Rounding twice puts attention 1% off its reference."""
    if ADA and dtype == tl.float8e4nv:
        codes = tl.inline_asm_elementwise(
            "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; "
            "mov.b32 $0, {a, b}; }",
            "=r,f,f,f,f", [values], tl.uint8, is_pure=True, pack=4,
        )  # fmt: skip
        narrowed = codes.to(dtype, bitcast=True)
    else:
        narrowed = narrow(values, dtype)
    return narrowed


@triton.jit(do_not_specialize=["tokens", "stored"])
def dyno_attention_pack(
    x, codes, scales, pooled, mean, order, tokens, stored, x_head, x_token,
    LARGEST: tl.constexpr, VALUES: tl.constexpr, WIDTH: tl.constexpr, ADA: tl.constexpr,
):  # fmt: skip
    block, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    row, col = tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    token = block * BLOCK + row
    inside = token < tokens
    if order is not None:
        token = tl.load(order + head * tokens + token, mask=inside, other=0)
    tile = tl.load(x + head * x_head + token.to(tl.int64) * x_token + col, mask=inside, other=0.0).to(tl.float32)
    if mean is not None:
        tile = tl.where(inside, tile - tl.load(mean + head * WIDTH + col), 0.0)
    if pooled is not None:
        tl.store(pooled + (head * tl.num_programs(0) + block) * WIDTH + col, tl.sum(tile, axis=0)[None, :] / BLOCK)
    if codes is not None:
        peak, at = tl.maximum(tl.max(tl.abs(tile)), SMALLEST), head * stored + block
        if VALUES:
            scale = tl.ceil(tl.log2(peak)) - HEADROOM
            tile, place = tile * tl.exp2(-scale), col * BLOCK + row
        else:
            scale = peak / LARGEST
            tile, place = tile * (1.0 / scale), row * WIDTH + col
        tl.store(scales + at, scale)
        tl.store(codes + at * (BLOCK * WIDTH) + place, _narrow(tile, codes.dtype.element_ty, ADA))


@triton.jit
def _visit(result, top, total, q, q_scale, k, k_scales, v, v_powers, block, key, bias, ADA: tl.constexpr):
    """One step of the online softmax. V's scale rides in the exponent, where it costs nothing for each score."""
    WIDTH: tl.constexpr = q.shape[1]
    col = tl.arange(0, WIDTH)
    gain, power = q_scale * tl.load(k_scales + block), tl.load(v_powers + block)
    keys = tl.load(k + block * (BLOCK * WIDTH) + (key[None, :] * WIDTH + col[:, None]))
    scores = tl.dot(q, keys, out_dtype=tl.int32).to(tl.float32)
    if bias is None:
        peak = tl.max(scores, axis=1) * gain
        scores *= gain[:, None]
    else:
        scores = scores * gain[:, None] + bias[None, :]
        peak = tl.max(scores, axis=1)
    # A whole number, so that the weights round alike in whatever order the blocks come.
    new_top = tl.maximum(top, tl.ceil(peak + power))
    weights, fade = tl.exp2(scores + (power + HEADROOM - new_top)[:, None]), tl.exp2(top - new_top)
    total = total * fade + tl.sum(weights, axis=1) * tl.exp2(-power)
    values = tl.load(v + block * (BLOCK * WIDTH) + (col[None, :] * BLOCK + key[:, None]))
    if values.dtype == tl.float16:
        result = tl.dot(weights.to(tl.float16), values, result * fade[:, None])
    else:  # FP8 tensor cores sum in fewer bits than float32 has, too few for hundreds of blocks
        result = tl.fma(result, fade[:, None], tl.dot(_narrow(weights, values.dtype, ADA), values))
    return result, new_top, total


@triton.jit(do_not_specialize=["queries", "keys", "stored", "free"])
def dyno_attention(
    out, q, k, k_scales, v, v_powers, v_mean, order, listed, dropped, counts,
    scale, queries, keys, stored, free, q_head, q_token, out_head, out_token,
    LARGEST: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr, PARTS: tl.constexpr, WIDTH: tl.constexpr,
    ADA: tl.constexpr,
):  # fmt: skip
    # Backwards, since the rows that see every block come last, and take longest.
    first, head = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS, tl.program_id(1).to(tl.int64)
    place, col = first + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    token, last = tl.minimum(place, queries - 1), (keys - 1) // BLOCK
    visits = last
    if order is not None:
        token = tl.load(order + head * keys + token)
        line = head * (last + 1) + first // BLOCK
        listed += line * last
        dropped += line * last
        visits = tl.load(counts + line)
    x = tl.load(q + head * q_head + token.to(tl.int64)[:, None] * q_token + col).to(tl.float32)
    x *= tl.cast(scale, tl.float32)
    q_scale = tl.maximum(tl.max(tl.abs(x), axis=1), SMALLEST) / LARGEST
    codes = narrow(x * (1.0 / q_scale)[:, None], k.dtype.element_ty)
    k, v = k + head * stored * (BLOCK * WIDTH), v + head * stored * (BLOCK * WIDTH)
    k_scales, v_powers = k_scales + head * stored, v_powers + head * stored

    result, total = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS,), tl.float32)
    top = tl.full((ROWS,), -float("inf"), tl.float32)
    # The last block may be short, and those after it hold means. Only these few need a mask, which takes registers,
    # so they go first, and in halves.
    for turn in tl.range(2 * last * PARTS, 2 * stored * PARTS, num_stages=1):
        block, key = turn // (2 * PARTS), turn % (2 * PARTS) * (KEYS // 2) + tl.arange(0, KEYS // 2)
        bias = tl.where(key + block * BLOCK < keys, 0.0, -float("inf"))
        if order is not None:
            pooled = (block - last - 1) * BLOCK + key
            stands_in = tl.load(dropped + pooled, mask=(pooled >= 0) & (pooled < free), other=0)
            bias = tl.where(stands_in != 0, LOG2_BLOCK, bias)
        result, top, total = _visit(result, top, total, codes, q_scale, k, k_scales, v, v_powers, block, key, bias, ADA)
    for turn in range(visits * PARTS):
        block = turn // PARTS if order is None else tl.load(listed + turn // PARTS)
        key = turn % PARTS * KEYS + tl.arange(0, KEYS)
        result, top, total = _visit(result, top, total, codes, q_scale, k, k_scales, v, v_powers, block, key, None, ADA)

    result = result * (1.0 / total)[:, None] + tl.load(v_mean + head * WIDTH + col)
    token = place if order is None else token  # which needs no register through the loops
    out += head * out_head + token.to(tl.int64)[:, None] * out_token + col
    tl.store(out, result.to(out.dtype.element_ty), mask=place[:, None] < queries)


def pack_into(
    packed: Packed | None, pooled: Tensor | None, x: Tensor, mean: Tensor | None, order: Tensor | None, values: bool
) -> None:
    heads, tokens, width = x.shape
    codes, scales = packed or (None, None)
    stored, largest = (scales.stride(0), LARGEST.get(codes.dtype, 0.0)) if packed else (0, 0.0)
    tensors = x, codes, scales, pooled, mean, order
    sizes = tokens, stored, *x.stride()[:2], largest, values, width, cards.capability(x.device) == cards.ADA
    launch(dyno_attention_pack, (blocks_of(tokens), heads, 1), tensors, sizes, warps=8)


def attend_into(
    out: Tensor, q: Tensor, k: Packed, v: Packed, v_mean: Tensor, keys: int, scale: float, selection: Selection | None
) -> None:
    (heads, queries, width), tile = q.shape, tiling(q.device, v.codes.dtype, q.shape[2])
    lists, free = (selection[:4], selection.free) if selection else ([None] * 4, 0)
    sizes = (
        scale * math.log2(math.e), queries, keys, k.codes.shape[1], free,
        *q.stride()[:2], *out.stride()[:2], LARGEST[k.codes.dtype],
        tile.rows, tile.keys, attention.BLOCK // tile.keys, width, cards.capability(q.device) == cards.ADA,
    )  # fmt: skip
    stages = tile.sparse_stages if selection else tile.stages
    tensors = out, q, *k, *v, v_mean, *lists
    launch(dyno_attention, (-(-queries // tile.rows), heads, 1), tensors, sizes, tile.warps, stages)


TRITON = Kernels(pack_into, attend_into)
