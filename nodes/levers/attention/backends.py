"""Attention back ends, and a race between them on given tensors, all [batch, heads, tokens, width]."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from ....profiling.kernel_capture.ceilings import SDPA_KERNELS
from ....profiling.quality import relative_error
from ....profiling.timers import time_calls

LOSSY = ("sage",)
NAMES = (*SDPA_KERNELS, *LOSSY)
MAX_ERROR, MAX_LOSSY_ERROR = 0.02, 0.1
_CHECKED_QUERIES = 32


def present(device: torch.device, lossy: bool) -> list[str]:
    names = list(SDPA_KERNELS) if device.type == "cuda" else ["flash"]
    return names + [name for name in LOSSY if lossy and importlib.util.find_spec("sageattention")]


def attend(name: str, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
    if name == "sage":
        from sageattention import sageattn

        return sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=scale)
    with sdpa_kernel(SDPA_KERNELS[name]):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=scale)


def race(names: Sequence[str], q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> list[dict[str, Any]]:
    """A row for each back end: those that work, quickest first, then those that do not."""
    heads = slice(None, None, max(1, q.shape[1] // 4))  # a few are enough, and need little memory
    scores = q[:, heads, :_CHECKED_QUERIES].float() @ k[:, heads].float().transpose(2, 3)
    expected = (scores * (q.shape[3] ** -0.5 if scale is None else scale)).softmax(dim=3) @ v[:, heads].float()
    rows = []
    for name in names:
        row: dict[str, Any] = {"backend": name, "ms": None, "error": None, "problem": None}
        call = partial(attend, name, q, k, v, scale)
        try:
            row["error"] = relative_error(call()[:, heads, :_CHECKED_QUERIES], expected)
            if row["error"] > (MAX_LOSSY_ERROR if name in LOSSY else MAX_ERROR):
                row["problem"] = f"its result was off by {row['error']:.1%}"
            else:
                row["ms"] = time_calls(call, q.device, calls=6)
        except Exception as fault:  # an unsupported shape, a missing package, a wheel for another GPU
            row["problem"] = f"{type(fault).__name__}: {str(fault).strip()[:200]}"
        rows.append(row)
    return sorted(rows, key=lambda row: (row["ms"] is None, row["ms"]))
