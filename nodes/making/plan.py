"""Chooses what each layer is stored as: by its name, or so that the file has a size and the least error."""

from __future__ import annotations

import heapq
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ..engine import export
from ..formats import encoding, native, nunchaku_layout, svdquant
from ..formats.containers import gguf_writer
from ..formats.nunchaku_layout import Layout
from ..host import detection
from ..kernels import dequantise, ggml_encode
from .calibrating import PROBE_SIZE
from .calibration import Calibration
from .source import Source

FORMATS = (*encoding.FORMATS, "gguf", "svdquant")
DENSE = "dense"
KEPT = "kept"  # as the source has packed it, which loses nothing
NARROWEST = 256
_MOST_RANK = 512
_SAMPLED_ROWS = 128
_HEADER_BYTES = 4096  # beside each tensor's entry

# Modulation and embedding layers scale everything else, and are too small a share of the time to be worth it.
_SENSITIVE = re.compile(r"mod(?!el)|adaln|norm|emb(?!eddings_connector)|time(?!_stack)|router|^(txt_in|final)", re.I)
_IN_A_BLOCK = re.compile(r"(blocks|layers|refiner)\.\d+\.")
# What one file can mix, smallest first.
_MIXES = {"gguf": ggml_encode.TYPES, "nvfp4": ("nvfp4", "int8"), "int8": ("int8",), "fp8": ("fp8",)}
# The mixes that published GGUFs are named after: the types of most layers, of a fused q, k and v, of a separate v, and
# of a feed-forward's last layer.
_GGUF_MIXES = {
    "Q3_K_S": ("Q3_K", "Q3_K", "Q3_K", "Q3_K"), "Q3_K_M": ("Q3_K", "Q4_K", "Q4_K", "Q4_K"),
    "Q4_K_S": ("Q4_K", "Q4_K", "Q4_K", "Q5_K"), "Q4_K_M": ("Q4_K", "Q5_K", "Q6_K", "Q6_K"),
    "Q5_K_S": ("Q5_K", "Q5_K", "Q5_K", "Q5_K"), "Q5_K_M": ("Q5_K", "Q6_K", "Q6_K", "Q6_K"),
}  # fmt: skip
_ROLES = (r"qkv(_proj)?", r"\.(to_v|v|v_proj|wv)", r"\.(ffn\.2|ff\.net\.2|mlp\.layer2|w2|down_proj)")
GGUF_TYPES = (*ggml_encode.TYPES, *_GGUF_MIXES)


class Request(NamedTuple):
    format: str
    gguf_type: str = "Q4_K"
    size: int | None = None  # in bytes


@dataclass
class FilePlan:
    format: str
    kinds: dict[str, str] = field(default_factory=dict)  # by weight, of those that do not stay as they are
    layout: Layout | None = None  # for SVDQuant, with the rank
    rank: int = svdquant.RANK

    @property
    def is_nunchakus(self) -> bool:
        return self.layout is not None and self.layout.family is not None


class Option(NamedTuple):
    kind: str
    size: int
    cost: float = 0.0


def is_sensitive(name: str) -> bool:
    return not _IN_A_BLOCK.search(name) or bool(_SENSITIVE.search(name))


def worth_packing(source: Source) -> list[str]:
    shapes = {name: source.shapes[name] for name in source.layers if not is_sensitive(name)}
    return [name for name, shape in shapes.items() if min(shape) >= NARROWEST and not any(n % 16 for n in shape)]


def half_of(source: Source, plan: FilePlan) -> torch.dtype:
    """A 16-bit type that the network's weights fit, and that the file's readers take."""
    if plan.is_nunchakus:
        return nunchaku_layout.DTYPE
    return torch.float16 if source.patcher.model.get_dtype_inference() == torch.float16 else torch.bfloat16


def dense_dtype(source: Source, plan: FilePlan, name: str) -> torch.dtype:
    """Of a tensor that the plan does not pack."""
    dtype = source.dtype(name)
    is_halved = plan.is_nunchakus or (plan.kinds.get(name) == DENSE and dtype.itemsize > 2)
    return half_of(source, plan) if is_halved and dtype.is_floating_point else dtype


def _can_be_kept(source: Source, format: str, name: str) -> bool:
    if name in source.merged or (weight := source.packed(name)) is None:
        return False
    if format == "gguf":
        return gguf_writer.can_hold(weight)
    return weight.format in _MIXES.get(format, ()) and native.can_write(weight)


