"""The two lines above the doctor's table: whether the install is fine, and the one thing that would help most."""

from __future__ import annotations

import torch

from ...host.remedies import triton_remedy
from ...kernels.backends import runs_triton
from ...levers.obstacles import why_no_triton
from .checks import NEEDS_CUDA_13
from .table import Row

_SPEED_UP = "Nothing needs installing. Open a workflow, and choose Dyno > Speed up this workflow."


def _judged(rows: list[Row], device: torch.device, is_whole: bool) -> tuple[str, str]:
    failed = [row for row in rows if row.verdict == "failed"]  # the rows begin with what the others depend on
    if not runs_triton(device):
        where = f"ComfyUI is running on the {device.type.upper()}, so most of Dyno's speed-ups are off."
        return where, "Start ComfyUI on an NVIDIA GPU, without --cpu."
    if why_no_triton(device) or any(row.path.endswith("unpacking") for row in failed):
        return "This install needs mending: Triton does not work, so most speed-ups are off.", triton_remedy()
    if failed:
        more = f" and {len(failed) - 1} more" if failed[1:] else ""
        return f"Something is wrong: the check of {failed[0].path}{more} failed.", failed[0].remedy
    if any(row.remedy == NEEDS_CUDA_13 for row in rows):
        return "This install works, but could be quicker.", NEEDS_CUDA_13
    return "This install is fine." if is_whole else "None of these checks failed.", _SPEED_UP


def summary(rows: list[Row], device: torch.device, is_whole: bool) -> list[str]:
    verdict, remedy = _judged(rows, device, is_whole)
    return [verdict, f"What to do: {remedy}"]
