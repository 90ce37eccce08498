"""Narrow VAEs with random weights. The host's own `VAE` detects and builds each, so it has its true ratios."""

import contextlib
from unittest import mock

import comfy.sd
import torch
from comfy.ldm.hunyuan_video import vae_refiner
from comfy.ldm.lightricks.vae import causal_video_autoencoder as ltx
from comfy.ldm.modules.diffusionmodules import model as diffusion
from comfy.ldm.wan import vae as wan
from comfy.ldm.wan import vae2_2 as wan22

_NARROW = {"ch": 32, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1}
_HALVES = {diffusion.Encoder: _NARROW, diffusion.Decoder: _NARROW}
_REFINER = {"block_out_channels": [8, 16, 32, 32, 64], "num_res_blocks": 1}
_WAN = {"decoder.middle.0.residual.0.gamma": (1,)}
_LTX = {"decoder.up_blocks.0.res_blocks.0.conv1.conv.weight": (512,)}


def _ltx(timesteps, padding):
    blocks = [["res_x", {"num_layers": 1}], *[["compress_all", {}]] * 3, ["res_x", {"num_layers": 1}]]
    config = {"dims": 3, "latent_channels": 128, "blocks": blocks, "norm_layer": "pixel_norm", "patch_size": 4}
    config |= {"encoder_base_channels": 16, "decoder_base_channels": 16, "latent_log_var": "uniform"}
    return {ltx.VideoVAE: {"config": config | {"timestep_conditioning": timesteps, "spatial_padding_mode": padding}}}


# The shapes by which the host knows each, and the arguments that make it narrow.
VAES = {
    "sd": ({"decoder.conv_in.weight": (512, 4), "post_quant_conv.weight": (4, 4)}, _HALVES),
    "flux": ({"decoder.conv_in.weight": (512, 16)}, _HALVES),
    "flux2": ({"decoder.conv_in.weight": (512, 32), "post_quant_conv.weight": (1, 32), "bn.running_mean": ()}, _HALVES),
    "wan": (
        _WAN | {"decoder.head.0.gamma": (96,), "encoder.conv1.weight": (1, 3), "decoder.head.2.weight": (3,)},
        {wan.WanVAE: {"dim": 12, "num_res_blocks": 1}},
    ),
    "wan22": (
        _WAN | {"decoder.upsamples.0.upsamples.0.residual.2.weight": (1,)},
        {wan22.WanVAE: {"dim": 8, "dec_dim": 8, "num_res_blocks": 1}},
    ),
    "hunyuan_video": ({"decoder.conv_in.conv.weight": (1, 16), "post_quant_conv.weight": (16, 16)}, _HALVES),
    "hunyuan_video15": (
        {"decoder.conv_in.conv.weight": (1, 32)},
        {vae_refiner.Encoder: _REFINER, vae_refiner.Decoder: _REFINER},
    ),
    "ltx": (_LTX, _ltx(False, "zeros")),
    "ltx_with_timesteps": (_LTX, _ltx(True, "reflect")),
}  # fmt: skip


def _randomise(network, *_, **__):
    generator = torch.Generator().manual_seed(0)
    for name, tensor in network.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        is_matrix = tensor.ndim > 1 and "gamma" not in name
        tensor.copy_(0.7 * noise * noise[0].numel() ** -0.5 if is_matrix else noise / 10 + ("bias" not in name))
    return [], []


def random_vae(name, narrow=True, dtype=torch.float32):
    shapes, arguments = VAES[name]
    shapes = shapes | {"encoder.down.2.downsample.conv.weight": (1,)}  # without it, SD's is the x4 upscaler's

    def overriding(build, changes):
        return lambda self, **given: build(self, **given | changes)

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(torch.nn.Module, "load_state_dict", _randomise))
        for kind, changes in arguments.items() if narrow else ():
            patches.enter_context(mock.patch.object(kind, "__init__", overriding(kind.__init__, changes)))
        return comfy.sd.VAE({key: torch.empty(shape) for key, shape in shapes.items()}, dtype=dtype)
