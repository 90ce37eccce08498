"""What other packs have changed in a model's own modules, where no patcher knows of it: a convolution's
`padding_mode`, a method, a hook. It is found by comparing the model with a newly built one."""

from __future__ import annotations

import gc
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import comfy.model_patcher
import comfy.utils
import torch
from torch import Tensor
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from .other_packs import is_known

_ABSENT = object()
_TORCHS_OWN = frozenset(vars(Module()))
_HOOKS = (
    "_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
)  # fmt: skip
# Where the host and Dyno note how a model is loaded just now. Those notes do not hold for another network.
_BOOKKEEPING = re.compile(
    r"comfy_|^(weight|bias)(_|$)|^(seed_key|device|manual_cast_dtype)$|^model_(config|loaded|lowvram|offload)"
    r"|^(current|lowvram|dynamic|_?dyno)_|^_(v$|v_|pin|prefetch|compiled_call)"
)
_DEEPEST = 6  # levels of lists and objects to compare


class CannotBeCarried(ValueError):
    def __init__(self, what: str) -> None:
        self.cause = f"another node has {what}, which a copy of the model would lose"
        super().__init__(f"This model cannot be copied: {self.cause}. Put this node before that one.")


class _Method(NamedTuple):
    """A function that is bound to the module at this path."""

    function: Any
    owner: str


Changes = dict[tuple[str, str], Any]  # by a module's path and an attribute's name


def is_linear(module: Module) -> bool:
    return hasattr(module, "comfy_cast_weights") and hasattr(module, "in_features")


@contextmanager
def without_object_patches(patcher: Any) -> Iterator[None]:
    """Whichever clone was loaded last has left its own in the model that they share."""
    applied = {
        key: comfy.utils.set_attr(patcher.model, key, original)
        for key, original in reversed(patcher.object_patches_backup.items())
    }
    try:
        yield
    finally:
        for key, patch in reversed(applied.items()):
            comfy.utils.set_attr(patcher.model, key, patch)


def _modules_of(model: Module) -> dict[str, Module]:
    """Without those that Dyno hangs on a model when it runs, such as its CUDA graphs."""
    return {path: module for path, module in model.named_modules() if not path.startswith("dyno_")}


def _holds(value: Any, modules: Collection[int]) -> bool:
    """Whether it leads to a module with one of these ids, other than through a patcher or a global."""
    seen, waiting = set(), [value]
    while waiting:
        if id(item := waiting.pop()) in modules:
            return True
        if id(item) not in seen and not isinstance(item, type | ModuleType | Tensor | comfy.model_patcher.ModelPatcher):
            seen.add(id(item))
            if isinstance(item, FunctionType):
                waiting += item.__closure__, item.__defaults__, item.__kwdefaults__
            else:
                waiting += gc.get_referents(item)
    return False


def _same(old: Any, new: Any, depth: int = 0) -> bool:
    """But for what differs between any two builds: devices, number types, layers' classes and addresses."""
    if old is new or depth > _DEEPEST or isinstance(old, torch.device) or isinstance(new, torch.device):
        return True
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        return torch.equal(old.to(new.device), new.to(old.dtype))
    if isinstance(new, type | Module | torch.dtype):
        return isinstance(old, type | Module | torch.dtype)
    if type(old) is not type(new):
        return False
    if isinstance(new, FunctionType):
        return old.__code__ is new.__code__
    if isinstance(new, MethodType):
        old, new = [old.__func__], [new.__func__]
    elif isinstance(new, partial):
        old, new = ([each.func, each.args, each.keywords] for each in (old, new))
    elif hasattr(new, "__dict__") and not isinstance(new, dict):
        old, new = vars(old), vars(new)
    if isinstance(new, dict):
        return old.keys() == new.keys() and all(_same(old[key], new[key], depth + 1) for key in new)
    if isinstance(new, list | tuple):
        return len(old) == len(new) and all(_same(*pair, depth + 1) for pair in zip(old, new, strict=True))
    return bool(torch.as_tensor(old == new).all())  # it may be one of NumPy's arrays


def _attributes(module: Module) -> dict[str, Any]:
    found = {name: value for name, value in vars(module).items() if name not in _TORCHS_OWN}
    return found | {name: module._buffers.get(name) for name in module._non_persistent_buffers_set}


