"""A step of Wan after the stock loader, at each quality of Dyno Speed Up."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import architectures
from architectures import Architecture
from chains import stock
from model_files import write_models
from rig import Rig

QUALITIES = (None, "same", "close", "draft")


class Family(NamedTuple):
    title: str
    network: Architecture
    format: str  # as its template ships
    cfg: float
    steps: int


_SHORTENED = replace(architectures.WAN_14B, settings=architectures.WAN_14B.settings | {"num_layers": 8})
WAN = Family("Wan 14B, 8 of 40 blocks, bf16", _SHORTENED, "bf16", 1.0, 4)
TINY = Family("Wan, tiny", architectures.TINY["wan"], "bf16", 2.0, 3)


def measure(family: Family, scratch: Path | None) -> dict[str, Any]:
    rows = {}
    with closing(Rig(family.network, None, scratch, ())) as rig:
        rig.start("server", [])
        write_models(rig.models, rig.architecture, [family.format])
        rig.wait()
        server = rig.contenders["server"]
        for quality in QUALITIES:
            chain = [stock(family.format), *([("DynoSpeedUp", {"quality": quality})] if quality else [])]
            server.sample(chain, 3, cfg=family.cfg)  # to warm up
            outcome = server.sample(chain, family.steps, cfg=family.cfg)
            replayed = (outcome.run["compile"] or {}).get("replayed_blocks") or 0
            figures = {"ms": outcome.step_ms, "python_ms": outcome.python_ms, "replayed_blocks": replayed}
            rows[quality or "stock"] = figures = figures | server.what_ran()
            rig.say(f"{family.title}, {quality or 'stock'}", **figures)
    return rows
