from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Something that cost time or changed the result: what was seen, what it cost, and what to do."""

    id: str
    title: str
    evidence: str
    remedy: str
    cost_ms: float | None = None  # over the whole run; None where it was not measured
    cost_percent: float | None = None
