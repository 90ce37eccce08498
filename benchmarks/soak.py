"""Whether a server stays level and right, and whether reports grow with the work. Exits 1 if not.

python benchmarks/soak.py mix [--prompts 200]
python benchmarks/soak.py scale
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import paths  # noqa: F401

import host  # isort: skip

host.enter(["--cpu"])
import psutil  # noqa: E402
from rig import device_bytes  # noqa: E402

from support import encoders  # noqa: E402
from support.models import FORMATS, lora, weights_of, write  # noqa: E402
from support.server import Server, demo_prompt, node, with_model, with_more_samplers  # noqa: E402

WARM_UP = 20
LEVEL = 1.05
LEVERS = [
    node("LoraLoaderModelOnly", lora_name="lora.safetensors", strength_model=0.8),
    node("DynoAttention"),
    node("DynoCompile"),
    node("DynoCache", method="first_block", threshold=10.0, max_skips=1),
    node("DynoCapture"),
]


def _prompt(chance: random.Random, file: str, every_lever: bool, steps: int = 4) -> dict[str, Any]:
    load = node("DynoLoadModel", model_name=file, compute=chance.choice(["exact", "fast"]))
    levers = chance.sample(LEVERS, len(LEVERS) if every_lever else chance.randint(0, len(LEVERS)))
    return with_model(demo_prompt(steps, kernels=chance.random() < 0.3), load, *levers)


def _cancel(server: Server, prompt: dict[str, Any]) -> str:
    seen, prompt_id = server.log.stat().st_size, server.queue(prompt)
    server.until(lambda: b"/5000" in server.log.read_bytes()[seen:].partition(b" 0/5000")[2])
    server.get("/interrupt", {"prompt_id": prompt_id})
    return server.report(server.history(prompt_id))["status"]


def mix(server: Server, prompts: int) -> bool:
    chance, models = random.Random(0), server.base / "models"
    for folder in ("unet", "loras"):
        (models / folder).mkdir(parents=True, exist_ok=True)
    files = [write(models / "unet", format)[0].name for format in FORMATS]
    encoders.save(models / "loras" / "lora.safetensors", lora(weights_of("flux2"), 0.2))
    (models / "unet" / "cut.gguf").write_bytes((models / "unet" / files[0]).read_bytes()[:50_000])
    first = _prompt(chance, files[0], every_lever=True)
    picture, outcomes, memory = server.pixels(server.run(first)), Counter[tuple[str, str]](), []
    for number in range(2, prompts):
        file = files[number % len(files)] if number <= 10 else chance.choice(files)
        if number % 11 == 0:
            outcomes["cancelled", _cancel(server, _prompt(chance, file, False, steps=5000))] += 1
        else:
            expected, file = ("error", "cut.gguf") if number % 13 == 0 else ("success", file)
            history = server.history(server.queue(_prompt(chance, file, every_lever=number <= 10)))
            outcomes[expected, history["status"]["status_str"]] += 1
        memory.append((psutil.Process(server.process.pid).memory_info().rss, device_bytes()))
        print(f"prompt {number}: process and device MiB {[size >> 20 for size in memory[-1]]}", file=sys.stderr)
    same = server.pixels(server.run(first)) == picture
    print(f"expected and actual outcomes: {dict(outcomes)}; the last picture equals the first: {same}")
    level, span = True, min(20, (len(memory) - WARM_UP) // 2)
    for name, readings in zip(("process", "device"), zip(*memory[WARM_UP:], strict=True), strict=True):
        early, late = (statistics.median(part) / 2**20 for part in (readings[:span], readings[-span:]))
        print(f"{name} memory: {early:.0f} MiB after the first {WARM_UP} prompts, {late:.0f} MiB at the end")
        level &= late <= LEVEL * early
    return same and level and all(expected == actual for expected, actual in outcomes)


def _sized(steps: int = 8, nodes: int = 20, runs: int = 2) -> dict[str, Any]:
    prompt = with_model(demo_prompt(steps), *(node("Wait", seconds=0.01) for _ in range(nodes)))
    prompt["m0"]["inputs"]["seconds"] += random.random() / 1e6  # so that none comes from the cache
    return with_more_samplers(prompt, runs - 1)


def scale(server: Server, _: int) -> bool:
    """The work is the same prompt without the Profiler: ComfyUI's own time grows faster than a chain's length."""

    def cost(**sizes: int) -> tuple[float, float, int]:
        profiled, plain = _sized(**sizes), _sized(**sizes)
        plain["2"] = node("Wait", value=plain["2"]["inputs"]["model"], seconds=0)
        start, _, middle, history = time.perf_counter(), server.run(plain), time.perf_counter(), server.run(profiled)
        return middle - start, time.perf_counter() - middle, len(json.dumps(server.report(history)))

    usual, linear = [statistics.median(each) for each in zip(*(cost() for _ in range(3)), strict=True)], True
    for sizes in ({"steps": 80}, {"nodes": 200}, {"runs": 20}, {"nodes": 200, "runs": 20}):
        work, seconds, size = (now / before for now, before in zip(cost(**sizes), usual, strict=True))
        print(f"ten times the {' and '.join(sizes)}: work x {work:.1f}, time x {seconds:.1f}, report x {size:.1f}")
        linear &= seconds <= LEVEL * max(10, work) and size <= 10 * LEVEL
    return linear


if __name__ == "__main__":
    parts = {"mix": mix, "scale": scale}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--prompts", type=int, default=200, choices=range(30, 100_000), metavar="N")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as base, Server(Path(base), "--cache-classic") as running:
        sys.exit(not parts[arguments.part](running, arguments.prompts))
