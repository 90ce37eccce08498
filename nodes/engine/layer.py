"""The one quantised layer, and the set of operations that builds a network with it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import comfy.ops
import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import Parameter

from ...profiling.stages import kind_of_layer, stage
from ..host.allocator import is_recording
from ..host.casting import RMSNorm, uncast_dense_weights, uncast_weights
from ..host.custom_ops import NAMESPACE, library, opaque_operator
from ..host.quantised_tensors import codes_of
from ..host.torch_modules import LoadsItself, MovesItself, SavesItself
from ..kernels import dequantise, quantise
from ..kernels.backends import REFERENCE
from . import matmul
from .lora import Adapter
from .matmul import Matmul
from .routines import Operands
from .storage import form_of, is_packed, packed

_layers: weakref.WeakValueDictionary[int, PackedLinear] = weakref.WeakValueDictionary()
# torch 2.7 cannot trace `statically_known_true`, and a guard costs less than a graph break. 2.8 has not been tried.
_surely = statically_known_true if torch.__version__ >= "2.9" else lambda condition: condition
_handles = itertools.count()
_OPERANDS = "_dyno_operands"  # kept on a weight, so that they leave the device with it


class Linear(LoadsItself, comfy.ops.manual_cast.Linear):
    """Holds no weight until one is loaded, and becomes a `PackedLinear` if that one is packed."""

    weight: Any  # None, a tensor or a QuantizedTensor

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        torch.nn.Module.__init__(self)
        self.in_features, self.out_features = in_features, out_features
        self.weight_comfy_model_dtype = dtype or torch.get_default_dtype()
        self.register_parameter("weight", None)
        self.bias = Parameter(torch.zeros(out_features, device=device, dtype=dtype), False) if bias else None

    def load_own(self, state_dict: dict[str, Any], prefix: str, metadata: Any, missing: list[str]) -> bool:
        if self.bias is not None and f"{prefix}bias" in state_dict:
            self.bias = Parameter(state_dict[f"{prefix}bias"].to(self.bias.dtype, copy=True), False)
        weight = state_dict.get(f"{prefix}weight")
        if weight is None:
            missing.append(f"{prefix}weight")
        elif is_packed(weight):
            self.__class__ = PackedLinear
            self.adopt(weight)
            self.kind = kind_of_layer(prefix)
        else:
            copy = not metadata.get("assign_to_params_buffers")  # as the stock layer does
            self.weight = Parameter(weight.to(self.weight_comfy_model_dtype, copy=copy), False)
        return True

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.weight is None:
            raise ValueError(
                "This needs a part of the model that its file does not hold. "
                "For a GGUF text encoder that reads pictures, load its mmproj file beside it."
            )
        if found := uncast_dense_weights(self, x):
            comfy.ops.run_every_op()
            return torch.nn.functional.linear(x, *found)
        return super().forward(x, *args, **kwargs)


class Operations(comfy.ops.manual_cast):
    Linear = Linear
    RMSNorm = RMSNorm


class PackedLinear(SavesItself, MovesItself, Linear):
    """The host merges a LoRA into a weight by several routes. This layer declines them all, and takes
    the patches from the engine instead, as an `Adapter`."""

    kind = "linear"
    comfy_force_forward = True  # or newer hosts cast a down projection's weight once to look at it, and again to use it
    path = uncompiled_path = Matmul()
    adapter: Adapter | None = None
    scale: Tensor | None = None  # for an 8-bit product
    _room_for_scale: Tensor | None = None
    # Under torch.compile, quantise the input in the graph, where it fuses with whatever produced it.
    quantise_in_graph = False
    host_has_patches = False
    weight_lowvram_function: Any = None
    _last_weight: weakref.ref[Tensor] | None = None  # as cast: under dynamic VRAM it is not the parameter

    def adopt(self, weight: Tensor) -> None:
        self.weight = Parameter(weight, False)
        self._take_handle()

    def _take_handle(self) -> None:
        number = next(_handles)
        _layers[number] = self
        # A tensor, so that a compiled block takes it as an input and serves every block of its kind.
        self.handle = torch.tensor([number], device="cpu")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._take_handle()
        self._last_weight = None

    def configure(self, path: Matmul, adapter: Adapter | None) -> None:
        if path != self.path:
            self.scale = None
        if (path, adapter) != (self.path, self.adapter):
            self._forget_operands()
        # This runs for every layer in every prompt, and Module.__setattr__ would be most of its time.
        own = self.__dict__
        own.update(path=path, uncompiled_path=path._replace(uncompiled=True), adapter=adapter, host_has_patches=False)
        self.decline_host_patches()
        plan = self.weight.params.plan
        plain = not (plan.rotation or self.weight_function or self.merges_each_step)
        own["quantise_in_graph"] = plain and path.precision == "fp8"

    def decline_host_patches(self) -> None:
        kept = [function for function in self.weight_function if not getattr(function, "is_lowvram_patch", False)]
        self.__dict__.update(weight_function=kept, weight_lowvram_function=None)

    @property
    def merges_each_step(self) -> bool:
        return bool(self.adapter and not self.adapter.is_low_rank)

    def working_tensors(self) -> list[Tensor]:
        """Every tensor that a call reads, other than its input."""
        factors = self.adapter.held_factors if self.adapter else None
        tensors = (codes_of(self.weight), self.weight_extras, self.bias, self.scale, *(factors or ()))
        return [tensor for tensor in tensors if tensor is not None]

    def _forget_operands(self) -> None:
        if self._last_weight and (weight := self._last_weight()) is not None:
            weight.__dict__.pop(_OPERANDS, None)
        self._last_weight = None

    def _keep_operands(self, weight: Tensor, operands: Operands) -> None:
        self._forget_operands()
        self._last_weight, weight.__dict__[_OPERANDS] = weakref.ref(weight), (self.handle, operands)

    def _repeat(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        """The last call's launches again, if it had this very weight and bias."""
        owner, operands = weight.__dict__.get(_OPERANDS, (None, None))
        same = operands is not None and owner is self.handle and operands.tensors[0] is bias
        return operands.repeat(x) if same else None

    def release(self) -> None:
        self.scale = self._room_for_scale = None
        self._forget_operands()
        if self.adapter:
            self.adapter.release()

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not torch.compiler.is_compiling():
            comfy.ops.run_every_op()
            untouched = not self.weight_lowvram_function and uncast_weights(self, x.device, x.dtype)
            out = self._repeat(x, *untouched) if untouched else None  # most calls, so it is asked first
            return self.run(x, None, x.dtype, self.uncompiled_path) if out is None else out
        # Where the rows are dynamic, a guard on their number would compile again for a very short prompt.
        if self.quantise_in_graph and not _surely(x.numel() < matmul.FEWEST_FAST_ROWS * self.in_features):
            codes, scale = quantise_op(x)
            return _linear_op(codes.view(x.shape), scale, self.handle, self.out_features, x.dtype)
        return _linear_op(x, None, self.handle, self.out_features, x.dtype)

    def run(self, x: Tensor, x_scale: Tensor | None, dtype: torch.dtype, path: Matmul) -> Tensor:
        return self._with_weight(x.device, dtype, partial(self._apply_weight, x, x_scale, dtype, path))

    def reserve_scale(self, device: torch.device) -> None:
        """It is worked out in the first call, when the weight is on the card anyway."""
        if self.scale is not None and self.scale.device != device:
            self.release()
        if self.scale is None and matmul.needs_scale(self.weight.params.plan, self.path):
            self._room_for_scale = torch.empty(self.weight.shape[0], dtype=torch.float32, device=device)

    def _with_weight(self, device: torch.device, dtype: torch.dtype, use: Callable[[Tensor, Any], Any]) -> Any:
        if self.weight_function:  # the host adds these as it offloads, without telling anyone
            self.host_has_patches |= any(getattr(f, "is_lowvram_patch", False) for f in self.weight_function)
            self.decline_host_patches()
        if self.adapter is None and (self.host_has_patches or self.weight_lowvram_function):
            raise RuntimeError("A LoRA cannot reach this model: a node has rebuilt its patcher. Bypass that node.")
        if found := uncast_weights(self, device, dtype):
            return use(*found)
        weight, bias, stream = comfy.ops.cast_bias_weight(
            self, dtype=self.weight.dtype, device=device, bias_dtype=dtype, offloadable=True
        )
        try:
            return use(weight, bias)
        finally:
            comfy.ops.uncast_bias_weight(self, weight, bias, stream)

    def _apply_weight(
        self, x: Tensor, x_scale: Tensor | None, dtype: torch.dtype, path: Matmul, weight: Tensor, bias: Any
    ) -> Tensor:
        if path.uncompiled and (again := self._repeat(x, weight, bias)) is not None:
            return again
        adapter = self.adapter if self.adapter and self.adapter.patches else None
        if not is_packed(weight) or x.requires_grad or (adapter and not adapter.is_low_rank):
            with stage("patch"):
                dense = self.convert_weight(weight.to(torch.float32)) if is_packed(weight) else weight.float()
                dense = adapter.merged_into(dense) if adapter else dense
            return torch.nn.functional.linear(x, dense.to(dtype), bias)
        params = weight.params  # type: ignore[attr-defined]
        if self.scale is None and matmul.needs_scale(params.plan, path):
            found, room, self._room_for_scale = (
                matmul.weight_scale(packed(weight), path, dtype),
                self._room_for_scale,
                None,
            )
            self.scale = found if room is None or found is None or room.device != found.device else room.copy_(found)
        scale, lora = self.scale, adapter.factors(x.device, dtype) if adapter else None

        def multiply() -> Tensor:
            with stage("reshape"):
                flat = x.reshape(-1, x.shape[-1])
            if x_scale is None:
                out = matmul.linear(flat, packed(weight), bias, path, scale, lora)
            else:
                out = matmul.linear_quantised((flat, x_scale), packed(weight), bias, path, scale, dtype, lora)
            with stage("reshape"):
                return out.view(*x.shape[:-1], out.shape[-1])

        if not path.is_repeatable or is_recording():  # the operands may hold a bias that was cast for this call
            return multiply()
        form = form_of(params.plan), path.precision, lora and lora[0].shape, dtype, x.device
        # The bias is first, for `_repeat`.
        operands = Operands(form, [bias, codes_of(weight), params.scale, scale, *(lora or ())])
        self._keep_operands(weight, operands)
        return operands.run(multiply, x)

    def convert_weight(self, weight: Tensor, **kwargs: Any) -> Tensor:
        if not is_packed(weight):
            return weight
        kernels = self.path.backend if weight.device.type == "cuda" else REFERENCE
        return dequantise.dense(packed(weight), weight.dtype, kernels.dequantise_into)

    def set_weight(
        self, weight: Tensor, return_weight: bool = False, inplace_update: bool = False, **kwargs: Any
    ) -> Any:
        if return_weight:
            return weight
        if not inplace_update:  # the host also uses this call to move small layers to the device
            self.host_has_patches = True
            self.weight = Parameter(self.weight.to(weight.device), False)
        return None

    def move_own(self, move: Callable[[Tensor], Tensor]) -> None:
        # torch would swap `.data`, which a tensor subclass ignores.
        for name, parameter in list(self.named_parameters(recurse=False)):
            if (moved := move(parameter)) is not parameter:
                stale = moved.is_inference() and not torch.is_inference_mode_enabled()
                setattr(self, name, Parameter(moved.clone() if stale else moved, False))

    @property
    def weight_extras(self) -> Tensor:
        """Scales and factors. They are listed in the state dict so that the host counts their size."""
        return self.weight.params.scale

    def save_own(self, destination: dict[str, Any], prefix: str) -> None:
        destination[f"{prefix}weight"] = self.weight
        destination[f"{prefix}weight_extras"] = self.weight_extras
        if self.bias is not None:
            destination[f"{prefix}bias"] = self.bias


def _run_layer(x: Tensor, x_scale: Tensor | None, handle: Tensor, out_features: int, dtype: torch.dtype) -> Tensor:
    layer = _layers[handle.tolist()[0]]
    with stage("layer", layer.kind, x.numel() // x.shape[-1], x.shape[-1], out_features):  # hooks cannot reach in here
        return layer.run(x if x_scale is None else x.contiguous(), x_scale, dtype, layer.path)


# To the compiler the layer is one opaque call. So a graph does not depend on the format, the LoRAs or
# where the weight is, and nothing in the host's casting can break it.
_linear_op = opaque_operator(
    "linear(Tensor x, Tensor? x_scale, Tensor handle, int out_features, ScalarType dtype) -> Tensor",
    _run_layer,
    lambda x, x_scale, handle, out_features, dtype: x.new_empty((*x.shape[:-1], out_features), dtype=dtype),
)
# The compiler sees through this one. It is an operator only so that Dyno Compile can find it in a graph.
library.define("quantise(Tensor x) -> (Tensor, Tensor)")
library.impl("quantise", lambda x: quantise.quantise_rows(x.flatten(0, -2), quantise.FP8), "CompositeImplicitAutograd")
quantise_op = getattr(torch.ops, NAMESPACE).quantise.default
