"""How the time to read, wire and set up a workflow for tuning grows with its size.

python benchmarks/large_workflows.py

Each workflow is a chain of model patches and reroutes, with a sampler, a decoder and Save Image for each 40 nodes."""

from __future__ import annotations

import json
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import Any

import paths  # noqa: F401

import host  # isort: skip

host.import_pack()
from comfyui_dyno.command.local_server import LocalServer  # noqa: E402
from comfyui_dyno.tuning.limits import Limits  # noqa: E402
from comfyui_dyno.tuning.tuner import Tuner  # noqa: E402
from comfyui_dyno.workflows.speed_up import sped_up  # noqa: E402
from comfyui_dyno.workflows.workflow import Workflow  # noqa: E402
from support.editor_workflows import Drawing  # noqa: E402


def drawn(size: int, node_types: dict[str, Any]) -> dict[str, Any]:
    (drawing := Drawing(node_types)).demo()
    way, latent = drawing.model, None
    while len(drawing.nodes) < size:
        way = drawing.add("Reroute", value=drawing.add("ModelSamplingSD3", model=way))
        if len(drawing.nodes) % 40 < 2:
            latent = drawing.picture(way, latent=latent)
    return drawing.saved


def tuned(saved: dict[str, Any], node_types: dict[str, Any]) -> None:
    """All that a tuning does but run: reading, its menu, a trial's prompt, and writing with its read-back."""
    tuner = Tuner(Workflow(saved, node_types), Limits())
    tuner.trial.prompt(edits := tuner.offers.edits(tuner.menu().speed_ups[-1]))
    tuner.workflow.written(edits)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, LocalServer(Path(folder), ["--cpu"]) as server:
        node_types = json.load(urllib.request.urlopen(f"{server.url}/object_info"))
    print("| Nodes | Tuning's set-up, s | Speed Up's edit, s |\n|--:|--:|--:|")
    for size in (100, 400, 2000):
        saved, marks = drawn(size, node_types), [time.perf_counter()]
        for work in (tuned, lambda *given: sped_up(Workflow(*given))):
            work(saved, node_types)
            marks.append(time.perf_counter())
        print(f"| {size} | {marks[1] - marks[0]:.2f} | {marks[2] - marks[1]:.2f} |")


if __name__ == "__main__":
    main()
