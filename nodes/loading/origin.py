"""What a network that Dyno built remembers of its file, so that it can be saved as it came."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..engine.storage import is_packed


@dataclass(frozen=True)
class Origin:
    file: Path | None
    metadata: dict[str, str] | None = None  # the file's, if it has been read
    is_gguf: bool = False
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of the dense tensors, before the host cast them


def dense_dtypes(tensors: dict[str, Tensor]) -> dict[str, torch.dtype]:
    return {n: t.dtype for n, t in tensors.items() if t.is_floating_point() and t.itemsize > 1 and not is_packed(t)}


def origin_of(patcher: Any) -> Origin:
    """Of a stock loader's model, only the file is known."""
    first = (patcher.cached_patcher_init or (None, (None,)))[1][0]
    return getattr(patcher.model, "dyno_origin", None) or Origin(Path(first) if isinstance(first, str | Path) else None)
