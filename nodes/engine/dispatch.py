"""Chooses the path that each layer of a network takes on one device, and says what was turned down."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...profiling.finding import Finding
from ...tuning.levers import QUICKEST
from ..host import cards
from ..host.remedies import triton_remedy
from ..kernels.backends import Backend, runs_triton, triton_backend
from ..kernels.packed_weight import PackedWeight
from ..kernels.selfcheck import Verdict, rehearse
from . import four_bit, matmul, selfcheck
from .layer import PackedLinear
from .matmul import Matmul
from .storage import packed

COMPUTE_MODES = ("auto", "exact", "fast")
PRODUCTS = ("auto", "fp8", "int8", "4bit")
_FINER_THAN_FP8 = {"int8", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0"}  # or too close to it to hide it
_SAMPLED_ROWS = 16384
_WORTH_MENTIONING = 0.9  # of the time

Tried = tuple[Verdict, Matmul]


@dataclass
class MatmulPlan:
    paths: dict[str, Matmul] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def _kind(weight: PackedWeight) -> Hashable:
    """Weights of one kind run the same code."""
    forms = {(s.codec, s.shifted_sums is not None) for s in weight.segments}
    return tuple(sorted(forms)), weight.rotation, weight.down is not None


def _hides_fp8(weights: Iterable[PackedWeight]) -> bool:
    """An FP8 product puts a layer nearly 4% off, which costs an int8 file 13 dB. Weights of four bits are 7% off, and
    hide that once they are a third of the model. Weights in FP8 have half of that error already."""
    sizes = Counter[bool]()
    for segment in (segment for weight in weights for segment in weight.segments):
        sizes[segment.codec in _FINER_THAN_FP8] += segment.rows * segment.cols
    return 3 * sizes[False] >= sizes.total()


def low_precision_paths(
    product: str, weight: PackedWeight, kernels: Backend, device: torch.device, forced: bool = False
) -> list[Matmul]:
    """Every kernel that could multiply this weight in this product here."""
    capability = cards.capability(device)
    if product == "4bit":
        return [Matmul(product, kernels, vendor=vendor) for vendor in four_bit.vendors(weight, capability, forced)]
    paths = [Matmul(product, kernels)]
    # On Hopper our kernel hands over to PyTorch's where that was measured to be quicker.
    if product in matmul.RIVALS and capability >= cards.SINCE[product][0] and capability[0] != cards.HOPPER:
        paths.append(Matmul(product, kernels, vendor=matmul.RIVALS[product]))
    return paths


def _quickest(tried: list[Tried]) -> Tried | None:
    return min((pair for pair in tried if not pair[0].problem), key=lambda pair: pair[0].ms or 0.0, default=None)


def _reason(verdict: Verdict) -> str:
    return f"{verdict.path} was tried on a real layer, and {verdict.refusal}."


class _Planner:
    def __init__(
        self, layers: dict[str, PackedLinear], device: torch.device, dtype: torch.dtype, with_lora: bool
    ) -> None:
        self.layers, self.device, self.dtype, self.with_lora = layers, device, dtype, with_lora
        self.weights = {name: packed(layer.weight) for name, layer in layers.items()}
        self.plan = MatmulPlan(dict.fromkeys(layers, Matmul()))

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
            weight = packed(self.layers[name].weight.to(self.device))
            is_vocabulary = weight.shape[0] > 4 * _SAMPLED_ROWS and len(weight.segments) == 1  # gigabytes when dense
            return weight.take_rows(slice(_SAMPLED_ROWS)) if is_vocabulary else weight

        verdict = check(selfcheck.Sample(load, self.device, self.dtype, kind, self.with_lora), subject)
        if verdict not in self.plan.verdicts:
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
                self._report("reference_path", title, _reason(verdict), triton_remedy())
            else:
                self.plan.paths |= dict.fromkeys(names, Matmul("exact", triton_backend()))

    def _race(self, names: list[str], products: Iterable[str], forced: bool = False) -> list[Tried]:
        weight, kernels = self.weights[self._typical(names)], self.plan.paths[names[0]].backend
        paths = [
            path for product in products for path in low_precision_paths(product, weight, kernels, self.device, forced)
        ]
        real = [path for path in paths if forced or not path.is_emulated]
        return [(self._check(names, selfcheck.check_precision, path), path) for path in real]

    def _take(self, names: list[str], path: Matmul) -> None:
        self.plan.paths |= dict.fromkeys(names, path)

    def _supporting(self, product: str) -> list[str]:
        """Of the layers that have no low-precision product yet."""
        exact = [name for name, path in self.plan.paths.items() if path.precision == "exact"]
        return [name for name in exact if matmul.supports(self.weights[name], product)]

    def choose_products(self, compute: str, forced: str) -> None:
        with_fp8 = forced == QUICKEST or _hides_fp8(self.weights[name] for name in self._supporting("fp8"))
        forced = "auto" if forced == QUICKEST else forced
        could_take_four_bits = self._by_kind(self._supporting("4bit"))
        if forced == "4bit":
            self._force_four_bits(could_take_four_bits)
        elif forced != "auto":
            for names in self._by_kind(self._supporting(forced)):
                self._force(names, forced)
            return
        # fp16 is finer than the bf16 of other cards, so even GGUF's `auto` takes it.
        in_fp16 = cards.has_only_fp16(self.device) and self.dtype != torch.float16
        any_format = compute == "fast" or in_fp16
        wanted = [n for n in self._supporting("fp8") if any_format or self.weights[n].activations == "intended"]
        for names in self._by_kind(wanted):
            self._choose(names, ("fp16",) if in_fp16 else cards.eight_bit_products(self.device, with_fp8))
        if forced == "auto" and could_take_four_bits:
            self._offer_four_bits(max(could_take_four_bits, key=len))

    def _choose(self, names: list[str], products: tuple[str, ...]) -> None:
        tried = self._race(names, products)
        best = _quickest([(verdict, path) for verdict, path in tried if not verdict.slower])
        if best is None:
            return self._stay_exact(names, tried)
        self._take(names, best[1])
        working = {path.precision for verdict, path in tried if not verdict.problem}
        if refused := [_reason(verdict) for verdict, path in tried if path.precision not in working]:
            title = f"{best[1].precision} ran in place of another product"
            self._report("product_refused", title, " ".join(refused), "None is needed.")

    def _stay_exact(self, names: list[str], tried: list[Tried]) -> None:
        evidence = (
            " ".join(_reason(v) for v, _ in tried) or "This device has no low-precision product that Dyno can use."
        )
        title = f"{self.weights[names[0]].format} saves memory here, not time"
        remedy = "Nothing is wrong with the picture. If the dense model fits in memory, it is a little quicker."
        self._report("fast_unavailable", title, f"{evidence} The layers run as with compute = exact.", remedy)

    def _force(self, names: list[str], product: str) -> None:
        tried, (since, card) = self._race(names, [product], forced=True), cards.SINCE[product]
        if best := _quickest(tried):
            self._take_by_force(names, *best, "It ran because it was forced.")
        elif (0, 0) < cards.capability(self.device) < since:
            evidence = f"That takes an {card} or later. The layers run as with compute = exact."
            self._report("product_missing", f"This GPU cannot multiply in {product}", evidence, "Set product to auto.")
        else:
            self._stay_exact(names, tried)

    def _take_by_force(self, names: list[str], verdict: Verdict, path: Matmul, evidence: str) -> None:
        self._take(names, path)
        if (emulated := path.is_emulated or not runs_triton(self.device)) or verdict.slower:
            how = "is emulated" if emulated else "is slower than exact here"
            self._report("forced_product", f"The {path.precision} product {how}", evidence, "Set product to auto.")

    def _force_four_bits(self, groups: list[list[str]]) -> None:
        if not groups:
            why = "Only SVDQuant and NVFP4 layers can, and not with keep_unpacked. These ran as with auto."
            self._report("product_missing", "No layer here can multiply in 4 bits", why, "Set product to auto.")
        for names in groups:
            tried, weight = self._race(names, ["4bit"], forced=True), self.weights[names[0]]
            evidence = [_reason(verdict) for verdict, _ in tried if verdict.problem]
            if not four_bit.has_tensor_cores(weight, cards.capability(self.device)):
                evidence.append(f"This device has no {four_bit.number_format(weight)} tensor cores.")
            emulated = Matmul("4bit", self.plan.paths[names[0]].backend, vendor=four_bit.EMULATED)
            best = _quickest(tried) or (Verdict(emulated.name), emulated)
            self._take_by_force(names, *best, " ".join([*evidence, "It ran because it was forced."]))

    def _offer_four_bits(self, names: list[str]) -> None:
        if not four_bit.has_tensor_cores(self.weights[names[0]], cards.capability(self.device)):
            return
        taken, best = self.plan.paths[self._typical(names)], _quickest(self._race(names, ["4bit"]))
        if best is None:
            return
        verdict = best[0]
        now = (
            verdict.baseline_ms
            if taken.precision == "exact"
            else self._check(names, selfcheck.check_precision, taken).ms
        )
        if verdict.ms and now and verdict.ms < _WORTH_MENTIONING * now:
            self._report(
                "four_bit_available",
                f"product = 4bit would multiply {now / verdict.ms:.1f} times as fast",
                f"On one layer, {verdict.path} took {verdict.ms:.3f} ms and {taken.name} {now:.3f}. A step gains less.",
                "Set product to 4bit, and judge the pictures with Dyno Compare: each layer is then about 10% off.",
            )


def make_plan(
    layers: dict[str, PackedLinear],
    device: torch.device,
    dtype: torch.dtype,
    compute: str,
    product: str,
    with_lora: bool = True,
) -> MatmulPlan:
    if not layers:
        return MatmulPlan()

    def planned() -> MatmulPlan:
        planner = _Planner(layers, device, dtype, with_lora)
        planner.choose_kernels()
        if compute != "exact":
            planner.choose_products(compute, product)
        return planner.plan

    rehearse(planned, device)
    return planned()
