"""Runs one model's attention on the quickest back end for each shape that it meets."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ....profiling.finding import Finding
from ....tuning.levers import BOUNDED
from ...blocks.discovery import Block, find_blocks
from ...blocks.hooks import Depth, around_blocks
from ...host import other_packs
from ...host.custom_ops import opaque_operator
from ...host.faults import is_passing, reason_of
from ...host.journal import journal_of
from ...host.preferred_attention import layers_with_preferred_attention
from ...host.wrappers import OVERRIDE, latent_shape_of, options_of, set_wrapper, uncompiled, wrap_model_calls
from . import budget_report
from .backends import BACKENDS, EXACT, HOSTS, SHORT, as_row, entrants, hosts_default, race
from .budget import Budget, Settings
from .context import Context, token_grid
from .token_order import grid_comes_last
from .uncompiled import chunked_is_the_default, host_attention

KEY = "dyno.attention"
CHOICES = ("auto", *BACKENDS, *BOUNDED)
_NOTICEABLY_SLOWER = 1.1


@dataclass
class Sampling:
    """What attention knows of one sampling run."""

    races: dict[Hashable, dict[str, Any]] = field(default_factory=dict)
    context: Context = field(default_factory=Context)
    budget: Budget | None = None
    is_compiled: bool = False  # its blocks are then replayed, or so large that the GPU never waits for a launch

    @contextmanager
    def current(self) -> Iterator[None]:
        token = _sampling.set(self)
        try:
            yield
        finally:
            _sampling.reset(token)


# Compiled code reaches it through an operator, which takes no objects.
_sampling: ContextVar[Sampling | None] = ContextVar("sampling", default=None)


def sampling() -> Sampling:
    """A call outside a sampler, as by Dyno Replay, is a run by itself."""
    return _sampling.get() or Sampling()


def _race(q: Tensor, k: Tensor, v: Tensor, scale: float | None, choice: str, lossy: bool) -> dict[str, Any]:
    is_text = q.shape[2] <= SHORT
    backends = [b for b in entrants(choice, lossy) if b.name == choice or not (is_text and b.plans_each_length)]
    verdicts = race(backends, q, k, v, scale, sampling().context, device_only=sampling().is_compiled)
    chosen = next((v.path for v in verdicts if not v.problem and choice in ("auto", EXACT, v.path)), None)
    return {"q": list(q.shape), "k": list(k.shape), "chosen": chosen, "tried": list(map(as_row, verdicts))}


def _attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None, choice: str, lossy: bool) -> Tensor:
    run, bounded = sampling(), choice in BOUNDED
    races, budget = run.races, run.budget
    if bounded:  # what it has to beat, and what runs where it does not. Nothing would bound SageAttention there
        choice, lossy = "auto", False
    if (key := (q.shape, k.shape, q.dtype, q.device, scale, choice, lossy)) not in races:
        races[key] = _race(q, k, v, scale, choice, lossy)
    exact_ms = races[key]["tried"][0]["ms"]
    if bounded and budget and (out := budget.attend(q, k, v, scale, exact_ms)) is not None:
        return out
    if (chosen := races[key]["chosen"]) is not None:
        try:
            return (BACKENDS.get(chosen) or hosts_default()).attend(q, k, v, scale, run.context)
        except (RuntimeError, AssertionError) as fault:  # it was raced at another length, and refuses this one
            if is_passing(fault):
                raise
            races[key]["chosen"] = None
            next(row for row in races[key]["tried"] if row["backend"] == chosen)["problem"] = reason_of(fault)
    return comfy.ops.scaled_dot_product_attention(q, k, v, scale=scale)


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
    previous: Callable[..., Tensor] | None = None  # it sees every call first, and is given ours as the default

    def over(self, other: Any) -> _Override:
        return replace(self, previous=other.previous if isinstance(other, _Override) else other)

    def __call__(self, default: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if self.previous is None:
            return self._serve(default, *args, **kwargs)
        return self.previous(functools.wraps(default)(functools.partial(self._serve, default)), *args, **kwargs)

    def _serve(
        self, default: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Any = None,
        *args: Any, **kwargs: Any,
    ) -> Tensor:  # fmt: skip
        plain = not args and mask is None and kwargs.get("attn_precision") is None and not q.requires_grad
        if not plain or k.shape != v.shape or q.shape[-1] != k.shape[-1] or (q.ndim == 4 and q.shape[1] != k.shape[1]):
            return host_attention(default, q, k, v, heads, mask, *args, **kwargs)
        if not kwargs.get("skip_reshape"):
            q, k, v = (t.unflatten(-1, (heads, -1)).transpose(1, 2) for t in (q, k, v))
        may_be_lossy = self.backend not in BACKENDS or BACKENDS[self.backend].lossy
        backend = EXACT if may_be_lossy and not kwargs.get("low_precision_attention", True) else self.backend
        attend = _attention_op if torch.compiler.is_compiling() else _attend
        out = attend(q, k, v, kwargs.get("scale"), backend, self.lossy)
        return out if kwargs.get("skip_output_reshape") else out.transpose(1, 2).flatten(2)


def is_capturable(options: dict[str, Any]) -> bool:
    """Whether a CUDA graph can hold this model's attention."""
    override = options.get(OVERRIDE)
    if not isinstance(override, _Override):
        backends = []
    elif override.backend not in BOUNDED:
        backends = entrants(override.backend, override.lossy)
    elif (budget := sampling().budget) and budget.active:  # it reads each call's error, and decides
        return False
    else:
        backends = entrants("auto", False)
    hosts_is_sage = comfy.model_management.sage_attention_enabled()
    return all(b.capturable for b in backends) and not hosts_is_sage and not other_packs.attention_override(options)


