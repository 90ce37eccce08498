"""The fused operations: a plain reference of each, the operator that a graph calls, and its self-check."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import comfy_kitchen
import torch
from torch import Tensor

from ....profiling.quality import relative_error
from ....profiling.timers import time_calls
from ...loading.kernels import reference
from ...loading.operators import opaque_operator
from ...loading.selfcheck import MAX_KERNEL_ERROR, TOKENS, reason_of

WIDEST_ROW = 32768  # a row has to fit one program's registers
# Rounding twice or once moves a few values to the neighbouring FP8 code, which is an eighth away.
MAX_CODE_ERROR = 0.02

_destination: ContextVar[Tensor | None] = ContextVar("destination", default=None)


@functools.cache
def _kernels() -> Any:
    from . import kernels_triton

    return kernels_triton


def norm_rope_reference(x: Tensor, angles: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """Rotary embedding of neighbouring pairs, after an RMS norm if there is a weight."""
    if weight is None:
        return comfy_kitchen.apply_rope1(x, angles)
    return comfy_kitchen.rms_rope1(x, angles, weight, epsilon)


def norm_rope(x: Tensor, angles: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    out, axis = torch.empty_like(x), 2 if angles.shape[1] == 1 else 1
    shared = angles.shape[3 - axis] == 1 and angles.shape[axis] == x.shape[axis] and len(angles) in (1, len(x))
    aligned = not (angles.storage_offset() | angles.stride(0) | angles.stride(axis)) % 2  # read two at a time
    if not shared or not aligned or x.stride(3) != 1 or angles.stride()[3:] != (4, 2, 1):
        return out.copy_(norm_rope_reference(x, angles, weight, epsilon))
    _kernels().norm_rope(out, x, angles, weight, epsilon, axis)
    return out


def gate_quantise_reference(gate: Tensor, up: Tensor, lead: Tensor | None) -> tuple[Tensor, Tensor]:
    """FP8 codes and row scales of a SwiGLU's output, with the columns of `lead` before it."""
    gated = torch.nn.functional.silu(gate.float()) * up
    x = gated if lead is None else torch.cat([lead, gated], dim=-1)
    return reference.quantise_rows(x.flatten(0, -2), reference.FP8)


def _rows(x: Tensor) -> Tensor:
    return (x if x.stride(-1) == 1 else x.contiguous()).flatten(0, -2)


def gate_quantise(gate: Tensor, up: Tensor, lead: Tensor | None) -> tuple[Tensor, Tensor]:
    return _kernels().gate_quantise(_rows(gate), _rows(up), None if lead is None else _rows(lead))


def _normed(x: Tensor, factor: Tensor | None, epsilon: float) -> Tensor:
    return x if factor is None else torch.nn.functional.rms_norm(x.float(), x.shape[-1:], None, epsilon) * factor


def add_norm_reference(residual: Tensor, x: Tensor, factor: Tensor, epsilon: float) -> Tensor:
    """`residual` plus an RMS norm of `x`. `factor` is the norm's weight times its gate, in float32."""
    return (residual + _normed(x, factor, epsilon)).to(x.dtype).contiguous()


@contextmanager
def ending_in(destination: Tensor) -> Iterator[None]:
    """Offers a block's last operation the tensor that its result would be copied to."""
    token = _destination.set(destination)
    try:
        yield
    finally:
        _destination.reset(token)


def last_add_norm(residual: Tensor, x: Tensor, factor: Tensor, epsilon: float) -> Tensor:
    out = _destination.get()
    fits = out is not None and (out.shape, out.dtype) == (x.shape, x.dtype) and out.is_contiguous()
    return _kernels().add_norm(residual, x, factor, epsilon, out if fits else None)


def norm_quantise_reference(x: Tensor, factor: Tensor | None, epsilon: float) -> tuple[Tensor, Tensor]:
    """FP8 codes and row scales of `x`, after an RMS norm if there is a factor."""
    return reference.quantise_rows(_normed(x, factor, epsilon).flatten(0, -2).contiguous(), reference.FP8)


