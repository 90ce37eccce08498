from __future__ import annotations

import logging

import comfy.memory_management
import comfy.model_management
import comfy.utils
import torch
from comfy_api.latest import io

from ...host import facts
from ...host.faults import is_passing, reason_of
from ...kernels import selfcheck
from ..remeasure import AlwaysMeasures
from . import table
from .checks import Checks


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


def examine(device: torch.device) -> list[str]:
    selfcheck.forget_verdicts()
    checks = Checks(device)
    rows: list[table.Row] = []
    bar = comfy.utils.ProgressBar(len(checks.in_order()))
    for name, check in checks.in_order().items():
        comfy.model_management.throw_exception_if_processing_interrupted()
        try:
            rows.extend(check())
        except Exception as fault:  # a machine on which this raises is the one that most needs the other rows
            logging.exception("Dyno Doctor could not check %s.", name)
            verdict = selfcheck.Verdict(name, reason_of(fault), lasting=not is_passing(fault))
            rows.append(table.judged(name, verdict, "Please report this table, with ComfyUI's log."))
        bar.update(1)
    precision = str(checks.dtype).removeprefix("torch.")
    method = (
        f"Layers are {checks.width} by {checks.width}, with random weights, on {checks.tokens} tokens in {precision}. "
        "Unpacking and repeated launches take 16 tokens. Each error is against that path's own reference."
    )
    return table.lines(_machine(device), rows, method)


class DynoDoctor(AlwaysMeasures):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoDoctor",
            display_name="Dyno Doctor",
            category="Dyno",
            description="Checks and times each fast path on this machine, and gives a table for a bug report.",
            inputs=[],
            outputs=[io.String.Output("text", display_name="text", tooltip="Markdown, with no user name or path.")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        lines = examine(comfy.model_management.get_torch_device())
        return io.NodeOutput(text := "\n".join(lines), ui={"dyno_status": lines, "text": [text]})
