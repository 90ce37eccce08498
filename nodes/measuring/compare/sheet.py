"""The variants' pictures side by side, above their differences from the baseline's."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from io import BytesIO

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .variants import Variant

NARROWEST_TILE, WIDEST_TILE, TALLEST_TILE = 128, 512, 4096
CAPTION_LINES = 4


def side_by_side(variants: Sequence[Variant], baseline: Variant, frame: int) -> Tensor:
    """A column for each variant. A failed one is grey."""
    reference = baseline.pictures[baseline.setup.seed]
    columns = []
    for variant in variants:
        pictures = variant.pictures.get(baseline.setup.seed)
        if variant.problem or pictures is None or pictures.shape != reference.shape:
            columns.append(torch.full_like(reference[0], 0.5).repeat(2, 1, 1))
        else:
            columns.append(torch.cat([pictures[frame], 4 * (pictures[frame] - reference[frame]).abs()]))
    return torch.cat(columns, dim=1).clamp(0, 1)[None, ..., :3]


def with_names(sheet: Tensor, names: Sequence[str]) -> tuple[bytes, tuple[int, int]]:
    """A PNG with each column's name under it, and a column's size there without its name.

    Pillow's font has ASCII alone, so any other name is left to its number. The page prints those itself."""
    height, width = sheet.shape[1], sheet.shape[2] // len(names)
    scale = min(max(width, NARROWEST_TILE) / width, WIDEST_TILE / width, TALLEST_TILE / height)
    width, height = max(1, round(width * scale)), max(1, round(height * scale))
    size = max(12, width // 24)
    letters = max(1, int(width / (0.62 * size)))
    texts = (f"{i}. {name}" if name.isascii() else f"{i}." for i, name in enumerate(names, 1))
    captions = [textwrap.wrap(text, letters)[:CAPTION_LINES] for text in texts]
    line, font = round(1.3 * size), ImageFont.load_default(size)
    page = Image.new("RGB", (width * len(names), height + line * max(map(len, captions)) + 8), "white")
    pictures = Image.fromarray((sheet[0] * 255).round().byte().numpy())
    page.paste(pictures.resize((page.width, height)))
    for column, caption in enumerate(captions):
        for row, text in enumerate(caption):
            ImageDraw.Draw(page).text((column * width + 4, height + 4 + row * line), text, "black", font)
    page.save(data := BytesIO(), "PNG")
    return data.getvalue(), (width, height)
