"""Rotary embedding with its norm, in one kernel. It is offered to comfy-kitchen as a back end for the length of
a model call, because on Z-Image comfy-kitchen's own takes a twentieth of the GPU's time and a sixth of Python's."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any

import comfy_kitchen
import torch
from torch import Tensor

from ..host.custom_ops import NAMESPACE
from .selfcheck import MAX_KERNEL_ERROR, TOKENS, Trial, Verdict, kernel_trial, random_source, self_check

WIDEST_NORM = 8192  # across heads, which have to fit one program's registers
# Those of the run that it is offered to, so that a check that ran out of memory is not tried in every block.
_verdicts: ContextVar[dict[Hashable, Verdict]] = ContextVar("verdicts")


@functools.cache
def _kernels() -> Any:
    from . import rope_triton

    return rope_triton


def is_usual(x: Tensor, angles: Tensor) -> bool:
    """Whole heads, of a width that the kernel takes."""
    width = int(x.shape[-1])
    shaped = x.ndim == 4 and angles.ndim == 6 and 2 * angles.shape[3] == width
    return bool(shaped) and angles.dtype == torch.float32 and width.bit_count() == 1


def norms_across_heads(x: Tensor, weight: Tensor | None) -> bool:
    """A weight that is as long as all heads together does, as Wan's is."""
    return weight is not None and len(weight) > x.shape[3]


def norm_rope_reference(x: Tensor, angles: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    """Rotary embedding of neighbouring pairs, after an RMS norm if there is a weight."""
    if weight is None:
        return comfy_kitchen.apply_rope1(x, angles)
    if norms_across_heads(x, weight):
        normed = torch.nn.functional.rms_norm(x.flatten(2), weight.shape, weight, epsilon)
        return comfy_kitchen.apply_rope1(normed.view(x.shape), angles)
    return comfy_kitchen.rms_rope1(x, angles, weight, epsilon)


def norm_rope(x: Tensor, angles: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    out, axis = torch.empty_like(x), 2 if angles.shape[1] == 1 else 1
    shared = angles.shape[3 - axis] == 1 and angles.shape[axis] == x.shape[axis] and len(angles) in (1, len(x))
    aligned = not (angles.storage_offset() | angles.stride(0) | angles.stride(axis)) % 2  # read two at a time
    across_tokens = axis == 2 and norms_across_heads(x, weight)
    if not shared or not aligned or across_tokens or x.stride(3) != 1 or angles.stride()[3:] != (4, 2, 1):
        return out.copy_(norm_rope_reference(x, angles, weight, epsilon))
    _kernels().norm_rope(out, x, angles, weight, epsilon, axis)
    return out


def check_norm_rope(device: torch.device, dtype: torch.dtype, width: int, normed: int) -> Verdict:
    """`normed` is the length of the norm's weight, or 0."""

    def trial() -> Trial:
        """It takes queries out of a fused projection, as models do."""
        random, heads = random_source(device, dtype), normed // width if normed > width else 32
        x, angles = random(1, TOKENS, 3, heads, width)[:, :, 0], random(1, TOKENS, 1, width // 2, 2, 2).float()
        return kernel_trial(norm_rope, norm_rope_reference, x, angles, random(normed) if normed else None, 1e-6)

    return self_check("rotary embedding", trial, MAX_KERNEL_ERROR, device, (dtype, width, normed))


def _rms_rope(
    q: Tensor, k: Tensor, freqs_cis: Tensor, q_scale: Tensor, k_scale: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor]:
    weights = q_scale, q_scale if k_scale is None else k_scale
    usable = is_usual(q, freqs_cis) and (k.shape, k.dtype) == (q.shape, q.dtype)
    usable = usable and all(w.shape == q.shape[3:] and w.is_contiguous() and w.device == q.device for w in weights)
    if usable:
        case, verdicts = (q.device, q.dtype, q.shape[3]), _verdicts.get({})
        verdicts[case] = verdicts.get(case) or check_norm_rope(*case, q.shape[3])
        usable = not (verdicts[case].problem or verdicts[case].slower)
    turn = norm_rope if usable else norm_rope_reference
    return turn(q, freqs_cis, weights[0], epsilon), turn(k, freqs_cis, weights[1], epsilon)


@functools.cache
def _registered() -> bool:
    """It is on no list of priorities, so other models never get it. A version with other arguments is left alone."""
    if inspect.signature(comfy_kitchen.rms_rope).parameters.keys() != inspect.signature(_rms_rope).parameters.keys():
        return False
    comfy_kitchen.registry.register(NAMESPACE, SimpleNamespace(rms_rope=_rms_rope), {"rms_rope": None})
    return True


@contextmanager
def offered(verdicts: dict[Hashable, Verdict]) -> Iterator[None]:
    token = _verdicts.set(verdicts)
    try:
        with comfy_kitchen.use_backend(NAMESPACE) if _registered() else nullcontext():
            yield
    finally:
        _verdicts.reset(token)
