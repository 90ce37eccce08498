"""Attention in float64, and inputs whose attention is as local as a trained network's."""

import torch


def in_float64(q, k, v, scale=None):
    scores = q.double() @ k.double().mT * (q.shape[3] ** -0.5 if scale is None else scale)
    return scores.softmax(dim=3) @ v.double()


def local(grid, before=0, after=0, sharpness=10.0, heads=2, width=64, seed=0):
    """q, k and v. A token's score for another falls with their distance on the grid; those around it are noise."""
    generator = torch.Generator().manual_seed(seed)
    places = torch.cartesian_prod(*map(torch.arange, grid)).float()
    angles = places @ torch.randn(heads, len(grid), width // 2, generator=generator) / 3
    waves = torch.cat([angles.cos(), angles.sin()], dim=2) * (2 * sharpness / width**0.5) ** 0.5
    q, k, v = torch.randn(3, 1, heads, before + len(places) + after, width, generator=generator)
    for x in (q, k):
        x[0, :, before : before + len(places)] = waves + x[0, :, before : before + len(places)] / 8
    return q, k, v
