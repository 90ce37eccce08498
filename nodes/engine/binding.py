"""Keeps a network's packed layers in step with whichever clone of its patcher is loaded.

It works through the patcher's callbacks, which every clone inherits. A subclass of the patcher would not
survive `clone(disable_dynamic=True)`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ...profiling.finding import Finding
from ..host.journal import journal_of
from ..host.overlap import overlap_steps
from ..host.wrappers import set_callback, set_wrapper
from ..kernels import rope
from ..kernels.backends import REFERENCE
from ..kernels.selfcheck import Verdict
from . import routines, workspace
from .dispatch import MatmulPlan, make_plan
from .layer import PackedLinear
from .lora import Adapter
from .storage import packed
from .streaming import add_encoder_streaming, add_streaming

KEY = "dyno.loader"
# In a clone's model_options, these override the loader's choices.
COMPUTE_OPTION = "dyno_compute"
PRODUCT_OPTION = "dyno_product"
ENCODER_DTYPE_OPTION = "dyno_encoder_dtype"  # of its products, where that is not float32

Place = tuple[torch.device, torch.dtype, str, str, bool]  # with the compute mode, the product, and if it has LoRAs


@dataclass(frozen=True)
class Options:
    compute: str = "auto"
    product: str = "auto"
    keep_unpacked: bool = False


@dataclass
class Shortcuts:
    """What one run has learnt of the shortcuts that it was offered."""

    refused_routines: set[str] = field(default_factory=set)
    rotary: dict[Hashable, Verdict] = field(default_factory=dict)


@dataclass
class Engine:
    source: str
    options: Options
    findings: list[Finding]
    layers: dict[str, PackedLinear]
    plans: dict[Place, MatmulPlan] = field(default_factory=dict)
    compute: str = "auto"
    uses_triton: bool = False
    bound: object = None  # what the layers were last configured for
    shortcuts: Shortcuts = field(default_factory=Shortcuts)

    def _place(self, patcher: Any) -> Place:
        compute = patcher.model_options.get(COMPUTE_OPTION, self.options.compute)
        product = patcher.model_options.get(PRODUCT_OPTION, self.options.product)
        return (
            patcher.load_device,
            _compute_dtype(patcher),
            compute,
            product,
            bool(patcher.patches or patcher.hook_patches),
        )

    def plan_for(self, patcher: Any) -> MatmulPlan:
        """What this clone would run. The layers are left as they are."""
        return self._plan_at(self._place(patcher))

    def _plan_at(self, place: Place) -> MatmulPlan:
        if place not in self.plans or not all(verdict.lasting for verdict in self.plans[place].verdicts):
            self.plans[place] = make_plan(self.layers, *place)
        return self.plans[place]

    def bind(self, patcher: Any, hooks: Any = None) -> MatmulPlan:
        plan = self._plan_at(place := self._place(patcher))
        self.compute = place[2]
        self.uses_triton = any(path.backend is not REFERENCE for path in plan.paths.values())
        wanted = (place, patcher.patches_uuid, None if hooks is None else object())
        changed, self.bound = self.bound != wanted, None  # a LoRA that is refused leaves the layers half done
        hooked = {} if hooks is None else patcher.get_combined_hook_patches(hooks)
        for name, layer in self.layers.items():
            key, adapter = f"{name}.weight", layer.adapter
            if changed:
                patches = [*patcher.patches.get(key, ()), *hooked.get(key, ())]
                adapter = Adapter(key, patches, layer.weight.shape) if patches else None
            layer.configure(plan.paths[name], adapter)
        self.bound = wanted
        return plan

    def describe(self) -> dict[str, Any]:
        weights = [packed(layer.weight) for layer in self.layers.values()]
        return {
            "source": self.source,
            "format": "+".join(sorted({weight.format for weight in weights})) or "as stock",
            "types": dict(Counter(segment.codec for weight in weights for segment in weight.segments)),
            "compute": self.compute,
            "keep_unpacked": self.options.keep_unpacked,
            "paths": dict(Counter(layer.path.name for layer in self.layers.values())),
        }


def _compute_dtype(patcher: Any) -> torch.dtype:
    if patcher.is_clip:
        return patcher.model_options.get(ENCODER_DTYPE_OPTION, torch.float32)
    return patcher.get_model_object("manual_cast_dtype") or patcher.model.get_dtype()


def engine_of(patcher: Any) -> Engine:
    return patcher.model.dyno_engine


def _on_load(patcher: Any, *_: Any) -> None:
    engine_of(patcher).bind(patcher)


def _on_hooks(patcher: Any, hooks: Any) -> None:
    patcher.cached_hook_patches.clear()  # they are dense, and cannot be copied into a packed weight
    for name in engine_of(patcher).layers:  # it has not changed, and writing it back into a mapped file would be fatal
        patcher.hook_backup.pop(f"{name}.weight", None)
    engine_of(patcher).bind(patcher, hooks)


def _on_detach(patcher: Any, unpatch_all: bool) -> None:
    if unpatch_all:
        for layer in engine_of(patcher).layers.values():
            layer.release()


def _warm_up(layers: list[PackedLinear], device: torch.device, dtype: torch.dtype) -> None:
    """Make what outlives a call now. Newer hosts abort if a block allocates such a tensor."""
    for layer in layers:
        if layer.adapter and layer.adapter.patches and layer.adapter.is_low_rank:
            layer.adapter.factors(device, dtype)
    # Made between unpacked matrices, each would pin down many megabytes of the pool.
    for layer in layers:
        layer.reserve_scale(device)


def _on_run(patcher: Any) -> None:
    engine, journal = engine_of(patcher), journal_of(patcher.model)
    plan = engine.bind(patcher)
    _warm_up(list(engine.layers.values()), patcher.load_device, _compute_dtype(patcher))
    journal.settings["loader"] = engine.describe() | {"self_check": [asdict(v) for v in plan.verdicts]}
    journal.findings += [*engine.findings, *plan.findings]


def _on_cleanup(patcher: Any) -> None:
    engine = engine_of(patcher)
    shortcuts, engine.shortcuts = engine.shortcuts, Shortcuts()
    rotary = {verdict.refusal for verdict in shortcuts.rotary.values() if verdict.refusal}
    refusals = {"Repeating a layer's launches": shortcuts.refused_routines, "Dyno's rotary embedding": rotary}
    if evidence := " ".join(f"{what} was tried, and {min(why)}." for what, why in refusals.items() if why):
        remedy = "None is needed: the plain code ran, and the picture is the same."
        journal_of(patcher.model).findings.append(
            Finding("shortcut_refused", "A shortcut was not used", evidence, remedy)
        )


def _model_call(executor: Any, *args: Any, **kwargs: Any) -> Any:
    engine = executor.class_obj.dyno_engine
    rotary = rope.offered(engine.shortcuts.rotary) if engine.uses_triton else nullcontext()
    with workspace.reused(), routines.noting_refusals(engine.shortcuts.refused_routines), rotary:
        return executor(*args, **kwargs)


def add_callbacks(patcher: Any) -> None:
    for event, callback in (
        (CallbacksMP.ON_LOAD, _on_load),
        (CallbacksMP.ON_APPLY_HOOKS, _on_hooks),
        (CallbacksMP.ON_DETACH, _on_detach),
        (CallbacksMP.ON_PRE_RUN, _on_run),
        (CallbacksMP.ON_CLEANUP, _on_cleanup),
    ):
        set_callback(patcher, event, KEY, callback)
    if not patcher.is_clip:
        set_wrapper(patcher, WrappersMP.APPLY_MODEL, KEY, _model_call)
        add_streaming(patcher)
        overlap_steps(patcher)
    elif engine_of(patcher).layers:
        add_encoder_streaming(patcher)


def attach(patcher: Any, source: str, options: Options, findings: list[Finding]) -> Engine:
    layers = {name: module for name, module in patcher.model.named_modules() if isinstance(module, PackedLinear)}
    patcher.model.dyno_engine = engine = Engine(source, options, findings, layers)
    add_callbacks(patcher)
    engine.bind(patcher)
    return engine
