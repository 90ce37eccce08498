"""Train the demo model: a small FLUX.2 that learns by flow matching to draw six things.

    python scripts/train_demo.py nodes/demo/dyno-demo-Q8_0.gguf

Needs diffusers, since ComfyUI's Flux class cannot backpropagate, and takes about two minutes on an H100.
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import demo_pictures
import gguf
import host
import numpy as np
import torch
from diffusers import Flux2Transformer2DModel
from torch import Tensor

host.enter(["--cpu"])
from comfyui_dyno.nodes.demo import space  # noqa: E402
from comfyui_dyno.nodes.formats.diffusers_names import to_comfy  # noqa: E402

SIDE = space.SIZE // space.PATCH
# Every token of a prompt is the same, so most of the training can do with a few of them.
SHORT_PROMPT, SHORT_SHARE = 8, 0.88


def training_set(count: int, device: str) -> tuple[Tensor, Tensor]:
    prompts = torch.arange(count) % len(space.PROMPTS)
    pictures = np.stack([demo_pictures.draw(space.PROMPTS[p], seed, space.SIZE) for seed, p in enumerate(prompts)])
    latents = torch.cat([space.encode(chunk.to(device) / 255) for chunk in torch.from_numpy(pictures).split(1024)])
    return latents.flatten(2).transpose(1, 2).contiguous(), prompts.to(device)


def loss_of(model: torch.nn.Module, latents: Tensor, prompts: Tensor, tokens: int) -> Tensor:
    device, batch = latents.device, len(latents)
    sigma = torch.sigmoid(0.4 + 1.4 * torch.randn(batch, device=device))
    noise = torch.randn_like(latents)
    prompts = torch.where(torch.rand(batch, device=device) < 0.1, -1, prompts)
    image_ids, text_ids = torch.zeros(SIDE * SIDE, 4, device=device), torch.zeros(tokens, 4, device=device)
    image_ids[:, 1:3] = torch.cartesian_prod(*[torch.arange(SIDE, device=device)] * 2)
    text_ids[:, 3] = torch.randperm(space.CONTEXT_TOKENS, device=device)[:tokens]
    with torch.autocast(device.type, torch.bfloat16):
        velocity = model(
            hidden_states=torch.lerp(latents, noise, sigma[:, None, None]),
            encoder_hidden_states=space.prompt_code(prompts)[:, None].expand(-1, tokens, -1),
            timestep=sigma,
            img_ids=image_ids,
            txt_ids=text_ids,
        ).sample
    return (velocity.float() - (noise - latents)).square().mean()


def train(steps: int, batch: int, pictures: int, device: str) -> torch.nn.Module:
    model = Flux2Transformer2DModel(
        num_layers=2, num_single_layers=6, num_attention_heads=2, joint_attention_dim=space.CONTEXT_WIDTH,
        guidance_embeds=False,
    ).to(device)  # fmt: skip
    for name, parameter in model.named_parameters():
        if "modulation" in name or name.startswith(("norm_out", "proj_out")):
            torch.nn.init.normal_(parameter, std=0.002)  # each block starts close to the identity
    matrices = [p for p in model.parameters() if p.ndim == 2]
    optimisers = [
        torch.optim.Muon(matrices, lr=2e-3, weight_decay=0.02, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW([p for p in model.parameters() if p.ndim != 2], lr=2e-3, weight_decay=0.0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(o, lambda step: min((step + 1) / 40, 1, 1.5 * (1 - step / steps)))
        for o in optimisers
    ]
    latents, prompts = training_set(pictures, device)
    start = time.perf_counter()
    for step in range(steps):
        short = step < SHORT_SHARE * steps and step % 16
        chosen = torch.randint(len(latents), (batch if short else max(1, batch // 4),), device=device)
        loss = loss_of(model, latents[chosen], prompts[chosen], SHORT_PROMPT if short else space.CONTEXT_TOKENS)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimiser, schedule in zip(optimisers, schedules, strict=True):
            optimiser.step()
            schedule.step()
        model.zero_grad()
        if step % 200 == 1 or step == steps - 1:
            print(f"step {step}: loss {loss.item():.4f}, {time.perf_counter() - start:.0f} s", flush=True)
    return model


def save(model: torch.nn.Module, path: Path) -> None:
    writer = gguf.GGUFWriter(path, "flux")
    for name, tensor in to_comfy({k: v.cpu() for k, v in model.state_dict().items()}).items():
        assert isinstance(tensor, Tensor)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(name, gguf.quants.quantize(tensor.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--steps", type=int, default=1600)
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--pictures", type=int, default=18000)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    save(train(arguments.steps, arguments.batch, arguments.pictures, device), arguments.output)


if __name__ == "__main__":
    main()
