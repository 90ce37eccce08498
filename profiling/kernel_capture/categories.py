"""Sorts a piece of work by what it was for. Where it ran says more than its name, so that comes first."""

from __future__ import annotations

import re

from .trace import Event, Work

CATEGORIES = ("matmul", "attention", "unpacking", "activation_quantising", "elementwise", "lora", "transfer", "other")

_STAGES = {
    "unpack": "unpacking",
    "activation quantise": "activation_quantising",
    "input scale": "activation_quantising",
    "low rank": "lora",
    "patch": "lora",
}
_PRODUCT_OPS = re.compile(r"aten::(_scaled_mm(_v2)?|_int_mm|addmm_?|mm|bmm|baddbmm|\w*convolution\w*|mkldnn_\w+)$")
_ATTENTION_OPS = re.compile(r"aten::_?scaled_dot_product\w*attention")
_ATTENTION = re.compile(r"flash|fmha|sdpa|attention|attn", re.IGNORECASE)
_PRODUCT = re.compile(r"gemm|gemv|nvjet|cutlass|cublas|xmma|matmul|triton_tem", re.IGNORECASE)
_UNPACKING = re.compile(r"dequant|unpack", re.IGNORECASE)
_QUANTISING = re.compile(r"quanti[sz]|convrot|hadamard", re.IGNORECASE)
_ELEMENTWISE = re.compile(
    r"elementwise|norm|reduce|rope|copy|cat|softmax|index|gather|fill|arange|memset|memcpy|^aten::|^comfy_kitchen::"
    r"|Compiled ?(Region|FxGraph)",
    re.IGNORECASE,
)


def product_op(work: Work) -> Event | None:
    return next((event for event in reversed(work.stack) if _PRODUCT_OPS.match(event["name"])), None)


def attention_op(work: Work) -> Event | None:
    return next((event for event in work.stack if _ATTENTION_OPS.match(event["name"])), None)


def category_of(work: Work) -> str:
    if re.search(r"Memcpy (HtoD|DtoH|PtoP)", work.name):
        return "transfer"
    if staged := next((category for stage, category in _STAGES.items() if work.label(stage)), None):
        return staged
    if re.match(r"triton_(poi|red|per)_", work.name):  # fused, and named after every operator near it
        return "elementwise"
    if work.label("attention") or attention_op(work) or _ATTENTION.search(work.name):
        return "attention"
    if work.label("product") or product_op(work) or _PRODUCT.search(work.name):
        return "matmul"
    names = " ".join([work.name, *(event["name"] for event in work.stack if event["cat"] == "cpu_op")])
    if _UNPACKING.search(names):
        return "unpacking"
    if _QUANTISING.search(names):
        return "activation_quantising"
    if work.label("layer"):  # whatever a linear layer does besides its product is getting its weight ready
        return "unpacking"
    return "elementwise" if _ELEMENTWISE.search(work.name) else "other"
