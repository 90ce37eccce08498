"""Adds up a trace: by kernel, by category, by block and by kind of layer."""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from . import trace as traces
from .categories import CATEGORIES, attention_op, category_of, product_op
from .trace import Work

MOST_ROWS, LONGEST_NAME, MOST_SHAPES = 150, 240, 4
Sorted = list[tuple[Work, str]]


def unavailable(reason: str) -> dict[str, Any]:
    return {"status": "unavailable", "reason": reason, "rows": []}


def _covered(work: Iterable[Work]) -> float:
    """Milliseconds in which any of it ran. Streams overlap."""
    total, reached = 0.0, -math.inf
    for start, end in sorted((w.start, w.start + w.duration) for w in work):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total / 1e3


def _dimensions(event: traces.Event | None) -> list[list[int]]:
    shapes = event.get("args", {}).get("Input Dims", []) if event else []
    return [shape for shape in shapes if shape and all(isinstance(n, int) for n in shape)]


def _shapes(work: Work) -> str:
    if layer := work.label("layer"):
        return " x ".join(layer[1][1:])
    operator = next((event for event in reversed(work.stack) if event["cat"] == "cpu_op"), None)
    return ", ".join(str(shape) for shape in _dimensions(operator)[:3])[:80]


def _mark_merged_loras(work: Sorted) -> Sorted:
    """In a patched layer of somebody else's, each product before the last one is a LoRA being merged."""

    def place(piece: Work) -> tuple[int, int] | None:
        layer, operator = piece.label("layer"), product_op(piece)
        return (id(layer[0]), id(operator or piece)) if layer and not piece.label("product") else None

    last = dict(
        p for piece, category in sorted(work, key=lambda w: w[0].start) if category == "matmul" and (p := place(piece))
    )
    return [
        (piece, "lora" if category == "matmul" and (p := place(piece)) and last[p[0]] != p[1] else category)
        for piece, category in work
    ]


def _rows(work: Sorted) -> list[dict[str, Any]]:
    grouped: dict[tuple[str, str], list[Work]] = defaultdict(list)
    for piece, category in work:
        grouped[piece.name[:LONGEST_NAME], category].append(piece)
    ranked = sorted(grouped.items(), key=lambda item: -sum(piece.duration for piece in item[1]))
    kept: dict[tuple[str, str], list[Work]] = defaultdict(list, ranked[:MOST_ROWS])
    for (_, category), pieces in ranked[MOST_ROWS:]:
        kept["(all the smaller ones)", category] += pieces
    return [
        {
            "name": name,
            "category": category,
            "ms": sum(piece.duration for piece in pieces) / 1e3,
            "count": len(pieces),
            "shapes": [shape for shape, _ in Counter(filter(None, map(_shapes, pieces))).most_common(MOST_SHAPES)],
        }
        for (name, category), pieces in kept.items()
    ]


def _by_label(work: Sorted, name: str) -> list[dict[str, Any]] | None:
    totals: dict[str, float] = defaultdict(float)
    for piece, _ in work:
        if label := piece.label(name):
            totals[label[1][0]] += piece.duration / 1e3
    return [{"name": name, "ms": ms} for name, ms in totals.items()][:1000] or None


def _linear_op(piece: Work) -> traces.Event | None:
    """A whole layer as one operator, as comfy-kitchen's are under compile."""
    return next((e for e in reversed(piece.stack) if re.fullmatch(r"\w+::\w+_linear", e["name"])), None)


def _precision(piece: Work, dense: str) -> str:
    if (staged := piece.label("product")) and staged[1]:
        return staged[1][0]
    names = f"{piece.name} {(product_op(piece) or _linear_op(piece) or {}).get('name')}"
    found = (("fp4", "e2m1|fp4"), ("fp8", "_scaled_mm|e4m3|fp8"), ("int8", "_int_mm|int8|imma|[_a-z][is]8"))
    return next((precision for precision, pattern in found if re.search(pattern, names)), dense)


