"""Nunchaku's SVDQuant and AWQ layers. Every tensor in them is stored in the order that one GPU
instruction wants; here they are put back in rows. Each permutation names the stored axes, outermost first."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..kernels import dequantise
from ..kernels.packed_weight import GELU_SHIFT, PackedWeight, Segment
from ..kernels.quantise import FP8
from .errors import BadFile

Layer = tuple[PackedWeight, Tensor | None]  # weight and bias


def _reorder(stored: Tensor, axes: str, wanted: str, **sizes: int) -> Tensor:
    names = axes.split()
    view = stored.reshape([sizes[name] if name in sizes else int(name.lstrip("nkr_")) for name in names])
    return view.permute([names.index(name) for name in wanted.split()]).contiguous()


# As stored, and in rows.
_VECTOR = "N n4 n_2 n2", "N n_2 n4 n2"
_WORDS = "N K n_8 n8 k4 n2 k2", "N n_8 n2 n8 K k2 k4"
_BYTE_SCALES = "N K n8 n4 n_4 k4", "N n_4 n4 n8 K k4"
_SCALES = "N K n8 n4 n_2 n2", "N n8 n_2 n4 n2 K"
_DOWN = "K R r8 k4 r2 k_2 k2", "R r2 r8 K k_2 k4 k2"
_UP = "N R n8 r4 n2 r_2 r2", "N n2 n8 R r_2 r4 r2"
_AWQ = "N K n4 k2 k4 k_2 k__2", "k_2 N n4 K k2 k__2 k4"


def _vector(stored: Tensor) -> Tensor:
    return _reorder(stored, *_VECTOR, N=stored.numel() // 16).view(-1)


def _codes(stored: Tensor) -> Tensor:
    rows, cols = stored.shape[0], stored.shape[1] * 2
    words = stored.reshape(-1).clone().view(torch.int32) if stored.data_ptr() % 4 else stored.view(torch.int32)
    return _reorder(words, *_WORDS, N=rows // 128, K=cols // 64).view(rows, -1).view(torch.uint8)


def _scales(stored: Tensor, rows: int, cols: int) -> Tensor:
    stored, axes = (stored.view(torch.uint8), _BYTE_SCALES) if stored.dtype.itemsize == 1 else (stored, _SCALES)
    return _reorder(stored, *axes, N=rows // 128, K=cols // 64).view(rows, -1)


def _factors(down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    (cols, rank), rows = down.shape, up.shape[0]
    return (
        _reorder(down, *_DOWN, K=cols // 16, R=rank // 16).view(rank, cols),
        _reorder(up, *_UP, N=rows // 16, R=rank // 16).view(rows, rank),
    )


def in_tiles(segment: Segment, smooth: Tensor, down: Tensor, up: Tensor, bias: Tensor | None) -> dict[str, Tensor]:
    """An SVDQuant segment as Nunchaku stores and multiplies it, by its names, in the type of `smooth`."""
    assert segment.scales is not None
    rows, cols, rank, fp4 = segment.rows, segment.cols, len(down), segment.codec != "int4"

    def tiled(tensor: Tensor, axes: tuple[str, str], **sizes: int) -> Tensor:
        return _reorder(tensor, axes[1], axes[0], **sizes or {"N": rows // 128, "K": cols // 64})

    scales = tiled(segment.scales, _BYTE_SCALES).view(FP8) if fp4 else tiled(segment.scales.to(smooth.dtype), _SCALES)
    vectors = {"smooth_factor": smooth, "wcscales": segment.row_scale, "bias": bias}
    return {
        "qweight": tiled(segment.codes.view(torch.int32), _WORDS).view(rows, -1).view(torch.int8),
        "wscales": scales.view(-1, rows),
        "proj_down": tiled(down, _DOWN, K=cols // 16, R=rank // 16).view(cols, rank),
        "proj_up": tiled(up, _UP, N=rows // 16, R=rank // 16).view(rows, rank),
    } | {
        name: tiled(vector.to(smooth.dtype), _VECTOR, N=len(vector) // 16).view(-1)
        for name, vector in vectors.items()
        if vector is not None
    }


def _require(name: str, parts: dict[str, Tensor], shapes: dict[str, Any], optional: tuple[str, ...]) -> None:
    for key, shape in shapes.items():
        if key not in parts and key not in optional:
            raise BadFile(f"lacks {name}.{key}")
        if key in parts and tuple(parts[key].shape) != shape:
            raise BadFile(f"is damaged: {name}.{key} has the shape {list(parts[key].shape)}, not {list(shape)}")
    if unknown := parts.keys() - shapes.keys():
        raise BadFile(f"has {name}.{min(unknown)}, which Dyno does not know", "Use a file as Nunchaku publishes them.")


def read_svdquant(name: str, parts: dict[str, Tensor], after_gelu: bool, device: torch.device) -> Layer:
    rows, cols = parts["qweight"].shape[0], parts["qweight"].shape[1] * 2
    fp4 = "wscales" in parts and parts["wscales"].dtype.itemsize == 1
    rank = parts["proj_down"].shape[-1] if "proj_down" in parts and parts["proj_down"].ndim else 0
    if not rows * cols or rows % 128 or cols % 128 or rank % 16:
        raise BadFile(f"is damaged: {name} is {rows} by {cols} with rank {rank}, sizes that Nunchaku never writes")
    if "wtscale" in parts:
        parts["wtscale"] = parts["wtscale"].reshape(-1)
    shapes = {
        "qweight": (rows, cols // 2), "wscales": (cols // (16 if fp4 else 64), rows), "smooth_factor": (cols,),
        "proj_down": (cols, rank), "proj_up": (rows, rank), "wcscales": (rows,), "wtscale": (1,), "bias": (rows,),
    }  # fmt: skip
    _require(name, parts, shapes, ("wcscales", "wtscale", "bias", *(() if rank else ("proj_down", "proj_up"))))

    row_scale = None
    if "wcscales" in parts or "wtscale" in parts:
        row_scale = _vector(parts["wcscales"]).float() if "wcscales" in parts else torch.ones(rows)
        row_scale = row_scale * parts.get("wtscale", torch.ones(1)).float()
    segment = Segment(
        "e2m1" if fp4 else "int4",
        _codes(parts["qweight"]),
        cols,
        scales=_scales(parts["wscales"], rows, cols),
        row_scale=row_scale,
        col_scale=_vector(parts["smooth_factor"]).float().reciprocal(),
        rows_share_scale="wcscales" not in parts,
    )
    bias = _vector(parts["bias"]).float() if "bias" in parts else None
    if after_gelu and not fp4:
        # (x + shift) @ W.T is x @ W.T plus a constant, so the shift costs nothing at run time.
        sums = GELU_SHIFT * dequantise.dense(PackedWeight("svdquant", (segment.to(device),))).sum(dim=1).cpu()
        segment, bias = replace(segment, shifted_sums=sums), sums + (0 if bias is None else bias)
    down, up = _factors(parts["proj_down"], parts["proj_up"]) if rank else (None, None)
    return PackedWeight("svdquant", (segment,), down=down, up=up), bias


def read_awq(name: str, parts: dict[str, Tensor]) -> Layer:
    rows, cols = parts["qweight"].shape[0] * 4, parts["qweight"].shape[1] * 2
    groups = cols // 64
    if not rows * cols or cols % 64:
        raise BadFile(f"is damaged: {name} is {rows} by {cols}, sizes that AWQ never writes")
    padded = (max(groups, *parts["wscales"].shape[:1], 0) if "wscales" in parts else groups, rows)
    shapes = {"qweight": (rows // 4, cols // 2), "wscales": padded, "wzeros": padded, "bias": (rows,)}
    _require(name, parts, shapes, ("bias",))

    # A stored byte holds columns k and k + 8; we want k and k + 1.
    even, odd = _reorder(parts["qweight"].view(torch.uint8), *_AWQ, N=rows // 4, K=groups)
    codes = torch.stack([(even & 15) | (odd << 4), (even >> 4) | (odd & 240)], dim=-2).view(rows, cols // 2)
    scales, zeros = (parts[part][:groups].T.contiguous() for part in ("wscales", "wzeros"))
    weight = PackedWeight("svdquant", (Segment("uint4", codes, cols, scales=scales, zeros=zeros),), activations="never")
    return weight, parts["bias"].float() if "bias" in parts else None


def read_modulation(name: str, parts: dict[str, Tensor]) -> Layer:
    """An AWQ layer whose outputs are interleaved, and whose bias holds the 1 of `1 + scale`."""
    weight, bias = read_awq(name, parts)
    rows, cols = weight.shape
    if rows not in (3 * cols, 6 * cols) or bias is None:
        raise BadFile(f"has {name} in AWQ, and it is not a modulation layer", "Use a file as published.")
    order = torch.arange(rows).view(cols, -1).T.reshape(-1)
    bias = bias[order].view(-1, cols)
    bias[1::3] -= 1
    return weight.take_rows(order), bias.view(-1)


def awq_in_tiles(segment: Segment, bias: Tensor | None, interleaved: bool) -> dict[str, Tensor]:
    """The inverse of `read_modulation` if `interleaved`, and otherwise of `read_awq`."""
    rows, cols = segment.rows, segment.cols
    if interleaved and bias is not None:
        order, bias = torch.arange(rows).view(-1, cols).T.reshape(-1), bias.view(-1, cols).clone()
        bias[1::3] += 1
        segment, bias = segment.take_rows(order), bias.view(-1)[order]
    assert segment.scales is not None and segment.zeros is not None
    first, second = segment.codes.view(rows, -1, 2, 4).unbind(2)
    pairs = torch.stack([(first & 15) | (second << 4), (first >> 4) | (second & 240)])
    codes = _reorder(pairs, _AWQ[1], _AWQ[0], N=rows // 4, K=cols // 64).view(rows // 4, -1).view(torch.int32)
    padding = 0, 0, 0, -(cols // 64) % 16 * interleaved
    scales, zeros = (torch.nn.functional.pad(part.T, padding).contiguous() for part in (segment.scales, segment.zeros))
    tensors = {"qweight": codes, "wscales": scales, "wzeros": zeros}
    return tensors if bias is None else tensors | {"bias": bias.to(scales.dtype)}


def read_layer(name: str, parts: dict[str, Tensor], interleaved: bool, after_gelu: bool, device: torch.device) -> Layer:
    if parts["qweight"].ndim != 2 or parts["qweight"].dtype not in (torch.int8, torch.uint8, torch.int32):
        raise BadFile(f"is damaged: {name}.qweight is not a matrix of 4-bit codes")
    if parts["qweight"].dtype != torch.int32:
        return read_svdquant(name, parts, after_gelu, device)
    return read_modulation(name, parts) if interleaved else read_awq(name, parts)
