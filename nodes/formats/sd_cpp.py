"""Undoes what stable-diffusion.cpp does to names and shapes. Its files have no metadata, so nothing says that it
wrote one; each rule here leaves other files alone.

Only shapes that ComfyUI's detection reads are put right here. Once the network is known, the rest follow from it.
"""

from __future__ import annotations

import re
from dataclasses import replace

import comfy.utils
import torch

from ..kernels.packed_weight import PackedWeight
from .errors import BadFile
from .marked_layer import as_vector
from .state import Value, as_dense, concatenate, take_rows

# GGML drops leading axes of length 1. These have one, and this many axes in all.
_AXES = {"pos_embed": 3, "positional_encoding": 3, "img_emb.emb_pos": 3, "txtfusion.projector.weight": 2}
_LINEAR_CONTEXTS = (1024, 1280, 2048)  # the text widths of SD2, SVD and SDXL
_ENCODER = re.compile(r"(text_encoders\.\w+\.(transformer\.)?|cond_stage_model\.(1\.)?transformer\.)")


def _apply_scales(values: dict[str, Value]) -> None:
    """From a scaled FP8 file it quantises the bare codes, and keeps the scales beside them."""
    scales = [name for name in values if name.endswith((".weight_scale", ".scale_weight"))]
    for name in scales:
        layer = name.rpartition(".")[0]
        weight = values.get(f"{layer}.weight")
        if isinstance(weight, PackedWeight):
            segment = replace(
                weight.segments[0], row_scale=as_vector(name, as_dense(values.pop(name)), weight.shape[0])
            )
            values[f"{layer}.weight"] = replace(weight, segments=(segment,))
        elif weight is not None and weight.is_floating_point() and weight.ndim:
            scale = as_vector(name, as_dense(values.pop(name)), len(weight))
            values[f"{layer}.weight"] = weight.float() * scale.view(-1, *[1] * (weight.ndim - 1))
        for unused in ("input_scale", "scale_input"):
            values.pop(f"{layer}.{unused}", None)
    if scales:
        values.pop("scaled_fp8", None)


def _fuse_parts(values: dict[str, Value]) -> None:
    """It renames diffusers' q, k and v to `qkv.weight`, `qkv.weight.1` and `qkv.weight.2`, and moves no value."""
    split = [name[:-2] for name in values if name.endswith((".weight.1", ".bias.1")) and name[:-2] in values]
    for name in split:
        parts = [values.pop(part) for part in (name, f"{name}.1", f"{name}.2", f"{name}.3") if part in values]
        if len({tuple(part.shape[1:]) for part in parts}) > 1:
            raise BadFile(f"is damaged: the parts of {name} do not fit together")
        values[name] = concatenate(parts)
    if any(name.startswith("double_blocks.") for name in split):  # so FLUX's last modulation is in diffusers' order
        for name in values.keys() & {f"final_layer.adaLN_modulation.1.{part}" for part in ("weight", "bias")}:
            values[name] = take_rows(values[name], comfy.utils.swap_scale_shift(torch.arange(values[name].shape[0])))


def _restore_axes(values: dict[str, Value]) -> None:
    for name, value in values.items():
        if len(value.shape) + 1 == _AXES.get(name):
            values[name] = as_dense(value)[None]
        bias = values.get(name.removesuffix("weight") + "bias") if name.endswith(".weight") else None
        if bias is None or len(bias.shape) != 1 or not (rows := bias.shape[0]):
            continue
        if len(value.shape) == 4 and value.shape[0] > rows and value.shape[0] % rows == 0:
            values[name] = as_dense(value).unflatten(0, (rows, -1))  # a 3-D convolution's first two axes were merged
        elif rows == 1 and len(value.shape) == 1 and value.shape[0] > 1:
            values[name] = as_dense(value)[None]


def _restore_projections(values: dict[str, Value]) -> None:
    """Until late 2025 it stored every UNet's `proj_in` and `proj_out` as convolutions, which only SD1's are."""
    keys = [value for name, value in values.items() if re.match(r"input_blocks\..*\.attn2\.to_k\.weight", name)]
    if keys and keys[0].shape[-1] in _LINEAR_CONTEXTS:
        for name, value in values.items():
            if name.endswith((".proj_in.weight", ".proj_out.weight")) and value.shape[2:] == (1, 1):
                values[name] = as_dense(value).flatten(1)


def to_comfy(values: dict[str, Value]) -> dict[str, Value]:
    for undo in (_apply_scales, _fuse_parts, _restore_axes, _restore_projections):
        undo(values)
    return values


def text_encoder(values: dict[str, Value]) -> dict[str, Value]:
    """An encoder that it converted alone has the prefix that it would have in a whole checkpoint."""
    prefixes = {match and match[1] for match in map(_ENCODER.match, values)}
    if len(prefixes) == 1 and (prefix := prefixes.pop()):
        values = {name.removeprefix(prefix): value for name, value in values.items()}
    if "text_model.text_projection" in values:
        values["text_projection.weight"] = values.pop("text_model.text_projection")
    _apply_scales(values)
    return values
