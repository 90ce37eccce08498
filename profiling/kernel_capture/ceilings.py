"""What this device can do at best, measured on the spot."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..private_names import fp8_product, int8_product
from ..timers import time_calls

SDPA_KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def _random(device: torch.device, dtype: torch.dtype, *shape: int) -> torch.Tensor:
    # Zeros would flatter the hardware.
    return torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device).to(dtype)


@functools.cache
def matmul_ceiling(device: torch.device, precision: str) -> float | None:
    """TOP/s of one large product. `precision` is fp8, int8 or the name of a torch type."""
    size = 4096 if device.type == "cuda" else 768
    dtype = {"fp8": torch.float8_e4m3fn, "int8": torch.int8}.get(precision) or getattr(torch, precision, None)
    if dtype is None or precision == "int4":  # torch has that type, and no product for it
        return None
    try:
        a, b, one = (
            _random(device, dtype, size, size),
            _random(device, dtype, 2 * size, size).T,
            torch.ones((), device=device),
        )
        product = {
            "fp8": lambda: fp8_product(a, b, one),
            "int8": lambda: int8_product(a, b),
        }.get(precision, lambda: a @ b)
        return 4 * size**3 / time_calls(product, device) / 1e9
    except (RuntimeError, TypeError):  # no such product here, or no memory to try it in
        return None


def fast_ceiling(device: torch.device) -> float | None:
    """Of the quickest 8-bit product, on the GPUs where Dyno has one: NVIDIA's from Ampere on."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return None
    return max(filter(None, (matmul_ceiling(device, precision) for precision in ("fp8", "int8"))), default=None)


@functools.cache
def best_attention(
    device: torch.device, dtype: torch.dtype, q: tuple[int, ...], k: tuple[int, ...]
) -> dict[str, Any] | None:
    """The quickest of torch's own attention kernels on this shape."""
    times = {}
    for name, kernel in SDPA_KERNELS.items():
        with contextlib.suppress(RuntimeError), sdpa_kernel(kernel):  # no such kernel here, or no memory to try it in
            queries, keys, values = (_random(device, dtype, *shape) for shape in (q, k, k))
            attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, queries, keys, values)
            times[name] = time_calls(attend, device, calls=6)
    return {"backend": min(times, key=times.__getitem__), "ms": min(times.values())} if times else None
