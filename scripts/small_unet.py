"""A small UNet of the host's own class, trained on the demo's six things. The caches' quality is measured on it.

    python scripts/small_unet.py

trains it again, for a minute on a GPU. It predicts noise on SDXL's schedule, and like SDXL has
three levels, with no attention in the outermost. Its latent is the picture itself.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import host

if __name__ == "__main__":
    host.enter(["--cpu", "--use-pytorch-cross-attention"])

import demo_pictures
import numpy as np
import torch
from architectures import TINY, Architecture
from safetensors.torch import load_file, save_file
from torch import Tensor

from comfyui_dyno.nodes.demo import space

WEIGHTS = host.ROOT / "benchmarks" / "small_unet.safetensors"
SIDE, TOKENS = 32, 4
NETWORK = Architecture(
    "SD15",
    TINY["sdxl"].settings | {
        "in_channels": 3, "out_channels": 3, "num_classes": None, "adm_in_channels": None, "num_heads": 4,
        "context_dim": space.CONTEXT_WIDTH, "num_res_blocks": [2, 1, 1], "channel_mult": [1, 1, 2],
        "transformer_depth": [0, 0, 1, 1], "transformer_depth_middle": 1,
        "transformer_depth_output": [0, 0, 0, 1, 1, 1, 1],
    },
    ((1, 3, SIDE, SIDE),), (1, TOKENS, space.CONTEXT_WIDTH),
)  # fmt: skip


def _text(prompts: Tensor) -> Tensor:
    return space.prompt_code(prompts)[:, None].repeat(1, TOKENS, 1)


def conditioning(prompts: list[int]) -> list[Any]:
    """One picture for each. -1 stands for no prompt."""
    return [[_text(torch.tensor(prompts)), {}]]


def patcher() -> Any:
    stored = load_file(WEIGHTS)
    return NETWORK.patcher({name: stored[name] * stored.get(f"{name}_scale", 1.0) for name in NETWORK.shapes()})


def decode(model: Any, latents: Tensor) -> Tensor:
    return (model.model.process_latent_in(latents).movedim(1, -1) / 2 + 0.5).clamp(0, 1)


def _loss(network: torch.nn.Module, pictures: Tensor, sigmas: Tensor, batch: int) -> Tensor:
    device = pictures.device
    chosen, timesteps = (torch.randint(len(table), (batch,), device=device) for table in (pictures, sigmas))
    prompts = (chosen % len(space.PROMPTS)).masked_fill(torch.rand(batch, device=device) < 0.1, -1)
    sigma, noise = sigmas[timesteps].view(-1, 1, 1, 1), torch.randn_like(clean := pictures[chosen])
    with torch.autocast(device.type, torch.bfloat16, cache_enabled=False):
        answer = network((clean + sigma * noise) * (1 + sigma**2).rsqrt(), timesteps, _text(prompts), None, None, {})
    # Unweighted, a short training would learn little of the first steps, where the noise is easy to tell.
    return ((1 + sigma) * (answer.float() - noise).square()).mean()


def _replayed(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """Python would take far longer over a step than the GPU does."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=side):
        loss = step()
    return lambda: graph.replay() or loss


def train(seconds: float, batch: int, count: int, device: str) -> torch.nn.Module:
    model = NETWORK.model()
    network, sigmas, rate = (
        model.diffusion_model,
        model.model_sampling.sigmas.to(device),
        torch.zeros((), device=device),
    )
    last_layers = ("out_layers.3.weight", "proj_out.weight")  # so that each block starts close to the identity
    network.load_state_dict({name: w * (0.1 if name.endswith(last_layers) else 1) for name, w in NETWORK.weights()})
    network.to(device).requires_grad_()
    optimiser = torch.optim.AdamW(network.parameters(), rate, (0.9, 0.99), fused=True, capturable=device == "cuda")
    drawn = [demo_pictures.draw(space.PROMPTS[seed % len(space.PROMPTS)], seed, SIDE) for seed in range(count)]
    pictures = (torch.from_numpy(np.stack(drawn)).to(device).movedim(-1, 1) / 127.5 - 1).contiguous()

    def learn() -> Tensor:
        network.zero_grad()
        (loss := _loss(network, pictures, sigmas, batch)).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimiser.step()
        return loss.detach()

    step, start, steps = _replayed(learn) if device == "cuda" else learn, time.perf_counter(), 0
    while (share := (time.perf_counter() - start) / seconds) < 1:
        rate.fill_(1.5e-3 * min((steps := steps + 1) / 60, 1, 1.5 * (1 - share)))
        loss = step().item()
        if steps % 200 == 1:
            print(f"step {steps}: loss {loss:.4f}", flush=True)
    return network


def save(network: torch.nn.Module, path: Path) -> None:
    """Matrices in int8, with a scale for each row."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in network.state_dict().items()}
    for name, weight in [(name, weight) for name, weight in tensors.items() if weight.ndim > 1]:
        scale = tensors[f"{name}_scale"] = weight.abs().amax(list(range(1, weight.ndim)), keepdim=True) / 127
        tensors[name] = (weight / scale).round().to(torch.int8)
    save_file(tensors, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=WEIGHTS)
    parser.add_argument("--seconds", type=float, default=50)
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--pictures", type=int, default=12000)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    save(train(arguments.seconds, arguments.batch, arguments.pictures, device), arguments.output)
