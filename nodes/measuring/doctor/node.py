from __future__ import annotations

import logging

import comfy.memory_management
import comfy.model_management
import torch
from comfy_api.latest import io

from ....profiling.fast_paths import FAST_PATHS, parse_names
from ...host import facts
from ...host.faults import is_passing, reason_of
from ...kernels import selfcheck
from ..progress import Progress
from ..remeasure import AlwaysMeasures
from . import table
from .checks import Checks
from .summary import summary


def _machine(device: torch.device) -> dict[str, str]:
    found = facts.describe_environment(device) | facts.package_versions(device)
    memory = found.pop("device_memory_bytes")
    found |= {"memory": memory and f"{memory / 2**30:.1f} GiB", "flags": " ".join(found["flags"])}
    found["dynamic_vram"] = comfy.memory_management.aimdo_enabled
    words = {True: "on", False: "off"}
    return {
        name.replace("_", " "): words[value] if isinstance(value, bool) else str(value or "none")
        for name, value in found.items()
    }


def _rows(checks: Checks, only: list[str]) -> list[table.Row]:
    needed = {check for name in only for check in FAST_PATHS[name].checks}
    wanted = {name: check for name, check in checks.in_order().items() if name in needed or not only}
    rows, progress = list[table.Row](), Progress(len(wanted))
    for name, check in wanted.items():
        comfy.model_management.throw_exception_if_processing_interrupted()
        progress.next_run(f"Checking {name}…")
        try:
            rows.extend(check())
        except Exception as fault:  # a machine on which this raises is the one that most needs the other rows
            logging.exception("Dyno Doctor could not check %s.", name)
            verdict = selfcheck.Verdict(name, reason_of(fault), lasting=not is_passing(fault))
            rows.append(table.judged(name, verdict, "Please report this table, with ComfyUI's log."))
    return rows


def _method(checks: Checks) -> str:
    precision = str(checks.dtype).removeprefix("torch.")
    return (
        f"Layers are {checks.width} by {checks.width}, with random weights, on {checks.tokens} tokens in {precision}. "
        "Unpacking and repeated launches take 16 tokens. Each error is against that path's own reference."
    )


class DynoDoctor(AlwaysMeasures):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoDoctor",
            display_name="Dyno Doctor",
            category="Dyno",
            description="Says whether Dyno is installed well and what would help most, with a table for a bug report.",
            inputs=[
                io.String.Input(
                    "only",
                    default="",
                    optional=True,
                    tooltip=f"Empty checks everything. Otherwise some of {', '.join(FAST_PATHS)}, with commas between.",
                ),
                io.Boolean.Input(
                    "forget",
                    default=False,
                    optional=True,
                    tooltip="Turn it on for one run after you have followed a remedy. Dyno then forgets its earlier "
                    "checks, and makes them again in the next run.",
                ),
            ],
            outputs=[io.String.Output("text", display_name="text", tooltip="Markdown, with no user name or path.")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, only: str = "", forget: bool = False) -> io.NodeOutput:
        names, device = parse_names(only), comfy.model_management.get_torch_device()
        if forget:
            selfcheck.forget_verdicts()
        with selfcheck.afresh():
            rows = _rows(checks := Checks(device), names)
        said = summary(rows, device, is_whole=not names)
        lines = [*said, "", *table.lines(machine := _machine(device), rows, _method(checks))]
        found = {"summary": said, "machine": machine, "rows": [row.as_data() for row in rows]}
        return io.NodeOutput(
            text := "\n".join(lines), ui={"dyno_status": lines, "text": [text], "dyno_doctor": [found]}
        )
