"""Reads torch.profiler's trace into pieces of work, each with the operators and labels that it ran under."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

LABEL = "dyno|"  # our own annotations: dyno|name|detail|detail
_ON_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset")
_LAUNCHES = ("cuda_runtime", "cuda_driver")

Event = dict[str, Any]


@dataclass
class Work:
    name: str
    start: float  # microseconds, as in the trace
    duration: float
    stack: tuple[Event, ...]  # outermost first
    stream: int | None = None

    def label(self, name: str) -> tuple[Event, list[str]] | None:
        """The innermost annotation of ours with this name, and its details."""
        for event in reversed(self.stack):
            if (parts := event["name"].split("|"))[:2] == ["dyno", name]:
                return event, parts[2:]
        return None


def parse(data: bytes) -> dict[str, Any]:
    """Kernel names and Windows paths reach the trace unescaped, and sometimes not in UTF-8."""
    text = data.decode("utf-8", errors="replace")
    text = re.sub(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?', lambda m: m[0] if m[1] else r"\\", text)
    return json.loads(text, strict=False)


def _spans(trace: dict[str, Any], *categories: str) -> list[Event]:
    return [e for e in trace.get("traceEvents", ()) if e.get("ph") == "X" and e.get("cat") in categories]


def _with_stacks(events: list[Event]) -> list[tuple[Event, tuple[Event, ...]]]:
    threads: dict[Any, list[Event]] = defaultdict(list)
    for event in events:
        threads[event.get("tid")].append(event)
    nested = []
    for thread in threads.values():
        stack: list[Event] = []
        for event in sorted(thread, key=lambda e: (e["ts"], -e["dur"])):
            while stack and stack[-1]["ts"] + stack[-1]["dur"] <= event["ts"]:
                stack.pop()
            nested.append((event, tuple(stack)))
            stack.append(event)
    return nested


def step_window(trace: dict[str, Any]) -> tuple[float, float] | None:
    return next(
        ((e["ts"], e["ts"] + e["dur"]) for e in _spans(trace, "user_annotation") if e["name"] == f"{LABEL}step"), None
    )


def device_work(trace: dict[str, Any]) -> tuple[list[Work], int]:
    """The kernels and copies, and how many launches have none: the profiler can drop early events."""
    nested = _with_stacks(_spans(trace, "cpu_op", "user_annotation", *_LAUNCHES))
    launches = {e.get("args", {}).get("correlation"): (e, stack) for e, stack in nested if e["cat"] in _LAUNCHES}
    work, seen = [], set()
    for event in _spans(trace, *_ON_DEVICE):
        seen.add(correlation := event.get("args", {}).get("correlation"))
        stack = launches.get(correlation, (None, ()))[1]
        work.append(Work(event["name"], event["ts"], event["dur"], stack, event.get("args", {}).get("stream")))
    return work, sum("LaunchKernel" in event["name"] for key, (event, _) in launches.items() if key not in seen)


def operator_work(trace: dict[str, Any]) -> list[Work]:
    """On the CPU: each operator's own time, without that of the operators that it called."""
    nested = _with_stacks(_spans(trace, "cpu_op", "user_annotation"))
    inside: dict[int, float] = defaultdict(float)
    for event, stack in nested:
        if stack:
            inside[id(stack[-1])] += event["dur"]
    return [
        Work(event["name"], event["ts"], max(0.0, event["dur"] - inside[id(event)]), (*stack, event))
        for event, stack in nested
        if event["cat"] == "cpu_op"
    ]
