"""Puts a model from a stock loader on Dyno's 8-bit products, where one of its own layers shows that they are quicker.

FP8 and int8 weights are taken as they are, with no copy. Dense ones are quantised."""

from __future__ import annotations

import copy
import math
import statistics
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import comfy.model_management
import comfy.utils
import psutil
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor
from torch.nn import Parameter

from ..blocks.discovery import find_blocks, is_unet
from ..engine import matmul, stand_in
from ..engine.binding import Options
from ..engine.dispatch import QUICKEST, make_plan
from ..engine.layer import PackedLinear
from ..engine.selfcheck import COMPARED_ROWS, MAX_FAST_ERROR
from ..engine.storage import store
from ..formats import fp8, markers, native
from ..formats.encoding import can_encode, encode
from ..formats.marked_layer import MarkedLayer
from ..host import cards, other_packs
from ..host.changed_in_place import CannotBeCarried
from ..host.dynamic_vram import unpaged
from ..host.torch_modules import own_parameters, set_own_parameters
from ..host.transfers import touched_bytes
from ..kernels.packed_weight import PackedWeight
from ..kernels.selfcheck import TOKENS, Trial, random_source, self_check
from ..loading.model_loader import WIDENED
from .plan import worth_packing
from .rebuilding import built, carried_over
from .source import Source

_TAKEN_AS_THEY_ARE = (*fp8.MARKED_AS.values(), "int8_tensorwise")
_MAX_ERROR = 2 * MAX_FAST_ERROR  # ComfyUI's layer may round its input too
_THREADS = 4  # that get main memory ready while the GPU quantises
_SPARE_BYTES = 4 << 30

# By the source's network, so that a new LoRA or strength quantises nothing again. Each has what it was made for.
_made: weakref.WeakKeyDictionary[Any, tuple[object, Any]] = weakref.WeakKeyDictionary()


class DoesNotPay(Exception):
    """Its text says why."""


def _stored_format(source: Source, name: str) -> str | None:
    weight = source.unpatched(name)
    if isinstance(weight, QuantizedTensor):
        return getattr(source.layers[name], "quant_format", "another format")
    return fp8.MARKED_AS.get(weight.dtype)


def _as_it_is(source: Source, name: str) -> PackedWeight:
    weight, format = source.unpatched(name), str(_stored_format(source, name))
    tensors = source.layers[name].state_dict(prefix="layer.")  # its weight may have a LoRA in it just now
    tensors |= weight.state_dict("layer.weight") if isinstance(weight, QuantizedTensor) else {"layer.weight": weight}
    tensors = {key: tensor.detach().cpu() for key, tensor in tensors.items()}
    marker = markers.extract(tensors, {}).get("layer")
    return native.READERS[format](MarkedLayer(tensors, "layer", format, marker))


def _on_the_card(source: Source, name: str, dtype: torch.dtype) -> Any:
    """The stock layer as it runs when nothing is paged or patched, without its bias."""
    twin = copy.copy(source.layers[name])
    unpaged(twin)
    set_own_parameters(twin, own_parameters(twin) | {"weight": source.unpatched(name), "bias": None})
    for key, tensor in own_parameters(twin).items():
        if tensor is not None:
            # Under dynamic VRAM a dense weight keeps its file's type until it is paged in.
            is_dense = key == "weight" and _stored_format(source, name) is None
            own_parameters(twin)[key] = Parameter(tensor.to(source.device, dtype if is_dense else None), False)
    vars(twin).pop("forward", None)  # a bypass-mode LoRA's
    vars(twin).update(weight_function=[], bias_function=[], comfy_cast_weights=True)
    return twin


def _race(source: Source, name: str, weight: PackedWeight, product: str, tokens: int) -> None:
    device, dtype = source.device, source.patcher.model.get_dtype_inference()
    (rows, cols), layer = weight.shape, PackedLinear(weight.shape[1], weight.shape[0], False)
    layer.adopt(store(weight))
    path = make_plan({"": layer}, device, dtype, "fast", product, with_lora=False).paths[""]
    if path.precision == "exact":
        raise DoesNotPay("they are no quicker on your card")

    def trial() -> Trial:
        x, placed = random_source(device, dtype)(tokens, cols), weight.to(device)
        scale, stock = matmul.weight_scale(placed, path, dtype), _on_the_card(source, name, dtype)

        def ours(x: Tensor) -> Tensor:
            return matmul.linear(x, placed, None, path, scale)

        few = x[:COMPARED_ROWS]
        return Trial([(ours(few), stock(few))], partial(ours, x), partial(stock, x))

    case = path.name, tokens, rows, cols, dtype, _stored_format(source, name)
    if refusal := self_check("8 bits for a stock layer", trial, _MAX_ERROR, device, case).refusal:
        raise DoesNotPay(f"on one of this model's layers {refusal}")


