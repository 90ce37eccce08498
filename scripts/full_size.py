"""Headers of every network that the host can identify, at the size that it expects. Call `host.enter` first."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

import comfy.model_detection
import torch
from architectures import Architecture
from torch import Tensor
from zoo import ZOO


def _unet(kind: str, context: int, depths: list[int], adm: int | None = None, **more: Any) -> Architecture:
    """`depths` has the transformer blocks of each level."""
    settings = ZOO["sdxl"].settings | {
        "model_channels": 320, "context_dim": context, "adm_in_channels": adm, "num_classes": adm and "sequential",
        "num_res_blocks": [2] * len(depths), "channel_mult": [1, 2, 4, 4][: len(depths)],
        "transformer_depth": [n for n in depths for _ in range(2)], "transformer_depth_middle": max(depths),
        "transformer_depth_output": [n for n in depths for _ in range(3)],
    }  # fmt: skip
    return Architecture(kind, settings | more, (), ())


def _as(network: str, kind: str = "", **settings: Any) -> Architecture:
    tiny = ZOO[network]
    return Architecture(kind or tiny.kind, tiny.settings | settings, (), (), beside=tiny.beside)


def _new(kind: str, **settings: Any) -> Architecture:
    return Architecture(kind, settings, (), ())


def _koala(kind: str, deepest: int) -> Architecture:
    depths = {"transformer_depth": [0, 2, deepest], "transformer_depth_output": [0, 0, 2, 2, deepest, deepest]}
    return _unet(kind, 2048, [0, 2, deepest], 2816, num_res_blocks=[1] * 3, transformer_depth_middle=-2, **depths)


def _cosmos(kind: str, channels: int, width: int) -> Architecture:
    return _new(
        kind, in_channels=channels, model_channels=width, max_img_h=240, max_img_w=240, max_frames=128, out_channels=16,
        patch_spatial=2, patch_temporal=1, pos_emb_cls="rope3d", use_adaln_lora=True, num_blocks=1,
    )  # fmt: skip


def _projection() -> dict[str, Tensor]:
    return {"cc_projection.weight": torch.ones(768, 772), "cc_projection.bias": torch.ones(768)}


_SD, _CONVOLUTIONS = [1, 1, 1, 0], {"use_linear_in_transformer": False}
_TEMPORAL = {key: value for key, value in ZOO["svd"].settings.items() if ZOO["sdxl"].settings.get(key) != value}
_TEMPORAL = {key: value for key, value in _TEMPORAL.items() if "depth" not in key and "adm" not in key}
_MOCHI = {"hidden_size_x": 3072, "hidden_size_y": 1536, "mlp_ratio_x": 4.0, "mlp_ratio_y": 4.0}
_LUMINA = {"dim": 2304, "n_heads": 24, "n_kv_heads": 8}
_Z_IMAGE = {"dim": 3840, "n_heads": 30, "n_kv_heads": 30}

# Enough for the host to recognise each. It then supplies the sizes that it takes for granted.
RECOGNISABLE = {network: _as(network) for network in ZOO} | {
    "sd15": _unet("SD15", 768, _SD, **_CONVOLUTIONS),
    "sdxl": _unet("SDXL", 2048, [0, 2, 10], 2816),
    "sdxl_refiner": _unet("SDXLRefiner", 1280, [0, 4, 4, 0], 2560, model_channels=384),
    "lotus": _unet("LotusD", 1024, _SD, 4),
    "sdpose": _unet("LotusD", 1024, _SD, 4, heatmap_head=True),
    "svd": _unet("SVD_img2vid", 1024, _SD, 768, **_TEMPORAL),
    "cascade_c": _new("Stable_Cascade_C", stable_cascade_stage="c"),
    "cascade_b": _new("Stable_Cascade_B", stable_cascade_stage="b"),
    "z_image": _as("z_image", **_Z_IMAGE),
    "lumina2": _as("lumina2", **_LUMINA),
    "newbie": _as("newbie", **_LUMINA),
    "anima": _as("anima", model_channels=2048, num_heads=16),
    "kandinsky5_image": _as("kandinsky5_image", model_dim=2560),
    "seedvr2": _as("seedvr2", num_layers=32),
    "ltxv": _new("LTXV", image_model="ltxv"),
    "ltx2": _new("LTXAV", image_model="ltxav"),
    "ltx23": _new("LTXAV", image_model="ltxav"),
    "sam3": _new("SAM31", image_model="SAM31"),
    "rt_detr": _new("RT_DETR_v4", image_model="RT_DETR_v4"),
} | {
    architecture.kind: architecture
    for architecture in (  # those that no template uses
        _unet("SD20", 1024, _SD), _unet("SD21UnclipL", 1024, _SD, 1536), _unet("SD21UnclipH", 1024, _SD, 2048),
        _unet("SSD1B", 2048, [0, 2, 4], 2816), _unet("Segmind_Vega", 2048, [0, 1, 2], 2816),
        _koala("KOALA_700M", 5), _koala("KOALA_1B", 6),
        _unet("SV3D_u", 1024, _SD, 256, **_TEMPORAL), _unet("SV3D_p", 1024, _SD, 1280, **_TEMPORAL),
        replace(_unet("Stable_Zero123", 768, _SD, in_channels=8, **_CONVOLUTIONS), beside=_projection),
        _unet("SD_X4Upscaler", 1024, [0, 1, 1, 1], model_channels=256, in_channels=7, num_classes=1000),
        _unet("SD15_instructpix2pix", 768, _SD, in_channels=8, **_CONVOLUTIONS),
        _unet("SDXL_instructpix2pix", 2048, [0, 2, 10], 2816, in_channels=8),
        _new("AuraFlow"), _new("PixArtAlpha"), _new("PixArtSigma", micro_condition=False), _new("HunyuanDiT"),
        _new("HunyuanDiT1", size_cond=True, use_style_cond=True, hidden_size=1408),
        _new("GenmoMochi", depth=1, use_t5=True, num_heads=24, qk_norm=True, **_MOCHI),
        _as("wan", "WAN21_FlowRVS"),
        _as("hunyuan_video", "HunyuanVideoI2V", in_channels=33),
        _as("hunyuan_video", "HunyuanVideoSkyreelsI2V", in_channels=32),
        _as("hunyuan_video", "HunyuanImage21", patch_size=[1, 1], axes_dim=[64, 64], vec_in_dim=None),
        _as("hunyuan_video", "HunyuanImage21Refiner", patch_size=[1, 1, 1], vec_in_dim=None),
        _cosmos("CosmosT2V", 16, 4096), _cosmos("CosmosI2V", 17, 4096),
        _cosmos("CosmosT2IPredict2", 16, 2048), _cosmos("CosmosI2VPredict2", 17, 2048),
        _as("z_image", "ZImagePixelSpace", in_channels=3, patch_size=16, decoder_in_channels=768, **_Z_IMAGE),
        _as("wan_scail2", "WAN21_SCAIL", model_type="scail"), _as("hunyuan3d2", "Hunyuan3Dv2mini", depth=8),
        _as("void", "CogVideoX_T2V", in_channels=16), _as("void", "CogVideoX_I2V", in_channels=32),
        _new("DepthAnything3"), _new("SAM3", image_model="SAM3"),
    )
}  # fmt: skip


def metadata(network: str) -> dict[str, str]:
    """Two kinds of Wan differ from the plain one only in what their files say."""
    said = {"wan_causal": {"causal_ar": True}, "WAN21_FlowRVS": {"model_type": "flow_rvs"}}
    return {"config": json.dumps({"transformer": said[network]})} if network in said else {}


def _header(architecture: Architecture) -> dict[str, Tensor]:
    """With the names of the published files. Vectors are real, since detection reads a few of them."""
    shapes = architecture.shapes()
    if architecture.kind == "PixelDiTT2I":
        shapes = {f"core.{name}": shape for name, shape in shapes.items()}
    devices = {name: "meta" if len(shape) > 1 else "cpu" for name, shape in shapes.items()}
    tensors = {name: torch.ones(shapes[name], dtype=torch.bfloat16, device=on) for name, on in devices.items()}
    return tensors | architecture.beside()


def header(network: str) -> dict[str, Tensor]:
    architecture = RECOGNISABLE[network]
    config = comfy.model_detection.model_config_from_unet(_header(architecture), "", metadata=metadata(network))
    if type(config).__name__ != architecture.kind:
        raise LookupError(f"The host itself takes the header of {network} for {type(config).__name__}.")
    return _header(replace(architecture, settings=config.unet_config))
