"""`first_block` for a UNet, after DeepCache. Its outermost level runs in every step. If what that hands down has barely
changed since the last computed step, the levels below are taken to hand up what they did then.

The outermost level carries the noise to the output, so a sampler may add new noise in every step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from comfy.ldm.modules.diffusionmodules.openaimodel import Downsample, UNetModel, Upsample
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import avg_pool2d

from ...blocks.hooks import Depth
from ...host.module_hooks import hooked
from .run import Call, read_later

WINDOW = 3  # features are compared as means over squares this wide, in which new noise mostly cancels


def deep_layers(network: Module) -> list[Module]:
    """From the first downsampling to the last upsampling, in the order in which they run. Empty for other networks."""
    if not isinstance(network, UNetModel):
        return []
    groups = (*network.input_blocks, network.middle_block or (), *network.output_blocks)
    layers = [layer for group in groups for layer in group]
    downs, ups = ([i for i, layer in enumerate(layers) if isinstance(layer, kind)] for kind in (Downsample, Upsample))
    return layers[downs[0] : ups[-1] + 1] if downs and ups and layers[downs[0]].dims == 2 else []


@dataclass
class _Track:
    shallow: Tensor | None = None
    deep: Tensor | None = None


def _change(now: Tensor, before: Tensor) -> Tensor:
    """Squared, so that the new noise of several steps adds up."""
    return (now - before).square().mean() / before.square().mean()


def _blank(layer: Module, x: Tensor, output_shape: Any) -> Tensor:
    """Of the size of the layer's result. The network still adds to it and joins it, and so do other packs."""
    size = list(x.shape[2:])
    if isinstance(layer, Downsample):
        size = [-(-side // 2) for side in size]
    elif isinstance(layer, Upsample):
        size = output_shape[2:] if output_shape else [2 * side for side in size]
    shape = len(x), getattr(layer, "out_channels", x.shape[1]), *size
    return x if shape == x.shape else x.new_zeros(shape)


class _Pass:
    """One model call."""

    def __init__(self, layers: list[Module], call: Call) -> None:
        self.first, self.last, self.call = layers[0], layers[-1], call
        self.entries, self.skipping, self.found = 0, False, _Track()

    def _decide(self, x: Tensor) -> bool:
        now = self.found.shallow = avg_pool2d(x, WINDOW, ceil_mode=True).float()
        before = self.call.track(_Track).shallow
        if before is None or before.shape != now.shape:
            return self.call.decide(None)
        return self.call.decide(read_later(_change(now, before))())

    def layer(self, layer: Module, proceed: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if layer is self.first:
            self.entries += 1  # another pack may call the network more than once
            self.skipping = self.entries == 1 and self._decide(x)
        # Copies, since the network and other packs change features in place.
        if self.skipping and layer is self.last and (deep := self.call.track(_Track).deep) is not None:
            return deep.clone()
        if self.skipping:
            return _blank(layer, x, kwargs.get("output_shape"))
        result = proceed(x, *args, **kwargs)
        if layer is self.last:
            self.found.deep = result.clone()
        return result


def reusing_deep_features(layers: list[Module], call: Call) -> tuple[Tensor, bool]:
    """The call's answer, and whether the network ran other than once from end to end."""
    this_call = _Pass(layers, call)
    with hooked(((layer, partial(this_call.layer, layer)) for layer in layers), Depth.CACHE):
        output = call.compute()
    if this_call.skipping or not this_call.entries:
        return output, False
    is_regular, track = this_call.entries == 1 and this_call.found.deep is not None, call.track(_Track)
    track.shallow, track.deep = (this_call.found.shallow, this_call.found.deep) if is_regular else (None, None)
    return output, not is_regular
