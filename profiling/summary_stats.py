"""Statistics of timings."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

# Student's t for a two-sided 99% interval, by degrees of freedom. 95% would call one in twenty equal pairs different.
_T_99 = (
    (1, 63.66),
    (2, 9.925),
    (3, 5.841),
    (4, 4.604),
    (5, 4.032),
    (6, 3.707),
    (8, 3.355),
    (10, 3.169),
    (15, 2.947),
    (30, 2.75),
)


def percentile(values: Sequence[float], share: float) -> float | None:
    return float(np.quantile(values, share)) if values else None


def distribution(values: Sequence[float]) -> dict[str, Any]:
    shares = {"min": 0.0, "p50": 0.5, "p90": 0.9, "p95": 0.95, "p99": 0.99, "max": 1.0}
    return {
        "mean": statistics.fmean(values),
        **{name: percentile(values, s) for name, s in shares.items()},
        "samples": list(values),
    }


def steady(steps: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [step for step in steps if not step["first"] and not step["captured"]]


def step_statistics(steps: Sequence[dict[str, Any]]) -> dict[str, Any]:
    times = [step["ms"] for step in steady(steps)]
    median = percentile(times, 0.5)
    return {
        "count": len(times),
        "first_ms": steps[0]["ms"] if steps else None,
        "median_ms": median,
        "mean_ms": statistics.fmean(times) if times else None,
        "p10_ms": percentile(times, 0.1),
        "p90_ms": percentile(times, 0.9),
        "slow_steps": None if median is None else sum(ms > 2 * median for ms in times),
        "computed_median_ms": percentile([step["ms"] for step in steady(steps) if not step["cached"]], 0.5),
        "cached_median_ms": percentile([step["ms"] for step in steady(steps) if step["cached"]], 0.5),
    }


def ratio_interval(old: Sequence[float], new: Sequence[float]) -> tuple[float, float | None, float | None]:
    """`new / old`, with its 99% interval by Welch's test on the logarithms. One sample gives no interval."""
    logs = [[math.log(max(ms, 1e-9)) for ms in samples] for samples in (old, new)]
    centre = statistics.fmean(logs[1]) - statistics.fmean(logs[0])
    if min(len(old), len(new)) < 2:
        return math.exp(centre), None, None
    variances = [statistics.variance(samples) / len(samples) + 1e-18 for samples in logs]
    freedom = sum(variances) ** 2 / sum(v**2 / (len(samples) - 1) for v, samples in zip(variances, logs, strict=True))
    margin = min(20.0, next(t for since, t in reversed(_T_99) if freedom + 1e-9 >= since) * math.sqrt(sum(variances)))
    return math.exp(centre), math.exp(centre - margin), math.exp(centre + margin)
