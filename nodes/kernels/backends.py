"""The two sets of kernels that a packed layer can run on."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from . import dequantise, quantise
from .scaled_mm import low_rank_mm, scaled_mm


class Backend(NamedTuple):
    name: str
    dequantise_into: Callable[..., None]
    rotate: Callable[..., Tensor]
    quantise_rows_into: Callable[..., None]
    quantise_nvfp4: Callable[..., tuple[Tensor, Tensor]]
    low_rank_mm: Callable[..., Tensor]
    scaled_mm: Callable[..., Tensor]


# It runs on any device, and is what each Triton kernel is checked against.
REFERENCE = Backend(
    "PyTorch",
    dequantise.dequantise_into,
    quantise.rotate,
    quantise.quantise_rows_into,
    quantise.quantise_nvfp4,
    low_rank_mm,
    scaled_mm,
)


def runs_triton(device: torch.device) -> bool:
    return device.type == "cuda"


@functools.cache
def triton_backend() -> Backend:
    """Raises where Triton cannot be imported."""
    from . import dequantise_triton, quantise_nvfp4_triton, quantise_triton, scaled_mm_triton

    return Backend(
        "Triton",
        dequantise_triton.dequantise_into,
        quantise_triton.rotate,
        quantise_triton.quantise_rows_into,
        quantise_nvfp4_triton.quantise_nvfp4,
        scaled_mm_triton.low_rank_mm,
        scaled_mm_triton.scaled_mm,
    )
