"""What torch.compile did while we watched, whoever asked for it. Dynamo has no public record of this."""

from __future__ import annotations

from collections import Counter
from typing import Any

from .private_names import compile_seconds, dynamo_record

MOST_REASONS = 20


def _first_line(text: object) -> str:
    return (str(text).strip().splitlines() or [""])[0][:300]


def compile_ms() -> float:
    """All the time that this process has spent compiling."""
    return 1e3 * sum(compile_seconds())


def _counts() -> tuple[int, Counter[str], Counter[str], Counter[str]]:
    counters, failures = dynamo_record("counters"), dynamo_record("guard_failures")
    reasons = Counter(
        f"{code.co_name}: {_first_line(getattr(fail, 'reason', fail))}"
        for code, fails in failures.items()
        for fail in fails
    )
    limits = Counter({why: n for why, n in counters.get("unimplemented", {}).items() if "limit" in why.lower()})
    return counters.get("stats", {}).get("unique_graphs", 0), Counter(counters.get("graph_break", {})), reasons, limits


class CompileWatch:
    def __init__(self) -> None:
        self._ms, self._counts = compile_ms(), _counts()

    def result(self) -> dict[str, Any]:
        graphs, *reasons = _counts()
        breaks, recompiles, limits = (
            list(dict.fromkeys(map(_first_line, now - before)))[:MOST_REASONS]
            for now, before in zip(reasons, self._counts[1:], strict=True)
        )
        return {
            "ms": max(0.0, compile_ms() - self._ms),
            "graphs": max(0, graphs - self._counts[0]),
            "graph_breaks": breaks,
            "recompiles": recompiles,
            "fallbacks": limits,
        }
