"""Which samplers the forecast cache's corrector helps: the demo model's PSNR with it and without, on six seeds.

python benchmarks/corrector.py [SAMPLER ...]"""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence

import paths  # noqa: F401

import host  # isort: skip
import torch

host.enter([] if torch.cuda.is_available() else ["--cpu"])
from comfyui_dyno.nodes.demo.nodes import DynoDemoModel  # noqa: E402
from comfyui_dyno.nodes.levers.cache import run  # noqa: E402
from comfyui_dyno.nodes.levers.cache.node import DynoCache  # noqa: E402
from comfyui_dyno.nodes.measuring.sampling_setup import Setup, decode  # noqa: E402
from comfyui_dyno.profiling.quality import psnr  # noqa: E402

SAMPLERS = (
    "euler",
    "heun",
    "dpmpp_2m",
    "res_multistep",
    "ipndm",
    "deis",
    "lms",
    "gradient_estimation",
    "uni_pc",
    "dpm_2",
)
SEEDS = range(6)


def main(samplers: Sequence[str]) -> None:
    run.CORRECTED = (*samplers, "unipc")  # uni_pc's function has that name
    model, positive, _, latent, vae = DynoDemoModel.execute().result
    without, corrected = (DynoCache.execute(model, corrector=on).result[0] for on in (False, True))
    print("| Sampler | Without, dB | With, dB | Seeds that gain | The least gain, dB |\n|---|--:|--:|--:|--:|")
    for sampler in samplers:
        scores = []
        for seed in SEEDS:
            setup = Setup(positive, latent, seed=seed, sampler_name=sampler)
            plain, *cached = (decode(vae, setup.sample(each)) for each in (model, without, corrected))
            scores.append([psnr(picture, plain) for picture in cached])
        means, gains = map(statistics.fmean, zip(*scores, strict=True)), [after - before for before, after in scores]
        cells = *(f"{mean:.1f}" for mean in means), sum(gain > 0 for gain in gains), f"{min(gains):.1f}"
        print(f"| `{sampler}` | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main(sys.argv[1:] or SAMPLERS)
