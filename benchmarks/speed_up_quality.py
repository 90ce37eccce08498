"""What each quality of Dyno Speed Up does to the trained demo model's pictures, on the CPU.

The node chooses as on a card whose products are all quicker than 16 bits, and PyTorch emulates them."""

from __future__ import annotations

import tempfile
from pathlib import Path

import quality  # first: it enters ComfyUI

import pytest  # isort: skip
import torch

from comfyui_dyno.nodes.levers import obstacles
from comfyui_dyno.nodes.levers.speed_up import choices
from comfyui_dyno.nodes.levers.speed_up.node import DynoSpeedUp
from support import cards, encoders, svdquant
from support.models import diffusers_names, load

STEPS, SEEDS = 20, quality.SEEDS[:6]
CARDS = {"RTX 30": (8, 6), "RTX 40": (8, 9)}


def main(folder: Path, patches: pytest.MonkeyPatch) -> None:
    weights = quality.dense_weights()
    expected = quality.pictures(quality.DEMO.patcher(weights), STEPS, SEEDS)
    patches.setattr(obstacles, "why_no_triton", lambda device: None)
    compiled = DynoSpeedUp.execute(quality.DEMO.patcher(weights)).result[0]
    quality.score("same", quality.pictures(compiled, STEPS, SEEDS), expected)

    patches.setattr(choices.compiling, "compiled", lambda model, _: model)  # the row above has its effect
    be = cards.pretend_for_speed_up(patches)
    for card, capability in CARDS.items():
        be(capability)
        for level in ("close", "draft"):
            model = DynoSpeedUp.execute(quality.DEMO.patcher(weights), quality=level).result[0]
            quality.score(
                f"{level}, {card}, {cards.outcome(model)[0]}", quality.pictures(model, STEPS, SEEDS), expected
            )

    be(CARDS["RTX 30"]).times["4bit (comfy-kitchen)"] = 1.0
    tensors = svdquant.nunchaku_model("flux2", weights, False, diffusers_names("flux2", weights))[0]
    source = load(encoders.save(folder / "svdq.safetensors", tensors), "auto")
    expected = quality.pictures(source, STEPS, SEEDS)
    model = DynoSpeedUp.execute(source, quality="draft").result[0]
    quality.score(f"draft, SVDQuant, {cards.outcome(model)[0]}", quality.pictures(model, STEPS, SEEDS), expected)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, pytest.MonkeyPatch.context() as context, torch.inference_mode():
        main(Path(scratch), context)
