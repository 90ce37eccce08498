"""Times one linear layer on its real input: stage by stage, and on every path that it could take."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import comfy_kitchen
import torch
from torch import Tensor

from ....profiling import stages
from ....profiling.kernel_capture.capture import Capture, annotate
from ....profiling.quality import relative_error
from ....profiling.summary_stats import distribution
from ....profiling.timers import Stopwatch, time_calls
from ...engine import dispatch, matmul
from ...engine.layer import PackedLinear
from ...engine.storage import packed
from ...kernels import quantise
from ...kernels.backends import REFERENCE, triton_backend

STAGES = ("reshape", "input scale", "activation quantise", "unpack", "product", "low rank", "bias")
Candidates = dict[str, Callable[[], Tensor]]


def _samples(call: Callable[[], Any], device: torch.device, repeats: int, staged: bool) -> dict[str, list[float]]:
    watch, spans = Stopwatch(device), []

    @contextmanager
    def timed(name: str, *_: object) -> Iterator[None]:
        start = watch.mark()
        yield
        spans.append((repeat, name, start, watch.mark()))

    call()
    for repeat in range(repeats):  # noqa: B007
        with stages.watching(timed) if staged else timed("all"):
            call()
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * repeats)
    for repeat, name, start, end in spans:
        totals[name][repeat] += watch.between(start, end)
    return totals


def _stage_rows(layer: Any, x: Tensor, repeats: int) -> list[dict[str, Any]]:
    call = partial(layer, x)
    if isinstance(layer, PackedLinear):
        seen = _samples(call, x.device, repeats, staged=True)
    else:  # somebody else's layer shows no stages
        seen = {"product": _samples(call, x.device, repeats, staged=False)["all"]}
    # A stage that is fused into another, as the bias always is, or that the layer lacks, has no time of its own.
    nothing = dict.fromkeys(distribution([0.0]))
    return [
        {"name": name, **(distribution(seen[name]) if name in seen else nothing)}
        for name in dict.fromkeys((*STAGES, *seen))
    ]


def _kernel_sets(device: torch.device) -> list[Any]:
    try:
        return [REFERENCE, triton_backend()] if dispatch.runs_triton(device) else [REFERENCE]
    except ImportError:
        return [REFERENCE]


def _packed_paths(layer: PackedLinear, x: Tensor) -> Candidates:
    """The first is the reference."""
    weight, sets = packed(layer.weight.to(x.device)), _kernel_sets(x.device)
    bias = None if layer.bias is None else layer.bias.to(x)
    adapter = layer.adapter if layer.adapter and layer.adapter.patches and layer.adapter.is_low_rank else None
    lora = adapter.factors(x.device, x.dtype) if adapter else None
    paths = [matmul.Matmul("exact", kernels) for kernels in sets]
    for product in ("fp8", "int8", "4bit"):
        if matmul.supports(weight, product):
            paths += dispatch.low_precision_paths(product, weight, sets[-1], x.device)
    scales: dict[str, Tensor | None] = {}

    def run(path: matmul.Matmul) -> Tensor:
        if path.name not in scales:
            scales[path.name] = matmul.weight_scale(weight, path, x.dtype)
        return matmul.linear(x.flatten(0, -2), weight, bias, path, scales[path.name], lora)

    return {path.name: partial(run, path) for path in paths}


def _stock_paths(layer: Any, x: Tensor) -> Candidates:
    def in_float32() -> Tensor:
        if getattr(layer, "comfy_cast_weights", False):  # it casts its weight to suit the input
            return layer(x.float()).to(x.dtype)
        bias = None if layer.bias is None else layer.bias.float()
        return torch.nn.functional.linear(x.float(), layer.weight.float(), bias).to(x.dtype)

    return {"float32": in_float32, "as loaded": partial(layer, x)}


def _against_first(
    candidates: Candidates, device: torch.device, expected: Tensor | None = None
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for name, call in candidates.items():
        row: dict[str, Any] = dict.fromkeys(
            ("ms", "gain_percent", "bit_equal", "max_error", "mean_error", "relative_error", "problem")
        )
        row["name"] = name
        rows.append(row)
        try:
            out = call()
            expected = out if expected is None else expected
            gap = (out.float() - expected.float()).abs()
            row |= {
                "bit_equal": torch.equal(out, expected),
                "max_error": float(gap.max()),
                "mean_error": float(gap.mean()),
            }
            row |= {"relative_error": relative_error(out, expected), "ms": time_calls(call, device)}
            row["gain_percent"] = 100 * (1 - row["ms"] / rows[0]["ms"])
        except Exception as fault:  # a path that this GPU lacks is a row too
            row["problem"] = f"{type(fault).__name__}: {str(fault).strip()[-200:]}"
    return rows


def _quantisers(x: Tensor) -> list[dict[str, Any]]:
    """Each gives its codes and block scales as one run of bytes, so that bit-equal covers both."""
    x, sets = quantise.for_nvfp4(x.flatten(0, -2)), _kernel_sets(x.device)
    calibrated = quantise.nvfp4_scale(x)

    def run(kernels: Any, recompute: bool) -> Tensor:
        codes, scales = kernels.quantise_nvfp4(x, quantise.nvfp4_scale(x) if recompute else calibrated)
        return torch.cat([codes.view(-1), scales.view(torch.uint8).view(-1)])

    candidates: Candidates = {
        f"{who}, scale {'recomputed' if recompute else 'calibrated'}": partial(run, kernels, recompute)
        for who, kernels in zip(("comfy-kitchen", "Dyno's Triton"), sets, strict=False)
        for recompute in (True, False)
    }
    with comfy_kitchen.use_backend("eager"):  # its CUDA kernel rounds some ties otherwise than this, its own reference
        expected = run(REFERENCE, False)
    return _against_first(candidates, x.device, expected)


class LayerBench:
    """Time every layer of a block before capturing any: a capture can slow down what follows it."""

    def __init__(self, name: str, layer: Any, x: Tensor) -> None:
        self.name, self.layer, self.x, self.ours = name, layer, x, isinstance(layer, PackedLinear)
        self.result: dict[str, Any] = {}

    def _paths(self) -> Candidates:
        return (_packed_paths if self.ours else _stock_paths)(self.layer, self.x)

    def time(self, repeats: int) -> None:
        layer, x = self.layer, self.x
        nvfp4 = self.ours and packed(layer.weight).format == "nvfp4"
        self.result = {
            "name": self.name,
            "tokens": x.numel() // layer.in_features,
            "in_features": layer.in_features,
            "out_features": layer.out_features,
            "path": layer.path.name if self.ours else "as loaded",
            "stages": _stage_rows(layer, x, repeats),
            "total": distribution(_samples(partial(layer, x), x.device, repeats, staged=False)["all"]),
            "paths": _against_first(self._paths(), x.device),
            "quantisers": _quantisers(x) if nvfp4 else None,
        }

    def capture(self) -> None:
        own = Capture(self.x.device)
        with (
            own.around(),
            annotate("layer", self.name, *(self.result[key] for key in ("tokens", "in_features", "out_features"))),
        ):
            self.layer(self.x)
        self.result["kernels"] = own.result(self.x.dtype)

        working = {row["name"] for row in self.result["paths"] if not row["problem"]}
        paths, every = {name: call for name, call in self._paths().items() if name in working}, Capture(self.x.device)
        for call in paths.values():
            call()
        with every.around():
            for name, call in paths.items():
                with annotate("path", name):
                    call()
        ran = every.names_under("path")
        for row in self.result["paths"]:
            row["proof"] = ran.get(row["name"], [])
