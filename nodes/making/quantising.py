"""Builds a quantised copy of a model, a layer at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import comfy.model_management
import comfy.utils
import torch
from comfy.quant_ops import QuantizedTensor
from torch import Tensor

from ..engine.binding import Options
from ..engine.dispatch import make_plan as choose_paths
from ..engine.layer import PackedLinear
from ..engine.selfcheck import time_against_dense
from ..engine.stand_in import original_of
from ..engine.storage import packed, store
from ..formats import svdquant
from ..formats.encoding import encode
from ..host import cards
from ..host.quantised_tensors import codes_of
from ..kernels import dequantise
from ..kernels.packed_weight import PackedWeight, join
from . import plan as planning
from .calibration import Calibration
from .plan import DENSE, KEPT, FilePlan, Request
from .rebuilding import built, carried_over, changes_in_place
from .source import Source, finite


class Made(NamedTuple):
    model: Any
    file_bytes: int
    layers: list[dict[str, Any]]  # each packed one's name, type, bits a weight and relative error
    error: float  # of all their weights


def _layers(
    source: Source, plan: FilePlan, calibration: Calibration | None
) -> Iterator[tuple[str, PackedWeight, Tensor]]:
    """Each with the matrix that it was made from."""
    for name, kind in plan.kinds.items():
        if kind == KEPT and (kept := source.packed(name)):
            yield name, kept.to(torch.device("cpu")), _finite(source, name)
        elif kind != DENSE:
            matrix = _finite(source, name)
            weight = encode(matrix, kind, calibration.moments(name, source.device) if calibration else None)
            yield name, replace(weight, activations="never") if planning.is_sensitive(name) else weight, matrix


def _finite(source: Source, name: str) -> Tensor:
    return finite(name, source.in_float32(name))


def _svdquant_layers(
    source: Source, plan: FilePlan, calibration: Calibration | None
) -> Iterator[tuple[str, PackedWeight, Tensor]]:
    """They are encoded as Nunchaku groups them, and then cut or joined to be ComfyUI's."""
    assert plan.layout is not None
    dtype, halves = planning.half_of(source, plan), defaultdict(list)
    for stored, pieces in plan.layout.layers.items():
        matrices = [_finite(source, piece.weight) for piece in pieces]
        matrix = torch.cat([whole[piece.rows, piece.cols] for whole, piece in zip(matrices, pieces, strict=True)])
        moments = calibration.moments(pieces[0].weight, source.device) if calibration else None
        moments = moments and moments.of_columns(pieces[0].cols)
        if plan.layout.is_awq(stored):
            weight = svdquant.encode_awq(matrix, moments, dtype)
        else:
            weight = svdquant.encode(matrix, moments, plan.rank, dtype, plan.layout.follows_gelu(stored))
        top = 0
        for piece, whole in zip(pieces, matrices, strict=True):
            rows = slice(top, top := top + piece.shape(source.shapes)[0])
            halves[piece.weight].append(weight.take_rows(rows).to(torch.device("cpu")))
            if piece.rows.stop is piece.cols.stop is None:  # the last, or only, piece of this layer
                parts = halves.pop(piece.weight)
                yield piece.weight, parts[0] if len(parts) == 1 else join(parts, int(bool(piece.cols.start))), whole


def quantise(patcher: Any, request: Request, options: Options, calibration: Calibration | None = None) -> Made:
    # A LoRA that stays beside a packed layer is never rounded. But a file for others has to hold it.
    for_a_file = request.format in ("gguf", "svdquant") or request.size is not None or calibration is not None
    source = Source(original_of(patcher), with_loras=for_a_file)
    changes_in_place(source)  # a refusal comes before the work
    progress = comfy.utils.ProgressBar(len(source.shapes) + len(source.layers) * (request.size is not None))

    def advance() -> None:
        comfy.model_management.throw_exception_if_processing_interrupted()
        progress.update(1)

    plan = planning.make_plan(source, request, calibration, advance)
    tensors: dict[str, Tensor] = {}
    layers, missed, total = [], 0.0, 0.0
    for name, weight, matrix in (_svdquant_layers if plan.layout else _layers)(source, plan, calibration):
        tensors[name] = stored = store(weight)
        error, size = (float(t.square().sum()) for t in (dequantise.dense(weight.to(source.device)) - matrix, matrix))
        bits = 8 * (codes_of(stored).nbytes + stored.params.scale.nbytes) / matrix.numel()
        layers.append(
            {
                "name": name.removesuffix(".weight"),
                "type": weight.segments[0].codec if weight.format == "gguf" else weight.format,
                "bits": bits,
                "error": math.sqrt(error / (size or 1)),
            }
        )
        missed, total = missed + error, total + size
        advance()
    for name in (name for name in source.shapes if name not in tensors):
        tensors[name] = finite(name, source.dense(name, planning.dense_dtype(source, plan, name)))
        advance()
    fresh = built(source, tensors, f"quantised to {request.format}", options, is_gguf=request.format == "gguf")
    return Made(
        carried_over(source, fresh, patcher),
        planning.file_bytes(source, plan),
        layers,
        math.sqrt(missed / (total or 1)),
    )


def room_on_the_card(device: torch.device) -> int:
    """For weights, beside the activations of a picture."""
    memory = comfy.model_management
    return int(memory.get_total_memory(device) - memory.minimum_inference_memory())


def choose_format(patcher: Any) -> tuple[str | None, str]:
    """The format for `auto`, or None to leave the model as it is, and why."""
    device, source = patcher.load_device, Source(patcher, with_loras=False)
    size, room = patcher.model_size(), room_on_the_card(device)
    if size > room:
        format = "int8" if sum(map(math.prod, source.shapes.values())) <= room else "nvfp4"
        return format, f"the model's {size / 2**30:.1f} GiB does not fit in {max(room, 0) / 2**30:.1f} GiB"

    large = planning.worth_packing(source)
    if any(isinstance(source.unpatched(name), QuantizedTensor) for name in large):
        return None, "as it is: it fits in memory, and is quantised already"
    if not large or not cards.eight_bit_products(device):
        return None, "dense: it fits in memory, and this device has no quicker product for it"
    sample = source.in_float32(max(large, key=lambda name: math.prod(source.shapes[name])))
    layer, dtype = PackedLinear(sample.shape[1], sample.shape[0], False), patcher.model.get_dtype_inference()
    layer.adopt(store(encode(sample, "int8")))
    path = choose_paths({"": layer}, device, dtype, "fast", "auto").paths[""]
    ms, dense_ms = time_against_dense(packed(layer.weight.to(device)), path, dtype)
    timing = f"its largest layer takes {ms:.2f} ms as int8 and {dense_ms:.2f} ms dense"
    quicker = path.precision != "exact" and ms < 0.95 * dense_ms
    return ("int8", f"that is quicker: {timing}") if quicker else (None, f"dense: it fits in memory, and {timing}")
