"""The demo model's prompts and latent space. Both are fixed transforms, so there is nothing to download."""

from __future__ import annotations

import math

import torch
from torch import Tensor

PROMPTS = ("smiley", "house", "tree", "sailboat", "flower", "star")
SIZE = 128  # pixels; the model has seen no other size
PATCH = 16
CONTEXT_WIDTH = 256
CONTEXT_TOKENS = 512  # what ComfyUI pads every FLUX.2 prompt to


def prompt_code(index: Tensor) -> Tensor:
    """A row of a Hadamard matrix for each prompt, and zeros for -1, which stands for no prompt."""
    shared = (index[..., None] + 1) & torch.arange(CONTEXT_WIDTH, device=index.device)
    parity = sum((shared >> bit) & 1 for bit in range(8))
    return (1.0 - 2.0 * (parity % 2)) * (index[..., None] >= 0)


def _basis() -> tuple[Tensor, Tensor]:
    """128 orthonormal patterns of a patch, the smoothest in brightness and in colour, and a gain for each."""
    position = (torch.arange(PATCH, dtype=torch.float64) + 0.5) * math.pi / PATCH
    waves = torch.cos(torch.arange(PATCH)[:, None] * position)
    colours = torch.tensor([[1.0, 1.0, 1.0], [1.0, 0.0, -1.0], [1.0, -2.0, 1.0]], dtype=torch.float64)
    frequencies = sorted(((u, v) for u in range(PATCH) for v in range(PATCH)), key=lambda f: (math.hypot(*f), f))
    chosen = [(colour, u, v) for colour, count in enumerate((64, 32, 32)) for u, v in frequencies[:count]]
    patterns = torch.stack([colours[c, :, None, None] * waves[u, :, None] * waves[v] for c, u, v in chosen])
    patterns /= patterns.flatten(1).norm(dim=1)[:, None, None, None]
    # Fine detail is faint. Raising it keeps it above the noise that a sampler leaves behind.
    gains = torch.tensor([0.3 * (1 + 0.6 * math.hypot(u, v)) for _, u, v in chosen])
    return patterns.float(), gains[:, None, None, None]


def encode(pictures: Tensor) -> Tensor:
    """[batch, height, width, 3] from 0 to 1, to [batch, 128, height / 16, width / 16]."""
    patterns, gains = _basis()
    pixels = pictures[..., :3].movedim(-1, 1).float() * 2 - 1
    return torch.nn.functional.conv2d(pixels, (patterns * gains).to(pixels.device), stride=PATCH)


def decode(latents: Tensor) -> Tensor:
    patterns, gains = _basis()
    pixels = torch.nn.functional.conv_transpose2d(latents.float(), (patterns / gains).to(latents.device), stride=PATCH)
    return (pixels.movedim(1, -1) / 2 + 0.5).clamp(0, 1)
