"""Nunchaku files written by deepcompressor, the tool that wrote the published ones."""

import re

import torch
from deepcompressor.backend.nunchaku import convert

SHIFT = 0.171875
E2M1 = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6])
NEW_NAMES = {
    "smooth": "smooth_factor",
    "smooth_orig": "smooth_factor_orig",
    "lora_down": "proj_down",
    "lora_up": "proj_up",
}


def _half(tensor):
    return tensor.half().double()


def svdquant_layer(weight, bias, fp4, shifted=False, rank=32):
    """The stored tensors, and in float64 the weight and bias that the published formula gives them."""
    rows, cols = weight.shape
    smooth = _half(torch.rand(cols, generator=torch.Generator().manual_seed(rows + cols)) + 0.5)
    left, values, right = torch.linalg.svd(weight.float() * smooth.float(), full_matrices=False)
    up, down = _half(left[:, :rank] * values[:rank]), _half(right[:rank])
    groups = (weight.double() * smooth - up @ down).view(rows, -1, 16 if fp4 else 64)
    peaks = groups.abs().amax(dim=2, keepdim=True)
    if fp4:  # one scale a row when the layer is wide, as for fused projections, else one in all
        scale = _half((peaks.amax(dim=1, keepdim=True) if rows > cols else peaks.max().view(1, 1, 1)) / 6 / 16)
        subscale = (peaks / 6 / scale).float().to(torch.float8_e4m3fn).double()
        steps = scale * subscale
        rounded = E2M1[((groups / steps)[..., None] - E2M1).abs().argmin(dim=-1)] * steps
    else:
        scale, subscale = _half(peaks / 7), None
        rounded = (groups / scale).round() * scale
    shift = SHIFT if shifted and not fp4 else 0.0
    residual = rounded.view(rows, cols) / smooth
    dense = residual + up @ _half(down / smooth)
    # The calibration moves the shift into the bias before the converter sees it.
    given_bias = None if bias is None else (bias.double() - shift * dense.sum(dim=1)).half()
    stored = convert.convert_to_nunchaku_w4x4y16_linear_state_dict(
        rounded.view(rows, cols).half(),
        scale.view(len(scale), 1, -1, 1).half(),
        bias=given_bias,
        smooth=smooth.half(),
        lora=(down.half(), up.half()),
        shift=torch.tensor(shift) if shift else None,
        float_point=fp4,
        subscale=None if subscale is None else subscale.view(rows, 1, -1, 1).half(),
    )
    if bias is None:
        del stored["bias"]
    return stored, dense.float(), None if bias is None else _half(bias).float()


def _in_groups(weight):
    groups = weight.view(len(weight), -1, 64)
    scale = (groups.abs().amax(dim=2, keepdim=True) / 7).bfloat16().float()
    return ((groups / scale).round().clamp(-7, 7) * scale).view(weight.shape), scale