def _tensor_bytes(source: Source, plan: FilePlan, name: str) -> int:
    """With its share of the header, and its padding."""
    kind, is_gguf = plan.kinds.get(name, DENSE), plan.format == "gguf"
    shape, entry = source.shapes[name], len(name) + (64 if is_gguf else 112)
    if kind == DENSE:
        dtype = dense_dtype(source, plan, name)
        dtype = gguf_writer.stored_dtype(dtype, name in source.layers) if is_gguf else dtype
        return entry + torch.Size(shape).numel() * dtype.itemsize
    size = source.stored_bytes(name) if kind == KEPT else encoding.encoded_bytes(shape, kind)
    return size + (entry if is_gguf else 4 * entry + 128)


def _option(source: Source, format: str, name: str, kind: str) -> Option:
    return Option(kind, _tensor_bytes(source, FilePlan(format, {name: kind}), name))


def file_bytes(source: Source, plan: FilePlan) -> int:
    """No less than the saved file will have."""
    outside = sum(len(name) + 128 + 4 * tensor.numel() for name, tensor in source.beside().items())
    total = _HEADER_BYTES + outside + 2 * sum(map(len, source.metadata().values()))
    packed = plan.layout.weights if plan.layout else set()
    total += plan.layout.file_bytes(source.shapes, plan.rank) if plan.layout else 0
    return total + sum(_tensor_bytes(source, plan, name) for name in source.shapes if name not in packed)


def _gguf_type(request: Request, name: str) -> str:
    most, *by_role = _GGUF_MIXES.get(request.gguf_type, [request.gguf_type])
    return next(
        (kind for kind, role in zip(by_role, _ROLES, strict=False) if re.search(rf"{role}\.weight$", name)), most
    )


def _not_in_nvfp4(source: Source) -> set[str]:
    """The stock loader reads a network's sizes from the stored shapes of some layers, and NVFP4 halves those."""
    outer = {name for name in source.layers if not _IN_A_BLOCK.search(name)}
    return outer | detection.measured_by_width(source.shapes, source.layers.keys() - outer)


def _by_name(source: Source, request: Request) -> FilePlan:
    names, format = worth_packing(source), request.format
    if format == "svdquant":
        whole_tiles = [name for name in names if not any(size % svdquant.TILE for size in source.shapes[name])]
        layout = nunchaku_layout.layout_for(source.patcher.model.model_config, source.shapes, whole_tiles)
        return FilePlan(format, dict.fromkeys(layout.weights, "svdquant"), layout)
    kinds = {name: _gguf_type(request, name) if format == "gguf" else format for name in names}
    if format == "nvfp4":
        kinds |= dict.fromkeys(_not_in_nvfp4(source) & kinds.keys(), "int8")
    # Rows that hold no whole super-blocks take the one type with short blocks.
    kinds = {name: kind if encoding.can_encode(source.shapes[name], kind) else "Q8_0" for name, kind in kinds.items()}
    kinds = {name: kind for name, kind in kinds.items() if encoding.can_encode(source.shapes[name], kind)}
    for name in (name for name in source.layers if _can_be_kept(source, format, name)):
        asked = encoding.encoded_bytes(source.shapes[name], kinds[name]) if name in kinds else math.inf
        if export.code_bytes(source.unpatched(name)) <= asked:  # more bits would bring back nothing that it has lost
            kinds[name] = KEPT
    return FilePlan(format, kinds)


def _options(source: Source, format: str) -> dict[str, list[Option]]:
    """Each layer's, smallest first. A quantised layer is offered nothing beyond the first that is as fine as it is."""
    found, barred = {}, _not_in_nvfp4(source) if format == "nvfp4" else ()
    for name in source.layers:
        kinds = [kind for kind in _MIXES[format] if kind != "nvfp4" or name not in barred]
        kinds = [kind for kind in kinds if encoding.can_encode(source.shapes[name], kind)]
        own = export.code_bytes(source.unpatched(name)) if source.is_quantised(name) else math.inf
        coarser = [kind for kind in kinds if encoding.encoded_bytes(source.shapes[name], kind) < own]
        last = KEPT if _can_be_kept(source, format, name) else [*kinds, DENSE][len(coarser)]
        found[name] = sorted((_option(source, format, name, kind) for kind in (*coarser, last)), key=lambda o: o.size)
    return found


