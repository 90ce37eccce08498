"""8-bit and sparse attention: one call on each kernel, and whole steps of a video model."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from chains import LEVERS, dyno, stock
from model_files import write_models
from rig import GPU, Chain, Rig

from comfyui_dyno.nodes.host.faults import reason_of
from comfyui_dyno.nodes.levers.attention import lossy
from comfyui_dyno.nodes.levers.attention.backends import BACKENDS
from comfyui_dyno.nodes.levers.attention.budget import DENSITIES
from comfyui_dyno.nodes.levers.attention.context import Context
from comfyui_dyno.nodes.levers.attention.sample import Sample
from comfyui_dyno.nodes.levers.attention.token_order import token_order
from comfyui_dyno.profiling.environment import describe
from comfyui_dyno.profiling.timers import time_calls
from support.attention import local

DEVICE = torch.device("cuda" if GPU else "cpu")
QUARTER = 0.25
TITLES = {
    "wan": "Wan 14B, 8 of its 40 blocks, 81 frames",
    "video": "HunyuanVideo-1.5, 8 of its 54 blocks, 81 frames",
    "h3": "MiniMax H3, 4 of its 50 blocks, 37 latent frames",
}
# The latent's frames, height and width.
SIZES = {
    "wan": {"480p": (21, 60, 104), "720p": (21, 90, 160)},
    "video": {"480p": (21, 30, 52), "720p": (21, 45, 80)},
    "h3": {"480p": (37, 30, 52), "720p": (37, 44, 80)},
}


def _peak_bytes(call: Callable[[], object]) -> int:
    """Beyond what is in use now."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def one_call(rig: Rig, tiny: bool) -> None:
    """40 heads of 32,768 tokens, whose attention falls with distance. Times include grouping and choosing."""
    grid, heads = ((4, 16, 16), 2) if tiny else ((16, 32, 64), 40)
    inputs = local(grid, sharpness=14.0, heads=heads, width=128)
    dtype = torch.bfloat16 if GPU else torch.float32
    q, k, v = (x.transpose(1, 2).contiguous().to(DEVICE, dtype).transpose(1, 2) for x in inputs)  # as Wan's lie
    order, sample = token_order(math.prod(grid), grid, True, DEVICE), Sample(q, k, v, None, 0)
    rig.machine = "{device_name}, torch {torch}.".format(**describe(DEVICE))
    exact = partial(BACKENDS["cudnn" if GPU else "flash"].attend, q, k, v, None, Context())
    exact_ms, exact_bytes = time_calls(exact, DEVICE, 5), 3 * q.nbytes + _peak_bytes(exact) if GPU else 0

    def say(name: str, call: Callable[[], object], error: float | None = None) -> None:
        ms = time_calls(call, DEVICE, 5)
        figures = {"ms": ms, "Speed-up": exact_ms / ms, "Error, %": error and 100 * error}
        rig.say(name, **figures, **{"Peak over exact": (3 * q.nbytes + _peak_bytes(call)) / exact_bytes} if GPU else {})

    def attend(kernel: lossy.Kernel, density: float | None) -> torch.Tensor:
        return kernel.attend(q, k, v, None, lossy.rank(q, k, v, None, order).select(density) if density else None)

    def error_at(kernel: lossy.Kernel, density: float | None) -> float:
        return sample.error(sample.rows_of(attend(kernel, density)))

    def run(kernel: lossy.Kernel, density: float | None, what: str) -> None:
        say(f"{kernel.name}, {what}", partial(attend, kernel, density), error_at(kernel, density))

    say("exact, cuDNN" if GPU else "exact", exact)
    rig.say("the error sample", ms=time_calls(lambda: (s := Sample(q, k, v, None, 0)).error(s.rows_of(q)), DEVICE))
    rig.say("grouping and choosing", ms=time_calls(lambda: lossy.rank(q, k, v, None, order).select(QUARTER), DEVICE))
    rig.say(
        "the forecast", ms=time_calls(partial(sample.forecast, lossy.rank(q, k, v, None, order), DENSITIES), DEVICE)
    )
    target = None  # the first sparse kernel's error at a quarter
    for kernel in lossy.installed(q) if GPU else lossy.references():
        try:
            if kernel.dense:
                run(kernel, None, "every block")
            if kernel.sparse:
                run(kernel, QUARTER, "a quarter")
                target = target or error_at(kernel, QUARTER)
                if density := next((d for d in DENSITIES if error_at(kernel, d) <= target), None):
                    run(kernel, density, f"{density:g} of the blocks, for equal error")
        except Exception as fault:  # a peer's wheel may not suit this card
            rig.say(kernel.name, failed=reason_of(fault))


def steps(rig: Rig, model: str, tiny: bool) -> None:
    """Random weights have no sparsity, so the density is fixed, and `8bit` is given room for their error."""

    def levers(**attention: object) -> Chain:
        return [dyno("gguf", "fast"), ("DynoAttention", attention), *LEVERS[1:]]

    chains = {
        "stock": [stock()],
        "levers": levers(),
        "8bit": levers(backend="8bit", max_error=0.1, force=True),
        "sparse": levers(backend="sparse", max_error=0.1, density=QUARTER),
    }
    for name in chains:
        rig.start(name, [])
    write_models(rig.models, rig.architecture, ["bf16", "gguf"])
    rig.wait()
    for size, sides in ({"tiny": (2, 32, 32)} if tiny else SIZES[model]).items():
        latent, *sound = rig.architecture.latents
        rig.architecture = replace(rig.architecture, latents=((*latent[:2], *sides), *sound))
        timed = rig.race(chains, rounds=2, steps=4)
        for name, result in timed.items():
            figures, run = result.figures(timed["stock"].ms), result.rounds[-1].run
            layers = run["settings"].get("attention", {}).get("measured", {}).get("layers", [])
            row = {
                "ms a step": figures["ms"],
                "Speed-up": figures["faster"],
                "GiB": figures["memory_gib"],
                "First step, s": figures["first_step_s"],
                "Kernels": ", ".join(sorted({kernel for layer in layers for kernel in layer["kernel"] if kernel})),
                "Findings": ", ".join(figures["findings"]),
            }
            rig.say(f"{size}, {name}", **row)
