"""Other projects' kernels, called as `lossy.Kernel.attend` is. They are imported only when they run."""

from __future__ import annotations

import importlib

import comfy_kitchen
import torch
from torch import Tensor

from ...kernels.attention import BLOCK, Selection, head_groups

_SOL_BLOCK = 64
_SOL_GROUPS = 12  # it needs ordered copies of q, k and v, and gives a result of its own


def kitchen_offers(operation: str, device: torch.device, *more: int) -> bool:
    """The comfy-kitchen that ComfyUI 0.30 installs has neither operation."""
    is_available = getattr(comfy_kitchen, f"{operation}_is_available", None)
    return is_available is not None and is_available(device, *more)


def kitchen_int8(q: Tensor, k: Tensor, v: Tensor, scale: float | None, _: Selection | None) -> Tensor:
    return comfy_kitchen.int8_attention(q, k, v, scale=scale)


def kitchen_sol(q: Tensor, k: Tensor, v: Tensor, scale: float | None, selection: Selection | None) -> Tensor:
    """In Dyno's order, so that its blocks too hold like tokens, and the condition tokens are one range."""
    assert selection is not None
    out, dense = torch.empty_like(q), [selection.free * BLOCK // _SOL_BLOCK, -(-q.shape[2] // _SOL_BLOCK)]
    for heads in head_groups(q, _SOL_GROUPS):
        orders = selection.order[heads].long()
        ordered = q.new_empty((3, 1, len(orders), *q.shape[2:]))
        # A head at a time, which torch does several times faster.
        for copies, x in zip(ordered, (q, k, v), strict=True):
            for copy, head, order in zip(copies[0], x[heads], orders, strict=True):
                torch.index_select(head, 0, order, out=copy)
        found = comfy_kitchen.sol_attn(
            *ordered.transpose(2, 3), scale=scale, sink_blocks=dense, sink_q=dense, topk_ratio=selection.density
        )
        for head, rows, order in zip(out[heads], found[0].unbind(1), orders, strict=True):
            head.index_copy_(0, order, rows)
    return out


def sage(q: Tensor, k: Tensor, v: Tensor, scale: float | None, _: object) -> Tensor:
    from sageattention import sageattn

    return sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=scale)


def flash(module: str, q: Tensor, k: Tensor, v: Tensor, scale: float | None, _: Selection | None) -> Tensor:
    function = importlib.import_module(module).flash_attn_func
    return function(*(x.transpose(1, 2) for x in (q, k, v)), softmax_scale=scale).transpose(1, 2)
