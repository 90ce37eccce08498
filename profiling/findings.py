"""Why a run was slow, worked out from its report. Each rule stays silent unless its cause was seen."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from .finding import Finding
from .report import Run
from .summary_stats import percentile, steady

WORTH_SAYING = 0.08  # of a step
NOISY = 0.25  # p90 less p10, over the median
IMAGES_TO_REPAY = 200
_MEASURE = " Turn on kernels in the Profiler to measure what it costs."
_USE_DYNO = "Open the same file with Dyno Load Model, with compute set to fast."
_COMPILE_WITH_DYNO = " Compile it with Dyno Compile."
_OUTSIDE_SAMPLING = {
    "loading": (
        "Loading",
        "This is paid once: queue again. If it is paid every time, the models do not fit together; use smaller files.",
    ),
    "text_encoding": (
        "Text encoding",
        "Keep the prompt and change the seed, so that it is cached, or use a smaller encoder on the GPU.",
    ),
    "vae_decode": ("VAE decoding", "Decode on the GPU and without tiling if it fits, or preview with a small VAE."),
}


class _Evidence:
    def __init__(self, run: Run, noted: list[Finding]) -> None:
        self.noted = {finding.id for finding in noted}
        self.late_compiles = [step["compile_ms"] for step in run["steps"][2:] if step["compile_ms"] > 0]
        self.run, self.settings, self.compile = run, run["settings"], run.get("compile") or {}
        kernels = run["kernels"]
        self.kernels: dict[str, Any] = kernels if kernels and kernels["status"] == "complete" else {}
        self.step_ms = run["statistics"]["computed_median_ms"] or self.kernels.get("step_ms") or 0.0
        self.computed = sum(not step["cached"] for step in run["steps"])
        self.streaming = run["memory"].get("streaming")  # whoever streamed the blocks has noted what that cost
        self.on_gpu = self.kernels.get("unit") == "kernel"

    def spent(self, *categories: str) -> float | None:
        return sum(self.kernels["categories"][name] for name in categories) if self.kernels else None

    def waiting(self) -> float | None:
        """In a timed step: capturing slows Python down, so the captured step's own idle time is too high."""
        for_copies = ((self.streaming or {}).get("wait_ms") or 0.0) / max(1, self.computed)
        return max(0.0, self.step_ms - self.kernels["busy_ms"] - for_copies) if self.on_gpu else None

    def matters(self, ms: float | None) -> bool:
        return ms is not None and ms > WORTH_SAYING * self.step_ms

    def each_step(self, id: str, title: str, evidence: str, remedy: str, ms: float | None) -> Finding:
        if ms is None:
            return Finding(id, title, evidence + _MEASURE, remedy)
        return Finding(
            id, title, f"{evidence} That is {ms:.1f} ms of a {self.step_ms:.1f} ms step.", remedy, ms * self.computed
        )

    def spread(self) -> float | None:
        """Of the network whose steps differ most. Two networks may take different times by design."""
        calls = defaultdict(list)
        for step in steady(self.run["steps"]):
            if step["model_calls"] and not step["cached"]:
                calls[step.get("network")].append(step["ms"] / step["model_calls"])
        quantiles = [
            [percentile(ms, share) or 0.0 for share in (0.1, 0.5, 0.9)] for ms in calls.values() if len(ms) > 2
        ]
        return max(((high - low) / middle for low, middle, high in quantiles if middle), default=None)


def _formats(seen: _Evidence) -> Iterator[Finding]:
    weights, loader = seen.settings.get("weights", {}), seen.settings.get("loader", {})
    overhead, products = seen.spent("unpacking", "activation_quantising"), seen.kernels.get("products", ())
    ours, use_dyno = loader.get("paths"), _USE_DYNO + _COMPILE_WITH_DYNO * bool(seen.settings.get("compiled"))
    # A format costs its own passes, and the quicker product that it could have had.
    slow = [p for p in products if p["ceiling_tops"] and p["ceiling_tops"] < 0.8 * (p["fast_ceiling_tops"] or 0)]
    tried = ours and (loader["compute"] == "fast" or "fast_unavailable" in seen.noted)
    forgone = 0.0 if tried else sum(p["ms"] * (1 - p["ceiling_tops"] / p["fast_ceiling_tops"]) for p in slow)
    also = f" Its products would take {forgone:.1f} ms less in this GPU's quickest precision." if forgone else ""
    cost = None if overhead is None else overhead + forgone
    if weights.get("emulated"):
        names = ", ".join(weights["emulated"])
        evidence = f"This device has no product for {names}, so ComfyUI widens every weight again in each step.{also}"
        yield seen.each_step("emulated_format", f"{names} is emulated", evidence, use_dyno, cost)
    elif weights.get("kitchen_cuda_off"):
        evidence = "It needs a torch built for CUDA 13, so these quantised layers run on its plain PyTorch code."
        remedy = f"Install a CUDA 13 build of torch. Or: {_USE_DYNO}"
        yield seen.each_step("kitchen_cuda_off", "comfy-kitchen's CUDA back end is off", evidence, remedy, overhead)
    elif weights.get("quantised") and overhead is not None and not seen.late_compiles:
        # Low-precision products win some of it back.
        won = sum(
            p["operations"] / p["dense_ceiling_tops"] / 1e9 - p["ms"] for p in products if p["dense_ceiling_tops"]
        )
        if (lost := overhead - max(0.0, won)) > 0 and seen.matters(lost + forgone):
            remedy = use_dyno if not ours else "Use the dense model if it fits." if tried else "Set compute to fast."
            evidence = (
                "Every step is slower by the same amount: "
                f"unpacking and quantising cost more than the products gain.{also}"
            )
            yield seen.each_step(
                "evenly_slower", "This format saves memory, not time", evidence, remedy, lost + forgone
            )