norm_rope_op = opaque_operator(
    "norm_rope(Tensor x, Tensor angles, Tensor? weight, float epsilon) -> Tensor",
    norm_rope,
    lambda x, *_: torch.empty_like(x),
)
gate_quantise_op = opaque_operator(
    "gate_quantise(Tensor gate, Tensor up, Tensor? lead) -> (Tensor, Tensor)", gate_quantise, gate_quantise_reference
)
add_norm_op = opaque_operator(
    "add_norm(Tensor residual, Tensor x, Tensor factor, float epsilon) -> Tensor",
    lambda *inputs: _kernels().add_norm(*inputs),
    add_norm_reference,
)
last_add_norm_op = opaque_operator(
    "last_add_norm(Tensor residual, Tensor x, Tensor factor, float epsilon) -> Tensor",
    last_add_norm,
    add_norm_reference,
)
norm_quantise_op = opaque_operator(
    "norm_quantise(Tensor x, Tensor? factor, float epsilon) -> (Tensor, Tensor)",
    lambda *inputs: _kernels().norm_quantise(*inputs),
    norm_quantise_reference,
)


def _random(device: torch.device, dtype: torch.dtype) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(0)  # never the sampler's generator
    return lambda *shape: torch.randn(shape, generator=generator, device=device, dtype=dtype)


def _objection(ours: Callable[[], Any], plain: Callable[[], Any], bound: float, device: torch.device) -> str | None:
    def values(result: Any) -> Tensor:
        return result if isinstance(result, Tensor) else result[0].float() * result[1][:, None]

    try:
        if (error := relative_error(values(ours()), values(plain()))) > bound:
            return f"its result was off by {error:.1%}"
        ms, plain_ms = (time_calls(call, device, device_only=True) for call in (ours, plain))
        return None if ms < plain_ms else f"it took {ms:.3f} ms where the plain code took {plain_ms:.3f}"
    except Exception as fault:  # whatever a driver, a compiler or a missing package can raise
        return reason_of(fault)


@functools.cache
def check_norm_rope(device: torch.device, dtype: torch.dtype, width: int, norm: bool) -> str | None:
    """Why the kernel must not be used here, or None. It takes queries out of a fused projection, as models do."""
    random = _random(device, dtype)
    x, angles = random(1, TOKENS, 3, 32, width)[:, :, 0], random(1, TOKENS, 1, width // 2, 2, 2).float()
    inputs = x, angles, random(width) if norm else None, 1e-6
    return _objection(lambda: norm_rope(*inputs), lambda: norm_rope_reference(*inputs), MAX_KERNEL_ERROR, device)


@functools.cache
def check_gate_quantise(device: torch.device, dtype: torch.dtype, width: int, lead: int) -> str | None:
    random, rows = _random(device, dtype), TOKENS // 16  # the reference holds several float32 copies
    inputs = random(rows, width), random(rows, width), random(rows, lead) if lead else None
    return _objection(lambda: gate_quantise(*inputs), lambda: gate_quantise_reference(*inputs), MAX_CODE_ERROR, device)


@functools.cache
def check_add_norm(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    random = _random(device, dtype)
    inputs = random(2, TOKENS // 2, width), 3 * random(2, TOKENS // 2, width), random(2, 1, width).float(), 1e-6
    return _objection(
        lambda: _kernels().add_norm(*inputs), lambda: add_norm_reference(*inputs), MAX_KERNEL_ERROR, device
    )


@functools.cache
def check_norm_quantise(device: torch.device, dtype: torch.dtype, width: int, norm: bool) -> str | None:
    random = _random(device, dtype)
    inputs = 3 * random(2, TOKENS // 2, width), random(2, 1, width).float() if norm else None, 1e-6
    return _objection(
        lambda: _kernels().norm_quantise(*inputs), lambda: norm_quantise_reference(*inputs), MAX_CODE_ERROR, device
    )
