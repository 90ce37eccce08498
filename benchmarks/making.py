"""How long Dyno Quantize takes on a small card, and how much main memory it needs beside the file that it makes."""

from __future__ import annotations

import time
from typing import Any

import psutil
import torch
from cards import Card
from chains import dyno
from model_files import write_models
from rig import GIB, GPU, Rig, highest

from comfyui_dyno.command.quantize import CALIBRATION_RUNS
from comfyui_dyno.profiling.environment import describe

QWEN_GIB = 11


def quantise(rig: Rig, model: str, card_gib: int, tiny: bool) -> None:
    """Qwen-Image from FP8 to 11 GiB, or another model from bf16, calibrated, to 0.3 of its size."""
    calibrated, format = (False, "fp8") if model == "qwen_image" else (True, "bf16")
    rig.start("dyno", [])
    write_models(rig.models, rig.architecture, [format])
    rig.wait()
    (card := Card()).be(card_gib, 0)
    contender, loader = rig.contenders["dyno"], dyno(format, "exact")
    size = QWEN_GIB if model == "qwen_image" and not tiny else (0.3 if calibrated else 0.6) * rig.size_of(format) / GIB
    settings: dict[str, Any] = {"model": ["load", 0], "format": "gguf", "compute": "exact", "size_gib": size}
    memory = psutil.Process(contender.server.process.pid).memory_info

    with highest(lambda: (now := memory()).rss - now.shared) as rise:  # mapped files count as shared
        start = time.monotonic()
        for _ in range(CALIBRATION_RUNS * calibrated):
            contender.sample([loader, ("DynoCalibrate", {"label": "bench"})], profile=False)
            settings["calibration"] = "bench.calibration.safetensors"
        calibrating = time.monotonic() - start
        history, _ = contender.run(
            {
                "load": {"class_type": loader[0], "inputs": loader[1]},
                "make": {"class_type": "DynoQuantize", "inputs": settings},
                "save": {"class_type": "DynoSaveModel", "inputs": {"model": ["make", 0], "filename_prefix": "made"}},
            }
        )
    made = history["outputs"]["save"]["dyno_saved"][0]["bytes"] / GIB
    times = {"seconds": time.monotonic() - start, "calibrating_s": calibrating}
    rig.machine = "{device_name}, torch {torch}.".format(**describe(torch.device("cuda" if GPU else "cpu")))
    rig.say("quantise", **times, asked_gib=float(size), file_gib=made, host_over_file_gib=rise[0] / GIB - made)
    card.held.clear()
