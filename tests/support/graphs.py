"""CUDA graphs, modelled for the CPU.

As with the real ones: a recording changes no memory and cannot read a value. A replay runs no Python of the block's,
and repeats each operation on the addresses that it had, whatever lies there now. What a graph allocates is lost
once it has ended, and nothing may keep it.
"""

import contextlib
import ctypes
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from comfyui_dyno.nodes.engine import layer
from comfyui_dyno.nodes.host.custom_ops import NAMESPACE
from comfyui_dyno.nodes.levers.compile import compiled_kind, cuda_graphs, sharing

LOST = 0xFF  # as floats of any width, these bytes are NaN


class Address(NamedTuple):
    """A tensor that a graph uses, and does not keep alive."""

    start: int
    size: int
    dtype: torch.dtype
    layout: tuple

    def tensor(self):
        memory = torch.frombuffer((ctypes.c_ubyte * self.size).from_address(self.start), dtype=torch.uint8)
        return torch.empty(0, dtype=self.dtype).set_(memory.untyped_storage(), *self.layout)


def _address(tensor):
    storage, layout = tensor.untyped_storage(), (tensor.storage_offset(), tensor.shape, tensor.stride())
    return Address(storage.data_ptr(), storage.nbytes(), tensor.dtype, layout) if storage.nbytes() else tensor


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _written(operator, args, kwargs):
    given = dict(zip((a.name for a in operator._schema.arguments), args, strict=False)) | kwargs
    return _tensors([given.get(a.name) for a in operator._schema.arguments if a.alias_info and a.alias_info.is_write])


class _Recorder(TorchDispatchMode):
    def __init__(self, graph):
        super().__init__()
        self.graph, self.undo = graph, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if types:  # a tensor subclass launches plain operations
            return NotImplemented
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            if operator.namespace == NAMESPACE:  # its Python runs now, and never again
                return operator._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.equal.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        written = _written(operator, args, kwargs)
        self.undo += [(tensor, tensor.clone()) for tensor in written]
        result = operator(*args, **kwargs)
        given = {tensor.untyped_storage().data_ptr() for tensor in _tensors((args, kwargs))}
        made = [tensor.untyped_storage().data_ptr() not in given for tensor in _tensors(result)]
        self.graph.pool += [tensor.untyped_storage() for tensor, new in zip(_tensors(result), made, strict=True) if new]
        if operator is torch.ops.aten.lift_fresh.default:
            self.graph.constants.append(result)
        elif written or any(made):
            self.graph.launches.append((operator, made, tree_map_only(torch.Tensor, _address, (args, kwargs, result))))
        return result


class Graph:
    recording = False

    def __init__(self):
        self.launches, self.pool, self.constants = [], [], []

    def capture_begin(self, pool, capture_error_mode):
        self.recorder, Graph.recording = _Recorder(self).__enter__(), True
        # Dynamo would run a function uncompiled under a mode that it does not know.
        self.stance = contextlib.ExitStack()
        self.stance.enter_context(torch.compiler.set_stance("force_eager"))

    def capture_end(self):
        self.stance.close()
        self.recorder.__exit__(None, None, None)
        while self.recorder.undo:
            torch.Tensor.copy_(*self.recorder.undo.pop())
        del self.recorder
        Graph.recording = False
        if any(torch._C._storage_Use_Count(storage._cdata) > 1 for storage in self.pool):
            pytest.fail("A tensor has outlived the recording that made it. Under cudaMallocAsync, freeing it aborts.")
        self._lose_the_pool()

    def _lose_the_pool(self):
        for storage in self.pool:
            storage.fill_(LOST)

    def replay(self):
        for operator, made, places in self.launches:
            args, kwargs, result = tree_map(
                lambda leaf: leaf.tensor() if isinstance(leaf, Address) else leaf,
                places,
                is_leaf=lambda leaf: isinstance(leaf, Address),
            )
            for place, found, new in zip(_tensors(result), _tensors(operator(*args, **kwargs)), made, strict=True):
                if new:
                    place.copy_(found)
        self._lose_the_pool()


def pretend_gpu_is(monkeypatch, idle):
    """Whenever it is asked whether it has finished a block."""
    monkeypatch.setattr(sharing, "_mark", lambda device: SimpleNamespace(query=lambda: idle))


def model_cuda_graphs(monkeypatch):
    """On a GPU the real ones run."""
    if torch.cuda.is_available():
        return
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", SimpleNamespace)
    for module in (compiled_kind, layer):
        monkeypatch.setattr(module, "is_recording", lambda: Graph.recording)
    monkeypatch.setattr(cuda_graphs, "has_graphs", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "_on_side_stream", lambda device, work: work())
    monkeypatch.setattr(cuda_graphs, "launching_by_address", contextlib.nullcontext)
    pretend_gpu_is(monkeypatch, idle=False)
    monkeypatch.setattr(cuda_graphs, "time_calls", lambda call, device, calls: 0.0)
