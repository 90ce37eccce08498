"""How far Dyno Compare and Dyno Tune can be trusted.

python benchmarks/search.py compare|tune
"""

from __future__ import annotations

import argparse
import itertools
import math
import statistics
from typing import Any

import paths  # noqa: F401

import host  # isort: skip
import torch

host.enter([] if torch.cuda.is_available() else ["--cpu"])
from architectures import KLEIN_9B, TINY  # noqa: E402

from comfyui_dyno.nodes.demo.nodes import DynoDemoModel  # noqa: E402
from comfyui_dyno.nodes.levers.presets import Levers  # noqa: E402
from comfyui_dyno.nodes.measuring.compare import tuning  # noqa: E402
from comfyui_dyno.nodes.measuring.compare.comparing import run_trials  # noqa: E402
from comfyui_dyno.nodes.measuring.compare.trials import Trial  # noqa: E402
from comfyui_dyno.nodes.measuring.sampling_setup import Setup, decode  # noqa: E402
from comfyui_dyno.profiling.quality import psnr  # noqa: E402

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
        trials = [Trial(name, variant, setup) for name, variant in (("a", model), ("same", model), ("slow", slow))]
        run_trials(trials, vae, repeats=5)
        rows.append([trial.row(trials[0]) for trial in trials[1:]])
    print(f"itself called different: {sum(same['verdict'] != 'no difference' for same, _ in rows)} of 20")
    print(f"slow-down found: {sum(slow['verdict'] == 'slower' for _, slow in rows)} of 20")
    print(f"its median size: {statistics.median(1 / slow['speedup'] - 1 for _, slow in rows):.1%}")


def tune() -> None:
    torch.set_num_threads(1)  # threads that wait for each other make a shared CPU's timings erratic
    model, positive, _, latent, vae = DynoDemoModel.execute().result
    setup = Setup(positive, latent)
    made: list[int] = []
    model.add_wrapper("outer_sample", lambda executor, *a, **k: (made.append(1), executor(*a, **k))[1])
    tuner = tuning.Tuner(model, setup, vae, tuning.Limits(FLOOR))
    winner, tuner_runs = tuner.run(), len(made)

    grid = tuning.Tuner(model, setup, vae, tuning.Limits(FLOOR, time_budget_s=math.inf))
    computes, switch = dict.fromkeys((None, tuning.other_compute(model))), (False, True)
    caches = [(None, 0.0), *itertools.product(tuning.cache_methods(model), tuning.THRESHOLDS)]
    # All in turns, so that a drifting clock favours none.
    grid.measure(*(Levers(*rest, *cache) for *rest, cache in itertools.product(computes, switch, switch, caches)))
    grid_runs = len(made) - tuner_runs
    print(f"tuner: {winner}, in {tuner_runs} runs, {tuner_runs / grid_runs:.0%} of the grid's {grid_runs}")
    passed = sorted((cell for cell in grid.trials.items() if not grid.rejection(cell[1])), key=lambda cell: cell[1].ms)
    quickest = itertools.islice((levers for levers, trial in passed if grid.confirm(trial)), 3)

    finalists = [Trial(str(levers), levers.applied_to(model), setup) for levers in dict.fromkeys((winner, *quickest))]
    run_trials(finalists, vae, repeats=10)
    best = min(finalists, key=lambda trial: trial.ms)
    print(f"timed afresh beside the grid's three best, it takes {finalists[0].ms / best.ms:.3f} of {best.label}")
    fresh = [Setup(setup.positive, setup.latent_image, seed=seed) for seed in range(100, 116)]
    scores = [psnr(*(decode(vae, each.sample(m)) for m in (finalists[0].model, model))) for each in fresh]
    print(
        f"on 16 further seeds, against a floor of {FLOOR}: "
        f"mean {statistics.fmean(scores):.1f} dB, worst {min(scores):.1f}"
    )


if __name__ == "__main__":
    parts = {"compare": compare, "tune": tune}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    with torch.inference_mode():
        parts[parser.parse_args().part]()
