"""Finds the layers of a VAE or a UNet that have a quicker equal, and gives a hook for each. No weight is changed or
kept."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor, nn

from ..host import cards
from ..host.module_hooks import Hook
from ..host.torch_modules import class_name, convolved, frames_before, has_its_own_convolution
from ..kernels import vae as reference
from ..kernels.backends import runs_triton
from ..kernels.selfcheck import MAX_KERNEL_ERROR, Trial, kernel_trial, random_source, self_check

_STABLE_DIFFUSION = "comfy.ldm.modules.diffusionmodules.model"  # also SDXL's, FLUX's, FLUX.2's and HunyuanVideo's
_LTX = "comfy.ldm.lightricks.vae"
_OPERATIONS = ("comfy.ops.disable_weight_init", "comfy.ops.manual_cast")
_GROUP_NORMS, _CONVOLUTIONS = ([f"{ops}.{layer}" for ops in _OPERATIONS] for layer in ("GroupNorm", "Conv2d"))
_CAUSAL_CONV = "comfy.ldm.wan.vae.CausalConv3d"
_PIXEL_NORM = f"{_LTX}.pixel_norm.PixelNorm"
_RMS_NORMS = ("comfy.ldm.wan.vae.RMS_norm", "comfy.ldm.hunyuan_video.vae_refiner.RMS_norm")
_LEAST_SQUARED_LENGTH = 1e-24  # that `normalize` divides by
# The layers of Wan 2.1's VAE at full resolution, which take half of its time in cuDNN.
_FULL_RESOLUTION = {"in_channels": 96, "out_channels": 96, "kernel_size": (3, 3, 3), "padding": (0, 1, 1)}
_FULL_RESOLUTION |= {"stride": (1, 1, 1), "dilation": (1, 1, 1), "groups": 1}
_RACED_SIDE = 256  # pixels: enough to fill a GPU, and no larger than the tiles that the host falls back on


def _kernels() -> Any:
    from ..kernels import vae_triton

    return vae_triton


@contextmanager
def _weights(module: Any, x: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """On the device and patched, wherever the host keeps them."""
    weight, bias, stream = comfy.ops.cast_bias_weight(module, x, offloadable=True)
    try:
        yield weight, bias
    finally:
        comfy.ops.uncast_bias_weight(module, weight, bias, stream)


def _is_norm(module: Any) -> bool:
    name = class_name(module)
    if name in _RMS_NORMS:
        return getattr(module, "channel_first", True) and getattr(module, "bias", None) is None
    return (name in _GROUP_NORMS and module.affine) or (name == _PIXEL_NORM and module.dim == 1)


def _activations(module: Any) -> list[tuple[nn.Module, nn.Module]]:
    """Each child whose result goes straight into a SiLU module and nowhere else, with that module."""
    name = class_name(module)
    if type(module) is nn.Sequential:
        pairs = list(pairwise(module))
    elif name == f"{_STABLE_DIFFUSION}.ResnetBlock":
        pairs = [(module.norm1, module.swish), (module.norm2, module.swish)]
    elif name == f"{_LTX}.causal_video_autoencoder.ResnetBlock3D" and not module.timestep_conditioning:
        pairs = [(module.norm1, module.non_linearity), (module.norm2, module.non_linearity)]
    else:
        return []
    return [(first, second) for first, second in pairs if type(second) is nn.SiLU]


class _Norms:
    """A norm applies the activation too, and the activation then lets that tensor pass."""

    activated: Callable[[], Tensor | None] | None = None

    def norm(self, module: Any, silu: bool, _: Any, x: Tensor) -> Tensor:
        if isinstance(module, nn.GroupNorm):
            with _weights(module, x) as (weight, bias):
                out = _kernels().group_norm(x, module.num_groups, weight, bias, module.eps, silu)
        elif hasattr(module, "gamma"):
            out = _kernels().channel_norm(x, module.gamma.to(x), _LEAST_SQUARED_LENGTH / x.shape[1], silu)
        else:
            out = _kernels().channel_norm(x, None, module.eps, silu)
        self.activated = weakref.ref(out) if silu else None
        return out

    def activation(self, proceed: Callable[..., Tensor], x: Tensor) -> Tensor:
        return x if self.activated and self.activated() is x else proceed(x)


def _norm_hooks(modules: list[nn.Module]) -> dict[nn.Module, Hook]:
    norms, after = _Norms(), {first: silu for module in modules for first, silu in _activations(module)}
    hooks: dict[nn.Module, Hook] = {}
    for norm in filter(_is_norm, modules):
        hooks[norm] = partial(norms.norm, norm, norm in after)
        if norm in after:
            hooks[after[norm]] = norms.activation
    return hooks


def _is_plain_conv(module: Any) -> bool:
    is_stock = class_name(module) in _CONVOLUTIONS and not has_its_own_convolution(module)
    return is_stock and module.padding_mode == "zeros"


def _conv_after_doubling(module: Any) -> nn.Module | None:
    """The convolution, if the module only doubles each pixel and convolves that."""
    if class_name(module) == f"{_STABLE_DIFFUSION}.Upsample" and module.with_conv:
        scale, conv = module.scale_factor, module.conv
    elif type(module) is nn.Sequential and len(module) == 2 and type(module[0]) is nn.Upsample:
        scale, conv = module[0].scale_factor if module[0].mode.startswith("nearest") else None, module[1]
    else:
        return None
    if scale not in (2, (2, 2)) or not _is_plain_conv(conv):
        return None
    form = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
    return conv if form == ((3, 3), (1, 1), (1, 1), (1, 1), 1) else None


def _upsample(conv: nn.Module, proceed: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A call that asks for more is left to the host. Its fused FLUX.2 decoder passes `out`, a part of one buffer that
    also holds `x`, and sets aside no memory for a second result."""
    if any(value is not None for value in (*args, *kwargs.values())):
        return proceed(x, *args, **kwargs)
    with _weights(conv, x) as (weight, bias):
        if runs_triton(x.device):
            return _kernels().add_bias(reference.upsampled_conv(x, weight), bias)
        return reference.upsampled_conv(x, weight, bias)


