"""A variant of a model under test: its timed runs, and how its pictures compare with the baseline's."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass, field, replace
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ....profiling.difference import Difference, judge
from ....profiling.quality import psnr, ssim
from ....profiling.report import Run
from ..profiler.sampling_probe import watch_sampling
from ..sampling_setup import Setup, decode

_VERDICTS = {"same": "no difference", "noisy": "too noisy"}  # as reports spell them
_FIGURES = ("ms", "spread_ms", "speedup", "speedup_interval", "verdict", "first_run_ms", "peak_bytes", "psnr", "ssim")


def time_figures(difference: Difference | None, times: list[float]) -> dict[str, Any]:
    """Of a row. The baseline has no difference."""
    ms, ratio = statistics.geometric_mean(times), difference.ratio if difference else 1.0
    interval = difference and difference.interval
    return {
        "ms": ms,
        "baseline_ms": ms / ratio,
        "spread_ms": (max(times) - min(times)) / 2,
        "samples_ms": times,
        "speedup": 1 / ratio,
        "speedup_interval": interval and [1 / interval[1], 1 / interval[0]],
        "verdict": _VERDICTS.get(difference.verdict, difference.verdict) if difference else "baseline",
        "verdict_text": str(difference or "baseline"),
    }


@dataclass
class Variant:
    label: str
    model: Any
    setup: Setup
    warm_up: Run | None = None
    runs: list[Run] = field(default_factory=list)
    pictures: dict[int, Tensor] = field(default_factory=dict)  # by seed
    repeat_psnr: float = math.inf  # between two runs with one seed
    problem: str | None = None

    def sample(self, vae: Any, seed: int | None = None, timed: bool = True) -> None:
        """Does nothing once the variant has failed. Without `vae` no picture is kept."""
        if self.problem:
            return
        comfy.model_management.throw_exception_if_processing_interrupted()
        seed, model, done = self.setup.seed if seed is None else seed, self.model.clone(), []
        watch_sampling(model, self.label, False, lambda: None, lambda run, _: done.append(run))
        try:
            latent = replace(self.setup, seed=seed).sample(model)
            pictures = None if vae is None else decode(vae, latent)
            if pictures is not None and not pictures.isfinite().all():
                raise ValueError("its pictures are not finite")
        except Exception as fault:
            out_of_memory = isinstance(fault, comfy.model_management.OOM_EXCEPTION)
            self.problem = (
                "It ran out of memory." if out_of_memory else f"{type(fault).__name__}: {str(fault).strip()[:400]}"
            )
            comfy.model_management.unload_all_models()
            return
        self.warm_up = self.warm_up or done[-1]
        if timed:
            self.runs.append(done[-1])
        if pictures is not None:
            if seed in self.pictures:
                self.repeat_psnr = psnr(pictures, self.pictures[seed])
            self.pictures[seed] = pictures

    @property
    def times(self) -> list[float]:
        return [run["timing"]["sampling_ms"] for run in self.runs]

    @property
    def peak_bytes(self) -> int | None:
        """Its own weights and working memory. The device's figure would count the other variants too."""
        memory = self.runs[-1]["memory"]
        if memory["peak"]["torch_bytes"] is None:
            return None
        return memory["weights_on_device_bytes"] + memory["peak"]["torch_bytes"] - memory["after_load"]["torch_bytes"]

    def psnrs(self, baseline: Variant) -> list[float]:
        return [psnr(pictures, baseline.pictures[seed]) for seed, pictures in self.pictures.items()]

    def _quality(self, baseline: Variant) -> dict[str, Any]:
        ours, theirs = (torch.cat([variant.pictures[seed] for seed in self.pictures]) for variant in (self, baseline))
        if ours.shape != theirs.shape:
            return {"problem": "Its pictures have another size than the first's, so they cannot be compared."}
        frames = [
            psnr(*pair) for pair in zip(self.pictures[self.setup.seed], baseline.pictures[self.setup.seed], strict=True)
        ]
        worst = (
            {"index": frames.index(min(frames)), "psnr": min(frames)}
            if len(frames) > 1 and min(frames) < math.inf
            else None
        )
        lowest = min(self.psnrs(baseline))
        return {"psnr": lowest, "identical": lowest == math.inf, "ssim": ssim(ours, theirs), "worst_frame": worst}

    def _unfair(self, baseline: Variant) -> list[str]:
        ours, theirs = self.runs[-1]["settings"], baseline.runs[-1]["settings"]
        doubts = [
            f"its {key.replace('_', ' ')} is {ours[key]} and the first's is {theirs[key]}"
            for key in ("memory_mode", "dtype", "model")
            if ours[key] != theirs[key]
        ]
        if bool(ours["weights"]["streamed_bytes"]) != bool(theirs["weights"]["streamed_bytes"]):
            doubts.append("only one of the two streams its weights")
        if any(step["compile_ms"] for run in self.runs if run is not self.warm_up for step in run["steps"]):
            doubts.append("it was still compiling after its warm-up")
        if self.repeat_psnr < math.inf:
            doubts.append(f"it differs from itself at a fixed seed, by {self.repeat_psnr:.1f} dB")
        return doubts

    def row(self, baseline: Variant, timed: bool = True) -> dict[str, Any]:
        """Unless it is `timed`, the caller has times of its own."""
        row = {"label": self.label, "status": "failed", "problem": self.problem, **dict.fromkeys(_FIGURES)}
        if self.problem or self.warm_up is None:
            return row
        if timed:
            row |= time_figures(None if self is baseline else judge(baseline.times, self.times), self.times)
        return row | self._quality(baseline) | {
            "status": "success",
            "first_run_ms": self.warm_up["timing"]["load_ms"] + self.warm_up["timing"]["sampling_ms"],
            "peak_bytes": self.peak_bytes,
            "unfair": self._unfair(baseline),
        }  # fmt: skip
