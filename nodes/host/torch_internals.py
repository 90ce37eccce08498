"""What Dyno needs of torch's dispatcher, compiler and CUDA bindings, where torch has no public name for it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import TreeSpec as TreeSpec
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map

OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)
SCALED_MM, COPY = torch.ops.aten._scaled_mm, torch.ops.aten._to_copy


def is_in_place(operator: Any) -> bool:
    return operator._schema.is_mutable


def scaled_mm(*args: Any, **kwargs: Any) -> Tensor:
    return torch._scaled_mm(*args, **kwargs)


# These two are called for every layer, and skip the Python of their namesakes in torch.cuda.
def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(device: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device)


def quick_cuda_allocator() -> Callable[..., Tensor] | None:
    """As Inductor's code allocates: from a shape, strides and a type, on the current device."""
    return getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def is_profiling() -> bool:
    return torch.autograd._profiler_enabled()


def inductor_compile(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    import torch._inductor  # slow to import

    return torch._inductor.compile(graph, inputs, options)


def recompile_limit(limit: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit)


def maybe_mark_dynamic(tensor: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)
