"""What formats and caches do to the trained demo model's pictures.

python benchmarks/quality.py formats|cache|short|attention
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import paths  # noqa: F401

import host  # isort: skip
import torch

host.enter([] if torch.cuda.is_available() else ["--cpu", "--use-pytorch-cross-attention"])
import architectures  # noqa: E402
from comfy_extras.nodes_easycache import EasyCacheNode  # noqa: E402

from comfyui_dyno.nodes.demo import nodes as demo  # noqa: E402
from comfyui_dyno.nodes.demo import space  # noqa: E402
from comfyui_dyno.nodes.engine.storage import is_packed  # noqa: E402
from comfyui_dyno.nodes.host.journal import Journal  # noqa: E402
from comfyui_dyno.nodes.levers.attention.node import DynoAttention  # noqa: E402
from comfyui_dyno.nodes.levers.cache.node import DynoCache  # noqa: E402
from comfyui_dyno.nodes.levers.compile.node import DynoCompile  # noqa: E402
from comfyui_dyno.profiling.quality import psnr  # noqa: E402
from support import encoders, svdquant  # noqa: E402
from support.models import diffusers_names, load  # noqa: E402

DEMO = architectures.TINY["flux2"].changed(((1, 128, 8, 8),), (1, 512, 256), depth_single_blocks=6)
BLOCKS = 8
SCORES: dict[str, float] = {}
SEEDS = range(100, 116)  # the defaults were chosen on other seeds


def pictures(model: Any, steps: int, seeds: range = SEEDS) -> list[torch.Tensor]:
    prompts = {seed: demo.conditioning(seed % len(space.PROMPTS)) for seed in seeds}
    return [space.decode(DEMO.sample(model, seed, steps=steps, positive=prompt)) for seed, prompt in prompts.items()]


def score(name: str, found: list[torch.Tensor], expected: list[torch.Tensor], remark: str = "") -> None:
    each = [min(99.0, psnr(*pair)) for pair in zip(found, expected, strict=True)]
    SCORES[name] = statistics.fmean(each)
    print(f"{name}: PSNR {SCORES[name]:.1f} dB (worst {min(each):.1f}){remark}", flush=True)


def dense_weights() -> dict[str, torch.Tensor]:
    tensors = load(demo.WEIGHTS).model.diffusion_model.state_dict()
    return {
        n: (t.to(torch.float32).dequantize() if is_packed(t) else t).float().cpu()
        for n, t in tensors.items()
        if "extras" not in n
    }


def formats(folder: Path) -> None:
    weights, seeds = dense_weights(), SEEDS[:6]
    expected = pictures(load(encoders.save(folder / "dense.safetensors", weights)), 20, seeds)
    files = {"gguf": folder / "q4.gguf"}
    encoders.write_gguf(files["gguf"], weights, encoders.blocks_as("Q4_K"))
    for format in ("nvfp4", "int8_rotated", "fp8"):
        files[format] = encoders.save(
            folder / f"{format}.safetensors", encoders.with_markers(*encoders.native(weights, format)[:2])
        )
    tensors = svdquant.nunchaku_model("flux2", weights, False, diffusers_names("flux2", weights))[0]
    files["svdquant"] = encoders.save(folder / "svdq.safetensors", tensors)
    for name, path in files.items():
        for compute, product in (
            ("exact", "auto"),
            ("fast", "fp8"),
            ("fast", "int8"),
        ):  # forced: this model is too small to gain
            score(
                f"{name} {compute if product == 'auto' else product}",
                pictures(load(path, compute, product), 20, seeds),
                expected,
            )


def measure(name: str, model: Any, steps: int, expected: list[torch.Tensor]) -> float:
    """Prints the quality, and gives the share of block evaluations that were made."""
    network, evaluated = model.model.diffusion_model, []

    def count(executor: Any, *args: Any, **kwargs: Any) -> Any:
        journal = executor.class_obj.dyno_journal = Journal()
        ran = []
        with network.final_layer.register_forward_hook(lambda *_: ran.append(True)):
            result = executor(*args, **kwargs)
        evaluated.append(0 if not ran else 1 if any(event["skipped"] for event in journal.events) else BLOCKS)
        return result

    counted = model.clone()
    counted.add_wrapper("apply_model", count)
    found = pictures(counted, steps)
    work = sum(evaluated) / len(SEEDS) / BLOCKS
    score(name, found, expected, f", for the work of {work:.1f} steps")
    return work


def cache(_: Path) -> None:
    model = load(demo.WEIGHTS)
    expected = pictures(model, 30)
    work = measure("forecast, defaults", DynoCache.execute(model).result[0], 30, expected)
    measure("first_block, defaults", DynoCache.execute(model, "first_block").result[0], 30, expected)
    measure("fewer steps", model, -int(-work // 1), expected)
    # EasyCache adds to its input in place. In 16 bits that is a copy; in float32 it is the sampler's own latent.
    model.add_wrapper("diffusion_model", lambda call, x, *args, **kwargs: call(x.clone(), *args, **kwargs))
    for threshold in (0.05, 0.2, 0.5):  # its default is 0.2
        easy = EasyCacheNode.execute(model, threshold, 0.15, 0.95, False).result[0]
        measure(f"EasyCache {threshold}", easy, 30, expected)


def short(_: Path) -> None:
    plain = load(demo.WEIGHTS)
    for label, model in (("", plain), (", compiled", DynoCompile.execute(plain).result[0])):
        expected = pictures(model, 8)
        for method in ("first_block", "forecast"):
            for threshold in (0.12, 0.2):
                measure(
                    f"8 steps, {method} {threshold}{label}",
                    DynoCache.execute(model, method, threshold).result[0],
                    8,
                    expected,
                )


def attention(_: Path) -> None:
    """`8bit` alone, forced on: the demo has too few tokens for sparsity."""
    model, seeds = load(demo.WEIGHTS), SEEDS[:6]
    expected = pictures(model, 20, seeds)
    for max_error in (0.05, 0.01):
        (ours,) = DynoAttention.execute(model, "8bit", max_error=max_error, force=True).result
        ours.model.dyno_journal = journal = Journal()
        found = pictures(ours, 20, seeds)
        layers = journal.settings["attention"]["measured"]["layers"]
        kernels = Counter(kernel for layer in layers for kernel in layer["kernel"])
        score(f"8bit attention within {max_error:g}", found, expected, f"; the last picture ran {dict(kernels)}")


def main() -> None:
    parts = {"formats": formats, "cache": cache, "short": short, "attention": attention}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--json", type=Path, help="write each mean PSNR here")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, torch.inference_mode():
        parts[arguments.part](Path(folder))
    if arguments.json:
        arguments.json.write_text(json.dumps(SCORES))


if __name__ == "__main__":
    main()
