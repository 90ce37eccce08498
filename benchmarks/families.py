"""A sampler of two steps of Wan after the stock loader, at each quality of Dyno Speed Up."""

from __future__ import annotations

import itertools
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import architectures
from chains import stock
from model_files import write_models
from rig import Rig
from wan import SIZES, TINY_SIZES, sped_up

QUALITIES = (None, "same", "close", "draft")
_SHORTENED = replace(architectures.WAN_14B, settings=architectures.WAN_14B.settings | {"num_layers": 8})


def measure(scratch: Path | None, code: Path, tiny: bool) -> dict[str, dict[str, Any]]:
    """From a bf16 file, on the whole GPU. At `draft` the density is held."""
    network, sizes = (architectures.TINY["wan"], TINY_SIZES) if tiny else (_SHORTENED, SIZES)
    rows = dict[str, dict[str, Any]]()
    with closing(Rig(network, None, scratch, (), code)) as rig:
        rig.start("server", [])
        write_models(rig.models, network, ["bf16"])
        rig.wait()
        server = rig.contenders["server"]
        for (size, (width, height, frames)), quality in itertools.product(sizes.items(), QUALITIES):
            rig.architecture = replace(network, latents=((1, 16, frames // 4 + 1, height // 8, width // 8),))
            chain = [stock("bf16"), *sped_up(quality, {})]
            first, later = (server.sample(chain, 2) for _ in range(2))
            figures = {"ms": later.run["steps"][-1]["ms"], "run_ms": later.loop_ms, "first_run_ms": first.loop_ms}
            title = f"Wan 14B, 8 of 40 blocks, {size}"
            rows.setdefault(title, {})[quality or "stock"] = figures = figures | server.what_ran()
            rig.say(f"{title}, {quality or 'stock'}", **figures)
    return rows