def _layers(source: Source) -> tuple[list[str], bool]:
    """Those to pack, and whether that takes memory."""
    formats = {name: stored for name in source.layers if (stored := _stored_format(source, name))}
    if others := set(formats.values()) - set(_TAKEN_AS_THEY_ARE):
        raise DoesNotPay(f"ComfyUI multiplies its {min(others)} layers. To try Dyno's, open it with Dyno Load Model")
    if not (large := worth_packing(source)):
        raise DoesNotPay("this model has no large linear layers in repeated blocks")
    if taken := [name for name in formats if can_encode(source.shapes[name], "fp8") and name != WIDENED]:
        return taken, False
    return large, True


def _to_race(source: Source, names: list[str]) -> tuple[str, int]:
    """A layer, and the tokens to try it on. A transformer's time goes into its largest. Most of a UNet's are small and
    see few tokens, and on a quick GPU quantising their input costs more than the matmul saves."""
    if not is_unet(find_blocks(source.patcher.model.diffusion_model)):
        return max(names, key=lambda name: (math.prod(source.shapes[name]), name)), TOKENS
    usual = statistics.mode(source.shapes[name] for name in names)
    return next(name for name in names if source.shapes[name] == usual), TOKENS // 2


def _make(source: Source, format: str, product: str) -> Any:
    names, is_copied = _layers(source)
    size = {name: math.prod(shape) for name, shape in source.shapes.items()}
    needed = sum(is_copied * n if name in names else n * source.dtype(name).itemsize for name, n in size.items())
    if needed + _SPARE_BYTES > (free := psutil.virtual_memory().available):
        raise DoesNotPay(
            f"a copy needs {needed / 2**30:.1f} GiB of main memory, and {free / 2**30:.1f} are free. "
            "Make a smaller file with Dyno Quantize"
        )
    raced, tokens = _to_race(source, sorted(set(names) & set(worth_packing(source)) or names))

    def pack(name: str, room: Tensor | None = None) -> PackedWeight:
        return encode(source.in_float32(name), format, room=room) if is_copied else _as_it_is(source, name)

    _race(source, raced, pack(raced), product, tokens)
    tensors, progress, threads = {}, comfy.utils.ProgressBar(len(size)), ThreadPoolExecutor(_THREADS)
    try:
        rooms = {name: threads.submit(touched_bytes, n) for name, n in size.items() if is_copied and name in names}
        for name in size:
            comfy.model_management.throw_exception_if_processing_interrupted()
            room = rooms.pop(name).result() if name in rooms else None
            tensors[name] = store(pack(name, room)) if name in names else source.dense(name)
            progress.update(1)
    finally:
        threads.shutdown(cancel_futures=True)
    return built(source, tensors, "a stock loader's model, in 8 bits", Options("fast"))


def in_eight_bits(patcher: Any, product: str) -> Any:
    """Dense weights become int8, which is over 10 dB closer than FP8, unless `product` is `QUICKEST`.
    Raises `DoesNotPay`."""
    if any(hasattr(parameter, "tensor_type") for parameter in patcher.model.parameters()):
        raise DoesNotPay("another pack has loaded this GGUF. Open it with Dyno Load Model")
    if other_packs.may_hold_the_network(patcher):
        raise DoesNotPay("another node's patch might not follow a copy. Open the file with Dyno Load Model")
    source = Source(patcher, with_loras=False)
    if source.merged:
        raise DoesNotPay("this model is a merge. Put Dyno Quantize after the merge")
    format = "fp8" if "fp8" in cards.eight_bit_products(source.device, with_fp8=product == QUICKEST) else "int8"
    is_quantised = any(_stored_format(source, name) for name in source.layers)  # then one copy serves every product
    wanted = patcher.is_dynamic(), None if is_quantised else format
    try:
        if _made.get(patcher.model, (None,))[0] != wanted:
            _made.pop(patcher.model, None)  # first, so that two copies need not fit
            _made[patcher.model] = wanted, _make(source, format, product)
        return stand_in.mark(carried_over(source, _made[patcher.model][1]), patcher)
    except CannotBeCarried as refusal:
        raise DoesNotPay(refusal.cause) from None
