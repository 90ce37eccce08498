"""Keeps the host's chunked attention out of compiled graphs. It is the default on the CPU, Apple and many AMD
cards, and sizes its chunks by free memory, so a graph that held it would break and be compiled again and again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from comfy.ldm.modules import attention as host
from torch import Tensor

from ...host.custom_ops import opaque_operator

_CHUNKED = ("attention_sub_quad", "attention_split")


def _attend(
    name: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None,
    precision: torch.dtype | None,
    heads_in: bool,
    heads_out: bool,
    scale: float | None,
    gqa: bool,
) -> Tensor:
    scaled = {} if scale is None else {"scale": scale}
    attend = getattr(host, name)
    return attend(q, k, v, heads, mask, precision, heads_in, heads_out, enable_gqa=gqa, **scaled).contiguous()


def _result(_: str, q: Tensor, k: Tensor, v: Tensor, heads: int, *rest: Any) -> Tensor:
    heads_in, heads_out = rest[2:4]
    batch, tokens, width = q.shape[0], q.shape[-2], q.shape[-1] if heads_in else q.shape[-1] // heads
    return q.new_empty((batch, heads, tokens, width) if heads_out else (batch, tokens, heads * width))


_operator = opaque_operator(
    "chunked_attention(str name, Tensor q, Tensor k, Tensor v, SymInt heads, Tensor? mask, ScalarType? precision, "
    "bool heads_in, bool heads_out, float? scale, bool gqa) -> Tensor",
    _attend,
    _result,
)


def is_the_default() -> bool:
    return getattr(host.optimized_attention, "__name__", None) in _CHUNKED


def host_attention(
    default: Callable[..., Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """An attention override that computes just what `default` does."""
    if args or q.requires_grad or not torch.compiler.is_compiling() or default.__name__ not in _CHUNKED:
        return default(q, k, v, heads, mask, *args, **kwargs)
    layout = kwargs.get("skip_reshape", False), kwargs.get("skip_output_reshape", False)
    options = kwargs.get("attn_precision"), *layout, kwargs.get("scale"), kwargs.get("enable_gqa", False)
    return _operator(default.__name__, q, k, v, heads, mask, *options)
