"""Newer hosts look at the disk that a model came from. If it is fast, they read weights from it again when they need
them, and keep no pinned copy in main memory."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor


def mark_source(tensors: Iterable[Tensor], path: Path) -> None:
    """As the host marks the tensors of a file that it opens itself."""
    source = os.path.realpath(path)
    for tensor in tensors:
        tensor.untyped_storage()._comfy_source_path = source  # type: ignore[attr-defined]


def disk_arguments(patcher: Any) -> dict[str, bool]:
    """Gives a new patcher the choice that the host made for this one. ComfyUI 0.30 takes no such argument."""
    return {"fast_disk": patcher.fast_disk} if hasattr(patcher, "fast_disk") else {}
