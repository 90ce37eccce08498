"""Runs one model's attention on the quickest back end for each shape that it meets."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ....profiling.finding import Finding
from ...host.custom_ops import opaque_operator
from ...host.journal import journal_of
from ...host.wrappers import OVERRIDE, set_wrapper
from . import backends as attention_backends
from .chunked import host_attention

KEY = "dyno.attention"
BACKENDS = ("auto", *attention_backends.NAMES)
_MOST_RACES = 256

_races: dict[Hashable, dict[str, Any]] = {}
used: dict[Hashable, dict[str, Any]] = {}  # in the run that is sampling now


def _race(q: Tensor, k: Tensor, v: Tensor, scale: float | None, backend: str, lossy: bool) -> dict[str, Any]:
    names = attention_backends.present(q.device, lossy) if backend == "auto" else [backend]
    rows = attention_backends.race(names, q, k, v, scale)
    return {
        "q": list(q.shape),
        "k": list(k.shape),
        "chosen": None if rows[0]["problem"] else rows[0]["backend"],
        "tried": rows,
    }


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, backend: str, lossy: bool) -> Tensor:
    key = q.shape, k.shape, q.dtype, q.device, backend, lossy
    if key not in _races:
        if len(_races) >= _MOST_RACES:
            del _races[next(iter(_races))]
        _races[key] = _race(q, k, v, scale, backend, lossy)
    race = used[key] = _races[key]
    if race["chosen"] is None:
        return comfy.ops.scaled_dot_product_attention(q, k, v, scale=scale)
    return attention_backends.attend(race["chosen"], q, k, v, scale)


def _tokens_first(q: Tensor) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], q.shape[3])).transpose(1, 2)


def _layout(q: Tensor, *_: Any) -> Tensor:
    """What the back ends give for such a query. The compiler has to be told beforehand."""
    return q.new_empty(q.shape) if q.stride(1) > q.stride(2) else _tokens_first(q)


def _attend_in_graph(q: Tensor, *rest: Any) -> Tensor:
    out, promised = _attend(q, *rest), _layout(torch.empty_strided(q.shape, q.stride(), device="meta"))
    return out if out.stride() == promised.stride() else _layout(q).copy_(out)


# Opaque to the compiler, so that the race and its outcome stay out of the graph.
_attention_op = opaque_operator(
    "attention(Tensor q, Tensor k, Tensor v, float? scale, str backend, bool lossy) -> Tensor",
    _attend_in_graph,
    _layout,
)


@dataclass(frozen=True)
class _Override:
    backend: str
    lossy: bool
    previous: Callable[..., Tensor] | None  # another pack's, which keeps the calls that we decline

    def __call__(
        self,
        default: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        plain = not args and mask is None and kwargs.get("attn_precision") is None and not q.requires_grad
        if not plain or k.shape != v.shape or q.shape[-1] != k.shape[-1] or (q.ndim == 4 and q.shape[1] != k.shape[1]):
            if self.previous is not None:
                return self.previous(default, q, k, v, heads, mask, *args, **kwargs)
            return host_attention(default, q, k, v, heads, mask, *args, **kwargs)
        if not kwargs.get("skip_reshape"):
            q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
        lossy_allowed = kwargs.get("low_precision_attention", True)
        backend = self.backend if lossy_allowed or self.backend not in attention_backends.LOSSY else "auto"
        attend = _attention_op if torch.compiler.is_compiling() else _attend
        out = attend(q, k, v, kwargs.get("scale"), backend, self.lossy and lossy_allowed)
        return out if kwargs.get("skip_output_reshape") else out.transpose(1, 2).flatten(2)


def is_another_packs(override: Any) -> bool:
    """Whether this attention override is, or leads to, code that is not Dyno's."""
    return (override.previous if isinstance(override, _Override) else override) not in (None, host_attention)


def only_launches_kernels(options: dict[str, Any]) -> bool:
    """Whether a CUDA graph can hold this model's attention. SageAttention ignores the stream that it is given."""
    override = options.get(OVERRIDE, _Override("auto", False, None))
    ours = isinstance(override, _Override) and override.previous is None
    return ours and not (
        override.lossy
        or override.backend in attention_backends.LOSSY
        or comfy.model_management.sage_attention_enabled()
    )


def _findings(backend: str, races: list[dict[str, Any]]) -> list[Finding]:
    if not races:
        evidence = (
            "Every attention call had a mask or an unusual shape, or this model does not let attention be replaced."
        )
        return [Finding("attention_unused", "Dyno Attention changed nothing", evidence, "Bypass it for this model.")]
    if failed := next((race for race in races if race["chosen"] is None), None):
        evidence = (
            f"For the shape {failed['q']}, {failed['tried'][0]['backend']} failed: {failed['tried'][0]['problem']}."
        )
        remedy = (
            "None is needed." if backend == "auto" else "Set backend to auto, or install that back end for your torch."
        )
        return [Finding("attention_fell_back", "Attention fell back to PyTorch's default", evidence, remedy)]
    return []


def add_attention(patcher: Any, backend: str, lossy: bool) -> None:
    options = patcher.model_options["transformer_options"]
    previous = options.get(OVERRIDE)
    options[OVERRIDE] = _Override(backend, lossy, previous.previous if isinstance(previous, _Override) else previous)

    def sample(executor: Any, guider: Any, *args: Any, **kwargs: Any) -> Any:
        used.clear()
        try:
            return executor(guider, *args, **kwargs)
        finally:
            journal, races = journal_of(guider.model_patcher.model), list(used.values())[:16]
            chosen = sorted({race["chosen"] or "default" for race in races})
            journal.settings["attention"] = {"backend": backend, "chosen": chosen, "races": races}
            journal.findings += _findings(backend, races)

    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, sample)
