"""The official workflow templates that have a stock sampler, with the model files and networks that they load."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

SAMPLERS = {"KSampler", "KSamplerAdvanced", "SamplerCustom", "SamplerCustomAdvanced"}
LOADERS = {"UNETLoader", "CheckpointLoaderSimple", "ImageOnlyCheckpointLoader"}

# The templates are newer than ComfyUI 0.30, which has none of these.
NOT_IN_THIS_HOST = {
    "fibo2": "FIBO 2", "flux3": "FLUX.3", "ltx25": "LTX-2.5", "ming_image": "Ming-Image",
    "minimax_music3": "MiniMax Music 3", "moss_image": "MOSS-Image", "qwen_image21": "Qwen-Image 2.1",
    "trellis2": "TRELLIS.2 and Pixal3D", "wan_animate2": "Wan Animate 2", "yue2": "YuE2",
}  # fmt: skip
# They come through the same loaders, but find things in pictures: no sampler runs them.
DETECTORS = {"sam3": "SAM 3.1", "sdpose": "SDPose", "rt_detr": "RT-DETR"}

# By the start of the file's name, in lower case. The first match counts.
NETWORKS = {
    r"sam3": "sam3", r"sdpose": "sdpose", r"rt_detr": "rt_detr",
    r"fibo2": "fibo2", r"flux3": "flux3", r"ltx-2\.5": "ltx25", r"ming_image": "ming_image",
    r"minimax_music3": "minimax_music3", r"moss_image": "moss_image", r"qwen_image_2\.1": "qwen_image21",
    r"trellis_2|pixal3d": "trellis2", r"wan_animate_2": "wan_animate2", r"yue2": "yue2",
    r"v1-5|dreamshaper_8": "sd15",
    r"sd_xl_refiner": "sdxl_refiner", r"sd_xl": "sdxl", r"lotus": "lotus", r"svd": "svd", r"sd3\.5": "sd3",
    r"flux1-schnell": "flux_schnell", r"flux1-dev-kontext": "flux_kontext", r"flux1-canny": "flux_canny",
    r"flux\.?1-fill": "flux_fill", r"flux1-(krea-)?dev": "flux", r"flux-?2": "flux2", r"ovis": "ovis",
    r"longcat_image": "longcat", r"chroma-radiance": "chroma_radiance", r"chroma1": "chroma",
    r"z_image": "z_image", r"netayume": "lumina2", r"newbie": "newbie",
    r"qwen_image_edit|firered-image-edit": "qwen_image_edit", r"qwen_image_layered": "qwen_image_layered",
    r"qwen_image_(2512|fp8)": "qwen_image", r"mage_flow": "mage_flow", r"krea2": "krea2", r"hidream_o1": "hidream_o1",
    r"hidream_[ie]1": "hidream", r"omnigen2": "omnigen2", r"boogu": "boogu", r"anima-": "anima", r"ernie": "ernie",
    r"ideogram4": "ideogram4", r"joyai": "joyimage", r"lens": "lens", r"pixeldit": "pixeldit", r"pid_": "pid",
    r"wan2\.[12]_t2v": "wan", r"wan2[._]1.(i2v|flf2v|fun_inp)|wan21-wanmove|chrono_edit": "wan_i2v",
    r"wan2\.2.*_5b": "wan22_5b", r"wan2\.2_(i2v|fun_inpaint)": "wan22_i2v", r"wan2\.1_fun_control": "wan_control",
    r"wan2\.2_fun_control": "wan22_control", r"wan2\.1_fun_camera": "wan_camera",
    r"wan2\.2_fun_camera": "wan22_camera", r"wan2\.2_bernini": "wan_bernini", r"wan2\.1_vace": "wan_vace",
    r"wan2\.2_s2v": "wan_s2v", r"wan2_2-animate": "wan_animate", r"humo": "wan_humo",
    r"wan2\.1_14b_scail_2": "wan_scail2", r"wan2\.2_dancer": "wan_dancer", r"causal_forcing": "wan_causal",
    r"hunyuan_video": "hunyuan_video", r"hunyuanvideo1\.5.*_sr_": "hunyuan_video15_sr",
    r"hunyuanvideo1\.5|capybara": "hunyuan_video15", r"ltx-video": "ltxv", r"ltx-2-": "ltx2", r"ltx-2\.3": "ltx23",
    r"minimax_h3|(fastvideo_)?fasth3": "minimax_h3", r"kandinsky5lite_t2i": "kandinsky5_image",
    r"kandinsky5": "kandinsky5", r"void_": "void", r"seedvr2": "seedvr2",
    r"stable-audio-open": "stable_audio", r"stable_audio_3": "stable_audio3", r"ace_step_v1_": "ace_step",
    r"ace_?step_v?1\.5": "ace_step15", r"hunyuan3d-dit-v2": "hunyuan3d2", r"hunyuan_3d_v2\.1": "hunyuan3d21",
    r"triposplat": "triposplat",
}  # fmt: skip


@dataclass(frozen=True)
class ModelFile:
    loader: str  # the stock node
    name: str
    network: str  # a key of zoo.ZOO, NOT_IN_THIS_HOST or DETECTORS


def network_of(file_name: str) -> str:
    for pattern, network in NETWORKS.items():
        if re.match(pattern, file_name.lower()):
            return network
    raise LookupError(f"No network is known for {file_name}. Add it to NETWORKS in scripts/templates.py.")


def _nodes(graph: dict[str, Any]) -> list[dict[str, Any]]:
    subgraphs = graph.get("definitions", {}).get("subgraphs", [])
    return graph["nodes"] + [node for subgraph in subgraphs for node in _nodes(subgraph)]


def files_by_template() -> dict[str, list[ModelFile]]:
    found = {}
    for path in sorted((files("comfyui_workflow_templates_json") / "templates").iterdir(), key=str):
        graph = json.loads(path.read_bytes()) if path.name.endswith(".json") else None
        nodes = _nodes(graph) if isinstance(graph, dict) and "nodes" in graph else []  # the folder also holds indexes
        if any(node["type"] in SAMPLERS for node in nodes):
            loaded = sorted({(node["type"], node["widgets_values"][0]) for node in nodes if node["type"] in LOADERS})
            if not loaded:
                raise LookupError(f"{path.name} samples, but has none of the loaders {sorted(LOADERS)}.")
            found[path.name.removesuffix(".json")] = [ModelFile(node, name, network_of(name)) for node, name in loaded]
    return found


def networks_by_template() -> dict[str, list[str]]:
    """The networks that each template samples with."""
    return {
        template: sorted({file.network for file in loaded} - DETECTORS.keys())
        for template, loaded in files_by_template().items()
    }
