"""What the caches cost the picture on the small trained UNet, beside simply taking fewer steps for the same work.

python benchmarks/unet_cache.py [SAMPLER ...]"""

from __future__ import annotations

import functools
import statistics
import sys
from collections.abc import Sequence
from typing import Any

import paths  # noqa: F401

import host  # isort: skip

if __name__ == "__main__":
    host.enter(["--cpu", "--use-pytorch-cross-attention"])

import comfy.sample
import comfy.samplers
import small_unet
import torch
from comfy.k_diffusion.sampling import BrownianTreeNoiseSampler
from torch import Tensor

from comfyui_dyno.nodes.demo.space import PROMPTS
from comfyui_dyno.nodes.host.journal import Journal
from comfyui_dyno.nodes.host.wrappers import adds_noise
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.profiling.quality import psnr

SAMPLERS = ("euler_ancestral", "dpmpp_2m_sde", "euler", "dpmpp_2m")
STEPS, CFG, SEEDS = 25, 4.0, range(3)
OUTERMOST = 0.15  # the share of SDXL's arithmetic that first_block never skips, rounded up


@torch.inference_mode()
def sample(model: Any, name: str, seed: int, steps: int = STEPS, count: int = len(PROMPTS)) -> tuple[Tensor, int]:
    """A picture of each prompt, and how many steps were skipped. A sampler's new noise is read off one Brownian path,
    so that runs with any number of steps head for the same picture."""
    latent, sampler = torch.zeros(count, *small_unet.NETWORK.latents[0][1:]), comfy.samplers.sampler_object(name)
    if adds_noise(sampler):
        sampler.extra_options = {"noise_sampler": BrownianTreeNoiseSampler(latent, 0.01, 15.0, seed=seed, cpu=True)}
    model.model.dyno_journal = journal = Journal()
    sigmas = comfy.samplers.calculate_sigmas(model.model.model_sampling, "normal", steps)
    texts = small_unet.conditioning(list(range(count))), small_unet.conditioning([-1] * count)
    noise = comfy.sample.prepare_noise(latent, seed)
    result = comfy.sample.sample_custom(model, noise, CFG, sampler, sigmas, *texts, latent, seed=seed, disable_pbar=True)
    return small_unet.decode(model, result), sum(event["skipped"] for event in journal.events)


def share_skipped(name: str) -> float:
    """By first_block at its defaults, which are those of `draft`."""
    model = DynoCache.execute(small_unet.patcher(), "first_block").result[0]
    return sample(model, name, 0, count=2)[1] / STEPS


def main(samplers: Sequence[str]) -> None:
    model = small_unet.patcher()
    plain = functools.cache(lambda name, seed, steps: sample(model, name, seed, steps)[0])

    def score(name: str, pictures: Sequence[Tensor]) -> str:
        pairs = (pair for seed in SEEDS for pair in zip(pictures[seed], plain(name, seed, STEPS), strict=True))
        return f"{statistics.fmean(psnr(*pair) for pair in pairs):.1f}"

    print("| Sampler | Method | Skipped | PSNR, dB | Steps for the same work | Their PSNR, dB |\n|---|---|--:|--:|--:|--:|")
    for name in samplers:
        for method, rest in (("first_block", OUTERMOST), ("forecast", 0.0)):
            cached = DynoCache.execute(model, method).result[0]
            pictures, counts = zip(*(sample(cached, name, seed) for seed in SEEDS), strict=True)
            steps = round(STEPS - (skipped := statistics.fmean(counts)) * (1 - rest))
            fewer = [plain(name, seed, steps) for seed in SEEDS]
            cells = (score(name, pictures), steps, score(name, fewer)) if steps < STEPS else ("", "", "")
            print(f"| `{name}` | `{method}` | {skipped:.0f} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or SAMPLERS)