def _conv(conv: Any, proceed: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """cuDNN leaves the bias to PyTorch, which takes half as long over it as cuDNN does over the convolution."""
    if args or kwargs:
        return _channels_last(proceed, x, *args, **kwargs)
    comfy.model_management.throw_exception_if_processing_interrupted()
    with _weights(conv, x) as (weight, bias):
        x = x.contiguous(memory_format=torch.channels_last)
        out = nn.functional.conv2d(x, weight, None, conv.stride, conv.padding, conv.dilation, conv.groups)
        return _kernels().add_bias(out, bias)


def _is_causal_conv(module: Any) -> bool:
    is_stock = class_name(module) == _CAUSAL_CONV and not has_its_own_convolution(module)
    return is_stock and frames_before(module) is not None


def _joined(conv: Any, x: Tensor, carried: Tensor | None) -> Tensor:
    """With the frames that came before in front, or zeros."""
    if not (before := frames_before(conv)):
        return x
    frames = [part.movedim(1, -1) for part in (carried, x) if part is not None]
    if (missing := before + x.shape[2] - sum(part.shape[1] for part in frames)) > 0:
        frames.insert(0, x.new_zeros((len(x), missing, *frames[0].shape[2:])))
    return torch.cat(frames, dim=1).movedim(-1, 1)


def _by_cudnn(conv: Any, joined: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out = convolved(conv, joined.contiguous(memory_format=torch.channels_last_3d), weight)
    return _kernels().add_bias(out, bias)


def _by_triton(x: Tensor, carried: Tensor | None, weight: Tensor, bias: Tensor) -> Tensor:
    from ..kernels.causal_conv_triton import causal_conv

    return causal_conv(x, carried, weight, bias)


def _beats_cudnn(conv: Any, x: Tensor) -> bool:
    """Whether Dyno's own kernel fits this layer, and has won its race on this GPU."""
    fits = all(getattr(conv, name) == value for name, value in _FULL_RESOLUTION.items())
    if not fits or frames_before(conv) != 2 or conv.bias is None:
        return False
    if x.dtype.itemsize != 2 or cards.capability(x.device) < (8, 0):  # Triton would use no tensor cores
        return False

    def baseline(frames: Tensor, carried: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return _by_cudnn(conv, _joined(conv, frames, carried), weight, bias)

    def trial() -> Trial:
        noise = random_source(x.device, x.dtype)
        frames, carried = (noise(1, 2, _RACED_SIDE, _RACED_SIDE, 96).movedim(-1, 1) for _ in range(2))
        return kernel_trial(_by_triton, baseline, frames, carried, noise(96, 96, 3, 3, 3), noise(96))

    return not self_check("video convolution", trial, MAX_KERNEL_ERROR, x.device, x.dtype).refusal


def _causal_conv(
    conv: Any, proceed: Callable[..., Tensor], x: Tensor, cache_x: Tensor | None = None, **more: Any
) -> Tensor:
    """Wan's, which also reads the frames that came before `x`. It is given them, or their place in a list, from which
    it takes them so that they are freed as soon as may be."""
    is_listed = more.keys() == {"cache_list", "cache_idx"}
    carried = more["cache_list"][more["cache_idx"]] if is_listed else cache_x
    if (more and not is_listed) or (carried is None and x.shape[2] == 1):  # for one frame the host trims the weight
        return _channels_last(proceed, x, cache_x, **more)
    comfy.model_management.throw_exception_if_processing_interrupted()
    carried = None if carried is None else carried.to(x.device)
    if is_listed:
        more["cache_list"][more["cache_idx"]] = None
    if _beats_cudnn(conv, x):
        with _weights(conv, x) as (weight, bias):
            return _by_triton(x, carried, weight, bias)
    x, carried = _joined(conv, x, carried), None
    with _weights(conv, x) as (weight, bias):
        return _by_cudnn(conv, x, weight, bias)


def _channels_last(proceed: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """cuDNN computes in this format, and transposes any other on the way in and on the way out."""
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return proceed(x.contiguous(memory_format=layout), *args, **kwargs)


def _pads_by_copying(module: nn.Module) -> bool:
    """PyTorch's replicating and reflecting pads would undo channels-last before every convolution."""
    is_carried = class_name(module) == f"{_STABLE_DIFFUSION}.CarriedConv3d"
    return is_carried or getattr(module, "padding_mode", "zeros") != "zeros"


def hooks_for(modules: list[nn.Module], device: torch.device) -> dict[nn.Module, Hook]:
    """`modules` has the layers, and the modules that hold them."""
    hooks = _norm_hooks(modules) if runs_triton(device) else {}
    hooks |= {module: partial(_upsample, conv) for module in modules if (conv := _conv_after_doubling(module))}
    if not any(map(_pads_by_copying, modules)):
        hooks |= {module: _channels_last for module in modules if isinstance(module, (nn.Conv2d, nn.Conv3d))}
        for conv in modules if runs_triton(device) else ():
            if _is_plain_conv(conv):
                hooks[conv] = partial(_conv, conv)
            elif _is_causal_conv(conv):
                hooks[conv] = partial(_causal_conv, conv)
    return hooks
