"""Calls the host's own nodes, and makes the small things that they take beside a model."""

import asyncio
import functools
from types import SimpleNamespace

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import nodes
import torch

_NO_VALUE = object()


def inputs_of(kind):
    """{name: (type, options, whether it is required)}"""
    declared = kind.INPUT_TYPES()
    return {
        name: (spec[0], spec[1] if len(spec) > 1 else {}, group == "required")
        for group in ("required", "optional")
        for name, spec in declared.get(group, {}).items()
    }


@functools.cache
def stock_nodes():
    asyncio.run(nodes.init_builtin_extra_nodes())
    return {name: kind for name, kind in nodes.NODE_CLASS_MAPPINGS.items() if not name.startswith("Dyno")}


def _default(kind, options):
    choices = kind if isinstance(kind, list | tuple) else options.get("options") if kind == "COMBO" else None
    if kind == "STRING" and options.get("multiline"):
        return "a red sailboat"
    if kind in ("STRING", "BOOLEAN"):
        return options.get("default", "" if kind == "STRING" else False)
    return options.get("default", choices[0] if choices else _NO_VALUE)


def call(name, /, by_type=None, **given):
    """The node's outputs. An input that is not given takes the value for its type, or its widget's default."""
    kind, values = stock_nodes()[name], {}
    for key, (type_, options, required) in inputs_of(kind).items():
        if required and isinstance(type_, str) and type_ in (by_type or {}):
            values[key] = by_type[type_]
        elif (default := _default(type_, options)) is not _NO_VALUE:
            values[key] = default
    values |= given
    if getattr(kind, "INPUT_IS_LIST", False):
        values = {key: [value] for key, value in values.items()}
    out = getattr(kind(), kind.FUNCTION)(**values)
    return tuple(out.args) if hasattr(out, "args") else () if isinstance(out, dict) else out


def noise(*sizes):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(sum(sizes)))


def side_model(kind, **settings):
    """A MODEL_PATCH with random weights."""
    network = kind(**settings, dtype=torch.float32, operations=comfy.ops.manual_cast)
    for weight in network.parameters():
        weight.copy_(noise(*weight.shape) * (weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.5))
    return comfy.model_patcher.ModelPatcher(network, comfy.model_management.get_torch_device(), torch.device("cpu"))


def vae(*latent):
    """It encodes anything to noise of this shape."""
    return SimpleNamespace(
        encode=lambda pixels: noise(*latent),
        spacial_compression_encode=lambda: 8,
        temporal_compression_decode=lambda: 4,
        get_sd=lambda: {"scale": torch.ones(1)},
    )
