"""A tiny UNet's ControlNet, and what other packs do to UNets. Each of `PATCHES` changes a clone of the model, and may
give settings for the sampler."""

import comfy.cldm.cldm
import comfy.controlnet
import comfy.model_management
import comfy.ops
import node_helpers
import nodes
import torch
from architectures import TINY
from comfy.ldm.modules.attention import optimized_attention
from comfy_extras.nodes_freelunch import FreeU_V2
from comfy_extras.nodes_model_downscale import PatchModelAddDownscale
from comfy_extras.nodes_pag import PerturbedAttentionGuidance

SDXL = TINY["sdxl"]


def noise(*shape, seed=5):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def controlnet(architecture=SDXL, seed=0, union=False):
    settings = architecture.config().unet_config | {"hint_channels": 3}
    settings |= {"union_controlnet_num_control_type": 8} if union else {}
    network = comfy.cldm.cldm.ControlNet(**settings, operations=comfy.ops.disable_weight_init)
    for number, (name, weight) in enumerate(network.state_dict().items()):
        values = noise(*weight.shape, seed=1000 * seed + number)
        weight.copy_(values * values[0].numel() ** -0.5 if weight.ndim > 1 else values / 20 + ("bias" not in name))
    return comfy.controlnet.ControlNet(network, load_device=comfy.model_management.get_torch_device())


def guided(*controlnets, strength=1.0, end=1.0, architecture=SDXL):
    """Settings for the sampler."""
    pair = architecture.conditioning(), architecture.conditioning(2)
    for each in controlnets:
        pair = nodes.ControlNetApplyAdvanced().apply_controlnet(*pair, each, noise(1, 64, 64, 3), strength, 0.0, end)
    return {"positive": pair[0], "negative": pair[1]}


def ip_adapter(model):
    """As that pack does: every cross-attention is replaced, and gains a second one, weighted by the noise level."""

    def attend(q, k, v, options):
        picture = noise(len(q), 4, q.shape[-1]).to(q)
        text, more = (optimized_attention(q, *pair, options["n_heads"]) for pair in ((k, v), (picture, picture)))
        return text + more * (1 + options["sigmas"][0].item() / 10)

    for place in (("input", 3), ("middle", 0), ("output", 0), ("output", 1)):
        for index in range(2):
            model.set_model_attn2_replace(attend, *place, index)
    return model, {}


def attention_couple(model):
    """Regional prompts by cross-attention: the batch is doubled before it, and blended by a mask after it."""

    def before(q, k, v, options):
        text = torch.cat([k, noise(*k.shape).to(k)])
        return torch.cat([q, q]), text, text

    def after(out, options):
        first, second = out.chunk(2)
        return torch.where(torch.arange(out.shape[1], device=out.device)[:, None] % 2 == 0, first, second)

    model.set_model_attn2_patch(before)
    model.set_model_attn2_output_patch(after)
    return model, {}


def keeping_results(model):
    """It keeps what it is shown, and takes views that need the stock order in memory."""
    kept = {}

    def blend(value, place):
        before, kept[place] = kept.get(place, value), value
        return (value.view(len(value), -1) + before.view(len(value), -1)).view(value.shape) / 2

    def start_afresh(patcher):
        kept.clear()

    model.set_model_input_block_patch(lambda h, options: blend(h, options["block"]))
    model.set_model_attn1_output_patch(lambda n, options: blend(n, (options["block"], options["block_index"])))
    model.add_callback("on_pre_run", start_afresh)
    return model, {}


def regional_masks(model):
    left = (torch.arange(8) < 4).float().expand(1, 8, 8)
    parts = (
        node_helpers.conditioning_set_values(SDXL.conditioning(seed), {"mask": mask, "mask_strength": 1.0})
        for seed, mask in ((1, left), (3, 1 - left))
    )
    return model, {"positive": [entry for part in parts for entry in part]}


def inpainting(model):
    return model, {"noise_mask": (torch.arange(8) < 5).float().expand(1, 1, 8, 8)}


def _each_convolution(model):
    return [layer for layer in model.model.diffusion_model.modules() if isinstance(layer, torch.nn.Conv2d)]


def circular_padding(model, around="apply_model"):
    """Only while the noise is high, as tiling packs allow."""

    def call(proceed, *args, **kwargs):
        for layer in _each_convolution(model):
            layer.padding_mode = "circular" if args[5]["sigmas"][0] > 1 else "zeros"
        return proceed(*args, **kwargs)

    model.add_wrapper(around, call)
    return model, {}


def tiling_one_way(model):
    def tiled(layer):
        def convolve(x, weight, bias):
            x = torch.nn.functional.pad(x, (*[layer.padding[1]] * 2, 0, 0), mode="circular")
            return torch.nn.functional.conv2d(x, weight, bias, layer.stride, (layer.padding[0], 0))

        return convolve

    for layer in _each_convolution(model):
        layer._conv_forward = tiled(layer)
    return model, {}


def annealed_text(model):
    """The text differs in every step, under the same conditioning's id."""

    def call(network, x, timesteps, context, *args, **kwargs):
        return network(x, timesteps, context.mul_(1 + timesteps[0] / 500), *args, **kwargs)

    model.add_wrapper("diffusion_model", call)
    return model, {}


PATCHES = {
    "IPAdapter": ip_adapter,
    "attention couple": attention_couple,
    "PAG": lambda model: (PerturbedAttentionGuidance.execute(model, 3.0).result[0], {}),
    "FreeU": lambda model: (FreeU_V2.execute(model, 1.3, 1.4, 0.9, 0.2).result[0], {}),
    "Deep Shrink": lambda model: (
        PatchModelAddDownscale.execute(model, 2, 2.0, 0.0, 0.5, True, "bicubic", "bicubic").result[0],
        {},
    ),
    "keeping results": keeping_results,
    "regional masks": regional_masks,
    "inpainting": inpainting,
    "circular padding": circular_padding,
    "circular padding, set later": lambda model: circular_padding(model, "diffusion_model"),
    "tiling one way": tiling_one_way,
    "annealed text": annealed_text,
}
