"""What `dyno tune` finds for the demo model, what that costs, and how it holds on seeds that it never saw.

python benchmarks/tuning.py [--runs 10] [--searches 10] [--seeds 32]

The check uses nothing of the tuner's: both workflows save their pictures, and the times are the server's own."""

from __future__ import annotations

import argparse
import asyncio
import io
import json
import math
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import paths  # noqa: F401
from PIL import Image

import host  # isort: skip

host.import_pack()
from comfyui_dyno.command import main as command  # noqa: E402
from comfyui_dyno.command.client import Client, new_session  # noqa: E402
from comfyui_dyno.command.demo import DEMO  # noqa: E402
from comfyui_dyno.command.local_server import LocalServer, device_flags  # noqa: E402

STEPS, FLOOR, FIRST_UNSEEN = 30, 35, 100_000


async def _sample(client: Client, prompt: dict[str, Any], seed: int) -> tuple[np.ndarray, float]:
    prompt["3"]["inputs"]["seed"] = seed
    history = await client.run(prompt)
    at = {kind: detail["timestamp"] for kind, detail in history["status"]["messages"]}
    picture = Image.open(io.BytesIO(await client.download(history["outputs"]["5"]["images"][0])))
    return np.asarray(picture, float), (at["execution_success"] - at["execution_start"]) / 1e3


async def _in_turns(url: str, prompts: list[dict[str, Any]], seeds: range) -> list[list[tuple[np.ndarray, float]]]:
    async with new_session() as session:
        return [[await _sample(Client(url, session), prompt, seed) for prompt in prompts] for seed in seeds]


def _check(url: str, original: dict[str, Any], tuned: dict[str, Any], seeds: range) -> float:
    runs = asyncio.run(_in_turns(url, [original, tuned], seeds))
    scores = [10 * math.log10(255**2 / max(np.mean((old[0] - new[0]) ** 2), 1e-12)) for old, new in runs]
    before, after = (statistics.geometric_mean(pair[side][1] for pair in runs) for side in (0, 1))
    print(f"CHECK: the whole prompt takes {before:.2f} s, and {after:.2f} s tuned: {before / after:.2f} times as fast.")
    print(f"CHECK: {sum(score < FLOOR for score in scores)} of {len(scores)} seeds miss {FLOOR} dB.", end=" ")
    print(f"The worst has {min(scores):.1f}, and the median {statistics.median(scores):.1f}.", flush=True)
    return before / after


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=float, help="the budget, in runs of the original; default no limit")
    parser.add_argument("--searches", type=int, default=1, help="each begins at another seed")
    parser.add_argument("--seeds", type=int, default=32, help="on which each result is checked")
    arguments, original, gains = parser.parse_args(), json.loads(DEMO.read_bytes()), []
    original["3"]["inputs"] |= {"steps": STEPS, "model": original.pop("2")["inputs"]["model"]}  # with no Profiler
    with tempfile.TemporaryDirectory() as folder, LocalServer(Path(folder), device_flags()) as server:
        for search in range(arguments.searches):
            options = ["--server", server.url, "--min-psnr", str(FLOOR)]
            if arguments.runs:
                *_, ((_, seconds),) = asyncio.run(_in_turns(server.url, [original], range(1 if search else 0, 2)))
                options += ["--budget", str(arguments.runs * seconds)]
            original["3"]["inputs"]["seed"] = 1 + 100 * search
            (given := Path(folder, f"{search}.json")).write_text(json.dumps(original))
            command.main(["tune", str(given), *options])
            if (tuned := given.with_suffix(".tuned.json")).exists():
                first = FIRST_UNSEEN + search * arguments.seeds
                gains.append(
                    _check(server.url, original, json.loads(tuned.read_bytes()), range(first, first + arguments.seeds))
                )
    print(
        f"{sum(gain >= 1.5 for gain in gains)} of {arguments.searches} are 1.5 times as fast:",
        *(f"{g:.2f}" for g in gains),
    )


if __name__ == "__main__":
    main()
