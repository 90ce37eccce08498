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
        self.drift = 0.0  # each skipped step's size times its reach, since the last computed one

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

    def _correction(self, call: Call, direction: Tensor) -> Tensor | None:
        """What to add to this step's direction, to take back the error of the skipped steps before it.

        A parabola through three computed steps says how far off the line was in each of them."""
        drift, self.drift = self.drift, 0.0
        if not drift or call.sigma >= self.history[-1][0] or (size := call.run.step_size(call.sigma)) <= 0:
            return None
        return (direction - self._line(call.sigma)) * (drift / (size * self._reach(call.sigma)))

    def serve(self, call: Call) -> Tensor:
        x, sigma = call.args[0], call.sigma
        if (
            self.curvature is not None
            and 0 < sigma < self.history[-1][0]
            and call.decide(self.curvature * self._reach(sigma))
        ):
            if call.run.settings.corrector:
                self.drift += call.run.step_size(sigma) * self._reach(sigma)
            return x - sigma * self._line(sigma)
        denoised = call.compute()
        if sigma <= 0:
            return denoised
        correction = self._correction(call, direction := (x - denoised) / sigma)
        self._learn(sigma, direction, call.kwargs.get("latent_shapes"))
        return denoised if correction is None else denoised - sigma * correction


def forecast(call: Call) -> Tensor:
    return call.track(_Track).serve(call)
