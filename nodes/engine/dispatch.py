"""Chooses the path that each layer of a network takes on one device, and says what was turned down."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...profiling.finding import Finding
from ..kernels.backends import REFERENCE, runs_triton, triton_backend
from ..kernels.packed_weight import PackedWeight
from ..kernels.selfcheck import Verdict
from . import matmul, selfcheck
from .layer import PackedLinear
from .matmul import Matmul
from .storage import packed

COMPUTE_MODES = ("auto", "exact", "fast")
PRODUCTS = ("auto", "fp8", "int8")

_GENERATIONS = (
    ((10, 0), ("fp4", "fp8", "int8")),  # Blackwell
    ((9, 0), ("fp8",)),  # Hopper
    ((8, 9), ("fp8", "int8")),  # Ada
    ((8, 0), ("int8",)),  # Ampere
)


@dataclass
class Plan:
    paths: dict[str, Matmul] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def capability(device: torch.device) -> tuple[int, int]:
    """NVIDIA's number for the generation. AMD cards count as none: an int8 product is known to hang some."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


def candidates(device: torch.device) -> tuple[str, ...]:
    """The low-precision products worth trying on this device."""
    return next((offered for since, offered in _GENERATIONS if capability(device) >= since), ())


def _kind(weight: PackedWeight) -> Hashable:
    """Weights of one kind run the same code."""
    return tuple(sorted({s.codec for s in weight.segments})), weight.rotation, weight.down is not None


def _reason(verdict: Verdict) -> str:
    return f"{verdict.path} was tried on a real layer, and {verdict.refusal}."


class _Planner:
    def __init__(self, layers: dict[str, PackedLinear], device: torch.device, dtype: torch.dtype) -> None:
        self.layers, self.device, self.dtype = layers, device, dtype
        self.weights = {name: packed(layer.weight) for name, layer in layers.items()}
        self.plan = Plan(dict.fromkeys(layers, Matmul()))

    def _by_kind(self, names: list[str]) -> list[list[str]]:
        groups: dict[Hashable, list[str]] = {}
        for name in names:
            groups.setdefault(_kind(self.weights[name]), []).append(name)
        return list(groups.values())

    def _typical(self, names: list[str]) -> str:
        """A layer of the shape that holds the most weights."""
        totals: Counter[tuple[int, int]] = Counter()
        for name in names:
            rows, cols = self.weights[name].shape
            totals[rows, cols] += rows * cols
        return max(names, key=lambda name: totals[self.weights[name].shape])

    def _check(self, names: list[str], check: Callable[..., Verdict], subject: Any) -> Verdict:
        name = self._typical(names)
        kind = _kind(self.weights[name]), self.weights[name].shape

        def load() -> PackedWeight:
            return packed(self.layers[name].weight.to(self.device))

        verdict = check(selfcheck.Sample(load, self.device, self.dtype, kind), subject)
        self.plan.verdicts.append(verdict)
        return verdict

    def _report(self, id: str, title: str, evidence: str, remedy: str) -> None:
        if all(finding.id != id for finding in self.plan.findings):
            self.plan.findings.append(Finding(id, title, evidence, remedy))

    def choose_kernels(self) -> None:
        title = "Weights are unpacked by plain PyTorch, which is slow"
        if not runs_triton(self.device):
            evidence = f"Dyno's Triton kernels need an NVIDIA or AMD GPU, and this model runs on {self.device.type}."
            return self._report("reference_path", title, evidence, "Use a GPU, or a dense file if it fits.")
        for names in self._by_kind(list(self.layers)):
            verdict = self._check(names, selfcheck.check_backend, triton_backend)
            if verdict.refusal:
                remedy = "Install the Triton that matches your torch (triton-windows on Windows), and a C compiler."
                self._report("reference_path", title, _reason(verdict), remedy)
            else:
                self.plan.paths |= dict.fromkeys(names, Matmul("exact", triton_backend()))

    def choose_products(self, compute: str, forced: str) -> None:
        wanted = [
            name
            for name, weight in self.weights.items()
            if compute == "fast" or forced != "auto" or weight.activations == "intended"
        ]
        for names in self._by_kind([name for name in wanted if matmul.supports(self.weights[name], "fp8")]):
            self._choose_product(names, forced)

    def _choose_product(self, names: list[str], forced: str) -> None:
        kernels = self.plan.paths[names[0]].backend
        offered = (forced,) if forced != "auto" else () if kernels is REFERENCE else candidates(self.device)
        paths = [Matmul(p, kernels) for p in offered if all(matmul.supports(self.weights[n], p) for n in names)]
        tried = [(self._check(names, selfcheck.check_precision, path), path) for path in paths]
        passed = [(v, path) for v, path in tried if not v.problem and (forced != "auto" or not v.slower)]
        refused = " ".join(_reason(v) for v, path in tried if (v, path) not in passed)
        if not passed:
            evidence = refused or "This device has no low-precision product that Dyno can use."
            title = f"{self.weights[names[0]].format} saves memory here, not time"
            remedy = "Nothing is wrong with the picture. If the dense model fits in memory, it is a little quicker."
            return self._report(
                "fast_unavailable", title, f"{evidence} The layers run as with compute = exact.", remedy
            )
        verdict, path = min(passed, key=lambda pair: pair[0].ms or 0.0)
        self.plan.paths |= dict.fromkeys(names, path)
        if kernels is REFERENCE or verdict.slower:
            how = "is emulated in float32" if kernels is REFERENCE else "is slower than exact here"
            self._report(
                "forced_product", f"The {forced} product {how}", "It ran because it was forced.", "Set product to auto."
            )
        elif any(v.problem for v, _ in tried):
            self._report(
                "product_refused", f"{path.precision} ran in place of another product", refused, "None is needed."
            )


def make_plan(
    layers: dict[str, PackedLinear], device: torch.device, dtype: torch.dtype, compute: str, product: str
) -> Plan:
    if not layers:
        return Plan()
    planner = _Planner(layers, device, dtype)
    planner.choose_kernels()
    if compute != "exact":
        planner.choose_products(compute, product)
    return planner.plan
