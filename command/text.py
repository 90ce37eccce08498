"""Reports as text for a terminal. Any figure may be null: JSON has no NaN."""

from __future__ import annotations

import sys
import textwrap
from collections.abc import Sequence
from typing import Any

from ..profiling.report import Report, Run


def printable(text: object) -> str:
    """Labels and kernel names come from other people, and must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in str(text))


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr, flush=True)


def _figure(value: float | None, form: str) -> str:
    return "not measured" if value is None else form.format(value)


def duration(ms: float | None) -> str:
    return f"{ms / 1e3:.2f} s" if ms is not None and ms >= 1e3 else _figure(ms, "{:.1f} ms")


def size(count: float | None) -> str:
    return _figure(count and count / 2**30, "{:.2f} GiB")


def table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _memory(reading: dict[str, Any] | None) -> str:
    parts = [f"{size(count)} ({name.removesuffix('_bytes')})" for name, count in (reading or {}).items() if count]
    return ", ".join(parts) or "not measured"


def _streaming(facts: dict[str, Any], sampling_ms: float) -> list[tuple[str, str]]:
    wait, speed = facts.get("wait_ms"), facts.get("link_gib_s")
    held = f"{size(facts['resident_bytes'])} resident, {size(facts['streamed_bytes'])} streamed"
    share = f" ({wait / sampling_ms:.0%} of sampling)" if wait is not None and sampling_ms > 0 else ""
    waited = "the wait was not measured" if wait is None else f"the GPU waited {duration(wait)}{share}"
    fetched = f"{size(facts['fetched_bytes'])} fetched from {'pinned' if facts['pinned'] else 'pageable'} memory"
    return [
        ("weights", f"{held} ({facts['streamed_blocks']} of {facts['blocks']} blocks)"),
        ("link", f"{waited}; {fetched}" + (f" at {speed:.1f} GiB/s" if speed else "")),
    ]


def _steps(run: Run) -> list[tuple[str, str]]:
    """The mean leads, since it adds up to the total. Where a cache skips most steps, the median is a skipped one."""
    statistics, cached = run["statistics"], sum(step["cached"] for step in run["steps"])
    rows = [("steps", f"{len(run['steps'])}, {cached} cached; the first took {duration(statistics['first_ms'])}")]
    if statistics["count"]:
        mean, median, p10, p90, computed, skipped = (
            duration(statistics[f"{name}_ms"])
            for name in ("mean", "median", "p10", "p90", "computed_median", "cached_median")
        )
        spread = f"{median} (p10 {p10}, p90 {p90}, {statistics['slow_steps']} over twice the median)"
        rows.append(("mean step", f"{mean}; {_figure(run['timing']['steps_per_second'], '{:.2f} steps/s')}"))
        rows.append(("median step", f"computed {computed}, cached {skipped}" if cached else spread))
    return rows


def _findings(findings: Sequence[dict[str, Any]]) -> list[str]:
    texts = (printable(f"{finding['title']}. {finding['evidence']} {finding['remedy']}") for finding in findings)
    return [textwrap.fill(text, 110, initial_indent="  ! ", subsequent_indent="    ") for text in texts]


def _run(run: Run, several_machines: bool) -> str:
    timing, settings, memory = run["timing"], run["settings"], run["memory"]
    rows = _steps(run) if run["steps"] else []
    rate = f"; {timing['images_per_second']:.3g} images/s" if timing["images_per_second"] else ""
    rows.append(("end to end", duration(timing["end_to_end_ms"]) + ", cold" * bool(run.get("cold")) + rate))
    rows.append(("peak memory", _memory(memory.get("prompt_peak") or memory["peak"])))
    if streaming := memory.get("streaming"):
        rows += _streaming(streaming, (timing["sampling_ms"] or 0) - (timing.get("capture_slowdown_ms") or 0))
    if slowest := sorted((node for node in run["nodes"] if node["ms"]), key=lambda node: -node["ms"])[:4]:
        rows.append(("nodes", ", ".join(f"{node['title']} {duration(node['ms'])}" for node in slowest)))
    if cached := sum(node["status"] == "cached" for node in run["nodes"]):
        rows.append(("not timed", f"{cached} of {len(run['nodes'])} nodes came from ComfyUI's cache; --cold runs all"))
    if kernels := run["kernels"]:
        spent = sorted(((ms, name) for name, ms in kernels.get("categories", {}).items() if ms), reverse=True)
        categories = ", ".join(f"{name} {duration(ms)}" for ms, name in spent)
        if beside := kernels.get("prefetch_ms"):
            categories += f"; copies beside them {duration(beside)}"
        rows.append(("kernels", " ".join(filter(None, (categories, kernels["reason"])))))
    what = f"{settings.get('model')}, {settings.get('sampler')}" if settings else "no sampler"
    if node := run.get("sampler_node"):
        what += f", in {node['title']} {node['id']}"
    heading = f"{run['label'] or 'Run'}: {what}" + f", on {run.get('machine')}" * several_machines
    heading += f" ({run['status']})" * (run["status"] != "success")
    return "\n".join([printable(heading), table(rows, "  "), *_findings(run["findings"])])


def _result(result: dict[str, Any]) -> str:
    if bench := result.get("layer_bench"):
        layers = [(layer["name"], duration(layer["total"].get("p50"))) for layer in bench["layers"]]
        return "\n".join([printable(f"{result['label']}: block {bench['block']}"), table(layers, "  ")])
    rows = [("", "sampling", "speed-up", "PSNR", "")]
    for row in result["comparison"]["rows"]:
        psnr = "identical" if row.get("identical") else _figure(row["psnr"], "{:.1f} dB")
        said = " ".join(filter(None, (row.get("verdict_text") or row.get("verdict"), row.get("problem"))))
        rows.append((row["label"], duration(row["ms"]), _figure(row["speedup"], "{:.2f}x"), psnr, said))
    conclusion = printable(result["comparison"].get("conclusion") or "")
    return "\n".join([printable(f"{result['label']}: {conclusion}").rstrip(), table(rows, "  ")])


def _sweep_findings(runs: list[Run]) -> list[str]:
    """Each once, with the variants that have it."""
    found: dict[str, tuple[dict[str, Any], dict[str, None]]] = {}
    for run in runs:
        for finding in run["findings"]:
            found.setdefault(finding["id"], (finding, {}))[1][run.get("variant") or run["label"]] = None
    return _findings([first | {"evidence": f"In {'; '.join(labels)}."} for first, labels in found.values()])


def summary(report: Report, sweep_table: str | None = None) -> str:
    machines = report.get("machines") or {"": report["environment"]}
    lines = [
        printable(f"{e['device_name']} ({e['device']}), torch {e['torch']}  {url}").rstrip()
        for url, e in machines.items()
    ]
    if sweep_table:
        runs = [sweep_table, "\n".join(_sweep_findings(report["runs"]))]
    else:
        runs = [_run(run, len(machines) > 1) for run in report["runs"]]
    return "\n\n".join(filter(None, ["\n".join(lines), *runs, *map(_result, report.get("results") or ())]))


def demo_summary(report: Report, _: None) -> str:
    """A finding's remedy is a change to the workflow or the model, and the demo's are fixed. Only Triton on a GPU is
    the user's to put right."""
    if results := report.get("results"):
        return "\n" + _result(results[0] | {"label": "The same seed, with and without Dyno Speed Up"})
    kept = {"reference_path"} if report["environment"]["device"].startswith("cuda") else set()
    runs = [run | {"findings": [each for each in run["findings"] if each["id"] in kept]} for run in report["runs"]]
    return summary(report | {"runs": runs})
