"""Registers functions as torch operators, which the compiler calls without looking inside."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from comfy_kitchen.tensor.base import LAYOUTS

# Two copies of the pack in one ComfyUI must not register over each other. The name is in compiled code, so
# one that depended on the pack's folder would lose the compile cache when ComfyUI is moved.
NAMESPACE = next(name for number in itertools.count(1) if (name := f"dyno_{number}") not in LAYOUTS)
library = torch.library.Library(NAMESPACE, "FRAGMENT")


def opaque_operator(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """`shapes` takes the same arguments as `run`, and gives tensors laid out like its results."""
    name = library.define(schema)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", shapes, lib=library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default
