"""Keeps each layer's attention within an error, as quickly as it can, for the length of one sampling run.

Now and then a layer *looks*: from a sample of its rows it lists the plans that should fit the budget and would save
time, best first. Every result is measured on such a sample. One that is over the budget is thrown away and the next
plan runs, and after the last comes exact attention.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from torch import Tensor

from ....tuning.levers import DEFAULT_MAX_ERROR
from ...kernels.attention import WIDTHS
from ...kernels.selfcheck import Verdict, rehearse
from ...kernels.sparsity import Ranking, TokenOrder
from . import lossy
from .context import Context
from .lossy import Kernel
from .sample import Sample
from .token_order import token_order

LEAST_TOKENS = 8192  # below that, waiting for each call's error would cost what the kernel saves
DENSITIES = tuple(n / 100 for n in (6, 8, 10, 12, 15, 18, 21, 25, 30, 35, 40, 45, 50, 55, 60, 65, 70, 75, 80, 90))
AIM = 0.9  # of the budget. The rest is for the next steps' drift, and their other rows
SPARE_AIM = 0.6  # for the plan that runs after a miss
WORTH_TAKING = 0.95  # of exact attention's time. The rest pays for the looks
PATIENCE = 3  # looks in a row that find nothing, after which ever more of them are skipped


@dataclass(frozen=True)
class Settings:
    backend: str
    max_error: float = DEFAULT_MAX_ERROR
    density: float = 0.0  # 0 leaves it to the budget
    force: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.max_error <= 1 and 0 <= self.density <= 1):
            raise ValueError("max_error must be above 0 and at most 1, and density from 0 to 1.")

    @property
    def fixed(self) -> bool:
        return self.backend == "sparse" and self.density > 0

    @property
    def forced(self) -> bool:
        return self.force or self.fixed


class AttentionPlan(NamedTuple):
    kernel: Kernel
    ms: float  # 0 for a reference, which is not timed
    density: float | None = None  # None for every block


class Outcome(NamedTuple):
    kernel: str = "exact"
    density: float = 1.0
    error: float | None = None
    over_exact: float | None = None  # its estimated time, as a share of exact attention's


@dataclass
class Layer:
    plans: list[AttentionPlan] = field(default_factory=list)
    next_look: int = 0  # a step
    rounding: dict[str, float] = field(default_factory=dict)  # each kernel's error over every block
    steps: dict[int, Outcome] = field(default_factory=dict)

    def note(self, step: int, outcome: Outcome) -> None:
        """Of a step's calls, the one with the largest error."""
        self.steps[step] = max(outcome, self.steps.get(step, outcome), key=lambda each: each.error or 0)


@dataclass
class Shape:
    """The kernels that passed their self-checks on one shape of call, quickest first."""

    order: TokenOrder | None
    exact_ms: float
    dense: list[AttentionPlan] = field(default_factory=list)
    sparse: list[AttentionPlan] = field(default_factory=list)  # at `lossy.TIMED_DENSITY`
    verdicts: list[Verdict] = field(default_factory=list)
    layers: dict[str, Layer] = field(default_factory=dict)
    fruitless: int = 0  # looks in a row
    to_skip: int = 0


