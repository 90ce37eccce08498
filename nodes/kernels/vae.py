"""A VAE's operations in plain PyTorch. Tensors are [batch, channels, ...], in either memory format."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float, silu: bool) -> Tensor:
    out = functional.group_norm(x, groups, weight, bias, epsilon)
    return functional.silu(out) if silu else out


def channel_norm(x: Tensor, weight: Tensor | None, epsilon: float, silu: bool) -> Tensor:
    """An RMS norm over the channels of each position."""
    weight = None if weight is None else weight.flatten()
    out = functional.rms_norm(x.movedim(1, -1), x.shape[1:2], weight, epsilon).movedim(-1, 1)
    return functional.silu(out) if silu else out


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    """In place."""
    return x if bias is None else x.add_(bias.view(-1, *[1] * (x.ndim - 2)))


def upsampled_conv(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A padded 3 x 3 convolution of `x` with each pixel doubled both ways. Taps that would read copies of one pixel
    are summed beforehand, which leaves four multiplications of nine, and no doubled input in memory."""
    summed = functional.avg_pool2d(weight.flip(2, 3).float(), 2, stride=1, padding=1, divisor_override=1)
    kernel = summed.transpose(0, 1).to(x.dtype, memory_format=torch.channels_last)
    return functional.conv_transpose2d(x, kernel, bias, stride=2, padding=1)
