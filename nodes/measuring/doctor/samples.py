"""What the checks run on: a layer of each kind with random codes, and a network of two small blocks."""

from __future__ import annotations

import torch
from torch import Tensor

from ...kernels.ggml import BLOCK_TYPES
from ...kernels.packed_weight import PackedWeight, Segment
from ...kernels.quantise import FP8
from ...kernels.selfcheck import random_source


def layers(width: int, dtype: torch.dtype) -> dict[str, PackedWeight]:
    """Square, on the CPU, and with outputs about as large as their inputs."""
    generator, random = torch.Generator().manual_seed(0), random_source(torch.device("cpu"), torch.float32)
    size = width**-0.5

    def codes(*shape: int) -> Tensor:
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8)

    def around(value: float, *shape: int) -> Tensor:
        return value * (0.5 + torch.rand(shape, generator=generator))

    k_quant = BLOCK_TYPES["Q4_K"]
    blocks = codes(width, width // k_quant.weights, k_quant.size)
    blocks[..., :4] = torch.tensor([size / 200, size / 27], dtype=torch.float16).view(torch.uint8)  # scale and minimum
    int4 = Segment(
        "int4", codes(width, width // 2), width, scales=around(size / 5, width, width // 64).to(dtype),
        col_scale=around(1.0, width),
    )  # fmt: skip
    fp4 = Segment(
        "e2m1_high_first", codes(width, width // 2), width, row_scale=torch.full((width,), size / 200),
        scales=around(64.0, width, width // 16).to(FP8).view(torch.uint8), rows_share_scale=True,
    )  # fmt: skip
    int8 = Segment("int8", codes(width, width), width, row_scale=around(size / 74, width))
    down, up = (random(32, width) * size).to(dtype), (random(width, 32) / 8).to(dtype)
    return {
        "GGUF": PackedWeight("gguf", (Segment("Q4_K", blocks.view(width, -1), width),)),
        "int8": PackedWeight("int8", (int8,), rotation=256),
        "SVDQuant": PackedWeight("svdquant", (int4,), down=down, up=up),
        "NVFP4": PackedWeight("nvfp4", (fp4,)),
    }


class _Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = torch.nn.Linear(width, width), torch.nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(torch.nn.functional.silu(self.up(torch.nn.functional.layer_norm(x, x.shape[-1:]))))


class Network(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):  # another node may have seeded the generator
            self.blocks = torch.nn.ModuleList([_Block(width), _Block(width)])
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x)
        return x
