"""One compiled function, shared by every block of a kind and kept for as long as the server runs."""

from __future__ import annotations

import types
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import comfy.model_management
import torch

from ....profiling.compile_watch import compile_ms
from ...blocks.arguments import copied, outer_tensors
from ...engine import workspace
from .fusion import rewrite
from .speedup import Speedup, time_speedup


@dataclass(frozen=True)
class CompileSettings:
    scope: str = "blocks"  # or model
    dynamic: bool = False
    coordinate_descent: bool = False
    max_autotune: bool = False
    cuda_graphs: bool = field(default=True, repr=False)  # it changes no compiled code


def _call(module: Any, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)


def generate_code(graph: torch.fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Any:
    import torch._inductor  # slow to import

    return torch._inductor.compile(graph, inputs, options)


class CompiledKind:
    def __init__(self, name: str, identity: str, settings: CompileSettings) -> None:
        self.name, self.settings = name, settings
        self.title = f"{name}_{zlib.crc32(identity.encode()):08x}"
        self.functions: dict[bool, Callable[..., Any]] = {}
        self.first_shapes: list[list[int]] | None = None
        self.total_ms = 0.0
        self.saving: Speedup | None = None
        self.failure: str | None = None
        self.keeps_its_streams = False  # known after one call: it gives tensors like those that it takes
        self.refusals: dict[str, str] = {}  # fused kernels that failed their self-check, and why

    def _backend(self, graph: torch.fx.GraphModule, inputs: list[Any]) -> Any:
        rewrite(graph, self.refusals)
        options = {
            "coordinate_descent_tuning": self.settings.coordinate_descent,
            "max_autotune": self.settings.max_autotune,
        }
        return generate_code(graph, inputs, {name: True for name, on in options.items() if on})

    def _function(self, dynamic: bool) -> Callable[..., Any]:
        if dynamic not in self.functions:
            # Dynamo keeps its graphs, its limits and what it has learnt about shapes by code object.
            name = self.title + "_any_size" * dynamic
            own = types.FunctionType(_call.__code__.replace(co_name=name), _call.__globals__, name)
            self.functions[dynamic] = torch.compile(own, dynamic=dynamic, backend=self._backend)
        return self.functions[dynamic]

    def __call__(
        self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], recompiles: list[str], time_it: bool
    ) -> Any:
        if self.failure:
            return module(*args, **kwargs)
        shapes = [list(tensor.shape) for tensor in outer_tensors((args, kwargs))]
        self.first_shapes = self.first_shapes or shapes
        # The first size gets code of its own, which is the quickest. Every other size shares one more graph.
        dynamic = self.settings.dynamic or shapes != self.first_shapes
        if dynamic and self.functions and dynamic not in self.functions:
            recompiles.append(
                f"{self.name}: its inputs changed from {self.first_shapes} to {shapes}, so it now takes any size"
            )
        compiled, before = self._function(dynamic), compile_ms()
        # The first call is tried on copies: it may fail to compile after the block has changed its inputs.
        fresh = self.saving is None and time_it
        try:
            if fresh:
                own_args, own_kwargs = copied((args, kwargs))
                compiled(module, *own_args, **own_kwargs)
                del own_args, own_kwargs  # the timing sets the run's peak of memory
                with workspace.reused(False):  # it would add to the run's peak, and compiled layers have no use for it
                    self.saving = time_speedup(module, partial(compiled, module), (args, kwargs))
            return compiled(module, *args, **kwargs)
        except comfy.model_management.OOM_EXCEPTION:
            raise
        except (torch._dynamo.exc.TorchDynamoException, OSError, ImportError) as fault:
            lines = [
                line.strip()
                for line in str(getattr(fault, "inner_exception", None) or fault).splitlines()
                if line.strip()
            ]
            self.failure = f"{type(getattr(fault, 'inner_exception', fault)).__name__}: {' '.join(lines[:2])[:400]}"
            return module(*args, **kwargs)
        finally:
            self.total_ms += compile_ms() - before
