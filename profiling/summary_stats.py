"""Statistics of timings."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np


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
