"""A setting of the levers: applying it to a model, and keeping it in a file."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import torch
from comfy.patcher_extension import CallbacksMP

from ...profiling import environment
from ...profiling.finding import Finding
from ...profiling.report import write_atomically
from ...tuning import levers
from ...tuning.setting import ORIGINAL, Setting
from ..engine.binding import COMPUTE_OPTION
from ..host.journal import journal_of
from .attention.node import DynoAttention
from .cache.node import DynoCache
from .compile.node import DynoCompile

SUFFIX = ".preset.json"
VERSION = 1
MAX_BYTES = 1 << 20


NODES: dict[str, Any] = {"attention": DynoAttention, "compile": DynoCompile, "cache": DynoCache}  # by lever


def name_of(setting: Setting) -> str:
    return "baseline" if setting == ORIGINAL else str(setting)


def applied(setting: Setting, model: Any) -> Any:
    model = model.clone()
    for choice in setting.choices:
        if choice.lever == "products":
            model.model_options[COMPUTE_OPTION] = choice.inputs["compute"]
        else:
            (model,) = NODES[choice.lever].execute(model, **choice.inputs).result
    return model


def _made_for(model: Any) -> dict[str, Any]:
    engine = getattr(model.model, "dyno_engine", None)
    parameters = sum(map(torch.Tensor.numel, model.model.diffusion_model.parameters()))
    return {
        "GPU": environment.describe(model.load_device)["device_name"],
        "model": f"{type(model.model.model_config).__name__} of {parameters / 1e6:.0f}M parameters",
        "format": engine.describe()["format"] if engine else "as stock",
    }


def save(path: Path, setting: Setting, model: Any) -> None:
    chosen = {choice.lever: choice.inputs for choice in setting.choices}
    cache, attention = chosen.get("cache", {}), chosen.get("attention", {})
    fields = {
        "compute": chosen.get("products", {}).get("compute"),
        "attention": "attention" in chosen,
        "compile": "compile" in chosen,
        "cache": cache.get("method"),
        "threshold": cache.get("threshold", 0.0),
        "corrector": cache.get("corrector", False),
        "backend": attention.get("backend", "auto"),
        "max_error": attention.get("max_error", levers.DEFAULT_MAX_ERROR),
    }
    write_atomically(
        path, json.dumps({"dyno_preset": VERSION, "levers": fields, "made_for": _made_for(model)}, indent=2)
    )


def _read(path: Path) -> tuple[Setting, dict[str, Any]]:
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
        } if cache in (None, *levers.CACHE_METHODS) and 0 <= threshold <= 10:
            backend = more.get("backend", "auto")
            max_error: Any = more.get("max_error")
            if backend == "auto" or (backend in levers.BOUNDED and isinstance(max_error, float) and 0 < max_error <= 1):
                choices = [
                    compute and levers.compute(compute),
                    attention and levers.attention(backend, max_error),
                    compile and levers.COMPILE,
                    # One that names no corrector was checked without it.
                    cache and levers.cache(cache, threshold, more.get("corrector") is True),
                ]
                return ORIGINAL.plus(*(choice for choice in choices if choice)), made_for
    raise ValueError(f'"{path.name}" is damaged, or is not a Dyno preset. Make one with Dyno Tune.')


def apply(path: Path, model: Any) -> tuple[Any, list[str]]:
    """The model with the preset's levers, and what to tell the user."""
    setting, made_for = _read(path)
    warnings = [
        f"Tuned for the {what} {str(made_for.get(what))[:100]}, but this is {now}."
        for what, now in _made_for(model).items()
        if made_for.get(what) != now
    ]
    model = applied(setting, model)
    if warnings:
        finding = Finding(
            "preset_mismatch",
            "The preset was tuned for something else",
            " ".join(warnings),
            "Run Dyno Tune again here.",
        )
        model.add_callback(CallbacksMP.ON_PRE_RUN, lambda patcher: journal_of(patcher.model).findings.append(finding))
    return model, [f"Applied: {name_of(setting)}.", *warnings]
