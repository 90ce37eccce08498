"""Which of a report's runs are repeats of one another: those of one label, sampler and kind of GPU."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from ..profiling.difference import timed_steps
from ..profiling.report import Report, Run


@dataclass
class Group:
    """`repeats` has the runs of each prompt."""

    label: str
    gpu: str
    sampler: str = ""  # what tells it from the label's other samplers
    title: str = ""
    repeats: list[list[Run]] = field(default_factory=list)

    @property
    def last(self) -> Run:
        return self.repeats[-1][-1]

    @property
    def timed(self) -> list[Run]:
        """A node that samples several times in one prompt, tile by tile, still gives one run."""
        runs = [{"steps": [step for run in runs for step in run["steps"]]} for runs in self.repeats]
        return [run for run in runs if timed_steps(run)]

    @property
    def servers(self) -> list[str]:
        return sorted({str(runs[-1].get("machine") or "") for runs in self.repeats})

    def on(self, servers: Collection[str]) -> Group:
        return replace(self, repeats=[runs for runs in self.repeats if str(runs[-1].get("machine") or "") in servers])

    @property
    def outputs(self) -> list[dict[str, Any]]:
        return next((run["outputs"] for runs in reversed(self.repeats) for run in runs if run.get("outputs")), [])

    @property
    def nodes(self) -> list[list[dict[str, Any]]]:
        """Those of each prompt, of which only the last runs list them."""
        return [runs[-1].get("nodes") or [] for runs in self.repeats]

    def figures(self, *path: str) -> list[float]:
        """One for each prompt that has it."""
        known = ([figure for run in runs if (figure := figure_at(run, *path))] for runs in self.repeats)
        return [max(figures) for figures in known if figures]


def figure_at(value: Any, *path: str) -> float | None:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value if type(value) in (int, float) and 0 < value < math.inf else None


def gpu_of(run: Run, report: Report) -> str:
    machine = (report.get("machines") or {}).get(run.get("machine"))
    return str((run.get("environment") or machine or report["environment"]).get("device_name") or "")


def _succeeded(run: Run) -> bool:
    return run.get("status", "success") == "success"


def _samplers(runs: list[Run]) -> Iterator[tuple[Any, str, str]]:
    """For each run, its prompt and its sampler's id and title.

    An older report names neither. But the runs of one prompt share its time, and its last lists the nodes."""

    def prompt(run: Run) -> Any:
        return run.get("label"), run.get("machine"), figure_at(run, "timing", "end_to_end_ms") or id(run)

    sampling = {prompt(run): sum(node.get("kind") == "sampling" for node in run.get("nodes") or ()) for run in runs}
    seen: Counter[Any] = Counter()
    for run in runs:
        if node := run.get("sampler_node"):
            yield run.get("prompt_id") or id(run), str(node["id"]), f"{node['title']} {node['id']}"
        else:
            place = seen[prompt(run)] % max(1, sampling[prompt(run)]) + 1
            seen[prompt(run)] += 1
            yield id(run), f"#{place}", f"sampler {place}"


def sampler_groups(report: Report) -> list[Group]:
    """In the order in which they first ran."""
    found: dict[tuple[str, str, str], tuple[str, dict[Any, list[Run]]]] = {}
    for run, (prompt, sampler, title) in zip(report["runs"], _samplers(report["runs"]), strict=True):
        networks = defaultdict(list)
        for step in run["steps"] if _succeeded(run) else ():
            networks[step.get("network")].append(step)
        for network, steps in networks.items():
            key = str(run.get("label") or ""), gpu_of(run, report), network or sampler
            found.setdefault(key, (network or title, defaultdict(list)))[1][prompt].append(run | {"steps": steps})
    return [Group(*key, title, list(prompts.values())) for key, (title, prompts) in found.items()]


def prompt_groups(report: Report) -> list[Group]:
    """Of the prompts that ran to their end. Older reports do not say which runs are of one prompt, and have none."""
    prompts = defaultdict(list)
    for run in report["runs"]:
        if run.get("prompt_id"):
            prompts[run["prompt_id"]].append(run)
    found: dict[tuple[str, str], Group] = {}
    for runs in prompts.values():
        unfinished = any(node.get("status") == "unfinished" for node in runs[-1].get("nodes") or ())
        if all(map(_succeeded, runs)) and not unfinished:
            labels = " + ".join(sorted({str(run.get("label") or "") for run in runs}))
            key = str(runs[-1].get("variant") or labels), gpu_of(runs[-1], report)
            found.setdefault(key, Group(*key)).repeats.append(runs)
    return list(found.values())


def names(groups: list[Group]) -> list[str]:
    """Each with as much as tells it from the others."""
    samplers = Counter((group.label, group.gpu) for group in groups)
    several_gpus = len({group.gpu for group in groups}) > 1
    return [
        ", ".join(filter(None, (group.label, group.title * (samplers[group.label, group.gpu] > 1))))
        + f" on {group.gpu}" * several_gpus
        for group in groups
    ]


def pair_up(old: list[Group], new: list[Group]) -> tuple[list[tuple[str, Group, Group]], list[str]]:
    """Pairs with their names, and the names of those in one report only.

    Where each report has one label, or one kind of GPU, the two are compared whatever they are called."""
    by_label, by_gpu = (
        any(len({getattr(g, key) for g in side}) > 1 for side in (old, new)) for key in ("label", "gpu")
    )
    sides: dict[tuple[str, str], tuple[dict[str, Any], ...]] = defaultdict(lambda: ({}, {}))
    for side, groups in ((1, new), (0, old)):
        for name, group in zip(names(groups), groups, strict=True):
            sides[group.label * by_label, group.gpu * by_gpu][side][group.sampler] = name, group
    pairs, alone = [], []
    for before, after in sides.values():
        if len(before) == len(after) and before.keys() != after.keys():  # the workflow's nodes have other ids now
            before = dict(zip(after, before.values(), strict=True))
        pairs += [(name, before[sampler][1], group) for sampler, (name, group) in after.items() if sampler in before]
        alone += [(before | after)[sampler][0] or "run" for sampler in sorted(before.keys() ^ after.keys())]
    return pairs, alone
