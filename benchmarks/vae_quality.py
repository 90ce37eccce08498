"""Dyno Fast VAE against the stock VAE on trained weights, in steps of 255. Without a GPU the norms are stock's.

python benchmarks/vae_quality.py FILE [SIDE], where FILE is such as that of stabilityai/sd-vae-ft-mse
"""

from __future__ import annotations

import sys

import paths

import host  # isort: skip
import torch

GPU = torch.cuda.is_available()
host.enter([] if GPU else ["--cpu", "--use-pytorch-cross-attention"])
import comfy.sd  # noqa: E402
import comfy.utils  # noqa: E402
import numpy  # noqa: E402
from PIL import Image  # noqa: E402

from comfyui_dyno.nodes.levers.vae import fast_vae  # noqa: E402
from comfyui_dyno.profiling.quality import relative_error  # noqa: E402


def apart(found: torch.Tensor, expected: torch.Tensor) -> str:
    steps = 255 * (found - expected).abs()
    return f"{steps.mean():.3f} on average, {steps.max():.3f} at most"


def main(file: str, side: int) -> None:
    picture = Image.open(paths.ROOT / "docs" / "graph.png").convert("RGB").resize((side, side))
    pixels, latent, exact = torch.from_numpy(numpy.array(picture))[None] / 255, None, None
    for dtype in (torch.float32, torch.bfloat16)[: 1 + GPU]:  # most CPUs take many minutes over bfloat16
        vae = comfy.sd.VAE(comfy.utils.load_torch_file(file), dtype=dtype)
        encoded = vae.encode(pixels)
        latent = encoded if latent is None else latent
        stock = vae.decode(latent)
        exact = stock if exact is None else exact
        # Past the self-check, which could turn it down for its speed.
        ours = fast_vae._hooked_call(vae, "decoder", comfy.sd.VAE.decode, latent)
        error = relative_error(fast_vae._hooked_call(vae, "encoder", comfy.sd.VAE.encode, pixels), encoded)
        print(f"{dtype}: from stock {apart(ours, stock)}; its latent differs by {error:.2%}")
        print(f"  from float32: {apart(ours, exact)}, where stock is {apart(stock, exact)}", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main(sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 1024 if GPU else 128)
