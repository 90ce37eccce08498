# mypy: ignore-errors
"""The 3 x 3 x 3 convolution of Wan's VAE at full resolution, as a matmul of each pixel's 27 neighbours with the weight.
It reads the earlier frames where they lie and adds the bias, which saves two passes over memory."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..host import cards
from .launcher import launch

# A tile's sides are powers of two, so the result's 96 channels are two tiles. The input's are read `NARROW` at a time.
CHANNELS, WIDE, NARROW = tl.constexpr(96), tl.constexpr(64), tl.constexpr(32)


class Tiling(NamedTuple):
    pixels: int
    stages: int


HOPPER = Tiling(256, 4)
SMALL = Tiling(128, 3)  # other cards pass a matmul's operands through registers, and would spill with more pixels


@triton.jit
def _finish(rows, total, bias, channel, inside):
    total += tl.load(bias + channel).to(tl.float32)[None, :]
    tl.store(rows + channel[None, :], total.to(rows.dtype.element_ty), mask=inside[:, None])


@triton.jit(do_not_specialize=["frames", "earlier", "height", "width"])
def dyno_causal_conv(out, x, carried, weight, bias, frames, earlier, height, width, PIXELS: tl.constexpr):
    # Neighbouring programs take the same pixels of each frame, and so find most of their input in the cache.
    frame, first, batch = tl.program_id(0) % frames, tl.program_id(0) // frames * PIXELS, tl.program_id(1)
    pixel, area = first + tl.arange(0, PIXELS), (height * width).to(tl.int64)
    row, column, inside = pixel // width, pixel % width, pixel < height * width
    wide, narrow, depth = tl.arange(0, WIDE), tl.arange(0, NARROW) + WIDE, tl.arange(0, NARROW)
    wide_total, narrow_total = tl.zeros((PIXELS, WIDE), tl.float32), tl.zeros((PIXELS, NARROW), tl.float32)
    # Where these pixels would be two frames earlier, in either tensor.
    own = x + ((batch * frames + frame - 2) * area + first) * CHANNELS
    before = carried + ((batch * earlier + earlier + frame - 2) * area + first) * CHANNELS
    offsets, steps = tl.arange(0, PIXELS)[:, None] * CHANNELS + depth[None, :], CHANNELS // NARROW
    missing = tl.maximum(2 - frame - earlier, 0)  # frames before the video's first, which count as zeros
    for step in range(missing * 9 * steps, 27 * steps):
        tap = step // steps
        time, down, right = tap // 9, tap // 3 % 3 - 1, tap % 3 - 1
        start = tl.where(frame + time < 2, before, own) + (time * area + down * width + right) * CHANNELS
        mask = inside & (row + down >= 0) & (row + down < height) & (column + right >= 0) & (column + right < width)
        values = tl.load(start + (step - tap * steps) * NARROW + offsets, mask=mask[:, None], other=0.0)
        taps = weight + step * NARROW + depth[:, None]
        wide_total = tl.dot(values, tl.load(taps + wide[None, :] * (27 * CHANNELS)), wide_total)
        narrow_total = tl.dot(values, tl.load(taps + narrow[None, :] * (27 * CHANNELS)), narrow_total)
    rows = out + ((batch * frames + frame) * area + pixel[:, None]) * CHANNELS
    _finish(rows, wide_total, bias, wide, inside)
    _finish(rows, narrow_total, bias, narrow, inside)


def causal_conv(x: Tensor, carried: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    """`x` is [batch, 96, frames, height, width] in 16 bits, and `carried` has the one or two frames before it. The
    result is like `x`, and channels-last."""
    batch, _, frames, height, width = x.shape
    earlier = 0 if carried is None else carried.shape[2]
    x, weight = (tensor.movedim(1, -1).contiguous() for tensor in (x, weight))
    carried, out = x if carried is None else carried.movedim(1, -1).contiguous(), torch.empty_like(x)
    pixels, stages = HOPPER if cards.capability(x.device)[0] == cards.HOPPER else SMALL
    grid, sizes = (-(-height * width // pixels) * frames, batch, 1), (frames, earlier, height, width, pixels)
    launch(dyno_causal_conv, grid, (out, x, carried, weight, bias), sizes, stages=stages)
    return out.movedim(-1, 1)
