"""The fused operations: a plain reference of each, the operator that a graph calls, and its self-check."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, layer_norm, rms_norm, silu

from ..host.custom_ops import opaque_operator
from . import quantise
from .rope import norm_rope
from .selfcheck import MAX_KERNEL_ERROR, TOKENS, Trial, Verdict, kernel_trial, random_source, self_check

WIDEST_ROW = 32768  # a row has to fit one program's registers
# Rounding twice or once moves a few values to the neighbouring FP8 code, which is an eighth away.
MAX_CODE_ERROR = 0.02

_destination: ContextVar[Tensor | None] = ContextVar("destination", default=None)


@functools.cache
def _kernels() -> Any:
    from . import fused_triton

    return fused_triton


def gate_quantise_reference(gate: Tensor, up: Tensor | None, lead: Tensor | None) -> tuple[Tensor, Tensor]:
    """FP8 codes and row scales of a SwiGLU's output, or without `up` of a GELU's. The columns of `lead` come first."""
    gated = gelu(gate.float(), approximate="tanh") if up is None else silu(gate.float()) * up
    x = gated if lead is None else torch.cat([lead, gated], dim=-1)
    return quantise.quantise_rows(x.flatten(0, -2), quantise.FP8)


def _rows(x: Tensor) -> Tensor:
    return (x if x.stride(-1) == 1 else x.contiguous()).flatten(0, -2)


def gate_quantise(gate: Tensor, up: Tensor | None, lead: Tensor | None) -> tuple[Tensor, Tensor]:
    return _kernels().gate_quantise(*(None if x is None else _rows(x) for x in (gate, up, lead)))


def gate_reference(gate: Tensor, up: Tensor) -> Tensor:
    return (silu(gate.float()) * up).to(gate.dtype).contiguous()


def gate(gate: Tensor, up: Tensor) -> Tensor:
    return _kernels().gate(_rows(gate), _rows(up)).view(gate.shape)


def _normed(x: Tensor, weight: Tensor | None, vector: Tensor | None, epsilon: float) -> Tensor:
    if weight is None:
        return x
    normed = rms_norm(x.float(), x.shape[-1:], weight.float(), epsilon)
    return normed if vector is None else normed * vector


def add_norm_reference(
    residual: Tensor | None, x: Tensor, weight: Tensor, vector: Tensor | None, epsilon: float
) -> Tensor:
    """An RMS norm of `x`, times a vector for each picture and plus `residual`, where those are given."""
    normed = _normed(x, weight, vector, epsilon)
    return (normed if residual is None else residual + normed).to(x.dtype).contiguous()


@contextmanager
def ending_in(destination: Tensor) -> Iterator[None]:
    """Offers a block's last operation the tensor that its result would be copied to."""
    token = _destination.set(destination)
    try:
        yield
    finally:
        _destination.reset(token)


def last_add_norm(residual: Tensor, x: Tensor, weight: Tensor, vector: Tensor | None, epsilon: float) -> Tensor:
    out = _destination.get()
    fits = out is not None and (out.shape, out.dtype) == (x.shape, x.dtype) and out.is_contiguous()
    return _kernels().add_norm(residual, x, weight, vector, epsilon, out if fits else None)


