# mypy: ignore-errors
"""Unpack a segment in one pass, to 16-bit floats or straight to 8-bit codes."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from . import dequantise
from .decode_triton import decode_bytes, decode_nibbles, decode_small_block, decode_super_block, e4m3, narrow
from .ggml import BLOCK_TYPES
from .launcher import launch
from .packed_weight import LowRank, Segment

_BLOCKS = {name: (block.weights, block.size) for name, block in BLOCK_TYPES.items()}
_BLOCKS |= dict.fromkeys(dequantise.BYTE_TYPES, (1, 1)) | dict.fromkeys(dequantise.NIBBLE_VALUES, (2, 1))


class Tiling(NamedTuple):
    rows: int  # at a time
    cols: int
    turns: int  # downwards, so that what depends on the columns is loaded once
    warps: int
    stages: int


PLAIN = Tiling(16, 256, 1, 4, 1)
WITH_FACTORS = Tiling(64, 64, 4, 4, 1)  # `_as_units` relies on the 64
HELD_RANKS = 64  # of `down`, for all turns


@triton.jit
def _values(
    codes, scales, zeros, row, unit, cols, gain,
    CODEC: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    start, group, scaled = row * (cols // BLOCK * SIZE), row * (cols // GROUP) + unit // (GROUP // 16), gain
    if scales is not None:
        scale = tl.load(scales + group)
        if CODEC == "mxfp8":
            scaled *= (scale.to(tl.int32) << 23).to(tl.float32, bitcast=True)
        elif scale.dtype == tl.uint8:
            scaled *= e4m3(scale.to(tl.int32))
        else:
            scaled *= scale.to(tl.float32)
    if BLOCK == 256:
        values = decode_super_block(codes, start, unit, scaled, CODEC, SIZE)
    elif BLOCK == 32:
        values = decode_small_block(codes, start, unit, scaled, CODEC, SIZE)
    elif BLOCK == 2:
        values = decode_nibbles(codes, start, unit, scaled, CODEC)
    else:
        values = decode_bytes(codes, start, unit, scaled, CODEC)
    if zeros is not None:
        values += (tl.load(zeros + group).to(tl.float32) * gain)[:, None]
    return values


@triton.jit
def _up(up, first_row, rows, rank, start, COUNT: tl.constexpr, HEIGHT: tl.constexpr, WARPS: tl.constexpr):
    m, r = tl.arange(0, HEIGHT), start + tl.arange(0, COUNT)[None, :]
    shuffled = m % 8 + m // 16 % WARPS * 8 + m // 8 % 2 * (8 * WARPS) + m // (16 * WARPS) * (16 * WARPS)
    return tl.load(up + tl.minimum(first_row + shuffled, rows - 1)[:, None] * rank + r, mask=r < rank, other=0.0)


@triton.jit
def _down(down, col, cols, stride, rank, start, COUNT: tl.constexpr):
    r = start + tl.arange(0, COUNT)[:, None]
    tile = tl.load(down + r * stride + col[None, :], mask=(r < rank) & (col < cols)[None, :], other=0.0)
    return tl.reshape(tl.permute(tl.reshape(tile, (COUNT, 4, 8, 2)), (0, 2, 1, 3)), (COUNT, 64))


@triton.jit
def _as_units(product, HEIGHT: tl.constexpr, WARPS: tl.constexpr):
    """Undoes the shuffles of `_up` and `_down`. They make the tensor cores leave each unit with the thread
    that decodes it, which spares the tile a trip through shared memory."""
    parts = tl.reshape(product, (HEIGHT // (16 * WARPS), WARPS, 2, 8, 8, 4, 2))
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3, 5, 4, 6)), (HEIGHT * 4, 16))


@triton.jit(do_not_specialize=["rows", "top"])
def dyno_unpack(
    out, codes, scales, zeros, row_scale, col_scale, out_scale, down, up, rows, cols, top, left, out_stride, rank,
    CODEC: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
    HELD: tl.constexpr, MORE: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr, TURNS: tl.constexpr, WARPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    # Beyond the edge a program repeats the last row or unit, which spares it a mask on every load.
    first_col, place = tl.program_id(0) * WIDTH, tl.arange(0, HEIGHT * WIDTH // 16)
    col, unclamped = first_col + tl.arange(0, WIDTH), first_col // 16 + place % (WIDTH // 16)
    unit = tl.minimum(unclamped, cols // 16 - 1)
    if col_scale is not None:
        across = tl.load(col_scale + col, mask=col < cols)
    if down is not None:
        held = _down(down + left, col, cols, out_stride, rank, 0, HELD)

    for turn in tl.range(TURNS, num_stages=STAGES):
        first_row = (tl.program_id(1) * TURNS + turn) * HEIGHT
        row = tl.minimum(first_row + place // (WIDTH // 16), rows - 1)
        inverse = tl.full(row.shape, 1.0, tl.float32)
        if out_scale is not None:
            inverse /= tl.load(out_scale + top + row)
        gain = inverse if row_scale is None else inverse * tl.load(row_scale + row)
        values = _values(codes, scales, zeros, row, unit, cols, gain, CODEC, BLOCK, SIZE, GROUP)
        if col_scale is not None:
            values *= tl.reshape(tl.broadcast_to(across[None, :], (HEIGHT, WIDTH)), values.shape)
        if down is not None:
            ups = _up(up + top * rank, first_row, rows, rank, 0, HELD, HEIGHT, WARPS)
            added = tl.dot(ups, held, input_precision="ieee")
            if MORE:
                for start in range(HELD, rank, 32):
                    a = _up(up + top * rank, first_row, rows, rank, start, 32, HEIGHT, WARPS)
                    b = _down(down + left, col, cols, out_stride, rank, start, 32)
                    added = tl.dot(a, b, added, input_precision="ieee")
            values += _as_units(added, HEIGHT, WARPS) * inverse[:, None]
        at = out + ((top + row) * out_stride + left + unit * 16)[:, None] + tl.arange(0, 16)[None, :]
        tl.store(at, narrow(values, out.dtype.element_ty), mask=(unit == unclamped)[:, None])


def dequantise_into(
    out: Tensor, segment: Segment, out_scale: Tensor | None = None, factors: LowRank | None = None
) -> None:
    codes, scales, cols = segment.codes, segment.scales, segment.cols
    (rows, row_bytes), (block, size) = codes.shape, _BLOCKS[segment.codec]
    whole_words = cols % 16 == 0 and row_bytes == cols // block * size and codes.data_ptr() % 16 == 0
    if not whole_words or out.numel() >= 2**30:  # offsets have 32 bits
        return dequantise.dequantise_into(out, segment, out_scale, factors)
    (down, up), tile = (factors, WITH_FACTORS) if factors else ((None, None), PLAIN)
    rank, group = down.shape[0] if factors else 0, 16 if scales is None else cols // scales.shape[1]
    ranks = 32 if rank <= 32 else HELD_RANKS, rank > HELD_RANKS
    launch(
        dyno_unpack,
        (-(-cols // tile.cols), -(-rows // (tile.rows * tile.turns)), 1),
        (out, codes, scales, segment.zeros, segment.row_scale, segment.col_scale, out_scale, down, up),
        (rows, cols, segment.top, segment.left, out.stride(0), rank, segment.codec, block, size, group, *ranks, *tile),
        tile.warps,
        tile.stages,
    )
