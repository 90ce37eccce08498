"""A VAE that shares the network and the patcher of the one that came in. The host's own methods still load, batch
and tile, with the hooks in place wherever those have passed the self-check."""

from __future__ import annotations

import copy
import functools
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ....profiling.private_names import is_compiled
from ...host import other_packs
from ...host.module_hooks import hooked
from ...host.preparing import load_once
from ...host.progress_text import show_progress
from ...host.torch_modules import class_name
from ...host.transfers import touched_bytes
from ...kernels.selfcheck import Trial, rehearse, self_check
from ..conv_layers import hooks_for
from .probe import allowed_bytes, probe_for, probe_shape, size_class

DECODERS = (
    "comfy.ldm.modules.diffusionmodules.model.Decoder",  # Stable Diffusion's and FLUX's
    "comfy.ldm.wan.vae.Decoder3d",  # also Qwen-Image's
    "comfy.ldm.wan.vae2_2.Decoder3d",
    "comfy.ldm.hunyuan_video.vae_refiner.Decoder",
    "comfy.ldm.lightricks.vae.causal_video_autoencoder.Decoder",
)
# Between two whole networks that round to bfloat16 at other places. One wrong layer is off by far more.
MAX_ERROR = {"decoder": 0.02, "encoder": 0.05}
_TILED = ("decode_tiled_", "decode_tiled_3d")  # what `decode` falls back on


def _decoded_values(vae: Any, samples: Tensor) -> int:
    frames = vae.upscale_ratio[0](samples.shape[2]) if vae.temporal_compression_decode() else 1
    return int(3 * len(samples) * frames * math.prod(samples.shape[-2:]) * vae.spacial_compression_decode() ** 2)


def _fits_on_the_device(vae: Any, samples: Tensor) -> bool:
    """Whether the frames need less memory than the network has just freed, which is about half of the host's
    estimate. The host holds them once as computed and twice in float32."""
    if getattr(vae.first_stage_model, "comfy_has_chunked_io", False) or samples.ndim != vae.latent_dim + 2:
        return False  # LTX writes each chunk straight to main memory
    needed = _decoded_values(vae, samples) * (vae.vae_dtype.itemsize + 8)
    return bool(needed <= vae.memory_used_decode(samples.shape, vae.vae_dtype) / 3)


def _copied_to(room: Tensor, frames: Tensor) -> Tensor:
    """In their own layout. A VAE with other than three channels has no use for the room."""
    if room.nbytes != frames.nbytes:
        return frames.to(room.device)
    layout = torch.empty_like(frames, device="meta").stride()
    return room.view(frames.dtype).as_strided(frames.shape, layout).copy_(frames)


