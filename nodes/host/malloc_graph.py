"""The Comfy Compiler of ComfyUI 0.35 and later, which records a network's allocations and replays them.

Freeing a tensor in another block than the one that made it is then fatal, and caches, compiled blocks and streamed
weights all do so. Pausing cannot help: the network opens the recording inside its own forward, after every wrapper.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from comfy.cli_args import args
from comfy.patcher_extension import WrappersMP

from .wrappers import set_wrapper

KEY = "dyno.malloc_graph"


@contextmanager
def comfy_compiler_off() -> Iterator[None]:
    """As --disable-comfy-compiler does. The host reads that flag at the start of each forward."""
    before, args.disable_comfy_compiler = getattr(args, "disable_comfy_compiler", False), True
    try:
        yield
    finally:
        args.disable_comfy_compiler = before


def _sample(executor: Any, *arguments: Any, **named: Any) -> Any:
    with comfy_compiler_off():
        return executor(*arguments, **named)


def sample_without_comfy_compiler(patcher: Any) -> None:
    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, _sample)


def run_without_comfy_compiler(encoder: Any) -> None:
    """For a text encoder, which has no wrappers. Its network opens the recording as it writes text, and ACE-Step's
    also as it encodes. Every clone of a CLIP shares the encoder, so the change goes on that one's class."""
    if "is_without_comfy_compiler" in vars(kind := type(encoder)):
        return
    entries = [name for name in ("encode_token_weights", "generate") if hasattr(kind, name)]
    methods = {name: comfy_compiler_off()(getattr(kind, name)) for name in entries}
    encoder.__class__ = type(
        kind.__name__, (kind,), methods | {"__module__": kind.__module__, "is_without_comfy_compiler": True}
    )
