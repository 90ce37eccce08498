"""A choice of levers: applying it to a model, and keeping it in a file."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from comfy.patcher_extension import CallbacksMP

from ...profiling import environment
from ...profiling.finding import Finding
from ...profiling.report import write_atomically
from ..engine.binding import COMPUTE_OPTION
from ..host.journal import journal_of
from .attention.budget import BOUNDED, DEFAULT_MAX_ERROR
from .attention.node import DynoAttention
from .cache.node import DEFAULT_MAX_SKIPS, DynoCache
from .compile.node import DynoCompile

SUFFIX = ".preset.json"
VERSION = 1
MAX_BYTES = 1 << 20


@dataclass(frozen=True)
class Levers:
    """None and False leave the model as it came."""

    compute: str | None = None
    attention: bool = False
    compile: bool = False
    cache: str | None = None
    threshold: float = 0.0
    backend: str = "auto"  # of attention
    max_error: float = DEFAULT_MAX_ERROR

    def __str__(self) -> str:
        cache = self.cache and f"{self.cache} {self.threshold:g}"
        attention = "attention" if self.backend == "auto" else f"{self.backend} attention {self.max_error:g}"
        parts = (self.compute, self.attention and attention, self.compile and "compile", cache)
        return " + ".join(part for part in parts if part) or "baseline"

    def applied_to(self, model: Any) -> Any:
        model = model.clone()
        if self.compute:
            model.model_options[COMPUTE_OPTION] = self.compute
        if self.attention:
            (model,) = DynoAttention.execute(model, self.backend, max_error=self.max_error).result
        if self.compile:
            (model,) = DynoCompile.execute(model).result
        if self.cache:
            (model,) = DynoCache.execute(model, self.cache, self.threshold).result
        return model


def _made_for(model: Any) -> dict[str, Any]:
    engine = getattr(model.model, "dyno_engine", None)
    parameters = sum(map(torch.Tensor.numel, model.model.diffusion_model.parameters()))
    return {
        "GPU": environment.describe(model.load_device)["device_name"],
        "model": f"{type(model.model.model_config).__name__} of {parameters / 1e6:.0f}M parameters",
        "format": engine.describe()["format"] if engine else "as stock",
    }


def save(path: Path, levers: Levers, model: Any) -> None:
    write_atomically(
        path, json.dumps({"dyno_preset": VERSION, "levers": asdict(levers), "made_for": _made_for(model)}, indent=2)
    )


def _read(path: Path) -> tuple[Levers, dict[str, Any]]:
    try:
        content = json.loads(path.read_bytes()) if path.stat().st_size <= MAX_BYTES else None
    except (ValueError, RecursionError):
        content = None
    match content:
        case {"dyno_preset": int(version)} if version > VERSION:
            raise ValueError(f'"{path.name}" is a preset from a newer Dyno. Update Dyno to use it.')
        case {
            "dyno_preset": 1,
            "levers": {
                "compute": None | "exact" | "fast" as compute,
                "attention": bool(attention),
                "compile": bool(compile),
                "cache": None | str() as cache,
                "threshold": int() | float() as threshold,
                **more,
            },
            "made_for": dict(made_for),
        } if cache in (None, *DEFAULT_MAX_SKIPS) and 0 <= threshold <= 10:
            levers = Levers(compute, attention, compile, cache, threshold)
            match more.get("backend", "auto"), more.get("max_error"):
                case "auto", _:
                    return levers, made_for
                case str(backend), float(max_error) if backend in BOUNDED and 0 < max_error <= 1:
                    return replace(levers, backend=backend, max_error=max_error), made_for
    raise ValueError(f'"{path.name}" is damaged, or is not a Dyno preset. Make one with Dyno Tune.')


def apply(path: Path, model: Any) -> tuple[Any, list[str]]:
    """The model with the preset's levers, and what to tell the user."""
    levers, made_for = _read(path)
    warnings = [
        f"Tuned for the {what} {str(made_for.get(what))[:100]}, but this is {now}."
        for what, now in _made_for(model).items()
        if made_for.get(what) != now
    ]
    model = levers.applied_to(model)
    if warnings:
        finding = Finding(
            "preset_mismatch",
            "The preset was tuned for something else",
            " ".join(warnings),
            "Run Dyno Tune again here.",
        )
        model.add_callback(CallbacksMP.ON_PRE_RUN, lambda patcher: journal_of(patcher.model).findings.append(finding))
    return model, [f"Applied: {levers}.", *warnings]