def _decode(stock: Any, vae: Any, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The host copies the frames twice into main memory, and makes three passes over them there, which is half of a
    Wan decode. Here it does that on the device, and they are copied once."""
    if vae.output_device == vae.device or not _fits_on_the_device(vae, samples):
        return stock(vae, samples, *args, **kwargs)
    on_device = copy.copy(vae)
    on_device.output_device = vae.device
    vars(on_device).update({name: getattr(vae, name) for name in _TILED})  # tiles still gather in main memory
    with ThreadPoolExecutor(1) as thread:  # most of a copy's time would go into fresh pages
        room = thread.submit(touched_bytes, _decoded_values(vae, samples) * vae.vae_output_dtype().itemsize)
        frames = stock(on_device, samples, *args, **kwargs)
    return frames if frames.device == vae.output_device else _copied_to(room.result(), frames)


def _encode(stock: Any, vae: Any, pixels: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The host makes three passes over the frames in main memory before it sends them. Here they are sent first, if
    that takes less of the device than the network will."""
    if vae.latent_dim != 3 or pixels.ndim != 4 or getattr(vae.first_stage_model, "comfy_has_chunked_io", False):
        return stock(vae, pixels, *args, **kwargs)
    if 3 * pixels.nbytes > allowed_bytes(vae, "encoder", pixels.shape) / 3:
        return stock(vae, pixels, *args, **kwargs)
    on_device = copy.copy(vae)
    on_device.process_input = lambda frames: vae.process_input(frames.to(vae.device))
    return stock(on_device, pixels, *args, **kwargs)


def _hooked_call(vae: Any, half: str, method: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    with hooked(hooks_for(list(getattr(vae.first_stage_model, half).modules()), vae.device).items(), depth=0):
        return method(vae, *args, **kwargs)


def _quick(vae: Any, stock: Any, half: str, method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """What takes the place of one of the stock class's methods."""
    on_device = {stock.decode: _decode, stock.encode: _encode}.get(method)
    return partial(_hooked_call, vae, half, partial(on_device, method) if on_device else method)


def _trial(vae: Any, stock: Any, half: str, shape: tuple[int, ...]) -> Trial:
    probe, plain = probe_for(half, shape), stock.decode if half == "decoder" else stock.encode

    def seeded(call: Callable[[Tensor], Tensor]) -> Tensor:
        """LTX's decoder draws noise. Both sides get the same, and the real call gets what it would have got."""
        own = [] if vae.device.type == "cpu" else [vae.device]
        with torch.random.fork_rng(own, device_type=vae.device.type if own else "cuda"):
            return call(probe)

    is_video, _ = size_class(half, shape)
    ours, theirs = partial(seeded, _quick(vae, stock, half, plain)), partial(seeded, partial(plain, vae))
    return Trial(
        [(ours(), theirs())], ours, theirs, calls=1 if is_video else 2, allowed_bytes=allowed_bytes(vae, half, shape)
    )


def _is_proven(vae: Any, stock: Any, half: str, given: Tensor, tile: int | None) -> bool:
    network = getattr(vae.first_stage_model, half)
    modules = list(network.modules())
    is_wrapped = is_compiled(network)
    if is_wrapped or other_packs.is_patched(modules) or other_packs.has_own_logic(modules):
        refusal: str | None = "another node has hooked, compiled or replaced one of its layers"
    else:
        shape = probe_shape(vae, half, given.shape, tile)
        case = class_name(network), len(modules), vae.model_size(), vae.vae_dtype, size_class(half, shape)
        with comfy.model_management.cuda_device_context(vae.device):
            trial = partial(_trial, vae, stock, half, shape)
            check = partial(self_check, f"VAE {half}", trial, MAX_ERROR[half], vae.device, case, device_only=False)
            rehearse(check, vae.device)
            verdict = check()
        refusal = verdict.refusal
    if refusal:
        logging.warning(text := f"Dyno Fast VAE stepped aside, and the stock {half} ran: {refusal}.")
        show_progress(text)
    return refusal is None


@functools.cache
def _fast_class(stock: Any) -> type:
    def run(vae: Any, half: str, method: Any, given: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if not _is_proven(vae, stock, half, given, kwargs.get("tile_x")):
            return method(vae, given, *args, **kwargs)
        return load_once(vae.patcher, partial(_quick(vae, stock, half, method), given, *args, **kwargs))

    class FastVAE(stock):
        is_dynos = True

        # The first argument has the host's name, since callers may pass it by that.
        def decode(self, samples_in: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return run(self, "decoder", stock.decode, samples_in, *args, **kwargs)

        def decode_tiled(self, samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return run(self, "decoder", stock.decode_tiled, samples, *args, **kwargs)

        def encode(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return run(self, "encoder", stock.encode, pixel_samples, *args, **kwargs)

        def encode_tiled(self, pixel_samples: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return run(self, "encoder", stock.encode_tiled, pixel_samples, *args, **kwargs)

    return FastVAE


def is_supported(vae: Any) -> bool:
    return class_name(getattr(getattr(vae, "first_stage_model", None), "decoder", None)) in DECODERS


def fast_vae(vae: Any) -> Any:
    """Any other than a supported one is given back."""
    if not is_supported(vae) or getattr(vae, "is_dynos", False):
        return vae
    fast = copy.copy(vae)
    fast.__class__ = _fast_class(vae.__class__)
    return fast
