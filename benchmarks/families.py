"""A step of Wan after the stock loader, at each quality of Dyno Speed Up."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import architectures
from architectures import Architecture
from chains import stock
from model_files import write_models
from rig import Outcome, Rig

QUALITIES = (None, "same", "close", "draft")


class Family(NamedTuple):
    network: Architecture
    format: str  # as its template ships
    cfg: float
    steps: int


_WAN = architectures.WAN_14B
FAMILIES = {
    "Wan 14B, 8 of 40 blocks, bf16": Family(replace(_WAN, settings=_WAN.settings | {"num_layers": 8}), "bf16", 1.0, 4),
}
TINY = {"Wan, tiny": Family(architectures.TINY["wan"], "bf16", 2.0, 3)}


def measure(scratch: Path | None, tiny: bool) -> dict[str, dict[str, Any]]:
    """Each family has a server. They compile side by side, and are timed one at a time."""
    families = TINY if tiny else FAMILIES
    rows: dict[str, dict[str, Any]] = {name: {} for name in families}

    def sample(name: str, quality: str | None, steps: int) -> Outcome:
        chain = [stock(families[name].format), *([("DynoSpeedUp", {"quality": quality})] if quality else [])]
        return rigs[name].contenders["server"].sample(chain, steps, cfg=families[name].cfg)

    with ExitStack() as stack, ThreadPoolExecutor(len(families)) as pool:
        rigs = {name: stack.enter_context(closing(Rig(f.network, None, scratch, ()))) for name, f in families.items()}
        for rig in rigs.values():
            rig.start("server", [])
        for name, rig in rigs.items():
            write_models(rig.models, rig.architecture, [families[name].format])
        for rig in rigs.values():
            rig.wait()
        for quality in QUALITIES:
            for warming in [pool.submit(sample, name, quality, 3) for name in families]:
                warming.result()
            for name, rig in rigs.items():
                outcome = sample(name, quality, families[name].steps)
                replayed = (outcome.run["compile"] or {}).get("replayed_blocks") or 0
                figures = {"ms": outcome.step_ms, "python_ms": outcome.python_ms, "replayed_blocks": replayed}
                rows[name][quality or "stock"] = figures = figures | rig.contenders["server"].what_ran()
                rig.say(f"{name}, {quality or 'stock'}", **figures)
    return rows
