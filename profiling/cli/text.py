"""Reports as text for a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from typing import Any

from ..report import Report, Run


def printable(text: object) -> str:
    """Labels and kernel names come from other people, and must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def duration(ms: float | None) -> str:
    return "not measured" if ms is None else f"{ms / 1e3:.2f} s" if ms >= 1e3 else f"{ms:.1f} ms"


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _memory(reading: dict[str, Any] | None) -> str:
    parts = [
        f"{value / 2**30:.2f} GiB ({name.removesuffix('_bytes')})"
        for name, value in (reading or {}).items()
        if value is not None
    ]
    return ", ".join(parts) or "not measured"


def _streaming(facts: dict[str, Any]) -> str:
    link = f" at {facts['link_gib_s']:.1f} GiB/s" if facts.get("link_gib_s") else ""
    return (
        f"{facts['streamed_blocks']} of {facts['blocks']} blocks, {facts['streamed_bytes'] / 2**30:.2f} GiB, from "
        f"{'pinned' if facts['pinned'] else 'pageable'} memory; "
        f"{facts['fetched_bytes'] / 2**30:.2f} GiB fetched{link}; wait for copies: {duration(facts.get('wait_ms'))}"
    )


def _typical_step(statistics: dict[str, Any]) -> tuple[str, str]:
    """Where a cache skips most steps, the median is a skipped one, and would promise a speed that no run has."""
    if statistics["cached_median_ms"] is not None:
        computed, cached = (duration(statistics[f"{kind}_median_ms"]) for kind in ("computed", "cached"))
        return "mean step", f"{duration(statistics['mean_ms'])} (median computed step {computed}, cached {cached})"
    median, p10, p90 = (duration(statistics[f"{name}_ms"]) for name in ("median", "p10", "p90"))
    return "median step", f"{median} (p10 {p10}, p90 {p90}, {statistics['slow_steps']} over twice the median)"


def _run(run: Run, several_machines: bool) -> str:
    statistics, timing, settings = run["statistics"], run["timing"], run["settings"]
    cached = sum(step["cached"] for step in run["steps"])
    rows = [("steps", f"{len(run['steps'])}, {cached} cached; the first took {duration(statistics['first_ms'])}")]
    if statistics["count"]:
        name, figures = _typical_step(statistics)
        rows.append((name, f"{figures}; {timing['steps_per_second']:.2f} steps/s"))
    rate = f"; {timing['images_per_second']:.3g} images/s" if timing["images_per_second"] else ""
    rows += [("end to end", duration(timing["end_to_end_ms"]) + rate), ("peak memory", _memory(run["memory"]["peak"]))]
    if streaming := run["memory"].get("streaming"):
        rows.append(("streaming", _streaming(streaming)))
    slowest = sorted((node for node in run["nodes"] if node["ms"]), key=lambda node: -node["ms"])[:4]
    rows.append(("nodes", ", ".join(f"{node['title']} {duration(node['ms'])}" for node in slowest)))
    if kernels := run["kernels"]:
        spent = sorted(kernels.get("categories", {}).items(), key=lambda item: -item[1])
        categories = ", ".join(f"{category} {duration(ms)}" for category, ms in spent if ms)
        rows.append(("kernels", " ".join(filter(None, (categories, kernels["reason"])))))
    heading = f"{run['label'] or 'Run'}: {settings.get('model')}, {settings.get('sampler')}"
    heading += (f", on {run['machine']}" if several_machines else "") + (
        "" if run["status"] == "success" else f" ({run['status']})"
    )
    notes = [
        textwrap.fill(
            printable(f"{f['title']}. {f['evidence']} {f['remedy']}"),
            110,
            initial_indent="  ! ",
            subsequent_indent="    ",
        )
        for f in run["findings"]
    ]
    return "\n".join([printable(heading), table(rows, "  "), *notes])


def summary(report: Report) -> str:
    machines = report.get("machines") or {"": report["environment"]}
    lines = [
        printable(f"{e['device_name']} ({e['device']}), torch {e['torch']}  {url}").rstrip()
        for url, e in machines.items()
    ]
    return "\n\n".join(["\n".join(lines), *(_run(run, len(machines) > 1) for run in report["runs"])])
