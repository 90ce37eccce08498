"""Orders a sequence so that neighbours in space and time lie together, and condition tokens come last."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from ...kernels.attention import BLOCK, blocks_of
from ...kernels.sparsity import REGION, TokenOrder

# Networks whose text, references and sound all come before the latent's own tokens.
_GRID_COMES_LAST = {"HunyuanVideo", "MiniMaxH3Model"}


def grid_comes_last(network: object) -> bool:
    return type(network).__name__ in _GRID_COMES_LAST


def _tiled(tokens: Tensor, places: Tensor) -> Tensor:
    """Halves them across their longest side, again and again. Any grid then gives full, compact blocks and regions."""
    if len(tokens) <= BLOCK:
        return tokens.sort().values
    own = places[tokens]
    tokens = tokens[own[:, (own.amax(dim=0) - own.amin(dim=0)).argmax()].argsort(stable=True)]
    unit = BLOCK if len(tokens) <= REGION * BLOCK else REGION * BLOCK
    half = -(-len(tokens) // unit) // 2 * unit
    return torch.cat([_tiled(tokens[:half], places), _tiled(tokens[half:], places)])


@functools.lru_cache(maxsize=8)
def _on_the_cpu(tokens: int, grid: tuple[int, ...], grid_last: bool) -> TokenOrder | None:
    # Nothing says where the grid lies among the other tokens. So as many as there are of those stay dense at each
    # end, which covers them wherever it lies. An unknown start only moves every tile by the same distance.
    others = tokens - math.prod(grid)
    end = tokens if grid_last else tokens - others
    free = min((end - others) // BLOCK, blocks_of(tokens) - 1)
    if others < 0 or free < 2:
        return None
    every = torch.arange(tokens, device="cpu")
    places = torch.stack(torch.unravel_index(every[: end - others], grid), dim=1)
    return TokenOrder(torch.cat([_tiled(every[: end - others], places) + others, every[:others], every[end:]]), free)


def token_order(tokens: int, grid: tuple[int, ...] | None, grid_last: bool, device: torch.device) -> TokenOrder | None:
    """None where the sequence does not hold the grid, or too little of it is sure to be the grid's."""
    order = _on_the_cpu(tokens, grid, grid_last) if grid else None
    return order and order._replace(tokens=order.tokens.to(device, torch.int32))