def _budget(source: Source, request: Request) -> int:
    """The size that was asked for, but no more than a quantised source has."""
    assert request.size is not None
    quantised = [name for name in source.layers if source.is_quantised(name)]
    if all(_can_be_kept(source, request.format, name) for name in quantised):  # then no layer can grow
        return request.size
    return min(request.size, source.total_bytes())


def smallest(source: Source, request: Request) -> FilePlan:
    """The plan for a request without a size, and the smallest for one with. It reads no weight, and refuses a size
    that cannot be reached."""
    if request.size is None or request.format == "svdquant":
        plan = _by_name(source, request)
        if request.size is not None:
            plan.rank, plan.kinds = 16, dict.fromkeys(source.layers, DENSE) | plan.kinds
    else:
        plan = FilePlan(request.format, {name: its[0].kind for name, its in _options(source, request.format).items()})
    if set(plan.kinds.values()) <= {DENSE}:
        raise ValueError("This model has no large linear layers in repeated blocks to quantise. Use it as it is.")
    if request.size is not None and (least := file_bytes(source, plan)) > request.size:
        other = "" if request.format == "gguf" else ", or take gguf, which goes down to 2.6 bits a weight"
        raise ValueError(
            f"The smallest {request.format} file of this model has {least / 2**30:.4g} GiB, so "
            f"{request.size / 2**30:.4g} cannot be reached. Ask for more{other}."
        )
    return plan


def costed(
    source: Source, name: str, options: list[Option], calibration: Calibration | None, sensitivity: float | None
) -> list[Option]:
    """The cost is the squared error that is expected in the model's output, from a sample of the layer's rows.
    Without a measurement, a relative error counts alike in every layer."""
    matrix = source.in_float32(name)
    count = min(len(matrix), _SAMPLED_ROWS)
    rows = matrix[torch.arange(count, device=matrix.device) * len(matrix) // count]
    moments = calibration.moments(name, matrix.device) if calibration else None
    if moments is None or sensitivity is None:
        effect = calibration.typical_effect() / PROBE_SIZE**2 if calibration else 1.0
        plain = with_feedback = torch.full_like(rows[0], effect / matrix.shape[1]) / matrix.square().mean().clamp(
            min=1e-30
        )
    else:
        plain, with_feedback = (values * sensitivity * len(matrix) for values in (moments.squares, moments.importance))

    def cost(kind: str) -> torch.Tensor:
        if kind in (DENSE, KEPT):
            return rows.new_zeros(())
        errors = (dequantise.dense(encoding.encode(rows, kind).to(rows.device)) - rows).square().mean(dim=0)
        return (errors * (plain if kind in ("int8", "fp8") else with_feedback)).sum()

    return [option._replace(cost=float(cost(option.kind))) for option in options]


def allot(options: dict[str, list[Option]], spare: int) -> dict[str, str]:
    """Starts each layer at its smallest option, and spends `spare` bytes wherever the next ones buy most."""
    chosen = {name: its[0] for name, its in options.items()}
    offers: list[tuple[float, str, Option]] = []

    def offer(name: str) -> None:
        now = chosen[name]
        better = [o for o in options[name] if 0 < o.size - now.size <= spare and o.cost <= now.cost]
        if better:
            heapq.heappush(offers, min(((o.cost - now.cost) / (o.size - now.size), name, o) for o in better))

    for name in options:
        offer(name)
    while offers:
        _, name, option = heapq.heappop(offers)
        if (price := option.size - chosen[name].size) <= spare:
            chosen[name], spare = option, spare - price
        offer(name)
    return {name: option.kind for name, option in chosen.items()}


def make_plan(
    source: Source, request: Request, calibration: Calibration | None, after_layer: Callable[[], None]
) -> FilePlan:
    plan = smallest(source, request)
    if request.size is None:
        return plan
    spare = max(0, _budget(source, request) - file_bytes(source, plan))
    if plan.layout:  # Nunchaku has one rank for a file, and no other choice
        per_step = plan.layout.file_bytes(source.shapes, 32) - plan.layout.file_bytes(source.shapes, 16)
        plan.rank = min(_MOST_RANK, 16 + 16 * (spare // per_step))
        return plan
    options, sensitivities = _options(source, request.format), calibration.sensitivities() if calibration else {}
    for name, its in options.items():
        options[name] = costed(source, name, its, calibration, sensitivities.get(name))
        after_layer()
    return FilePlan(request.format, allot(options, spare))
