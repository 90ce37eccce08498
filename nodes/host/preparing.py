"""Under dynamic VRAM the host prepares every layer again for each sampler, encoding and decoding: it sizes them, and
copies the small ones to the GPU anew. That takes from 30 ms to over 100. Here it is given no layers to prepare when it
has just done so with the same patches. All else that it does to load a model, it still does."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from comfy.patcher_extension import WrappersMP

from .wrappers import set_wrapper

KEY = "dyno.preparing"


class _Prepared(NamedTuple):
    wanted: object  # the patches, and the device
    backups: list[Any]  # of the small layers. Every load makes new ones, and every unload drops them
    loaded_bytes: int


def _state(patcher: Any) -> _Prepared | None:
    swaps_layers = any(key == "diffusion_model" or "." in key for key in patcher.object_patches)
    if not patcher.is_dynamic() or not patcher.backup or swaps_layers:
        return None
    wanted = patcher.patches_uuid, patcher.load_device
    return _Prepared(wanted, list(patcher.backup.values()), patcher.model.model_loaded_weight_memory)


def _is_prepared(patcher: Any, before: _Prepared | None) -> bool:
    now = _state(patcher)
    if before is None or now is None or now.wanted != before.wanted:
        return False
    return list(map(id, now.backups)) == list(map(id, before.backups))


@contextmanager
def _with_no_layers(patcher: Any) -> Iterator[None]:
    def restore_only_buffers() -> Any:
        layers, patcher.backup = patcher.backup, {}
        try:
            return type(patcher).restore_loaded_backups(patcher)
        finally:
            patcher.backup = layers

    vars(patcher).update(restore_loaded_backups=restore_only_buffers, _load_list=lambda *_, **__: [])
    try:
        yield
    finally:
        del patcher.restore_loaded_backups, patcher._load_list


def load_once(patcher: Any, load: Callable[[], Any]) -> Any:
    """`load` has the host load this patcher, and may be called twice."""
    own = vars(patcher.model)
    if _is_prepared(patcher, before := own.get("dyno_prepared")):
        with _with_no_layers(patcher):
            result = load()
        if _is_prepared(patcher, before):  # a newer host could unload the layers by another way
            patcher.model.model_loaded_weight_memory = before.loaded_bytes
            return result
    result = load()
    own["dyno_prepared"] = _state(patcher)
    return result


def _prepare(executor: Any, patcher: Any, *args: Any, **kwargs: Any) -> Any:
    return load_once(patcher, lambda: executor(patcher, *args, **kwargs))


def prepare_once(patcher: Any) -> None:
    set_wrapper(patcher, WrappersMP.PREPARE_SAMPLING, KEY, _prepare)
