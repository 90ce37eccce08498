# mypy: ignore-errors
"""Unpack a segment in one pass, to 16-bit floats or straight to 8-bit codes."""

import triton
import triton.language as tl
from torch import Tensor

from ..weights import LowRank, Segment
from . import reference
from .decode_triton import decode_bytes, decode_nibbles, decode_small_block, decode_super_block, e4m3, narrow
from .ggml import BLOCK_TYPES

_BLOCKS = {name: (block.weights, block.size) for name, block in BLOCK_TYPES.items()}
_BLOCKS |= dict.fromkeys(reference.BYTE_TYPES, (1, 1)) | dict.fromkeys(reference.NIBBLE_VALUES, (2, 1))
UNITS = 256  # of 16 weights, for one program
TILE = (64, 64)  # rows and columns for one program, when it has factors to multiply


@triton.jit
def _values(
    codes, scales, zeros, unit, CODEC: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr
):
    if BLOCK == 256:
        values = decode_super_block(codes, unit, CODEC, SIZE)
    elif BLOCK == 32:
        values = decode_small_block(codes, unit, CODEC, SIZE)
    elif BLOCK == 2:
        values = decode_nibbles(codes, unit, CODEC)
    else:
        values = decode_bytes(codes, unit, CODEC)
    if scales is not None:
        scale = tl.load(scales + unit // (GROUP // 16))
        if scale.dtype == tl.uint8:
            values *= e4m3(scale.to(tl.int32))[:, None]
        else:
            values *= scale.to(tl.float32)[:, None]
    if zeros is not None:
        values += tl.load(zeros + unit // (GROUP // 16)).to(tl.float32)[:, None]
    return values


@triton.jit(do_not_specialize=["rows", "top"])
def dyno_unpack(
    out, codes, scales, zeros, row_scale, col_scale, out_scale, down, up, rows, cols, top, left, out_stride, rank,
    CODEC: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    # Beyond the edge a program repeats the last row or unit, which spares it a mask on every load.
    across = cols // 16
    if down is None:  # a run of units, wherever the rows end
        unit = tl.minimum(tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), rows * across - 1)
        row = unit // across
        col = ((unit - row * across) * 16)[:, None] + tl.arange(0, 16)[None, :]
        values = _values(codes, scales, zeros, unit, CODEC, BLOCK, SIZE, GROUP)
    else:  # a tile
        row = tl.minimum(tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT), rows - 1)
        col = (tl.program_id(0) * WIDTH + tl.arange(0, WIDTH))[None, :]
        place = tl.arange(0, HEIGHT * WIDTH // 16)
        unit = tl.minimum(tl.program_id(1) * HEIGHT + place // (WIDTH // 16), rows - 1) * across
        unit += tl.minimum(tl.program_id(0) * (WIDTH // 16) + place % (WIDTH // 16), across - 1)
        values = tl.reshape(_values(codes, scales, zeros, unit, CODEC, BLOCK, SIZE, GROUP), (HEIGHT, WIDTH))

    inside = col < cols
    if row_scale is not None:
        values *= tl.load(row_scale + row)[:, None]
    if col_scale is not None:
        values *= tl.load(col_scale + col, mask=inside)
    if down is not None:
        added = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for start in range(0, rank, 32):
            r = start + tl.arange(0, 32)
            a = tl.load(up + (top + row)[:, None] * rank + r[None, :], mask=r[None, :] < rank, other=0.0)
            b = tl.load(down + r[:, None] * out_stride + left + col, mask=(r[:, None] < rank) & inside, other=0.0)
            added = tl.dot(a, b, added, input_precision="ieee")
        values += added
    if out_scale is not None:
        values *= (1.0 / tl.load(out_scale + top + row))[:, None]
    tl.store(out + ((top + row) * out_stride + left)[:, None] + col, narrow(values, out.dtype.element_ty), mask=inside)


def unpack_into(out: Tensor, segment: Segment, out_scale: Tensor | None = None, factors: LowRank | None = None) -> None:
    rows, cols = segment.rows, segment.cols
    if cols % 16 or out.numel() >= 2**30:  # beyond whole units and 32-bit offsets
        return reference.unpack_into(out, segment, out_scale, factors)
    if factors is None:
        down, up, rank, tile, grid = None, None, 0, (UNITS, 16), (-(-rows * cols // (16 * UNITS)),)
    else:
        (down, up), rank, tile, grid = factors, len(factors[0]), TILE, (-(-cols // TILE[1]), -(-rows // TILE[0]))
    group = 16 if segment.scales is None else cols // segment.scales.shape[1]
    dyno_unpack[grid](
        out, segment.codes, segment.scales, segment.zeros, segment.row_scale, segment.col_scale, out_scale, down, up,
        rows, cols, segment.top, segment.left, out.stride(0), rank,
        segment.codec, *_BLOCKS[segment.codec], group, *tile, num_stages=1,
    )  # fmt: skip
