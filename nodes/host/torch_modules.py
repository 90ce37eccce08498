"""What a torch `Module` keeps under private names: its own tensors and children, its hooks, and how it loads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter

FORWARD_HOOKS = ("_forward_hooks", "_forward_pre_hooks")  # keys of its `__dict__`
OWN_ATTRIBUTES = frozenset(vars(Module()))


def class_name(module: Any) -> str:
    """A subclass may compute something else, so it does not count as its base."""
    return f"{type(module).__module__}.{type(module).__qualname__}"


def own_parameters(module: Module) -> dict[str, Any]:
    """The module's own table, so writing to it skips `__setattr__`'s checks. A missing bias is None."""
    return module._parameters


def set_own_parameters(module: Module, parameters: dict[str, Any]) -> None:
    """A shallow copy of a module shares its source's table until it is given one."""
    module._parameters = parameters


def own_buffers(module: Module) -> dict[str, Any]:
    return module._buffers


def own_children(module: Module) -> dict[str, Any]:
    return module._modules


def _gather(module: Module, found: dict[Module, None]) -> dict[Module, None]:
    found[module] = None
    for child in module._modules.values():
        if child is not None and child not in found:
            _gather(child, found)
    return found


def modules_in(root: Module) -> list[Module]:
    """As `root.modules()`, without the time that it spends on names. A run walks thousands of modules several times."""
    return list(_gather(root, {}))


def is_saved(module: Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def own_state(module: Module) -> dict[str, Tensor]:
    """Its part of a state dict, without its children's."""
    saved: dict[str, Tensor] = {}
    module._save_to_state_dict(saved, "", True)
    return saved


def as_parameter(tensor: Tensor) -> Tensor:
    if type(tensor) in (Tensor, Parameter):
        return Parameter(tensor, False)
    vars(tensor)["_is_param"] = True  # `Parameter` would copy a quantised tensor's scales
    return tensor


def has_its_own_convolution(conv: Module) -> bool:
    """As packs for seamless textures give it."""
    return "_conv_forward" in vars(conv)


def frames_before(conv: Module) -> int | None:
    """How many earlier frames one of Wan's causal convolutions reads. None in a host that pads them in another way."""
    padding = vars(conv).get("_padding")
    return padding if isinstance(padding, int) else None


def convolved(conv: Any, x: Tensor, weight: Tensor) -> Tensor:
    """Without a bias. The host works around a fault of some cuDNN versions there."""
    return conv._conv_forward(x, weight, None)


# These go before `Module` among a class's bases.
class LoadsItself:
    def load_own(self, state_dict: dict[str, Any], prefix: str, metadata: Any, missing: list[str]) -> bool:
        """False leaves the loading to the next base class."""
        raise NotImplementedError

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if not self.load_own(state_dict, prefix, metadata, missing):
            super()._load_from_state_dict(state_dict, prefix, metadata, strict, missing, *rest)  # type: ignore[misc]


class SavesItself:
    def save_own(self, destination: dict[str, Any], prefix: str) -> None:
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.save_own(destination, prefix)


class MovesItself:
    def move_own(self, move: Callable[[Tensor], Tensor]) -> None:
        """In place of all that `to` and its like do."""
        raise NotImplementedError

    def _apply(self, move: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.move_own(move)
        return self
