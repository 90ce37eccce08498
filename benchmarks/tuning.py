"""What `dyno tune` finds for the demo model, what that costs, and how it holds on seeds that it never saw.

python benchmarks/tuning.py [more options for dyno tune]

The check uses nothing of the tuner's: both workflows save their pictures, and the times are the server's own."""

from __future__ import annotations

import asyncio
import io
import json
import math
import statistics
import sys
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
from comfyui_dyno.command.local_server import LocalServer, device_flags  # noqa: E402

STEPS, FLOOR, UNSEEN = 30, 35, range(1000, 1032)


async def _sample(client: Client, prompt: dict[str, Any], seed: int) -> tuple[np.ndarray, float]:
    prompt["3"]["inputs"]["seed"] = seed
    history = await client.run(prompt)
    at = {kind: detail["timestamp"] for kind, detail in history["status"]["messages"]}
    picture = Image.open(io.BytesIO(await client.download(history["outputs"]["5"]["images"][0])))
    return np.asarray(picture, float), (at["execution_success"] - at["execution_start"]) / 1e3


async def _check(url: str, original: dict[str, Any], tuned: dict[str, Any]) -> None:
    scores, times = [], []
    async with new_session() as session:
        client = Client(url, session)
        for seed in UNSEEN:
            (expected, before), (found, after) = [await _sample(client, each, seed) for each in (original, tuned)]
            scores.append(10 * math.log10(255**2 / max(np.mean((found - expected) ** 2), 1e-12)))
            times.append((before, after))
            print(f"seed {seed}: {scores[-1]:.1f} dB, {before:.2f} s and {after:.2f} s", flush=True)
    before, after = map(statistics.geometric_mean, zip(*times, strict=True))
    print(f"The whole prompt takes {before:.2f} s, and {after:.2f} s tuned: {before / after:.2f} times as fast.")
    print(f"{sum(score < FLOOR for score in scores)} of {len(scores)} seeds miss {FLOOR} dB.", end=" ")
    print(f"The worst has {min(scores):.1f}, and the median {statistics.median(scores):.1f}.")


def main() -> int:
    original = json.loads(command.DEMO.read_bytes())
    original["3"]["inputs"] |= {"steps": STEPS, "model": original.pop("2")["inputs"]["model"]}  # with no Profiler
    with tempfile.TemporaryDirectory() as folder, LocalServer(Path(folder), device_flags()) as server:
        given, tuned = Path(folder, "demo.json"), Path(folder, "demo.tuned.json")
        given.write_text(json.dumps(original))
        code = command.main(["tune", str(given), "--server", server.url, "--min-psnr", str(FLOOR), *sys.argv[1:]])
        if code or not tuned.exists():
            return code or 1
        asyncio.run(_check(server.url, original, json.loads(tuned.read_bytes())))
    return 0


if __name__ == "__main__":
    sys.exit(main())