def norm_quantise_reference(
    x: Tensor, weight: Tensor | None, vector: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    """FP8 codes and row scales of `x`, after an RMS norm if there is a weight."""
    return quantise.quantise_rows(_normed(x, weight, vector, epsilon).flatten(0, -2).contiguous(), quantise.FP8)


def layer_norm_quantise_reference(x: Tensor, factor: Tensor, shift: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """FP8 codes and row scales of a layer norm. `factor` and `shift` are alike: a vector, or one for each picture."""
    normed = layer_norm(x.float(), x.shape[-1:], eps=epsilon) * factor + shift
    return quantise.quantise_rows(normed.flatten(0, -2).contiguous(), quantise.FP8)


norm_rope_op = opaque_operator(
    "norm_rope(Tensor x, Tensor angles, Tensor? weight, float epsilon) -> Tensor",
    norm_rope,
    lambda x, *_: torch.empty_like(x),
)
gate_op = opaque_operator("gate(Tensor gate, Tensor up) -> Tensor", gate, gate_reference)
gate_quantise_op = opaque_operator(
    "gate_quantise(Tensor gate, Tensor? up, Tensor? lead) -> (Tensor, Tensor)", gate_quantise, gate_quantise_reference
)
add_norm_op = opaque_operator(
    "add_norm(Tensor? residual, Tensor x, Tensor weight, Tensor? vector, float epsilon) -> Tensor",
    lambda *inputs: _kernels().add_norm(*inputs),
    add_norm_reference,
)
last_add_norm_op = opaque_operator(
    "last_add_norm(Tensor residual, Tensor x, Tensor weight, Tensor? vector, float epsilon) -> Tensor",
    last_add_norm,
    add_norm_reference,
)
norm_quantise_op = opaque_operator(
    "norm_quantise(Tensor x, Tensor? weight, Tensor? vector, float epsilon) -> (Tensor, Tensor)",
    lambda *inputs: _kernels().norm_quantise(*inputs),
    norm_quantise_reference,
)
layer_norm_quantise_op = opaque_operator(
    "layer_norm_quantise(Tensor x, Tensor factor, Tensor shift, float epsilon) -> (Tensor, Tensor)",
    lambda *inputs: _kernels().layer_norm_quantise(*inputs),
    layer_norm_quantise_reference,
)


def check_gate_quantise(device: torch.device, dtype: torch.dtype, width: int, lead: int, is_gelu: bool) -> Verdict:
    def trial() -> Trial:
        random, rows = random_source(device, dtype), TOKENS // 16  # the reference holds several float32 copies
        inputs = random(rows, width), None if is_gelu else random(rows, width), random(rows, lead) if lead else None
        return kernel_trial(gate_quantise, gate_quantise_reference, *inputs)

    return self_check("GELU" if is_gelu else "SwiGLU", trial, MAX_CODE_ERROR, device, (dtype, width, lead))


def check_gate(device: torch.device, dtype: torch.dtype, width: int) -> Verdict:
    def trial() -> Trial:
        return kernel_trial(gate, gate_reference, *random_source(device, dtype)(2, TOKENS // 16, width))

    return self_check("SwiGLU in 16 bits", trial, MAX_KERNEL_ERROR, device, (dtype, width))


def _norm_inputs(random: Callable[..., Tensor], width: int, norm: bool, modulated: bool) -> tuple[Any, ...]:
    x = 3 * random(2, TOKENS // 2, width)
    return x, random(width) if norm else None, random(2, 1, width) if modulated else None, 1e-6


def check_add_norm(device: torch.device, dtype: torch.dtype, width: int, added: bool, modulated: bool) -> Verdict:
    def trial() -> Trial:
        random = random_source(device, dtype)
        inputs = random(2, TOKENS // 2, width) if added else None, *_norm_inputs(random, width, True, modulated)
        return kernel_trial(_kernels().add_norm, add_norm_reference, *inputs)

    return self_check("gated norms", trial, MAX_KERNEL_ERROR, device, (dtype, width, added, modulated))


def check_norm_quantise(device: torch.device, dtype: torch.dtype, width: int, norm: bool, modulated: bool) -> Verdict:
    def trial() -> Trial:
        inputs = _norm_inputs(random_source(device, dtype), width, norm, modulated)
        return kernel_trial(_kernels().norm_quantise, norm_quantise_reference, *inputs)

    return self_check("quantising", trial, MAX_CODE_ERROR, device, (dtype, width, norm, modulated))


def check_layer_norm_quantise(device: torch.device, dtype: torch.dtype, width: int) -> Verdict:
    def trial() -> Trial:
        random = random_source(device, dtype)
        inputs = 3 * random(2, TOKENS // 2, width) + 1, *random(2, 2, 1, width), 1e-6
        return kernel_trial(_kernels().layer_norm_quantise, layer_norm_quantise_reference, *inputs)

    return self_check("layer norm", trial, MAX_CODE_ERROR, device, (dtype, width))
