"""The encoders on a public trained model, google/ddpm-cifar10-32.

ComfyUI cannot load it, so the encoders and the planner are called directly. Each convolution over a multiple of 256
channels is taken as a matrix. Calibration sees other seeds than the pictures have.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from quantising import lpips  # first: it enters ComfyUI

import torch  # isort: skip
from diffusers import DDIMScheduler, UNet2DModel
from torch import Tensor

from comfyui_dyno.nodes.formats import svdquant
from comfyui_dyno.nodes.formats.encoding import encode, encoded_bytes
from comfyui_dyno.nodes.kernels import dequantise, ggml_encode
from comfyui_dyno.nodes.making import plan
from comfyui_dyno.nodes.making.calibrating import PROBE_SIZE
from comfyui_dyno.nodes.making.calibration import Calibration, Layer
from comfyui_dyno.profiling.quality import psnr
from support.encoders import ggml_blocks

MODEL = "google/ddpm-cifar10-32"
PICTURES, STEPS, WIDTH = 16, 10, 256


class Ddpm:
    def __init__(self) -> None:
        self.network, self.scheduler = UNet2DModel.from_pretrained(MODEL), DDIMScheduler.from_pretrained(MODEL)
        self.scheduler.set_timesteps(STEPS)
        kinds = (torch.nn.Conv2d, torch.nn.Linear)
        layers = {name: layer for name, layer in self.network.named_modules() if isinstance(layer, kinds)}
        self.layers = {
            name: layer for name, layer in layers.items() if layer.weight.shape[1] % WIDTH == 0 and "emb" not in name
        }
        self.matrices = {name: layer.weight.movedim(1, -1).flatten(1).clone() for name, layer in self.layers.items()}

    def put(self, name: str, matrix: Tensor) -> None:
        weight = self.layers[name].weight.movedim(1, -1)
        weight.copy_(matrix.view(weight.shape))

    def pictures(self, seed: int, count: int) -> list[Tensor]:
        x = torch.randn(count, 3, 32, 32, generator=torch.Generator().manual_seed(seed))
        for step in self.scheduler.timesteps:
            x = self.scheduler.step(self.network(x, step).sample, step, x).prev_sample
        return list((x / 2 + 0.5).clamp(0, 1).movedim(1, -1).split(1))

    def calibrated(self) -> Calibration:
        found, calls = Calibration(probes=1), []

        def observe(name: str, layer: Any, args: tuple[Tensor, ...]) -> None:
            """Each tap of a convolution sees the same channels."""
            x = args[0].movedim(1, -1) if isinstance(layer, torch.nn.Conv2d) else args[0]
            blocks = x.flatten(0, -2).unflatten(1, (-1, WIDTH)).transpose(0, 1)
            moments = (blocks.mT @ blocks / blocks.shape[1]).repeat(layer.weight[0, 0].numel(), 1, 1)
            seen = found.layers.setdefault(name, Layer(torch.zeros_like(moments)))
            seen.moments, seen.calls = seen.moments + moments, seen.calls + 1

        hooks = [layer.register_forward_pre_hook(partial(observe, name)) for name, layer in self.layers.items()]
        hooks.append(self.network.register_forward_pre_hook(lambda _, args: calls.append(args)))
        self.pictures(0, 4)
        for hook in hooks:
            hook.remove()
        probe = torch.cat([x[:1] for x, _ in calls[::4]]), torch.stack([step for _, step in calls[::4]])
        expected, generator = self.network(*probe).sample, torch.Generator().manual_seed(0)
        for name, matrix in self.matrices.items():
            size, seen = PROBE_SIZE * matrix.square().mean().sqrt(), found.layers[name]
            self.put(name, matrix + size * torch.randn(matrix.shape, generator=generator))
            seen.felt = float((self.network(*probe).sample - expected).square().mean())
            seen.injected = float(size**2 * len(matrix) * seen.moments.diagonal(dim1=1, dim2=2).sum() / seen.calls)
            self.put(name, matrix)
        return found


def mixed_to_q4_k(model: Ddpm, found: Calibration) -> dict[str, str]:
    source: Any = SimpleNamespace(in_float32=model.matrices.get)
    options = {}
    for name, matrix in model.matrices.items():
        sized = [plan.Option(kind, encoded_bytes(matrix.shape, kind)) for kind in ggml_encode.TYPES]
        options[name] = plan.costed(source, name, sized, found, found.sensitivities()[name])
    spare = sum(encoded_bytes(model.matrices[name].shape, "Q4_K") - its[0].size for name, its in options.items())
    return plan.allot(options, spare)


def main() -> None:
    model = Ddpm()
    expected, found = model.pictures(100, PICTURES), model.calibrated()
    moments, mix = (
        {name: found.moments(name, torch.device("cpu")) for name in model.layers},
        mixed_to_q4_k(model, found),
    )

    def svd(matrix: Tensor, moments: Any) -> Tensor:
        return dequantise.dense(svdquant.encode(matrix, moments, svdquant.RANK, torch.float16, False))

    rows: dict[str, Callable[[str, Tensor], Tensor]] = {
        "Q4_K, llama.cpp": lambda _, w: ggml_blocks(w, "Q4_K")[1],
        "Q4_K, llama.cpp with an importance matrix": lambda name, w: ggml_blocks(w, "Q4_K", moments[name].squares)[1],
        "Q4_K, Dyno": lambda _, w: dequantise.dense(encode(w, "Q4_K")),
        "mixed to that size, Dyno, calibrated": lambda name, w: dequantise.dense(encode(w, mix[name], moments[name])),
        "NVFP4, comfy-kitchen": lambda _, w: dequantise.dense(encode(w, "nvfp4")),
        "NVFP4, Dyno, calibrated": lambda name, w: dequantise.dense(encode(w, "nvfp4", moments[name])),
        "SVDQuant, Dyno": lambda _, w: svd(w, None),
        "SVDQuant, Dyno, calibrated": lambda name, w: svd(w, moments[name]),
    }
    share = sum(map(Tensor.numel, model.matrices.values())) / model.network.num_parameters()
    print(f"{len(model.layers)} layers, with {share:.0%} of the weights.\n")
    print("| Weights | PSNR, dB | Worst | LPIPS |\n|---|--:|--:|--:|")
    for title, rounded in rows.items():
        for name, matrix in model.matrices.items():
            model.put(name, rounded(name, matrix))
        each = list(map(psnr, pictures := model.pictures(100, PICTURES), expected))
        print(f"| {title} | {statistics.fmean(each):.1f} | {min(each):.1f} | {lpips(pictures, expected)} |", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
