"""Names blocks and attention calls in a kernel capture."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ....profiling.kernel_capture.capture import annotate
from ....profiling.private_names import is_compiled
from ...blocks.discovery import Block, find_blocks
from ...blocks.hooks import Depth, around_blocks
from ...host.wrappers import OVERRIDE


def _labelled_block(block: Block, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with annotate("block", block.name):
        return call(*args, **kwargs)


def _labelled_attention(previous: Any) -> Callable[..., Any]:
    def attend(default: Any, q: Any, k: Any, v: Any, heads: int, *args: Any, **kwargs: Any) -> Any:
        shapes = [t.shape if t.ndim == 4 else (len(t), heads, t.shape[1], t.shape[2] // heads) for t in (q, k)]
        masked = kwargs.get("mask", args[0] if args else None) is not None  # a race without the mask would be unfair
        with annotate("attention", *([] if masked else (",".join(map(str, shape)) for shape in shapes))):
            return (
                previous(default, q, k, v, heads, *args, **kwargs)
                if previous
                else default(q, k, v, heads, *args, **kwargs)
            )

    attend.previous = previous  # type: ignore[attr-defined]  # so that the levers see whose it is
    return attend


@contextmanager
def labelled(network: Any, options: dict[str, Any], compile_scope: str | None, compiled: bool) -> Iterator[None]:
    """For the length of one model call, whose own `options` these are."""
    with ExitStack() as labels:
        if not is_compiled(network) and compile_scope != "model":
            labels.enter_context(around_blocks(find_blocks(network), Depth.LABEL, _labelled_block))
        if not compiled:
            options[OVERRIDE] = _labelled_attention(options.get(OVERRIDE))
        yield