def awq_layer(weight, bias):
    (rows, cols), (rounded, scale) = weight.shape, _in_groups(weight)
    write = {
        6: convert.convert_to_nunchaku_w4x16_adanorm_zero_state_dict,
        3: convert.convert_to_nunchaku_w4x16_adanorm_single_state_dict,
    }[rows // cols]
    return write(rounded.half(), scale.view(rows, 1, -1, 1).half(), bias.half()), rounded, bias


def _flux_layers(flux2, singles, width=256):
    """Stored name -> the parts of ComfyUI's layers in it, as (layer, rows, columns)."""
    if flux2:
        double = {
            "attn.to_qkv": "img_attn.qkv", "attn.to_added_qkv": "txt_attn.qkv", "attn.to_out.0": "img_attn.proj",
            "attn.to_add_out": "txt_attn.proj", "ff.linear_in": "img_mlp.0", "ff.linear_out": "img_mlp.2",
            "ff_context.linear_in": "txt_mlp.0", "ff_context.linear_out": "txt_mlp.2",
        }  # fmt: skip
    else:
        double = {
            "qkv_proj": "img_attn.qkv", "qkv_proj_context": "txt_attn.qkv", "out_proj": "img_attn.proj",
            "out_proj_context": "txt_attn.proj", "mlp_fc1": "img_mlp.0", "mlp_fc2": "img_mlp.2",
            "mlp_context_fc1": "txt_mlp.0", "mlp_context_fc2": "txt_mlp.2", "norm1.linear": "img_mod.lin",
            "norm1_context.linear": "txt_mod.lin",
        }  # fmt: skip
    every, attn, layers = slice(None), "attn." if flux2 else "", {}
    for i in range(2):
        layers |= {f"transformer_blocks.{i}.{k}": [(f"double_blocks.{i}.{v}", every, every)] for k, v in double.items()}
    for i in range(singles):
        theirs, ours = f"single_transformer_blocks.{i}", f"single_blocks.{i}"
        layers[f"{theirs}.{attn}qkv_proj"] = [(f"{ours}.linear1", slice(3 * width), every)]
        layers[f"{theirs}.{attn}mlp_fc1"] = [(f"{ours}.linear1", slice(3 * width, None), every)]
        layers[f"{theirs}.{attn}out_proj"] = [(f"{ours}.linear2", every, slice(width))]
        layers[f"{theirs}.{attn}mlp_fc2"] = [(f"{ours}.linear2", every, slice(width, None))]
        if not flux2:
            layers[f"{theirs}.norm.linear"] = [(f"{ours}.modulation.lin", every, every)]
    return layers


def _layers(family, weights, skip_refiners):
    if family in ("flux", "flux2"):
        return _flux_layers(family == "flux2", sum(name.endswith("linear1.weight") for name in weights))
    if family == "z_image":
        blocks = [f"layers.{i}" for i in range(3)]
        blocks += [] if skip_refiners else [f"{kind}_refiner.{i}" for kind in ("noise", "context") for i in range(2)]
        fused = {
            "attention.to_qkv": ["attention.qkv"],
            "attention.to_out.0": ["attention.out"],
            "feed_forward.net.0.proj": ["feed_forward.w3", "feed_forward.w1"],
            "feed_forward.net.2": ["feed_forward.w2"],
        }
    else:
        blocks = [f"transformer_blocks.{i}" for i in range(3)]
        plain = "attn.to_out.0 attn.to_add_out img_mlp.net.0.proj img_mlp.net.2 txt_mlp.net.0.proj txt_mlp.net.2"
        fused = {name: [name] for name in [*plain.split(), "img_mod.1", "txt_mod.1"]}
        fused["attn.to_qkv"] = [f"attn.to_{x}" for x in "qkv"]
        fused["attn.add_qkv_proj"] = [f"attn.add_{x}_proj" for x in "qkv"]
    return {
        f"{block}.{theirs}": [(f"{block}.{name}", slice(None), slice(None)) for name in ours]
        for block in blocks
        for theirs, ours in fused.items()
    }


def nunchaku_model(family, weights, fp4, diffusers_weights, skip_refiners=True):
    """The stored tensors, and ComfyUI's dense weights for them. `diffusers_weights` supplies the layers
    that stay dense."""
    dense, tensors = {name: weight.clone() for name, weight in weights.items()}, {}
    for stored_name, parts in _layers(family, weights, skip_refiners).items():
        weight = torch.cat([weights[f"{layer}.weight"][rows, cols] for layer, rows, cols in parts])
        bias = None
        if f"{parts[0][0]}.bias" in weights:
            bias = torch.cat([weights[f"{layer}.bias"][rows] for layer, rows, _ in parts])
            bias = bias / 2 if parts[0][0].endswith("linear2") else bias  # its two halves are summed
        if re.search(r"norm\w*\.linear|_mod\.1", stored_name):
            stored, weight, _ = awq_layer(weight, bias)
        else:
            after_gelu = family in ("flux", "qwen_image") and stored_name.endswith(("fc2", "net.2"))
            stored, weight, _ = svdquant_layer(weight, bias, fp4, after_gelu)
        names = {} if family == "flux" else NEW_NAMES
        tensors |= {f"{stored_name}.{names.get(part, part)}": tensor for part, tensor in stored.items()}
        for (layer, rows, cols), piece in zip(parts, weight.chunk(len(parts)), strict=True):
            dense[f"{layer}.weight"][rows, cols] = piece
    for name, tensor in diffusers_weights.items():
        in_block = re.match(r"(layers|\w*transformer_blocks)\.", name) or ("_refiner." in name and not skip_refiners)
        if not in_block or re.search(r"norm_?(added_)?[qk12]\.weight|adaLN", name):
            tensors[name.replace(".attn.norm", ".norm") if family == "flux" else name] = tensor
    # Nunchaku gives every Z-Image block diffusers' SwiGLU, whose gate is the second half, even a dense one.
    for block in [name.removesuffix(".w1.weight") for name in tensors if name.endswith("feed_forward.w1.weight")]:
        w1, w2, w3 = (tensors.pop(f"{block}.w{n}.weight") for n in (1, 2, 3))
        tensors |= {f"{block}.net.0.proj.weight": torch.cat([w3, w1]), f"{block}.net.2.weight": w2}
    return tensors, dense


def _plain_awq_layer(weight, bias):
    (rows, cols), (rounded, scale) = weight.shape, _in_groups(weight)
    codes, scales, zeros, _ = convert.convert_to_nunchaku_w4x16_linear_weight(
        rounded.half(), scale.view(rows, 1, -1, 1).half()
    )
    stored = {
        "qweight": codes,
        "wscales": scales[: cols // 64],
        "wzeros": zeros[: cols // 64],
    }  # Lite does not pad them
    return stored | ({} if bias is None else {"bias": bias.half()}), rounded


def lite_model(diffusers_weights, fp4, interleaved=False, split=False):
    """Nunchaku Lite swaps each of diffusers' layers in place. The stored tensors, and diffusers' dense weights.
    With a manifest, modulation may be `interleaved` as Nunchaku's is, and FLUX's `proj_out` may be `split`."""
    tensors, dense = dict(diffusers_weights), dict(diffusers_weights)
    for name, weight in diffusers_weights.items():
        modulation = re.search(r"norm\w*\.linear\.|_mod\.1\.|modulation(_\w+)?\.(linear|0)\.", name)
        if weight.ndim != 2 or not (modulation or re.match(r"(layers|\w*transformer_blocks)\.", name)):
            continue
        layer = name.removesuffix(".weight")
        bias, _ = tensors.pop(f"{layer}.bias", None), tensors.pop(name)
        if modulation and interleaved and "blocks." in name:
            stored, dense[name], _ = awq_layer(weight, bias)
        elif modulation:
            stored, dense[name] = _plain_awq_layer(weight, bias)
        elif split and layer.endswith(".proj_out"):
            halves = svdquant_layer(weight[:, :256], None, fp4), svdquant_layer(weight[:, 256:], bias, fp4)
            stored = {
                f"linears.{i}.{NEW_NAMES.get(k, k)}": t for i, half in enumerate(halves) for k, t in half[0].items()
            }
            dense[name] = torch.cat([half[1] for half in halves], dim=1)
        else:
            stored, dense[name], _ = svdquant_layer(weight, bias, fp4)
        tensors |= {f"{layer}.{NEW_NAMES.get(part, part)}": t for part, t in stored.items() if "orig" not in part}
    return tensors, dense
