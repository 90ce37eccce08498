"""Where loaders and levers write down what they did, so that the Profiler need not import them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ...profiling.finding import Finding


@dataclass
class Journal:
    """One sampling run's facts."""

    settings: dict[str, Any] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    compile: dict[str, Any] = field(default_factory=dict)  # what only Dyno Compile knows of its own work
    streaming: dict[str, Any] | None = None  # where the blocks lay, if some did not fit on the card
    # A cache's decisions, in order. The Profiler files each under its step.
    events: list[dict[str, Any]] = field(default_factory=list)


def journal_of(model: Any) -> Journal:
    """The journal of the run on this `BaseModel`. Without a Profiler, what is written there is dropped."""
    return getattr(model, "dyno_journal", None) or Journal()