def _is_a_note(path: str, module: Module, name: str, value: Any, is_new: bool) -> bool:
    """Whether the host or the network may have written it down for itself, as each release does in other places."""
    is_private = name.startswith("_")
    is_left_from_a_run = (is_new or is_private) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
    return is_left_from_a_run or (is_new and (is_private or not path or hasattr(module, "comfy_cast_weights")))


def _differences(path: str, module: Module, pristine: dict[str, Any]) -> dict[str, Any]:
    # Where an object patch was taken off a method, the class's own is left as an attribute.
    own = {
        name: value
        for name, value in _attributes(module).items()
        if not (isinstance(value, MethodType) and value.__func__ is getattr(type(module), name, None))
    }
    changed = {name: value for name, value in own.items() if name not in pristine or not _same(value, pristine[name])}
    code = {name: value for name, value in changed.items() if callable(value) and not is_known(value)}
    data = {
        name: value
        for name, value in changed.items()
        # A linear layer's attributes go with its kind, and a `forward` of the host's is a bypass-mode LoRA's.
        if not (is_linear(module) or name == "forward" or _BOOKKEEPING.search(name))
        and (code or not _is_a_note(path, module, name, value, name not in pristine))  # a pack's code may read it
    }
    return code | data | {name: hooks.copy() for name in _HOOKS if (hooks := getattr(module, name))}


@dataclass
class Pristine:
    """A model as its constructors left it. It holds none of its weights."""

    kinds: dict[str, type]
    attributes: dict[str, dict[str, Any]]

    @classmethod
    def of(cls, model: Module) -> Pristine:
        modules = _modules_of(model)
        return cls(
            {path: type(m) for path, m in modules.items()}, {path: _attributes(m) for path, m in modules.items()}
        )

    def _refuse_other_modules(self, modules: dict[str, Module]) -> None:
        if strays := modules.keys() ^ self.kinds.keys():
            raise CannotBeCarried(f"added or removed {min(strays)}")
        for path, module in modules.items():
            kind, expected = type(module), self.kinds[path]
            # The host builds each layer from the set of operations that suits the file and the card.
            is_alike = is_known(kind) and (kind.__name__.endswith(expected.__name__) or is_linear(module))
            if kind is not expected and not is_alike:
                raise CannotBeCarried(f"replaced {path or 'the model'} by its own {kind.__name__}")

    def changes_in(self, patcher: Any) -> Changes:
        """Raises `CannotBeCarried`, also for an object patch that would go on running the patcher's own network."""
        with without_object_patches(patcher):
            modules = _modules_of(patcher.model)
            self._refuse_other_modules(modules)
            found = {
                (path, name): value
                for path, module in modules.items()
                for name, value in _differences(path, module, self.attributes[path]).items()
            }
        paths = {id(module): path for path, module in modules.items()}
        with_weights = {id(module) for module in modules.values() if next(module.parameters(), None) is not None}

        def portable(place: str, value: Any) -> Any:
            if isinstance(value, MethodType) and id(value.__self__) in paths:
                value = _Method(value.__func__, paths[id(value.__self__)])
            if _holds(value, with_weights):
                raise CannotBeCarried(f"tied {place} to this very network")
            return value

        for key, patch in patcher.object_patches.items():
            if key.startswith("diffusion_model"):
                portable(key, patch)
        for path, name in found:
            if is_linear(modules[path]) and name not in _HOOKS:  # it would go round the packed weight and its LoRAs
                raise CannotBeCarried(f"replaced {path}.{name}")
        return {place: portable(".".join(filter(None, place)), value) for place, value in found.items()}

    def undo(self, changes: Changes, model: Module) -> None:
        for path, name in changes:
            module = model.get_submodule(path)
            if name in _HOOKS:
                for handle in changes[path, name]:
                    getattr(module, name).pop(handle, None)
            elif (value := self.attributes[path].get(name, _ABSENT)) is _ABSENT:
                vars(module).pop(name, None)
            else:
                setattr(module, name, value)


def apply(changes: Changes, model: Module) -> None:
    for (path, name), value in changes.items():
        module = model.get_submodule(path)
        if name in _HOOKS:
            getattr(module, name).update(value)
        else:
            is_method = isinstance(value, _Method)
            setattr(module, name, MethodType(value.function, model.get_submodule(value.owner)) if is_method else value)