@dataclass
class _Call:
    """What its plans share, worked out when the first needs it."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    step: int
    order: TokenOrder | None

    @cached_property
    def sample(self) -> Sample:
        return Sample(self.q, self.k, self.v, self.scale, self.step)

    @cached_property
    def ranking(self) -> Ranking:
        assert self.order is not None
        return lossy.rank(self.q, self.k, self.v, self.scale, self.order)


def _at(plan: AttentionPlan, order: TokenOrder, density: float) -> AttentionPlan:
    """Its time is overstated, since quantising and choosing do not grow with the density."""
    over_timed = order.share(density) / order.share(lossy.TIMED_DENSITY)
    return AttentionPlan(plan.kernel, plan.ms * max(1.0, over_timed), density)


class Budget:
    def __init__(self, settings: Settings, context: Context, grid_last: bool = False) -> None:
        self.settings, self.context, self.grid_last = settings, context, grid_last
        self.shapes: dict[Hashable, Shape] = {}
        self.active = False  # in this model call
        self.misses = 0
        self._least_tokens, self._unnamed = LEAST_TOKENS, 0

    def start_call(self, tokens: int) -> None:
        """`tokens` is the latent's. It is known before any block runs, so a short model keeps its CUDA graphs."""
        self.active, self._unnamed = self.settings.forced or tokens >= LEAST_TOKENS, 0
        self._least_tokens = min(tokens, LEAST_TOKENS)  # even by force, not the layers that refine only the text

    def _race(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, exact_ms: float | None) -> Shape:
        sparse = self.settings.backend == "sparse"
        order = token_order(q.shape[2], self.context.grid, self.grid_last, q.device) if sparse else None
        shape = Shape(order, exact_ms or 0.0)
        race = partial(lossy.race, lossy.installed(q), q, k, v, scale, order)
        rehearse(lambda: list(race()), q.device)
        for kernel, is_sparse, verdict in race():
            shape.verdicts.append(verdict)
            if verdict.ms is not None:
                (shape.sparse if is_sparse else shape.dense).append(AttentionPlan(kernel, verdict.ms))
        if self.settings.forced and q.device.type == "cpu" and q.shape[3] in WIDTHS and not shape.verdicts:
            shape.dense = [AttentionPlan(kernel, 0.0) for kernel in lossy.references()]
            shape.sparse = shape.dense if order else []
        shape.dense, shape.sparse = (self._paying(shape, plans) for plans in (shape.dense, shape.sparse))
        return shape

    def _paying(self, shape: Shape, plans: list[AttentionPlan]) -> list[AttentionPlan]:
        paying = (plan for plan in plans if self.settings.forced or plan.ms < WORTH_TAKING * shape.exact_ms)
        return sorted(paying, key=lambda plan: plan.ms)

    def _look(self, shape: Shape, layer: Layer, call: _Call) -> list[AttentionPlan]:
        def rounding(kernel: Kernel) -> float:
            """A kernel that cannot show it is found out by its first result."""
            if kernel.dense and kernel.name not in layer.rounding:
                rows = kernel.attend(sample.queries, sample.k, sample.v, sample.scale, None)
                layer.rounding[kernel.name] = sample.error(rows)
            return layer.rounding.get(kernel.name, 0.0)

        budget, sample = self.settings.max_error, call.sample
        if shape.order and shape.sparse:
            _ = call.ranking  # its many short kernels are queued while the GPU is busy, and not after a wait for it
        if self.settings.fixed and shape.order and shape.sparse:
            plan = next((plan for plan in shape.sparse if rounding(plan.kernel) <= budget), None)
            plan = plan or min(shape.sparse, key=lambda plan: rounding(plan.kernel))
            return [_at(plan, shape.order, self.settings.density)]
        dense = next(([plan] for plan in shape.dense if rounding(plan.kernel) <= AIM * budget), [])
        if not (shape.order and shape.sparse):
            return dense
        forecast, order = sample.forecast(call.ranking, DENSITIES), shape.order

        def fitted(plan: AttentionPlan, most: float, own_error: float) -> list[AttentionPlan]:
            fitting = (d for d, error in zip(DENSITIES, forecast, strict=True) if math.hypot(error, own_error) <= most)
            return [_at(plan, order, density) for density in itertools.islice(fitting, 1)]

        plans: list[AttentionPlan] = []
        for most in (AIM * budget, SPARE_AIM * budget):
            quickest: list[AttentionPlan] = []
            for plan in shape.sparse:  # a kernel's rounding is measured only if it could win without any
                if self._paying(shape, quickest + fitted(plan, most, 0.0))[:1] != quickest:
                    quickest = self._paying(shape, quickest + fitted(plan, most, rounding(plan.kernel)))[:1]
            beats_dense = quickest and (self.settings.force or not dense or quickest[0].ms < dense[0].ms)
            plans += quickest if beats_dense and quickest != plans else []
        return plans + dense

    def _renew(self, shape: Shape, layer: Layer, call: _Call) -> None:
        step = self.context.step
        if shape.to_skip and not layer.plans:
            shape.to_skip, layer.next_look = shape.to_skip - 1, step + 1
            return
        layer.plans = self._look(shape, layer, call)
        layer.next_look = 2 * step + 2  # attention changes most in the early steps
        if not layer.plans:
            layer.rounding.clear()
        shape.fruitless = 0 if layer.plans or self.settings.forced else shape.fruitless + 1
        shape.to_skip = 2 ** (shape.fruitless - PATIENCE) if shape.fruitless >= PATIENCE else 0

    def _layer_name(self) -> str:
        if self.context.block is not None:
            return self.context.block
        self._unnamed += 1
        return f"call {self._unnamed}"

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, exact_ms: float | None) -> Tensor | None:
        """None where exact attention has to run."""
        if not (self.active and q.shape == k.shape and q.shape[2] >= self._least_tokens):
            return None
        if (key := (q.shape, q.dtype, q.device, scale, self.context.grid)) not in self.shapes:
            self.shapes[key] = self._race(q, k, v, scale, exact_ms)
        shape, step = self.shapes[key], self.context.step
        if not (shape.dense or shape.sparse):
            return None
        layer = shape.layers.setdefault(self._layer_name(), Layer())
        call = _Call(q, k, v, scale, step, shape.order)
        if step >= layer.next_look:
            self._renew(shape, layer, call)
        while layer.plans:
            (kernel, ms, density), rows = layer.plans[0], call.sample
            selection = call.ranking.select(density) if density else None
            out = kernel.attend(q, k, v, scale, selection)
            error = rows.error(rows.rows_of(out))
            if error <= self.settings.max_error or (self.settings.fixed and math.isfinite(error)):
                over_exact = ms / shape.exact_ms if ms and shape.exact_ms else None
                layer.note(step, Outcome(kernel.name, selection.share if selection else 1.0, error, over_exact))
                return out
            del out, layer.plans[0]
            self.misses += 1
            layer.rounding.clear()
            if not kernel.dense:  # the forecast is of Dyno's blocks, and does not hold for this kernel's
                shape.sparse = [plan for plan in shape.sparse if plan.kernel != kernel]
                layer.plans = [plan for plan in layer.plans if plan.kernel != kernel]
                layer.next_look = step + 1
        layer.note(step, Outcome())
        return None