def _products(work: Sorted, dense: str) -> list[dict[str, Any]]:
    """Operations and time by precision, of the products whose size the trace shows."""
    calls: dict[int, tuple[float, list[Work]]] = {}
    for piece in (piece for piece, category in work if category == "matmul"):
        layer, operator = piece.label("layer"), product_op(piece)
        matrices = [shape for shape in _dimensions(operator) if len(shape) == 2]
        if layer:
            calls.setdefault(id(layer[0]), (2.0 * math.prod(map(int, layer[1][1:])), []))[1].append(piece)
        elif operator and len(matrices) >= 2:
            a, b = matrices[-2:] if "addmm" in operator["name"] else matrices[:2]
            calls.setdefault(id(operator), (2.0 * a[0] * a[1] * b[1], []))[1].append(piece)
        elif len(shapes := _dimensions(whole := _linear_op(piece))) >= 2 and shapes[0][-1] == shapes[1][-1]:
            calls.setdefault(id(whole), (2.0 * math.prod(shapes[0]) * shapes[1][0], []))[1].append(piece)
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for operations, pieces in calls.values():
        total = totals[_precision(max(pieces, key=lambda piece: piece.duration), dense)]
        total[0] += operations
        total[1] += sum(piece.duration for piece in pieces) / 1e3
    return [
        {"precision": precision, "operations": operations, "ms": ms, "tops": operations / ms / 1e9}
        for precision, (operations, ms) in totals.items()
        if ms > 0
    ]


def _attention(work: Sorted) -> list[dict[str, Any]]:
    found: dict[tuple[tuple[int, ...], ...], tuple[set[int], list[float]]] = defaultdict(lambda: (set(), []))
    for piece in (piece for piece, category in work if category == "attention"):
        label, operator = piece.label("attention"), attention_op(piece)
        shapes = [[int(n) for n in text.split(",")] for text in label[1]] if label else _dimensions(operator)[:2]
        if len(shapes) == 2 and all(len(shape) == 4 for shape in shapes):
            calls, times = found[tuple(map(tuple, shapes))]
            calls.add(id(label[0] if label else operator))
            times.append(piece.duration / 1e3)
    return [{"q": q, "k": k, "calls": len(calls), "ms": sum(times)} for (q, k), (calls, times) in found.items()][:20]


def _without_prefetches(work: Sorted) -> tuple[Sorted, list[Work]]:
    """A copy on another stream than the kernels' is for a later block, and runs beside them in a timed step.
    In the captured one it may not, since Python is too slow there to keep the GPU busy."""
    streams: Counter[int | None] = Counter(piece.stream for piece, category in work if category != "transfer")
    main = max(streams, key=streams.__getitem__, default=None)
    beside = [piece for piece, category in work if category == "transfer" and piece.stream != main]
    return [(piece, category) for piece, category in work if category != "transfer" or piece.stream == main], beside


def summarise(trace: dict[str, Any], on_gpu: bool, dense: str, patched: bool = False) -> dict[str, Any]:
    """`dense` names the model's type, for products that do not show theirs."""
    pieces, lost = traces.device_work(trace) if on_gpu else (traces.operator_work(trace), 0)
    window = traces.step_window(trace)
    if not pieces or window is None:
        cause = "CUPTI, which torch needs to see kernels, is missing or busy" if on_gpu else "it recorded no operators"
        return unavailable(f"The profiler came back empty: {cause}. Close other profilers, or reinstall torch.")
    work: Sorted = [(piece, category_of(piece)) for piece in pieces]
    work = _mark_merged_loras(work) if patched else work
    rows = _rows(work)
    work, prefetches = _without_prefetches(work)
    categories = {
        name: sum(piece.duration for piece, category in work if category == name) / 1e3 for name in CATEGORIES
    }
    busy = _covered(piece for piece, _ in work) if on_gpu else sum(categories.values())
    if on_gpu:  # a copy that runs beside a kernel costs nothing
        categories["transfer"] = busy - _covered(piece for piece, category in work if category != "transfer")
    return {
        "status": "partial" if lost else "complete",
        "reason": f"{lost} launches have no kernel in the trace, so times are too low and idle time too high."
        if lost
        else None,
        "unit": "kernel" if on_gpu else "operator",
        "rows": rows,
        "categories": categories,
        "prefetch_ms": _covered(prefetches),
        "busy_ms": busy,
        "idle_ms": max(0.0, (window[1] - window[0]) / 1e3 - busy),
        "by_block": _by_label(work, "block"),
        "by_layer": _by_label(work, "layer"),
        "products": _products(work, dense),
        "attention": _attention(work),
    }
