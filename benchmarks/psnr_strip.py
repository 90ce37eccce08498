"""Draws web/docs/psnr.png: one picture of the demo model, and real changes to it of about 45, 35 and 25 dB.

The changes come from the cache and from fewer steps, so they look like those that users will see."""

from __future__ import annotations

import quality  # first: it enters ComfyUI

import torch  # isort: skip
from paths import ROOT
from PIL import Image, ImageDraw, ImageFont

from comfyui_dyno.nodes.demo.nodes import WEIGHTS
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.profiling.quality import psnr
from comfyui_dyno.tuning.levers import CACHE_METHODS, THRESHOLDS
from support.models import load

LEVELS, STEPS, SEED = (45, 35, 25), 30, range(103, 104)
SIDE, CAPTION = 256, 64


def main() -> None:
    model = load(WEIGHTS)
    (original,) = quality.pictures(model, STEPS, SEED)
    cached = (DynoCache.execute(model, method, each).result[0] for method in CACHE_METHODS for each in THRESHOLDS)
    runs = [*((each, STEPS) for each in cached), *((model, steps) for steps in range(2, STEPS))]
    changed = {psnr(picture, original): picture for run in runs for picture in quality.pictures(*run, SEED)}
    nearest = [min(changed, key=lambda found: abs(found - level)) for level in LEVELS]
    tiles = {"original": original} | {f"{found:.0f} dB": changed[found] for found in nearest}
    strip = Image.new("RGB", (SIDE * len(tiles), SIDE + CAPTION), "white")
    for place, (name, picture) in enumerate(tiles.items()):
        tile = Image.fromarray((picture[0].clamp(0, 1) * 255).round().byte().numpy())
        strip.paste(tile.resize((SIDE, SIDE), Image.Resampling.NEAREST), (place * SIDE, 0))
        middle = (place + 0.5) * SIDE, SIDE + CAPTION / 2
        ImageDraw.Draw(strip).text(middle, name, "black", ImageFont.load_default(48), anchor="mm")
    strip.save(ROOT / "web" / "docs" / "psnr.png", optimize=True)
    print(*(f"{found:.1f} dB" for found in nearest), sep=", ")


if __name__ == "__main__":
    with torch.inference_mode():
        main()
