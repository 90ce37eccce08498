# mypy: ignore-errors
"""A VAE's norms with their activation. `vae` has the plain reference of each. Results keep the memory format of
`x`, whereas PyTorch's group norm on CUDA leaves channels-last, and the next convolution has to transpose it back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import vae
from .launcher import launch

TILE = 64  # positions and channels, so that a load is 128 bytes in a row in either format
MOST_CHUNKS = 256
LEAST_TILES = 8  # in a chunk. Adding up a chunk's sums takes longer than reading one tile


@triton.jit
def _tile(batch, position, channel, positions, channels, position_stride, channel_stride):
    start = batch.to(tl.int64) * positions * channels
    offsets = position.to(tl.int64)[:, None] * position_stride + channel.to(tl.int64)[None, :] * channel_stride
    return start + offsets, (position < positions)[:, None] & (channel < channels)[None, :]


@triton.jit
def _store(pointers, values, mask, SILU: tl.constexpr):
    if SILU:
        values = values / (1.0 + tl.exp(-values))
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask=mask)


@triton.jit(do_not_specialize=["tiles"])
def dyno_group_sums(sums, x, positions, channels, position_stride, channel_stride, tiles, TILE: tl.constexpr):
    """Of each channel over a chunk of positions. They are taken about the channel's first value, since plain sums
    of squares lose the variance where the mean is large."""
    chunk, batch, channel = tl.program_id(0), tl.program_id(2), tl.program_id(1) * TILE + tl.arange(0, TILE)
    at, inside = _tile(batch, tl.arange(0, 1), channel, positions, channels, position_stride, channel_stride)
    first = tl.load(x + at, mask=inside, other=0.0).to(tl.float32)
    total, squares = tl.zeros((TILE, TILE), tl.float32), tl.zeros((TILE, TILE), tl.float32)
    for tile in range(tiles):
        position = (chunk * tiles + tile) * TILE + tl.arange(0, TILE)
        offsets, mask = _tile(batch, position, channel, positions, channels, position_stride, channel_stride)
        values = tl.where(mask, tl.load(x + offsets, mask=mask).to(tl.float32) - first, 0.0)
        total += values
        squares += values * values
    row = sums + (batch * tl.num_programs(0) + chunk) * 2 * channels + channel
    tl.store(row, tl.sum(total, axis=0), mask=channel < channels)
    tl.store(row + channels, tl.sum(squares, axis=0), mask=channel < channels)


@triton.jit(do_not_specialize=["positions", "channels", "channel_stride", "chunks", "width"])
def dyno_group_moments(
    moments, sums, x, epsilon, positions, channels, channel_stride, chunks, width,
    CHUNKS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """A group's mean and inverse deviation, written for each of its `width` channels."""
    batch, chunk, member = tl.program_id(1), tl.arange(0, CHUNKS)[:, None], tl.arange(0, WIDTH)
    channel, inside = tl.program_id(0) * width + member, member < width
    rows, mask = sums + (batch * chunks + chunk) * 2 * channels + channel[None, :], (chunk < chunks) & inside[None, :]
    shift = tl.sum(tl.load(rows, mask=mask, other=0.0), axis=0) / positions
    variances = tl.sum(tl.load(rows + channels, mask=mask, other=0.0), axis=0) / positions - shift * shift
    first = x + batch.to(tl.int64) * positions * channels + channel.to(tl.int64) * channel_stride
    means = tl.load(first, mask=inside, other=0.0).to(tl.float32) + shift
    mean = tl.sum(means, axis=0) / width
    variance = tl.sum(tl.where(inside, variances + (means - mean) * (means - mean), 0.0), axis=0) / width
    out = moments + batch * 2 * channels + channel
    tl.store(out, mean, mask=inside)
    tl.store(out + channels, tl.rsqrt(tl.maximum(variance, 0.0) + epsilon), mask=inside)


