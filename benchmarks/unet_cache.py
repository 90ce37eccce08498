"""What the caches cost the picture on the small trained UNet, and with new noise on the demo model, beside simply
taking fewer steps for the same work.

python benchmarks/unet_cache.py [SAMPLER ...]"""

from __future__ import annotations

import functools
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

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

from comfyui_dyno.nodes.demo import nodes as demo
from comfyui_dyno.nodes.demo import space
from comfyui_dyno.nodes.host.journal import Journal
from comfyui_dyno.nodes.host.wrappers import adds_noise
from comfyui_dyno.nodes.levers.cache.node import DynoCache, cached_for_any_sampler
from comfyui_dyno.profiling.quality import psnr
from comfyui_dyno.tuning.levers import LEVERS

SAMPLERS = ("euler_ancestral", "dpmpp_2m_sde", "euler")
STEPS, SEEDS = 25, range(3)
METHODS: dict[str, Callable[[Any], Any]] = {
    "`draft`": lambda model: cached_for_any_sampler(model, **LEVERS["cache"].speed_up["draft"].inputs),
    "`first_block`": lambda model: DynoCache.execute(model, "first_block").result[0],
}


class Subject(NamedTuple):
    model: Any
    latent: tuple[int, ...]  # for a picture of each prompt
    texts: tuple[Any, Any]
    cfg: float
    decode: Callable[[Tensor], Tensor]
    never_skipped: float  # the share of a step's arithmetic that first_block always does, in a model of true size


def unet(count: int = len(space.PROMPTS)) -> Subject:
    model, latent = small_unet.patcher(), (count, *small_unet.NETWORK.latents[0][1:])
    texts = small_unet.conditioning(list(range(count))), small_unet.conditioning([-1] * count)
    return Subject(model, latent, texts, 4.0, functools.partial(small_unet.decode, model), 0.1)


def transformer() -> Subject:
    model, _, negative, latent, _ = demo.DynoDemoModel.execute(batch_size=len(space.PROMPTS)).result
    texts = torch.cat([demo.conditioning(prompt)[0][0] for prompt in range(len(space.PROMPTS))])
    return Subject(model, latent["samples"].shape, ([[texts, {}]], negative), 1.0, space.decode, 0.0)


@torch.inference_mode()
def sample(subject: Subject, model: Any, name: str, seed: int, steps: int = STEPS) -> tuple[Tensor, int]:
    """The pictures, and how many steps were skipped. A sampler's new noise is read off one Brownian path, so that runs
    with any number of steps head for the same picture."""
    latent, sampler = torch.zeros(subject.latent), comfy.samplers.sampler_object(name)
    if adds_noise(sampler):
        sampler.extra_options = {"noise_sampler": BrownianTreeNoiseSampler(latent, 1e-4, 15.0, seed=seed, cpu=True)}
    model.model.dyno_journal = journal = Journal()
    sigmas = comfy.samplers.calculate_sigmas(model.model.model_sampling, "simple", steps)
    given = comfy.sample.prepare_noise(latent, seed), subject.cfg, sampler, sigmas, *subject.texts, latent
    result = comfy.sample.sample_custom(model, *given, seed=seed, disable_pbar=True)
    return subject.decode(result), sum(event["skipped"] for event in journal.events)


def share_skipped(name: str) -> float:
    """By `draft`, on the UNet."""
    subject = unet(count=1)
    return sample(subject, METHODS["`draft`"](subject.model), name, 0)[1] / STEPS


def rows(title: str, subject: Subject, name: str) -> Iterator[str]:
    plain = functools.cache(lambda seed, steps: sample(subject, subject.model, name, seed, steps)[0])

    def score(pictures: Sequence[Tensor]) -> str:
        pairs = (pair for seed in SEEDS for pair in zip(pictures[seed], plain(seed, STEPS), strict=True))
        return f"{statistics.fmean(psnr(*pair) for pair in pairs):.1f}"

    for method, cached in METHODS.items():
        pictures, counts = zip(*(sample(subject, cached(subject.model), name, seed) for seed in SEEDS), strict=True)
        is_forecast = method == "`draft`" and not adds_noise(comfy.samplers.sampler_object(name))
        skipped = statistics.fmean(counts)
        steps = round(STEPS - skipped * (1 if is_forecast else 1 - subject.never_skipped))
        cells = (score(pictures), steps, score([plain(seed, steps) for seed in SEEDS])) if steps < STEPS else [""] * 3
        yield f"| {title} | `{name}` | {method} | {skipped:.0f} | {' | '.join(map(str, cells))} |"


def main(samplers: Sequence[str]) -> None:
    print("| Model | Sampler | Cache | Skipped | PSNR, dB | Steps for the same work | Their PSNR, dB |")
    print("|---|---|---|--:|--:|--:|--:|")
    for title, subject, names in (("UNet", unet(), samplers), ("Demo", transformer(), samplers[:1])):
        for row in (row for name in names for row in rows(title, subject, name)):
            print(row, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or SAMPLERS)
