"""The Comfy Compiler of newer hosts."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import comfy.model_prefetch


def unrecorded_allocations() -> AbstractContextManager[Any]:
    """ComfyUI 0.35 and later record each block's allocations and replay them. A skipped block, or a tensor
    that outlives its block, then aborts the process."""
    return getattr(comfy.model_prefetch, "pause_malloc_graph", nullcontext)()