@triton.jit
def dyno_group_norm(
    out, x, moments, weight, bias, positions, channels, position_stride, channel_stride,
    TILE: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    position, channel = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    batch, inside = tl.program_id(2), channel < channels
    offsets, mask = _tile(batch, position, channel, positions, channels, position_stride, channel_stride)
    own = moments + batch * 2 * channels + channel
    scale = tl.load(own + channels, mask=inside) * tl.load(weight + channel, mask=inside).to(tl.float32)
    values = tl.load(x + offsets, mask=mask).to(tl.float32) - tl.load(own, mask=inside)[None, :]
    values = values * scale[None, :] + tl.load(bias + channel, mask=inside).to(tl.float32)[None, :]
    _store(out + offsets, values, mask, SILU)


@triton.jit
def dyno_channel_norm(
    out, x, weight, epsilon, positions, channels, position_stride, channel_stride,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, SILU: tl.constexpr,
):  # fmt: skip
    position, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    offsets, mask = _tile(tl.program_id(1), position, channel, positions, channels, position_stride, channel_stride)
    values = tl.load(x + offsets, mask=mask, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, axis=1) / channels + epsilon)[:, None]
    if weight is not None:
        values *= tl.load(weight + channel, mask=channel < channels).to(tl.float32)[None, :]
    _store(out + offsets, values, mask, SILU)


@triton.jit
def dyno_add_bias(x, bias, positions, channels, position_stride, channel_stride, TILE: tl.constexpr):
    position, channel = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    offsets, mask = _tile(tl.program_id(2), position, channel, positions, channels, position_stride, channel_stride)
    values = tl.load(x + offsets, mask=mask).to(tl.float32)
    _store(x + offsets, values + tl.load(bias + channel, mask=channel < channels).to(tl.float32)[None, :], mask, False)


def _dense(x: Tensor) -> tuple[Tensor, Tensor, tuple[int, int, int, int]]:
    """`x` without gaps, room for a result like it, and its positions and channels with their strides."""
    channels, positions = x.shape[1], x.shape[2:].numel()
    if x.stride(1) == 1:
        last = x.movedim(1, -1).contiguous()
        return last, x.new_empty(last.shape).movedim(-1, 1), (positions, channels, channels, 1)
    return x.contiguous(), x.new_empty(x.shape), (positions, channels, 1, positions)


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float, silu: bool) -> Tensor:
    x, out, layout = _dense(x)
    (positions, channels, _, channel_stride), batch = layout, len(x)
    down, across, width = -(-positions // TILE), -(-channels // TILE), channels // groups
    tiles = max(LEAST_TILES, -(-down // MOST_CHUNKS))
    chunks = -(-down // tiles)
    sums, moments = (x.new_empty((batch, rows, 2, channels), dtype=torch.float32) for rows in (chunks, 1))
    launch(dyno_group_sums, (chunks, across, batch), (sums, x), (*layout, tiles, TILE), warps=8)
    sizes = positions, channels, channel_stride, chunks, width, MOST_CHUNKS, max(32, triton.next_power_of_2(width))
    launch(dyno_group_moments, (groups, batch, 1), (moments, sums, x), (epsilon, *sizes))
    launch(dyno_group_norm, (down, across, batch), (out, x, moments, weight, bias), (*layout, TILE, silu))
    return out


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """PyTorch's kernel for a sum that broadcasts reads one value at a time."""
    channels, positions = x.shape[1], x.shape[2:].numel()
    if bias is None or channels % 16 or not x.movedim(1, -1).is_contiguous():
        return vae.add_bias(x, bias)
    grid = -(-positions // TILE), -(-channels // TILE), len(x)
    launch(dyno_add_bias, grid, (x, bias), (positions, channels, channels, 1, TILE))
    return x


def channel_norm(x: Tensor, weight: Tensor | None, epsilon: float, silu: bool) -> Tensor:
    x, out, layout = _dense(x)
    width = triton.next_power_of_2(layout[1])
    rows = max(8192 // width, 1 if layout[3] == 1 else 16)  # channels-first, 16 positions fill a sector of memory
    grid = -(-layout[0] // rows), len(x), 1
    launch(dyno_channel_norm, grid, (out, x, weight), (epsilon, *layout, rows, width, silu), warps=8)
    return out
