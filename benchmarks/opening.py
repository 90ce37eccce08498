"""What the search for an unfinished download's zeros adds to loading a true-size model. It needs no GPU.

python benchmarks/opening.py [FOLDER]    # the files are written there, one at a time, and need 7 GB
"""

from __future__ import annotations

import gc
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import host  # isort: skip

host.enter(["--cpu", "--bf16-unet"])

from architectures import KLEIN_9B, SDXL, Z_IMAGE  # noqa: E402
from model_files import file_name, write_models  # noqa: E402

from comfyui_dyno.nodes.engine.binding import Options  # noqa: E402
from comfyui_dyno.nodes.formats.containers import gguf_file, safetensors_file, unfinished  # noqa: E402
from comfyui_dyno.nodes.loading.model_loader import load_model  # noqa: E402

CASES = (
    ("Z-Image", Z_IMAGE, "gguf"),
    ("klein 9B", KLEIN_9B, "gguf"),
    ("Z-Image", Z_IMAGE, "fp8"),
    ("SDXL", SDXL, "gguf"),
)
REPEATS = 7


def forget(path: Path) -> None:
    """Drops the file from Linux's cache, as after a restart."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load_seconds(path: Path, is_cold: bool) -> tuple[float, float]:
    """Of one load: without the search, and of the search."""
    searching = []

    def timed(*arguments: Any) -> None:
        start = time.perf_counter()
        unfinished.refuse_unfinished(*arguments)
        searching.append(time.perf_counter() - start)

    gc.collect()
    if is_cold:
        forget(path)
    with mock.patch.object(gguf_file if path.suffix == ".gguf" else safetensors_file, "refuse_unfinished", timed):
        start = time.perf_counter()
        _model = load_model(path, Options("exact"))
        return time.perf_counter() - start - searching[0], searching[0]


def main(parent: str | None = None) -> None:
    print("| File | GiB | Cache | Loading, ms | Search, ms | Ratio |\n|---|--:|---|--:|--:|--:|")
    for title, architecture, format in CASES:
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            write_models(Path(folder), architecture, [format])
            path = Path(folder, "diffusion_models", file_name(format))
            for cache in "warm", "cold":
                runs = [load_seconds(path, cache == "cold") for _ in range(REPEATS)]
                rest, search = (1e3 * statistics.median(times) for times in zip(*runs, strict=True))
                size, ratio = path.stat().st_size / 2**30, 1 + search / rest
                print(f"| {title}, {format} | {size:.1f} | {cache} | {rest:.0f} | {search:.1f} | {ratio:.3f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
