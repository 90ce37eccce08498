"""What Dyno Quantize's files do to the trained demo model's pictures, beside llama.cpp's and the host's encoders.

python benchmarks/quantising.py [--seeds N] [ROW ...]

Calibration sees three of the six prompts, on two seeds each. The pictures are of the other three, on other seeds.
LPIPS is given where torchmetrics and timm are installed.
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import quality  # first: it enters ComfyUI

import torch  # isort: skip

import folder_paths
from architectures import is_block_matrix

from comfyui_dyno.nodes.demo import nodes as demo
from comfyui_dyno.nodes.demo import space
from comfyui_dyno.nodes.making import calibration
from comfyui_dyno.nodes.making.nodes import DynoCalibrate, DynoQuantize, DynoSaveModel
from comfyui_dyno.nodes.making.source import Source
from comfyui_dyno.profiling.quality import psnr, relative_error
from support import encoders, svdquant
from support.models import diffusers_names, load

STEPS = 20
CALIBRATION = f"demo{calibration.SUFFIX}"


def pictures(model: Any, seeds: range, first_prompt: int) -> list[torch.Tensor]:
    prompts = {seed: demo.conditioning(first_prompt + seed % 3) for seed in seeds}
    return [space.decode(quality.DEMO.sample(model, seed, steps=STEPS, positive=p)) for seed, p in prompts.items()]


def lpips(found: list[torch.Tensor], expected: list[torch.Tensor]) -> str:
    """torchmetrics' heads on timm's copy of torchvision's VGG-16. Empty without those two packages."""
    try:
        import timm
        from torchmetrics.functional.image.lpips import _LPIPS
    except ImportError:
        return ""
    network = _LPIPS(net="vgg", pnet_rand=True).eval()
    trained = timm.create_model("vgg16.tv_in1k", pretrained=True).features.state_dict()
    network.net.load_state_dict({name: trained[name.partition(".")[2]] for name in network.net.state_dict()})
    return f"{float(network(*(torch.cat(p).movedim(-1, 1) for p in (found, expected)), normalize=True).mean()):.4f}"


def snr(model: Any, weights: dict[str, torch.Tensor]) -> float:
    source = Source(model)
    pairs = [(source.in_float32(name).cpu().flatten(), weights[name].flatten()) for name in source.layers]
    return -20 * math.log10(relative_error(*map(torch.cat, zip(*pairs, strict=True))))


def q4_k_m(name: str, weight: torch.Tensor) -> str:
    """As ComfyUI-GGUF's converter mixes a FLUX."""
    if not is_block_matrix(name, weight.shape):
        return "F16" if weight.ndim == 2 else "F32"
    return "Q5_K" if "qkv" in name else "Q4_K"


def files(folder: Path, weights: dict[str, torch.Tensor], dense: Any) -> dict[str, Callable[[], Path]]:
    def calibrated() -> str:
        if not (folder / "dyno" / CALIBRATION).exists():
            pictures(DynoCalibrate.execute(dense, "demo").result[0], range(6), 0)
        return CALIBRATION

    def llama_cpp(kind_of: Callable[..., str], with_importance: bool = False) -> Path:
        found = calibration.Calibration()
        if with_importance:
            found = calibration.read(folder / "dyno" / calibrated(), {n: tuple(w.shape) for n, w in weights.items()})

        def importance_of(name: str) -> torch.Tensor | None:
            moments = found.moments(name, torch.device("cpu"))
            return moments and moments.squares

        encoders.write_gguf(path := folder / "theirs.gguf", weights, kind_of, importance_of=importance_of)
        return path

    def ours(format: str, calibrate: bool = False, as_large_as: str = "", **inputs: Any) -> Path:
        inputs |= {"size_gib": rows[as_large_as]().stat().st_size / 2**30} if as_large_as else {}
        inputs |= {"calibration": calibrated()} if calibrate else {}
        model = DynoQuantize.execute(dense, format, "exact", **inputs).result[0]
        return folder / DynoSaveModel.execute("ours", model).ui["dyno_saved"][0]["filename"]

    def plain(tensors: Callable[[], dict[str, torch.Tensor]]) -> Path:
        return encoders.save(folder / "theirs.safetensors", tensors())

    rows: dict[str, Callable[[], Path]] = {}
    for kind in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q8_0"):
        rows[f"{kind}, llama.cpp"] = partial(llama_cpp, encoders.blocks_as(kind))
        rows[f"{kind}, Dyno"] = partial(ours, "gguf", gguf_type=kind)
    rows |= {
        "Q4_K_M, llama.cpp": partial(llama_cpp, q4_k_m),
        "Q4_K_M, llama.cpp with an importance matrix": partial(llama_cpp, q4_k_m, True),
        "mixed, Dyno": partial(ours, "gguf", False, "Q4_K_M, llama.cpp"),
        "mixed, Dyno, calibrated": partial(ours, "gguf", True, "Q4_K_M, llama.cpp"),
        "every layer Q4_K, llama.cpp": partial(
            llama_cpp, lambda name, w: "Q4_K" if w.shape[1:] and w.shape[1] % 256 == 0 else "F32"
        ),
        "mixed to that size, Dyno, calibrated": partial(ours, "gguf", True, "every layer Q4_K, llama.cpp"),
        "NVFP4, comfy-kitchen": partial(plain, lambda: encoders.with_markers(*encoders.native(weights, "nvfp4")[:2])),
        "NVFP4, Dyno, calibrated": partial(ours, "nvfp4", True),
        "SVDQuant, plain": partial(
            plain, lambda: svdquant.nunchaku_model("flux2", weights, False, diffusers_names("flux2", weights))[0]
        ),
        "SVDQuant, Dyno": partial(ours, "svdquant"),
        "SVDQuant, Dyno, calibrated": partial(ours, "svdquant", True),
    }
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help="a regular expression for the rows to measure")
    parser.add_argument("--seeds", type=int, default=12)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        folder_paths.set_output_directory(scratch)
        weights, seeds = quality.dense_weights(), range(100, 100 + arguments.seeds)
        dense = load(encoders.save(Path(scratch, "dense.safetensors"), weights))
        expected = pictures(dense, seeds, 3)
        print("| File | Bytes | Weights' SNR, dB | PSNR, dB | Worst | LPIPS |\n|---|--:|--:|--:|--:|--:|")
        for name, make in files(Path(scratch), weights, dense).items():
            if re.search("|".join(arguments.rows), name):
                found = pictures(model := load(path := make()), seeds, 3)
                each = list(map(psnr, found, expected))
                figures = f"{statistics.fmean(each):.1f} | {min(each):.1f} | {lpips(found, expected)}"
                print(f"| {name} | {path.stat().st_size:,} | {snr(model, weights):.2f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
