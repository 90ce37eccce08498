"""Rotates activations, and quantises them to eight bits by row or to NVFP4."""

from __future__ import annotations

import comfy_kitchen
import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = {FP8: 448.0, torch.int8: 127.0}
# Keeps an all-zero row's scale invertible.
SMALLEST_PEAK = 1e-20


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    values = values.clamp(-LARGEST[dtype], LARGEST[dtype])
    return (values if dtype.is_floating_point else values.round()).to(dtype)


def rotation_matrix(size: int, like: Tensor) -> Tensor:
    """ConvRot's matrix: a Kronecker power of one 4 x 4 matrix. It is symmetric, and its own inverse."""
    base = 0.5 - torch.eye(4, device=like.device).flip(0)
    matrix = torch.ones(1, 1, device=like.device)
    while len(matrix) < size:
        matrix = torch.kron(matrix, base)
    return matrix.to(like.dtype)


def rotate(x: Tensor, group: int) -> Tensor:
    return (x.reshape(-1, group) @ rotation_matrix(group, x)).reshape(x.shape)


def row_scales(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.abs().amax(dim=1).float().clamp(min=SMALLEST_PEAK) / LARGEST[dtype]


def quantise_rows(x: Tensor, dtype: torch.dtype, rotation: int = 0) -> tuple[Tensor, Tensor]:
    """8-bit codes of `x`, and the float32 scale of each row."""
    if rotation:
        x = rotate(x.float(), rotation)
    scale = row_scales(x, dtype)
    return narrow(x.float() * scale.reciprocal()[:, None], dtype), scale


def quantise_rows_into(codes: Tensor, scale: Tensor, x: Tensor, rotation: int = 0) -> None:
    codes[:], scale[:] = quantise_rows(x, codes.dtype, rotation)


def for_nvfp4(x: Tensor) -> Tensor:
    """comfy-kitchen's CUDA quantiser offers to take float32, and then raises."""
    return (x.bfloat16() if x.is_cuda and x.dtype == torch.float32 else x).contiguous()


def nvfp4_scale(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, torch.inf).float().clamp(min=SMALLEST_PEAK) / (448.0 * 6.0)


def quantise_nvfp4(x: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
    return comfy_kitchen.quantize_nvfp4(for_nvfp4(x), tensor_scale, pad_16x=True)
