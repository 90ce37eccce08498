"""One Profiler's report for one prompt, kept up to date on disk."""

from __future__ import annotations

from typing import Any

from comfy_execution.utils import get_executing_context

from ....profiling.finding import Finding
from ....profiling.findings import diagnose
from ....profiling.recorder import cost_of_capture
from ....profiling.report import Report, Run, new_report, without_repeated_nodes
from ...host import outputs
from ...host.facts import describe_environment
from .node_clock import NodeClock
from .prompt_report import save
from .sampling_probe import watch_sampling


class Recording:
    def __init__(self, patcher: Any, label: str, kernels: bool) -> None:
        outputs.require_room()
        self.path = outputs.new_path(label, ".json")
        self._environment = describe_environment(patcher.load_device)
        self._runs: list[tuple[Run, list[Finding]]] = []
        self._clock, self._ended = NodeClock.current, False
        if self._clock:
            self._clock.on_end.append(self._end)
        watch_sampling(
            patcher, label, kernels, lambda: self.path.with_suffix(f".trace{len(self._runs)}.json"), self._add
        )
        self._save()

    def _add(self, run: Run, noted: list[Finding]) -> None:
        self._runs.append((run, noted))
        if self._clock:
            self._clock.sampled = True
            self._clock.leave_out(cost_of_capture(run))
            self._clock.peak.include(run["memory"]["peak"])  # the clock reads a GPU only between nodes
            run["prompt_id"] = self._clock.prompt_id
            if (context := get_executing_context()) is not None:
                run["sampler_node"] = {"id": context.node_id, "title": self._clock.title(context.node_id)}
        else:  # no prompt will end, so keep the file whole as we go
            self._save()

    def _end(self) -> None:
        self._ended = True
        self._save()

    def _save(self) -> None:
        save(self.path, self.report())

    def _status(self) -> str:
        if stopped := next((run["status"] for run, _ in self._runs if run["status"] != "success"), None):
            return stopped
        if self._clock is None:
            return "success" if self._runs else "running"
        return "running" if not self._ended else "success" if self._clock.all_finished() else "stopped"

    def report(self) -> Report:
        elapsed = self._clock.elapsed_ms() if self._clock else None
        nodes = self._clock.rows() if self._clock else []
        for run, noted in self._runs:
            whole = elapsed or (run["timing"]["load_ms"] or 0) + (run["timing"]["sampling_ms"] or 0)
            images = run["settings"].get("batch") if self._status() in ("success", "running") else None
            run["nodes"] = nodes
            if self._clock:
                run["memory"]["prompt_peak"] = dict(self._clock.peak.highest)
            run["timing"] |= {
                "end_to_end_ms": whole or None,
                "images_per_second": 1e3 * images / whole if images else None,
            }
            run["findings"] = diagnose(run, noted)
        prompt_id = self._clock.prompt_id if self._clock else None
        runs = without_repeated_nodes([run for run, _ in self._runs])
        return new_report(self._environment, runs, self._status(), prompt_id=prompt_id)

    def report_so_far(self) -> Report:
        """For a node that follows the sampler: of what has finished, and so without that node."""
        report = self.report()
        for run in (runs := [dict(run) for run in report["runs"]]):
            run["nodes"] = [node for node in run["nodes"] if node["status"] != "unfinished"]
        return report | {"runs": runs, "status": "success" if report["status"] == "running" else report["status"]}
