"""Registers functions as torch operators, which the compiler calls without looking inside."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .storage import NAMESPACE

library = torch.library.Library(NAMESPACE, "FRAGMENT")


def opaque_operator(schema: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """`shapes` takes the same arguments as `run`, and gives tensors laid out like its results."""
    name = library.define(schema)
    library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{NAMESPACE}::{name}", shapes, lib=library)
    return getattr(getattr(torch.ops, NAMESPACE), name).default
