"""Runs code around a module's calls. The module keeps its type, its identity, its names and its `forward`.

It uses the slot that `Module.compile` fills, which `Module.__call__` consults. Dynamo does not, so a hook
is never traced.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch.nn import Module

_SLOT = "_compiled_call_impl"
_DEPTH = itemgetter(0)

# Is given the next thing to call, then the module's own arguments.
Hook = Callable[..., Any]


class _Chain:
    def __init__(self, module: Module) -> None:
        self.module, self.before = module, vars(module).get(_SLOT)
        self.hooks: list[tuple[int, Hook]] = []

    def put_back(self) -> None:
        if self.before is None:
            vars(self.module).pop(_SLOT, None)
        else:
            vars(self.module)[_SLOT] = self.before

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = self.before or self.module._call_impl
        for _, hook in self.hooks:
            call = partial(hook, call)
        self.put_back()  # the innermost hook may call the module itself, as compiled code does
        try:
            return call(*args, **kwargs)
        finally:
            vars(self.module)[_SLOT] = self


@contextmanager
def hooked(hooks: Iterable[tuple[Module, Hook]], depth: int) -> Iterator[None]:
    """A lower depth is further out, whichever was added first."""
    added = []
    try:
        for module, hook in hooks:
            if not isinstance(chain := vars(module).get(_SLOT), _Chain):
                chain = vars(module)[_SLOT] = _Chain(module)
            added.append((chain, entry := (depth, hook)))
            chain.hooks = sorted([*chain.hooks, entry], key=_DEPTH, reverse=True)
        yield
    finally:
        for chain, entry in added:
            chain.hooks.remove(entry)
            if not chain.hooks:
                chain.put_back()
