"""What the host found missing as it filled a VAE or a text encoder. It renames their tensors in ways of its own,
logs what is missing, and tells its caller nothing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook


@contextmanager
def load_results() -> Iterator[dict[Module, Any]]:
    """For each network that is built and filled meanwhile, what `load_state_dict` returned: its `missing_keys` and
    `unexpected_keys`. A part of a network has the whole one's result."""
    results: dict[Module, Any] = {}
    watched: set[Module] = set()

    def keep(module: Module, result: Any) -> None:
        results[module] = result

    def watch(parent: Module, *_: Any) -> None:
        if parent not in watched:
            watched.add(parent)
            hooks.enter_context(parent.register_load_state_dict_post_hook(keep))

    with ExitStack() as hooks:
        hooks.enter_context(register_module_module_registration_hook(watch))
        yield results