def for_a_controlnet(options: dict[str, Any]) -> dict[str, Any]:
    """The host gives a ControlNet none of the model's options. It gets Dyno's exact attention, and no other pack's."""
    if isinstance(options.get(OVERRIDE), _Override):
        return {OVERRIDE: _Override("auto", False)}
    return {OVERRIDE: host_attention} if chunked_is_the_default() else {}


class _Run(Sampling):
    def __init__(self, override: _Override, settings: Settings, network: Any) -> None:
        super().__init__()
        self.override, self.network, self.blocks = override, uncompiled(network), find_blocks(network)
        self.shared_with_another_pack = False
        self.preferred = layers_with_preferred_attention(self.network)
        bounded = override.backend in BOUNDED
        self.is_forced = settings.forced if bounded else override.backend != "auto"
        self.steps_aside = bool(self.preferred) and not self.is_forced
        self.budget = Budget(settings, self.context, grid_comes_last(self.network)) if bounded else None

    def _block(self, block: Block, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.context.block = block.name
        try:
            return proceed(*args, **kwargs)
        finally:
            self.context.block = None

    def model_call(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        options = options_of(args, kwargs)
        if self.steps_aside:
            if isinstance(ours := options.get(OVERRIDE), _Override):
                del options[OVERRIDE]
                options.update({OVERRIDE: ours.previous} if ours.previous else {})
            return executor(*args, **kwargs)
        if other_packs.attention_override(options):  # it may have been set after ours, or for this call alone
            options[OVERRIDE], self.shared_with_another_pack = self.override.over(options[OVERRIDE]), True
        latent = latent_shape_of(args, kwargs)
        context = self.context
        context.grid = token_grid(getattr(self.network, "patchifier", self.network), latent)  # LTX's has the size
        if self.budget:  # a UNet has no one grid, and most attend at half the latent's size
            self.budget.start_call(math.prod(context.grid) if context.grid else math.prod(latent[2:]) // 4)
        # Again, since the host calls a copy on another GPU from another thread.
        with self.current(), around_blocks(self.blocks, Depth.ATTENTION, self._block):
            return executor(*args, **kwargs)

    def _preference(self) -> Finding:
        evidence = f"It names one for {self.preferred} layers, and ComfyUI ignores that under any attention node."
        if self.steps_aside:
            title = "Dyno Attention left this checkpoint its own attention"
            return Finding("attention_left_to_checkpoint", title, evidence, "None is needed.")
        title = f"{self.override.backend} ran in place of this checkpoint's own attention, which may be quicker"
        return Finding("attention_overrules_checkpoint", title, evidence, "Set backend to auto.")

    def _cost_of_forcing(self, run: list[dict[str, Any]]) -> list[Finding]:
        for shape in run:
            ms = {row["backend"]: row["ms"] for row in shape["tried"]}
            ours, hosts = ms.get(shape["chosen"]), ms.get(HOSTS)
            if ours and hosts and ours > _NOTICEABLY_SLOWER * hosts:
                title = f"{shape['chosen']} is slower here than ComfyUI's own attention"
                evidence = f"For the shape {shape['q']} it took {ours:.3f} ms against {hosts:.3f}."
                return [Finding("forced_attention", title, evidence, "Set backend to auto.")]
        return []

    def findings(self, run: list[dict[str, Any]]) -> list[Finding]:
        if self.steps_aside:
            return [self._preference()]
        found = ([self._preference()] if self.preferred else []) + self._failures(run) + self._cost_of_forcing(run)
        return found + (list(budget_report.findings_of(self.budget)) if self.budget and run else [])

    def _failures(self, run: list[dict[str, Any]]) -> list[Finding]:
        if not run:
            evidence = (
                "Another pack's attention override computed every call itself."
                if self.shared_with_another_pack
                else "Every attention call had a mask or an unusual shape, "
                "or this model does not let attention be replaced."
            )
            title, remedy = "Dyno Attention changed nothing", "Bypass it for this model."
            return [Finding("attention_unused", title, evidence, remedy)]
        if failed := next((race for race in run if race["chosen"] is None), None):
            first = next(row for row in failed["tried"] if row["problem"])
            evidence = f"For the shape {failed['q']}, {first['backend']} failed: {first['problem']}."
            auto = self.override.backend not in BACKENDS
            remedy = "None is needed." if auto else "Set backend to auto, or install that back end for your torch."
            return [Finding("attention_fell_back", "Attention fell back to PyTorch's default", evidence, remedy)]
        return []


def add_attention(patcher: Any, settings: Settings, lossy: bool) -> None:
    backend = settings.backend
    override, options = _Override(backend, lossy), patcher.model_options["transformer_options"]
    options[OVERRIDE] = override.over(options.get(OVERRIDE))

    def sample(
        executor: Any, guider: Any, sigmas: Tensor, extra_args: dict[str, Any], callback: Any, *rest: Any, **more: Any
    ) -> Any:
        def step_ended(step: int, *others: Any, **named: Any) -> Any:
            run.context.step = step + 1
            return callback(step, *others, **named) if callback else None

        run = _Run(override, settings, guider.model_patcher.model.diffusion_model)
        run.context.steps = len(sigmas) - 1
        wrap_model_calls(extra_args, KEY, run.model_call)
        try:
            with run.current():
                return executor(guider, sigmas, extra_args, step_ended, *rest, **more)
        finally:
            journal, shown = journal_of(guider.model_patcher.model), list(run.races.values())[:16]
            chosen = sorted({race["chosen"] or "default" for race in shown})
            journal.settings["attention"] = {"backend": backend, "chosen": chosen, "races": shown}
            journal.settings["attention"] |= budget_report.settings_of(run.budget) if run.budget else {}
            journal.findings += run.findings(shown)

    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, sample)
