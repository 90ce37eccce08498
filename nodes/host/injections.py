"""A clone copies patches that point at modules of the network that it was cloned from."""

from __future__ import annotations

import inspect
from types import MethodType
from typing import Any

from comfy.weight_adapter import BypassInjectionManager


def _moved(injection: Any, model: Any) -> list[Any]:
    """A bypass-mode LoRA is known only to the closure that injects it. Other injections are told their patcher."""
    inject = injection.inject
    old = inspect.getclosurevars(inject).nonlocals.get("self") if inspect.isfunction(inject) else None
    if not isinstance(old, BypassInjectionManager):
        return [injection]
    manager = BypassInjectionManager()
    for name, (adapter, strength) in old.adapters.items():
        manager.add_adapter(name, adapter, strength)
    return manager.create_injections(model)


def follow_new_network(parent: Any, clone: Any) -> None:
    """Points the clone's bypass-mode LoRAs and patched methods at its own network, if that is another one."""
    if clone.model is parent.model:
        return
    clone.is_injected = False
    for key, injections in clone.injections.items():
        clone.injections[key] = [moved for injection in injections for moved in _moved(injection, clone.model)]
    names = {id(module): name for name, module in parent.model.named_modules()}
    modules = dict(clone.model.named_modules())
    for key, patch in clone.object_patches.items():
        if isinstance(patch, MethodType) and (name := names.get(id(patch.__self__))) in modules:
            clone.object_patches[key] = MethodType(patch.__func__, modules[name])
