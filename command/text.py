"""Reports as text for a terminal. Any figure may be null: JSON has no NaN."""

from __future__ import annotations

import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean, harmonic_mean
from typing import Any

from ..profiling.report import Report, Run
from ..profiling.summary_stats import step_statistics
from .groups import gpu_of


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


def _over_runs(times: list[float | None]) -> str:
    if len(known := [ms for ms in times if ms is not None]) < 2:
        return duration(times[-1])
    return f"{duration(fmean(known))} (from {duration(min(known))} to {duration(max(known))})"


def _rate(runs: list[Run], name: str) -> float | None:
    """The harmonic mean, so that it agrees with the mean time."""
    return harmonic_mean(rates) if (rates := [run["timing"][name] for run in runs if run["timing"][name]]) else None


def _steps(runs: list[Run]) -> list[tuple[str, str]]:
    """The mean leads, since it adds up to the total. Where a cache skips most steps, the median is a skipped one."""
    steps, cached = [step for run in runs for step in run["steps"]], sum(step["cached"] for step in runs[-1]["steps"])
    statistics = step_statistics(steps) if len(runs) > 1 else runs[0]["statistics"]
    first = _over_runs([run["statistics"]["first_ms"] for run in runs])
    rows = [("steps", f"{len(runs[-1]['steps'])}, {cached} cached; the first took {first}")]
    if statistics["count"]:
        median, p10, p90, computed, skipped = (
            duration(statistics[f"{name}_ms"]) for name in ("median", "p10", "p90", "computed_median", "cached_median")
        )
        spread = f"{median} (p10 {p10}, p90 {p90}, {statistics['slow_steps']} over twice the median)"
        mean = _over_runs([run["statistics"]["mean_ms"] for run in runs])
        rows.append(("mean step", f"{mean}; {_figure(_rate(runs, 'steps_per_second'), '{:.2f} steps/s')}"))
        rows.append(("median step", f"computed {computed}, cached {skipped}" if cached else spread))
    return rows


def _slowest_nodes(runs: list[Run]) -> str:
    spent: dict[tuple[str, str], float] = defaultdict(float)
    for node in (node for run in runs for node in run["nodes"] if node["ms"]):
        spent[node["id"], node["title"]] += node["ms"] / len(runs)
    slowest = sorted(spent, key=spent.__getitem__, reverse=True)[:4]
    return ", ".join(f"{key[1]} {duration(spent[key])}" for key in slowest)


def _speed_up(settings: dict[str, Any]) -> list[tuple[str, str]]:
    chosen = settings.get("speed_up")
    return [("Speed Up", chosen["quality"]), *(("", line) for line in chosen["choices"])] if chosen else []


def _findings(findings: Sequence[dict[str, Any]]) -> list[str]:
    texts = (printable(f"{finding['title']}. {finding['evidence']} {finding['remedy']}") for finding in findings)
    return [textwrap.fill(text, 110, initial_indent="  ! ", subsequent_indent="    ") for text in texts]


def _repeats(report: Report) -> list[list[Run]]:
    """The runs that are repeats of one another. A node can sample several times in one prompt."""
    found, turns = defaultdict(list), Counter[Any]()
    for run in report["runs"]:
        sampler = run["label"], (run.get("sampler_node") or {}).get("id"), run["status"], gpu_of(run, report)
        turns[prompt := (run.get("prompt_id"), sampler)] += 1
        found[sampler, turns[prompt]].append(run)
    return list(found.values())


def _run(runs: list[Run], several_machines: bool) -> str:
    """Times are means over the runs. The rest is of the last."""
    run = runs[-1]
    timing, settings, memory = run["timing"], run["settings"], run["memory"]
    rows = _steps(runs) if run["steps"] else []
    rate = f"; {pictures:.3g} images/s" if (pictures := _rate(runs, "images_per_second")) else ""
    whole = _over_runs([each["timing"]["end_to_end_ms"] for each in runs])
    rows.append(("end to end", whole + ", cold" * bool(run.get("cold")) + rate))
    rows.append(("peak memory", _memory(memory.get("prompt_peak") or memory["peak"])))
    if streaming := memory.get("streaming"):
        rows += _streaming(streaming, (timing["sampling_ms"] or 0) - (timing.get("capture_slowdown_ms") or 0))
    if slowest := _slowest_nodes(runs):
        rows.append(("nodes", slowest))
    if cached := sum(node["status"] == "cached" for node in run["nodes"]):
        rows.append(("not timed", f"{cached} of {len(run['nodes'])} nodes came from ComfyUI's cache; --cold runs all"))
    if kernels := next((each["kernels"] for each in runs if each["kernels"]), None):
        spent = sorted(((ms, name) for name, ms in kernels.get("categories", {}).items() if ms), reverse=True)
        categories = ", ".join(f"{name} {duration(ms)}" for ms, name in spent)
        if beside := kernels.get("prefetch_ms"):
            categories += f"; copies beside them {duration(beside)}"
        rows.append(("kernels", " ".join(filter(None, (categories, kernels["reason"])))))
    what = f"{settings.get('model')}, {settings.get('sampler')}" if settings else "no sampler"
    if node := run.get("sampler_node"):
        what += f", in {node['title']} {node['id']}"
    heading = f"{run['label'] or 'Run'}: {what}" + f", {len(runs)} runs" * (len(runs) > 1)
    heading += f", on {' and '.join(sorted({str(each.get('machine')) for each in runs}))}" * several_machines
    heading += f" ({run['status']})" * (run["status"] != "success")
    findings = {finding["id"]: finding for each in runs for finding in each["findings"]}
    return "\n".join([printable(heading), table(rows + _speed_up(settings), "  "), *_findings(list(findings.values()))])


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
        chosen = dict.fromkeys(table(_speed_up(run["settings"])) for run in report["runs"])
        runs = [sweep_table, *chosen, "\n".join(_sweep_findings(report["runs"]))]
    else:
        runs = [_run(repeats, len(machines) > 1) for repeats in _repeats(report)]
    return "\n\n".join(filter(None, ["\n".join(lines), *runs, *map(_result, report.get("results") or ())]))


def demo_summary(report: Report, _: None) -> str:
    """A finding's remedy is a change to the workflow or the model, and the demo's are fixed. Only Triton on a GPU is
    the user's to put right."""
    if results := report.get("results"):
        return "\n" + _result(results[0] | {"label": "The same seed, with and without Dyno Speed Up"})
    kept = {"reference_path"} if report["environment"]["device"].startswith("cuda") else set()
    runs = [run | {"findings": [each for each in run["findings"] if each["id"] in kept]} for run in report["runs"]]
    return summary(report | {"runs": runs})
