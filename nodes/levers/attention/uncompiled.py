"""Keeps attention that cannot be traced out of compiled graphs, behind one operator that calls it as usual.

The host's chunked attention, the default on the CPU, Apple and many AMD cards, sizes its chunks by free memory.
Another pack's override may read any option, and keep whatever it sees.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from comfy.ldm.modules import attention as host
from torch import Tensor

from ...host.custom_ops import opaque_operator
from ...host.wrappers import INSIDE_OVERRIDE, OVERRIDE

_CHUNKED = ("attention_sub_quad", "attention_split")
_CARRIED = {"attn_precision", "skip_reshape", "skip_output_reshape", "scale", "enable_gqa", "low_precision_attention"}
_FROM_THE_HOST = {"transformer_options", INSIDE_OVERRIDE}

_options: ContextVar[dict[str, Any]] = ContextVar("options")


def _attend(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None,
    overridden: bool,
    given: str,
    attn_precision: torch.dtype | None,
    skip_reshape: bool,
    skip_output_reshape: bool,
    scale: float | None,
    enable_gqa: bool,
    low_precision_attention: bool,
) -> Tensor:
    every = {"attn_precision": attn_precision, "skip_reshape": skip_reshape, "scale": scale, "enable_gqa": enable_gqa}
    every |= {"skip_output_reshape": skip_output_reshape, "low_precision_attention": low_precision_attention}
    attend, kwargs = getattr(host, name), {key: every[key] for key in given.split()}
    if not overridden:
        return attend(q, k, v, heads, mask, **kwargs).contiguous()
    # Compiled code reuses its buffers, so the other pack gets tensors of its own, and keeps its result.
    out = attend(q.clone(), k.clone(), v.clone(), heads, mask=mask, transformer_options=_options.get(), **kwargs)
    return out.to(q.dtype, memory_format=torch.contiguous_format, copy=True)


def _result(_: str, q: Tensor, k: Tensor, v: Tensor, heads: int, *rest: Any) -> Tensor:
    heads_in, heads_out = rest[4:6]
    batch, tokens, width = q.shape[0], q.shape[-2], v.shape[-1] if heads_in else q.shape[-1] // heads
    return q.new_empty((batch, heads, tokens, width) if heads_out else (batch, tokens, heads * width))


_operator = opaque_operator(
    "uncompiled_attention(str name, Tensor q, Tensor k, Tensor v, SymInt heads, Tensor? mask, bool overridden, "
    "str given, ScalarType? attn_precision, bool skip_reshape, bool skip_output_reshape, float? scale, "
    "bool enable_gqa, bool low_precision_attention) -> Tensor",
    _attend,
    _result,
)


def _through_operator(overridden: bool, name: str, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    given = " ".join([key for key in kwargs if key in _CARRIED])
    layout = kwargs.get("skip_reshape", False), kwargs.get("skip_output_reshape", False)
    rest = kwargs.get("scale"), kwargs.get("enable_gqa", False), kwargs.get("low_precision_attention", True)
    return _operator(name, *inputs, overridden, given, kwargs.get("attn_precision"), *layout, *rest)


def chunked_is_the_default() -> bool:
    return getattr(host.optimized_attention, "__name__", None) in _CHUNKED


def host_attention(
    default: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, *args: Any,
    **kwargs: Any,
) -> Tensor:  # fmt: skip
    """An attention override that computes just what `default` does."""
    if args or q.requires_grad or not torch.compiler.is_compiling() or default.__name__ not in _CHUNKED:
        return default(q, k, v, heads, mask, *args, **kwargs)
    return _through_operator(False, default.__name__, (q, k, v, heads, mask), kwargs)


@torch.compiler.disable
def _outside_the_graph(default: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    options = _options.get()
    return options[OVERRIDE](default, *args, **kwargs | {"transformer_options": options})


def deferred_override(
    default: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None, *args: Any,
    **kwargs: Any,
) -> Tensor:  # fmt: skip
    """Stands in, in compiled code, for the override in the options that `deferring_to` was given."""
    known = not args and all([key in _CARRIED or key in _FROM_THE_HOST for key in kwargs])  # noqa: C419
    if known and torch.compiler.is_compiling() and hasattr(host, default.__name__):
        return _through_operator(True, default.__name__, (q, k, v, heads, mask), kwargs)
    return _outside_the_graph(default, q, k, v, heads, mask, *args, **kwargs)


@contextmanager
def deferring_to(options: dict[str, Any]) -> Iterator[None]:
    token = _options.set(options)
    try:
        yield
    finally:
        _options.reset(token)