def _waiting(seen: _Evidence) -> Iterator[Finding]:
    weights, waiting = seen.settings.get("weights", {}), seen.waiting()
    if weights.get("streamed_bytes") and not seen.streaming:
        evidence = (
            f"{weights['streamed_bytes'] / 2**30:.2f} of {weights['bytes'] / 2**30:.2f} "
            "GiB are not on the device, and are copied in each step."
        )
        remedy = "Use a smaller format so that the model fits, close other programs on the GPU, or drop --lowvram."
        cost = None if waiting is None else waiting + (seen.spent("transfer") or 0)
        yield seen.each_step("streamed_weights", "Weights are streamed from host memory", evidence, remedy, cost)
    elif seen.compile.get("graph_breaks"):
        evidence = f"The compiled code returns to Python at: {'; '.join(seen.compile['graph_breaks'][:3])}."
        remedy = (
            "Use Dyno Load Model with Dyno Compile, whose layers compile whole, and bypass nodes that patch attention."
        )
        yield seen.each_step("graph_breaks", "The model compiled in pieces", evidence, remedy, waiting)
    elif waiting is not None and waiting > 2 * WORTH_SAYING * seen.step_ms:
        evidence = "It finishes its kernels sooner than Python can queue the next ones."
        remedy = "Add Dyno Compile, or make more pictures in one batch."
        if seen.settings.get("compiled"):
            remedy = (
                "Make more pictures in one batch." if "compile" in seen.settings else _USE_DYNO + _COMPILE_WITH_DYNO
            )
        yield seen.each_step("waiting_for_python", "The GPU waits for Python", evidence, remedy, waiting)


def _attention(seen: _Evidence) -> Iterator[Finding]:
    if seen.settings.get("attention", {}).get("backend") == "auto":
        return  # it has raced the same back ends, and says so itself when it cannot be used
    beaten = [s for s in seen.kernels.get("attention", ()) if s["best_ms"] is not None and s["best_ms"] < 0.8 * s["ms"]]
    if seen.matters(gain := sum(s["ms"] - s["best_ms"] for s in beaten)):
        worst = max(beaten, key=lambda shape: shape["ms"])
        evidence = (
            f"Attention took {worst['ms']:.1f} ms, and {worst['best_backend']} "
            f"does the same shapes in {worst['best_ms']:.1f}."
        )
        yield seen.each_step(
            "slow_attention",
            "A quicker attention back end is at hand",
            evidence,
            "Add Dyno Attention, set to auto.",
            gain,
        )


def _compiling(seen: _Evidence) -> Iterator[Finding]:
    compile, late = seen.compile, seen.late_compiles
    reasons = "; ".join(compile.get("recompiles", [])[:3])
    if late:
        evidence = f"{len(late)} later steps stopped to compile. {reasons}"
        remedy = (
            "This is a fault that can be fixed: "
            "use Dyno Compile with dynamic on, and bypass nodes that change the model between steps."
        )
        yield Finding(
            "erratic_steps", "Steps are erratic because the model keeps compiling", evidence.strip(), remedy, sum(late)
        )
    elif reasons:
        remedy = "It is paid once. If sizes change often, turn on dynamic in Dyno Compile."
        yield Finding("recompiled", "The model was compiled again", f"{reasons}.", remedy, compile["ms"])
    if compile.get("fallbacks"):
        remedy = compile.get("remedy") or "Restart ComfyUI, and use Dyno Compile with dynamic on."
        yield Finding(
            "eager_fallback",
            "The model ran uncompiled",
            f"{compile['fallbacks'][0].rstrip('.')}.",
            remedy,
            compile["ms"] or None,
        )
    most = compile.get("most_saved_ms_per_run")
    if most is not None and compile["total_ms"] > max(most, 0) * IMAGES_TO_REPAY:
        saved = compile["saved_ms_per_run"]
        gain = f"saves {saved:.0f} ms a run" if saved > 0 else "saves nothing"
        evidence = f"Compiling took {compile['total_ms'] / 1e3:.1f} s and {gain}."
        yield Finding(
            "compile_wont_repay",
            "Compiling will not repay itself",
            evidence,
            "It is paid once, and kept on disk. To leave it out, wire the other speed nodes in place of Dyno Speed Up."
            if "speed_up" in seen.settings
            else "Bypass Dyno Compile for this model.",
            compile["ms"] + max(0, -saved),
        )


