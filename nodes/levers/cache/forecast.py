"""Skips the whole network, and continues the line through its last two answers. It needs nothing of the
model's insides. What is extrapolated is the direction that the sampler steps in, as a function of sigma."""

from __future__ import annotations

from typing import Any

import comfy.utils
import torch
from torch import Tensor

from .run import Call, relative_change


class _Track:
    def __init__(self) -> None:
        self.history: list[tuple[float, Tensor]] = []  # the last two computed: sigma and direction
        self.curvature: float | None = None

    def _line(self, sigma: float) -> Tensor:
        (older, before), (newer, last) = self.history
        return torch.lerp(before, last, (sigma - older) / (newer - older))

    def _reach(self, sigma: float) -> float:
        """A straight line's error grows as this does."""
        return abs((sigma - self.history[0][0]) * (sigma - self.history[1][0]))

    def _learn(self, sigma: float, direction: Tensor, shapes: Any) -> None:
        if self.history and sigma >= self.history[-1][0]:  # a restart: what came before is of no use
            self.history, self.curvature = [], None
        if len(self.history) == 2:
            # Sound is a small part of an audio-video latent, so each stream is judged by itself.
            pair = self._line(sigma), direction
            split = shapes and len(shapes) > 1
            streams = zip(*(comfy.utils.unpack_latents(t, shapes) for t in pair), strict=True) if split else [pair]
            error = float(torch.stack([relative_change(*stream) for stream in streams]).max())
            self.curvature = error / self._reach(sigma)
        self.history = [*self.history[-1:], (sigma, direction)]

    def serve(self, call: Call) -> Tensor:
        x, sigma = call.args[0], call.sigma
        if (
            self.curvature is not None
            and 0 < sigma < self.history[-1][0]
            and call.decide(self.curvature * self._reach(sigma))
        ):
            return x - sigma * self._line(sigma)
        denoised = call.compute()
        if sigma > 0:
            self._learn(sigma, (x - denoised) / sigma, call.kwargs.get("latent_shapes"))
        return denoised


def forecast(call: Call) -> Tensor:
    return call.track(_Track).serve(call)
