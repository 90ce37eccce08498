"""What a CUDA graph of a block has built in: its weights' addresses, and whatever its Python read."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor
from torch.nn import Module, Parameter

from ...blocks.arguments import PLAIN
from ...blocks.discovery import Block
from ...engine.layer import PackedLinear
from ...engine.storage import form_of, is_packed
from ...host.dynamic_vram import BOOKKEEPING
from ...host.torch_modules import FORWARD_HOOKS, OWN_ATTRIBUTES, as_parameter, own_buffers, own_parameters
from .called_functions import functions_behind

_PLACE = "layer_id"  # Z-Image's blocks hold their place in the list, and never read it
_NOT_READ = OWN_ATTRIBUTES | BOOKKEEPING | {_PLACE}


def _own_tensors(module: Module) -> list[Tensor]:
    if isinstance(module, PackedLinear):
        return module.working_tensors()
    found = []
    for tensor in (*own_parameters(module).values(), *own_buffers(module).values()):
        if isinstance(tensor, QuantizedTensor):
            found += [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
        elif tensor is not None:
            found.append(tensor)
    return found


def working_tensors(modules: list[Module]) -> list[Tensor]:
    return [tensor for module in modules for tensor in _own_tensors(module)]


class Weights(NamedTuple):
    layout: Hashable  # blocks that share it launch the same kernels
    addresses: Hashable


def weights_of(modules: list[Module], device: torch.device) -> Weights | None:
    """None if these modules do more than launch kernels."""
    found: list[Hashable] = []
    addresses: list[int] = []
    for module in modules:
        own = module.__dict__
        if any(map(own.get, ("weight_function", "bias_function", "forward", *FORWARD_HOOKS))):
            return None
        if isinstance(module, PackedLinear):
            if module.merges_each_step:
                return None
            found.append(module.path.name)
        elif own.get("comfy_force_cast_weights"):  # a stock quantised layer then multiplies in 16 bits
            found.append("cast")
        for tensor in _own_tensors(module):
            if type(tensor) not in (Tensor, Parameter) or tensor.device != device:
                return None
            found += (tensor.shape, tensor.dtype)
            addresses.append(tensor.data_ptr())
    return Weights(tuple(found), tuple(addresses))


def _value(value: Any, depth: int = 4) -> Any:
    """Data stands for itself, and any other object for no other."""
    if isinstance(value, PLAIN):
        return value
    if depth and isinstance(value, tuple | list | dict):
        return [_value(member, depth - 1) for member in (value.items() if isinstance(value, dict) else value)]
    return f"object {id(value)}"


def _format(weight: Any) -> Any:
    if not isinstance(weight, QuantizedTensor):
        return weight is None
    if is_packed(weight):
        return form_of(plan := weight.params.plan), plan.input_scale  # which plans are not compared by
    return repr(weight.__tensor_flatten__()[1])


def behaviour_of(modules: list[Module]) -> str:
    """All but their weights' values. Blocks that agree in this compute the same from the same weights."""
    found: list[Any] = []
    for module in modules:
        found += id(type(module)), id(type(module).forward)
        found += [(name, _format(weight)) for name, weight in own_parameters(module).items()]
        if isinstance(module, PackedLinear):
            found += module.quantise_in_graph, bool(module.adapter and module.adapter.patches)
        else:
            found += [(name, _value(vars(module)[name])) for name in sorted(vars(module).keys() - _NOT_READ)]
    return hashlib.sha256(repr(found).encode()).hexdigest()


class Behaviours:
    """Of one network's blocks, for one run."""

    def __init__(self, blocks: list[Block]) -> None:
        self.blocks, self.known = blocks, dict[Block, Hashable]()

    @cached_property
    def _functions(self) -> int:
        return functions_behind(part for block in self.blocks for part in block.parts)

    def of(self, block: Block) -> Hashable:
        """As it was in its first call, with its weights in place."""
        if block not in self.known:
            self.known[block] = behaviour_of(block.parts), self._functions
        return self.known[block]


@contextmanager
def on_copies(modules: list[Module]) -> Iterator[None]:
    """The modules hold copies of their working tensors. One that reads its place in the list raises."""
    with ExitStack() as undo:

        def swap(table: dict[str, Any], name: str, copy: Any) -> None:
            undo.callback(table.__setitem__, name, table[name])
            table[name] = copy

        for module in modules:
            if _PLACE in vars(module):
                undo.callback(setattr, module, _PLACE, vars(module).pop(_PLACE))
            for table, wrap in ((own_parameters(module), as_parameter), (own_buffers(module), Tensor.detach)):
                for name in [name for name, tensor in table.items() if tensor is not None]:
                    swap(table, name, wrap(table[name].clone()))
            if isinstance(module, PackedLinear):
                if module.scale is not None:
                    swap(module.__dict__, "scale", module.scale.clone())
                if module.adapter and (factors := module.adapter.held_factors):
                    swap(vars(module.adapter), "held_factors", tuple(factor.clone() for factor in factors))
        yield
