"""Checks Dyno on this machine's GPU, and writes what it found to benchmarks/gpu_record.json.

These run unless parts are named, in six to ten minutes on 16 cores:

  tests       every GPU test
  rtx         on Hopper, the kernels and Dyno Speed Up again, on the code of an RTX 30 and of an RTX 40
  prompt      Z-Image from new text to a saved picture, beside stock ComfyUI and the last release

These run only when they are named, and need a large GPU with nothing else on it:

  qualities   that prompt at each quality, from the stock loaders and from GGUF files, and the first prompt of each
  small-card  each quality on 8 GiB
  tune        dyno tune on that workflow
  qwen-image  a whole prompt of Qwen-Image on 12 GiB
  families    a step of Wan at 480p and 720p, at each quality
  wan         Wan 2.2 from a picture to a video at 480p, on 12 GiB and with 32 GiB of main memory
  wan-720p    the same at 720p
  by-card     a step of Z-Image, FLUX.1, LTX and Qwen-Image on 8 to 24 GiB, beside FP8 and ComfyUI-GGUF
  wan-card    the same for one of Wan 2.2's experts, at 480p
  quantise    calibrating and quantising Z-Image on 8 GiB
  sdxl-card   a whole prompt of SDXL with two LoRAs, on 8 to 24 GiB
  sdxl        that prompt on the whole GPU, at each quality, with a ControlNet and with patches on cross-attention

It exits 1 if a test fails, a server logs a warning, a seed gives two pictures, or a time is 5% worse than
stock's or the last release's.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import shlex
import subprocess
import sys
import time
import traceback
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Any

import bootstrap
import host

RELEASE = "bc6f97b"
USUAL = ("tests", "rtx", "prompt")
PARTS = (
    *USUAL,
    "qualities",
    "small-card",
    "tune",
    "qwen-image",
    "families",
    "wan",
    "wan-720p",
    "by-card",
    "wan-card",
    "quantise",
    "sdxl-card",
    "sdxl",
)


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help="as listed above")
    parser.add_argument("--record", type=Path, default=host.ROOT / "benchmarks" / "gpu_record.json", metavar="FILE")
    parser.add_argument("--release", default=RELEASE, metavar="COMMIT", help="to compare with")
    parser.add_argument("--scratch", type=Path, metavar="DIR", help="where to write the models, which take 31 to 46 GB")
    parser.add_argument("--peer", type=Path, metavar="DIR", help="an installed ComfyUI-GGUF, for by-card and wan-card")
    parser.add_argument("--pytest", type=shlex.split, default=[], metavar="ARGUMENTS", help="such as --pytest='-k wan'")
    parser.add_argument("--tiny", action="store_true", help="try the script itself on tiny models, and record nothing")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)}. The parts are {', '.join(PARTS)}")
    arguments.parts = [part for part in PARTS if part in (arguments.parts or USUAL)]
    return arguments


def _rounded(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))


def check(arguments: argparse.Namespace) -> int:
    sys.path.insert(1, str(host.ROOT / "benchmarks"))
    import record
    import torch

    if not torch.cuda.is_available() and not arguments.tiny:
        sys.exit("PyTorch finds no CUDA GPU here. `python scripts/test.py` runs the tests that need none.")
    host.enter(["--cpu"])
    import gpu_parts

    from comfyui_dyno.profiling.report import write_atomically
    from comfyui_dyno.workflows.errors import UserError

    started, found, problems = time.monotonic(), record.read(arguments.record), list[str]()
    setting = gpu_parts.machine() | {"sources": record.hash_of_sources(), "date": date.today().isoformat()}
    try:
        parts = gpu_parts.Parts(arguments)
    except UserError as problem:
        sys.exit(str(problem))
    with closing(parts):
        for name in arguments.parts:
            try:
                entry = getattr(parts, name.replace("-", "_"))()
            except Exception as fault:  # the other parts still run. Its text may hold a path, and so is only printed
                traceback.print_exc()
                entry = {"error": f"it raised {type(fault).__name__}"}
            own = [f"{name}: {problem}" for problem in record.problems(entry)]
            found[name] = (
                setting | {"passed": not own, "ended_after_s": round(time.monotonic() - started)} | _rounded(entry)
            )
            print(f"== {name}: {'FAILED' if own else 'passed'}, after {found[name]['ended_after_s']} s", flush=True)
            problems += own
            if not arguments.tiny and not (arguments.pytest and "tests" in entry):  # a few tests prove nothing
                write_atomically(arguments.record, json.dumps(found, indent=1) + "\n")
    tables = (
        record.prompts(found),
        record.first_prompts(found),
        record.headline(found),
        record.sdxl_stages(found),
        record.wan(found),
        *record.gains(found),
    )
    print(*filter(None, (*tables, "\n".join(problems))), sep="\n\n")
    return int(bool(problems))


def main() -> int:
    arguments = _parse()
    has_its_own = os.environ.get("COMFYUI_DIR") and all(map(importlib.util.find_spec, ("torch", "xdist")))
    if has_its_own or Path(sys.prefix).resolve() == bootstrap.ENVIRONMENT:
        return check(arguments)
    bootstrap.set_up(for_tests=True)
    return subprocess.call([bootstrap.PYTHON, __file__, *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
