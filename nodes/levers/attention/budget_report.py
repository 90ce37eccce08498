"""What the error budget did in a run, for the report."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from typing import Any

from ....profiling.finding import Finding
from ...kernels.attention import WIDTHS
from .backends import as_row
from .budget import LEAST_TOKENS, Budget, Layer, Outcome, Shape

_MOSTLY = 0.5


def settings_of(budget: Budget) -> dict[str, Any]:
    """`measured` holds the results, which are no setting."""
    settings, shapes = budget.settings, budget.shapes.values()
    layers: dict[str, Layer] = {}  # a negative prompt of another length is another shape, but the same layer
    for name, layer in (item for shape in shapes for item in shape.layers.items()):
        for step, outcome in layer.steps.items():
            layers.setdefault(name, Layer()).note(step, outcome)
    steps = range(max([budget.context.steps, *(step + 1 for layer in layers.values() for step in layer.steps)]))

    def row(name: str, outcomes: list[Outcome | None]) -> dict[str, Any]:
        def rounded(value: float | None) -> float | None:
            return None if value is None else round(value, 5)

        return {
            "name": name,
            "kernel": [each and each.kernel for each in outcomes],
            "density": [each and rounded(each.density) for each in outcomes],
            "error": [each and rounded(each.error) for each in outcomes],
        }

    measured = {
        "layers": [row(name, list(map(layer.steps.get, steps))) for name, layer in layers.items()],
        "misses": budget.misses,
        "kernels": [as_row(verdict) for shape in shapes for verdict in shape.verdicts],
    }
    density = settings.density if settings.fixed else None
    return {"max_error": settings.max_error, "density": density, "force": settings.force, "measured": measured}


def _why_no_kernel(shape: Shape) -> tuple[str, str]:
    if timed := [(verdict.ms, verdict.path) for verdict in shape.verdicts if verdict.ms is not None]:
        ms, path = min(timed)
        return (
            f"The quickest, {path}, took {ms:.2f} ms against exact attention's {shape.exact_ms:.2f}.",
            "None is needed.",
        )
    if shape.verdicts:
        first = shape.verdicts[0]
        return f"No kernel passed its self-check. For {first.path}, {first.problem}.", "Run Dyno Doctor."
    widths = " or ".join(map(str, WIDTHS))
    return (
        f"Dyno's kernels need an RTX 30 or later and heads {widths} wide, and no peer's runs here.",
        "None is needed.",
    )


def findings_of(budget: Budget) -> Iterator[Finding]:
    settings, shapes = budget.settings, list(budget.shapes.values())
    name, aside = settings.backend, f"{settings.backend} attention stepped aside"
    outcomes = [each for shape in shapes for layer in shape.layers.values() for each in layer.steps.values()]
    if not shapes:
        evidence = "No attention call had queries and keys of one length, and no mask"
        evidence += "." if settings.forced else f", at the {LEAST_TOKENS:,} tokens or more from which it can pay."
        yield Finding("attention_stepped_aside", aside, evidence, "None is needed.")
        return
    if not outcomes:
        yield Finding("attention_stepped_aside", aside, *_why_no_kernel(shapes[0]))
        return
    if wrong := next((verdict for shape in shapes for verdict in shape.verdicts if verdict.problem), None):
        title = f"A kernel for {name} attention failed its self-check"
        yield Finding("attention_kernel_failed", title, f"For {wrong.path}, {wrong.problem}.", "Run Dyno Doctor.")
    limit, raise_it = f"{100 * settings.max_error:g}%", "Raise max_error, and compare the result with Dyno Compare."
    exact, whole = sum(each.error is None for each in outcomes), sum(each.density == 1 for each in outcomes)
    of_all = f"of {len(outcomes)} layers' steps"
    if exact > _MOSTLY * len(outcomes):
        evidence = f"In {exact} {of_all}, nothing quicker than exact attention was found to stay within {limit}."
        yield Finding(
            "attention_stepped_aside", aside + " in most layers" * (exact < len(outcomes)), evidence, raise_it
        )
    elif name == "sparse" and not any(shape.order for shape in shapes):
        evidence = "The latent's tokens could not be told from the conditions', so every block was computed, in 8 bits."
        yield Finding("attention_not_sparse", "No block was left out", evidence, "Set backend to 8bit.")
    elif name == "sparse" and whole > _MOSTLY * len(outcomes) and not settings.fixed:
        evidence = f"In {whole} {of_all}, no density that saves time stayed within {limit}."
        yield Finding("attention_not_sparse", "Sparsity did not pay in most layers", evidence, raise_it)
    if settings.forced:
        shares = [each.over_exact for each in outcomes if each.over_exact]
        if not any(shape.verdicts for shape in shapes):
            evidence = "There is no kernel for the CPU, so the slow reference ran."
        elif shares and (share := statistics.fmean(shares)) > 1:
            evidence = f"By the self-check's times, it takes {share:.2f} times as long."
        else:
            return
        title = f"{name} is slower here than exact attention"
        yield Finding("forced_attention", title, evidence, "Turn force off, and set density to 0.")
