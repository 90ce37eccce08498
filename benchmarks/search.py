"""How far Dyno Compare can be trusted.

python benchmarks/search.py
"""

from __future__ import annotations

import statistics
from typing import Any

import paths  # noqa: F401

import host  # isort: skip
import torch

host.enter([] if torch.cuda.is_available() else ["--cpu"])
from architectures import KLEIN_9B, TINY  # noqa: E402

from comfyui_dyno.nodes.measuring.compare.comparing import run_variants  # noqa: E402
from comfyui_dyno.nodes.measuring.compare.variants import Variant  # noqa: E402
from comfyui_dyno.nodes.measuring.sampling_setup import Setup  # noqa: E402

FLOOR = 35.0


class _FirstChannels:
    def decode(self, latent: torch.Tensor) -> torch.Tensor:
        return latent[:, :3].movedim(1, -1).sigmoid()


def compare() -> None:
    """Ten of klein-9B's single blocks, enough to keep a GPU busy. The slow variant computes one of them twice."""
    on_gpu = torch.cuda.is_available()
    wide = KLEIN_9B if on_gpu else TINY["flux2"]
    network = wide.changed(wide.latents, (1, 512, 256), context_in_dim=256, depth=0, depth_single_blocks=10)
    weights = {name: weight.bfloat16() for name, weight in network.weights("cuda" if on_gpu else "cpu")}
    model = network.patcher(weights, torch.bfloat16 if on_gpu else torch.float32)
    slow, vae = model.clone(), _FirstChannels()

    def twice(inputs: dict[str, Any], host: dict[str, Any]) -> Any:
        host["original_block"](inputs | {"img": inputs["img"].clone()})
        return host["original_block"](inputs)

    slow.set_model_patch_replace(twice, "dit", "single_block", 5)
    positive = [[context.to(model.load_device), {}] for context, _ in network.conditioning()]
    setup, rows = Setup(positive, {"samples": network.latent()}, steps=3), []
    for _ in range(20):
        variants = [Variant(name, variant, setup) for name, variant in (("a", model), ("same", model), ("slow", slow))]
        run_variants(variants, vae, repeats=5)
        rows.append([variant.row(variants[0]) for variant in variants[1:]])
    print(f"itself called different: {sum(same['verdict'] != 'no difference' for same, _ in rows)} of 20")
    print(f"slow-down found: {sum(slow['verdict'] == 'slower' for _, slow in rows)} of 20")
    print(f"its median size: {statistics.median(1 / slow['speedup'] - 1 for _, slow in rows):.1%}")


if __name__ == "__main__":
    with torch.inference_mode():
        compare()
