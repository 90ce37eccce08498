"""Which layers Nunchaku stores for a network, and which parts of ComfyUI's weights make up each."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .svdquant import TILE

Shapes = dict[str, tuple[int, ...]]
_EVERY = slice(None)
# Nunchaku refuses a file with tensors of another type. On a card without bf16 it converts them itself.
DTYPE = torch.bfloat16

_FAMILIES = {
    "Flux": "flux",
    "FluxSchnell": "flux",
    "FluxInpaint": "flux",
    "Flux2": "flux2",
    "QwenImage": "qwen_image",
    "ZImage": "z_image",
}
# Within a block: the stored name, then the layers whose rows it holds, in order.
_BLOCKS = {
    "flux": (
        "qkv_proj img_attn.qkv", "qkv_proj_context txt_attn.qkv", "out_proj img_attn.proj",
        "out_proj_context txt_attn.proj", "mlp_fc1 img_mlp.0", "mlp_fc2 img_mlp.2", "mlp_context_fc1 txt_mlp.0",
        "mlp_context_fc2 txt_mlp.2", "norm1.linear img_mod.lin", "norm1_context.linear txt_mod.lin",
    ),
    "flux2": (
        "attn.to_qkv img_attn.qkv", "attn.to_added_qkv txt_attn.qkv", "attn.to_out.0 img_attn.proj",
        "attn.to_add_out txt_attn.proj", "ff.linear_in img_mlp.0", "ff.linear_out img_mlp.2",
        "ff_context.linear_in txt_mlp.0", "ff_context.linear_out txt_mlp.2",
    ),
    "qwen_image": (
        "attn.to_qkv attn.to_q attn.to_k attn.to_v",
        "attn.add_qkv_proj attn.add_q_proj attn.add_k_proj attn.add_v_proj",
        "attn.to_out.0", "attn.to_add_out", "img_mlp.net.0.proj", "img_mlp.net.2", "txt_mlp.net.0.proj",
        "txt_mlp.net.2", "img_mod.1", "txt_mod.1",
    ),
    "z_image": (
        "attention.to_qkv attention.qkv", "attention.to_out.0 attention.out",
        "feed_forward.net.0.proj feed_forward.w3 feed_forward.w1", "feed_forward.net.2 feed_forward.w2",
    ),
}  # fmt: skip
_MODULATION = re.compile(r"norm\w*\.linear$|_mod\.1$")


class Piece(NamedTuple):
    weight: str  # ComfyUI's name
    rows: slice = _EVERY
    cols: slice = _EVERY

    def shape(self, shapes: Shapes) -> tuple[int, int]:
        rows, cols = shapes[self.weight]
        return len(range(rows)[self.rows]), len(range(cols)[self.cols])


@dataclass
class Layout:
    family: str | None  # None where Nunchaku has no such network, and each layer is stored under ComfyUI's name
    layers: dict[str, list[Piece]]  # a stored layer's pieces lie one below the other

    @property
    def weights(self) -> dict[str, None]:
        return dict.fromkeys(piece.weight for pieces in self.layers.values() for piece in pieces)

    def is_awq(self, stored: str) -> bool:
        return self.family is not None and bool(_MODULATION.search(stored))

    def follows_gelu(self, stored: str) -> bool:
        return self.family in ("flux", "qwen_image") and stored.endswith(("fc2", "net.2"))

    def shape(self, stored: str, shapes: Shapes) -> tuple[int, int]:
        sizes = [piece.shape(shapes) for piece in self.layers[stored]]
        return sum(rows for rows, _ in sizes), sizes[0][1]

    def file_bytes(self, shapes: Shapes, rank: int) -> int:
        """With their share of the header, and a second bias where one is split."""
        total = 0
        for stored in self.layers:
            rows, cols = self.shape(stored, shapes)
            groups = cols // 64
            halves = (
                2 * rows * (groups + -groups % 16)
                if self.is_awq(stored)
                else rows * groups + 2 * cols + rank * (rows + cols)
            )
            total += rows * cols // 2 + 2 * (halves + rows) + 7 * (len(stored) + 112)
        return total


def _blocks(shapes: Shapes, stacks: str) -> list[str]:
    return list(dict.fromkeys(match[0] for name in shapes if (match := re.match(rf"({stacks})\.\d+(?=\.)", name))))


def _single_block(block: str, flux2: bool, width: int) -> dict[str, list[Piece]]:
    """Its two wide layers are stored in halves."""
    stored, (first, second) = (
        block.replace("single_", "single_transformer_"),
        (f"{block}.linear{n}.weight" for n in (1, 2)),
    )
    halves = {
        "qkv_proj": Piece(first, slice(0, 3 * width)),
        "mlp_fc1": Piece(first, slice(3 * width, None)),
        "out_proj": Piece(second, cols=slice(0, width)),
        "mlp_fc2": Piece(second, cols=slice(width, None)),
    }
    layers = {f"{stored}.{'attn.' * flux2}{name}": [piece] for name, piece in halves.items()}
    return layers if flux2 else layers | {f"{stored}.norm.linear": [Piece(f"{block}.modulation.lin.weight")]}


def nunchakus_layout(config: Any, shapes: Shapes, with_refiners: bool = True) -> Layout | None:
    """None for a network that Nunchaku does not run."""
    if (family := _FAMILIES.get(type(config).__name__)) is None:
        return None
    layers = {}
    for block in _blocks(shapes, "double_blocks|transformer_blocks|layers" + r"|\w+_refiner" * with_refiners):
        for stored, *ours in map(str.split, _BLOCKS[family]):
            pieces = [Piece(f"{block}.{name}.weight") for name in ours or [stored]]
            layers[f"{block.replace('double_', 'transformer_')}.{stored}"] = pieces
    for block in _blocks(shapes, "single_blocks"):
        layers |= _single_block(block, family == "flux2", config.unet_config["hidden_size"])
    layout = Layout(family, layers)
    if not layout.weights.keys() <= shapes.keys() or any(
        n % TILE for name in layers for n in layout.shape(name, shapes)
    ):
        return None
    return layout


def in_place(weights: Iterable[str]) -> Layout:
    return Layout(None, {name.removesuffix(".weight"): [Piece(name)] for name in weights})


def layout_for(config: Any, shapes: Shapes, otherwise: Iterable[str]) -> Layout:
    return nunchakus_layout(config, shapes) or in_place(otherwise)
