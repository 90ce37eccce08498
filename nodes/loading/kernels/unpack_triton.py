# mypy: ignore-errors
"""Unpack a segment in one pass, to 16-bit floats or straight to 8-bit codes."""

import triton
import triton.language as tl
from torch import Tensor

from ..weights import LowRank, Segment
from . import reference
from .decode_triton import decode_bytes, decode_nibbles, decode_small_block, decode_super_block, e4m3, narrow
from .ggml import BLOCK_TYPES
from .launching import launch

_BLOCKS = {name: (block.weights, block.size) for name, block in BLOCK_TYPES.items()}
_BLOCKS |= dict.fromkeys(reference.BYTE_TYPES, (1, 1)) | dict.fromkeys(reference.NIBBLE_VALUES, (2, 1))
TILE = (32, 256)  # rows and columns for one program
TILE_WITH_FACTORS = (128, 64)  # `_product` relies on the 64


@triton.jit
def _values(
    codes, scales, zeros, row, unit, cols, gain,
    CODEC: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    start, group, scaled = row * (cols // BLOCK * SIZE), row * (cols // GROUP) + unit // (GROUP // 16), gain
    if scales is not None:
        scale = tl.load(scales + group)
        if scale.dtype == tl.uint8:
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
def _product(down, up, first_row, first_col, rows, cols, stride, rank, HEIGHT: tl.constexpr):
    """A tile of `up @ down`, as units. The operands are shuffled so that the tensor cores leave each unit
    with the thread that decodes it, which spares the tile a trip through shared memory."""
    m = tl.arange(0, HEIGHT)
    row = tl.minimum(first_row + (m & -57) + ((m & 8) << 2) + ((m & 48) >> 1), rows - 1)[:, None]
    col = first_col + tl.arange(0, 64)[None, :]
    total = tl.zeros((HEIGHT, 64), tl.float32)
    for start in range(0, rank, 32):
        r = start + tl.arange(0, 32)
        a = tl.load(up + row * rank + r[None, :], mask=r[None, :] < rank, other=0.0)
        b = tl.load(down + r[:, None] * stride + col, mask=(r[:, None] < rank) & (col < cols), other=0.0)
        b = tl.reshape(tl.permute(tl.reshape(b, (32, 4, 8, 2)), (0, 2, 1, 3)), (32, 64))
        total = tl.dot(a, b, total, input_precision="ieee")
    parts = tl.reshape(total, (HEIGHT // 64, 4, 2, 8, 8, 4, 2))
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3, 5, 4, 6)), (HEIGHT * 4, 16))


@triton.jit(do_not_specialize=["rows", "top"])
def dyno_unpack(
    out, codes, scales, zeros, row_scale, col_scale, out_scale, down, up, rows, cols, top, left, out_stride, rank,
    CODEC: tl.constexpr, BLOCK: tl.constexpr, SIZE: tl.constexpr, GROUP: tl.constexpr,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    # Beyond the edge a program repeats the last row or unit, which spares it a mask on every load.
    first_row, first_col = tl.program_id(1) * HEIGHT, tl.program_id(0) * WIDTH
    place = tl.arange(0, HEIGHT * WIDTH // 16)
    row = tl.minimum(first_row + place // (WIDTH // 16), rows - 1)
    unclamped = first_col // 16 + place % (WIDTH // 16)
    unit = tl.minimum(unclamped, cols // 16 - 1)
    col = (unit * 16)[:, None] + tl.arange(0, 16)[None, :]

    inverse = tl.full(row.shape, 1.0, tl.float32)
    if out_scale is not None:
        inverse /= tl.load(out_scale + top + row)
    gain = inverse if row_scale is None else inverse * tl.load(row_scale + row)
    values = _values(codes, scales, zeros, row, unit, cols, gain, CODEC, BLOCK, SIZE, GROUP)
    if col_scale is not None:
        each = first_col + tl.arange(0, WIDTH)
        across = tl.load(col_scale + each, mask=each < cols)
        values *= tl.reshape(tl.broadcast_to(across[None, :], (HEIGHT, WIDTH)), values.shape)
    if down is not None:
        added = _product(down + left, up + top * rank, first_row, first_col, rows, cols, out_stride, rank, HEIGHT)
        values += added * inverse[:, None]
    at = out + ((top + row) * out_stride + left)[:, None] + col
    tl.store(at, narrow(values, out.dtype.element_ty), mask=(unit == unclamped)[:, None])


def unpack_into(out: Tensor, segment: Segment, out_scale: Tensor | None = None, factors: LowRank | None = None) -> None:
    rows, cols, codes, scales = segment.rows, segment.cols, segment.codes, segment.scales
    block, size = _BLOCKS[segment.codec]
    whole_words = cols % 16 == 0 and codes.shape[1] == cols // block * size and codes.data_ptr() % 16 == 0
    if not whole_words or out.numel() >= 2**30:  # offsets have 32 bits
        return reference.unpack_into(out, segment, out_scale, factors)
    (down, up), (height, width) = (factors, TILE_WITH_FACTORS) if factors else ((None, None), TILE)
    rank, group = down.shape[0] if factors else 0, 16 if scales is None else cols // scales.shape[1]
    launch(
        dyno_unpack,
        (-(-cols // width), -(-rows // height), 1),
        (out, codes, scales, segment.zeros, segment.row_scale, segment.col_scale, out_scale, down, up),
        (rows, cols, segment.top, segment.left, out.stride(0), rank, segment.codec, block, size, group, height, width),
        stages=1,
    )