def _cache(seen: _Evidence) -> Iterator[Finding]:
    settings, decisions = seen.settings.get("cache"), [d for step in seen.run["steps"] for d in step["cache"]]
    if not settings or not settings["threshold"] or not decisions or any(d["skipped"] for d in decisions):
        return
    measured = [d["distance"] for d in decisions if d["distance"] is not None and d["allowed"]]
    distances = [distance for distance in measured if 0 < distance < math.inf]
    remedy = "There are too few steps in its range for it to judge. Use more steps, widen the range, or bypass it."
    if not all(map(math.isfinite, measured)):
        remedy = "The model's results were not finite, so it had nothing to compare. Try a higher precision."
    elif distances:
        unit = 10 ** (math.floor(math.log10(min(distances))) - 2)
        remedy = (
            "It would have skipped one at a threshold of "
            f"{(math.floor(min(distances) / unit) + 1) * unit:.3g}. Raise it, and look at the picture."
        )
    evidence = (
        f"None of {len(decisions)} model calls was skipped at a threshold "
        f"of {settings['threshold']:g}, so it saved 0 ms."
    )
    yield Finding("cache_never_hit", "The cache never hit", evidence, remedy)


def _loras(seen: _Evidence) -> Iterator[Finding]:
    loras = seen.settings.get("loras", {})
    if loras.get("unmatched"):
        evidence = f"{loras['unmatched']} of the LoRAs on this model changed none of its layers."
        yield Finding(
            "lora_unmatched",
            "A LoRA matched nothing",
            evidence,
            "It was made for another model, or only for the text encoder. Check its page.",
        )
    if loras.get("merged_each_step"):
        evidence = f"{loras['merged_each_step']} layers are merged with their patches again in every step."
        remedy = (
            "Plain LoRAs on a model from Dyno Load Model need no merging. "
            "For LoKr, LoHa and DoRA, save the merged model with ModelSave."
        )
        yield seen.each_step(
            "lora_reapplied", "A LoRA is applied again each step", evidence, remedy, seen.spent("lora")
        )


def _outside_sampling(seen: _Evidence) -> Iterator[Finding]:
    nodes, sampling = seen.run["nodes"], seen.run["timing"]["sampling_ms"]
    for kind, (name, remedy) in _OUTSIDE_SAMPLING.items():
        ms = sum(node["ms"] or 0 for node in nodes if node["kind"] == kind)
        # Moving a model that does not fit belongs to that finding, whose remedy removes it.
        if kind == "loading" and not (seen.streaming or seen.settings.get("weights", {}).get("streamed_bytes")):
            ms += seen.run["timing"]["load_ms"] or 0
        if sampling and ms > max(sampling, 100):
            yield Finding(
                f"{kind}_dominates",
                f"{name} took longer than sampling",
                f"{ms / 1e3:.2f} s against {sampling / 1e3:.2f} s.",
                remedy,
                ms,
            )


def _noise(seen: _Evidence) -> Iterator[Finding]:
    spread = seen.spread()
    if spread is not None and spread > NOISY and not any(step["compile_ms"] for step in seen.run["steps"][1:]):
        evidence = f"The middle 80% of the steps differ by {spread:.0%} of the median."
        yield Finding(
            "noisy",
            "These timings are too noisy to trust",
            evidence,
            "Close other programs, and run again with more steps.",
        )


def diagnose(run: Run, noted: list[Finding]) -> list[dict[str, Any]]:
    """The findings, dearest first, with those that loaders and levers noted."""
    seen = _Evidence(run, noted)
    rules = (_formats, _waiting, _attention, _compiling, _cache, _loras, _outside_sampling, _noise)
    findings = [finding for rule in rules for finding in rule(seen)]
    unpacking = seen.spent("unpacking")
    for finding in noted:
        if finding.id in ("reference_path", "fast_unavailable") and unpacking is not None:
            finding = replace(finding, cost_ms=unpacking * seen.computed)
        findings.append(finding)
    whole = run["timing"]["end_to_end_ms"] or run["timing"]["sampling_ms"]
    priced = [
        replace(f, cost_percent=100 * f.cost_ms / whole) if f.cost_ms is not None and whole else f for f in findings
    ]
    return [asdict(finding) for finding in sorted(priced, key=lambda f: (f.cost_ms is None, -(f.cost_ms or 0)))]
