"""Speed Up, and a loader that keeps weights unpacked, run a rounded copy in a model's place. What is saved or
quantised after them is still the model itself."""

from __future__ import annotations

import uuid
import weakref
from typing import Any

KEY = "dyno.stands_in_for"


def mark(copy: Any, original: Any) -> Any:
    """The original is not kept in memory for this."""
    copy.set_attachments(KEY, (weakref.ref(original), original.cached_patcher_init))
    return copy


def mark_loaded(copy: Any, loader: tuple[Any, ...]) -> None:
    """`loader` opens the original, and has the form of a `cached_patcher_init`."""
    copy.set_attachments(KEY, (lambda: None, loader))


def _loaded_again(loader: tuple[Any, ...] | None) -> Any:
    if loader is None:
        raise ValueError("This is Dyno Speed Up's rounded copy of a model. Save the model from before that node.")
    load, arguments, *index = loader
    return load(*arguments)[index[0]] if index else load(*arguments)


def original_of(patcher: Any) -> Any:
    """With every LoRA and setting that the copy has by now. Any other model is its own original."""
    if (marked := patcher.get_attachment(KEY)) is None:
        return patcher
    original = (marked[0]() or _loaded_again(marked[1])).clone()
    original.patches, original.patches_uuid = dict(patcher.patches), uuid.uuid4()
    original.object_patches |= {k: v for k, v in patcher.object_patches.items() if not k.startswith("diffusion_model")}
    return original
