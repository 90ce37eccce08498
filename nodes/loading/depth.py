"""ComfyUI takes a network's depth from the blocks that the file has, so a file without its last ones would load as a
shallower model. That is a fault if the file's own header counts more. Otherwise it may have been pruned on purpose."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ...profiling.finding import Finding
from ..formats.containers.checkpoint import numbered_lists
from ..formats.containers.gguf_file import TRUE_SHAPE
from ..formats.containers.safetensors_file import parse_json
from ..formats.errors import BadFile

_MAIN_LISTS: tuple[str, ...] = ("double_blocks", "transformer_blocks", "joint_blocks", "blocks", "layers")
# What diffusers, ComfyUI and llama.cpp call a depth, and the lists that it may count. A network has one of them.
_SETTINGS = dict.fromkeys(("num_layers", "n_layers", "depth", "block_count"), _MAIN_LISTS)
_SETTINGS |= dict.fromkeys(("num_single_layers", "depth_single_blocks"), ("single_blocks",))
_PREFIX = re.compile(r"^(model\.|diffusion_model\.|transformer\.|net\.)+")


class Family(NamedTuple):
    title: str
    marks: dict[str, Any]  # in ComfyUI's configuration; None for a size that it only sets if it is not the usual one
    depths: dict[str, int]


def _two_streams(title: str, kind: str, width: int, double: int, single: int, **marks: Any) -> Family:
    marks |= {"image_model": kind, "hidden_size": width}
    return Family(title, marks, {"double_blocks": double, "single_blocks": single})


def _one_list(title: str, kind: str | None, blocks: str, depth: int, **marks: Any) -> Family:
    return Family(title, marks | {"image_model": kind}, {blocks: depth})


def _unet(title: str, down: list[int], middle: int, up: dict[int, int]) -> Family:
    """ComfyUI knows a UNet by its way down, and takes the rest as it comes."""
    depths = {f"output_blocks.{block}.1.transformer_blocks": depth for block, depth in up.items()}
    return Family(title, {"transformer_depth": down}, depths | {"middle_block.1.transformer_blocks": middle})


# As published. ComfyUI fixes the depth of most other networks itself, and a missing block is then a missing tensor.
FAMILIES = (
    _two_streams("FLUX.1", "flux", 3072, 19, 38),
    _two_streams("LongCat-Image", "flux", 3072, 10, 20, context_in_dim=3584),
    _two_streams("Ovis-Image", "flux", 3072, 6, 27, yak_mlp=True),
    _two_streams("Chroma", "chroma", 3072, 19, 38),
    _two_streams("Chroma Radiance", "chroma_radiance", 3072, 19, 38),
    _two_streams("FLUX.2 klein 4B", "flux2", 3072, 5, 20),
    _two_streams("FLUX.2 klein 9B", "flux2", 4096, 8, 24),
    _two_streams("FLUX.2", "flux2", 6144, 8, 48),
    _two_streams("HunyuanVideo", "hunyuan_video", 3072, 20, 40),
    _two_streams("HunyuanVideo 1.5", "hunyuan_video", 2048, 54, 0, in_channels=65),
    _two_streams("HunyuanImage 2.1", "hunyuan_video", 3584, 20, 40),
    _two_streams("Hunyuan3D 2", "hunyuan3d2", 1024, 16, 32),
    _two_streams("Hunyuan3D 2 mini", "hunyuan3d2", 1024, 8, 16),
    _one_list("Hunyuan3D 2.1", "hunyuan3d2_1", "blocks", 21, hidden_size=2048),
    _one_list("Wan 1.3B", "wan2.1", "blocks", 30, dim=1536),
    _one_list("Wan 5B", "wan2.1", "blocks", 30, dim=3072),
    _one_list("Wan 14B", "wan2.1", "blocks", 40, dim=5120),
    Family("Wan VACE 1.3B", {"model_type": "vace", "dim": 1536}, {"blocks": 30, "vace_blocks": 15}),
    Family("Wan VACE 14B", {"model_type": "vace", "dim": 5120}, {"blocks": 40, "vace_blocks": 8}),
    _one_list("Z-Image", "lumina2", "layers", 30, dim=3840),
    _one_list("Lumina 2", "lumina2", "layers", 26, dim=2304),
    _one_list("NewBie", "lumina2", "layers", 36, dim=2304),
    _one_list("Qwen-Image", "qwen_image", "transformer_blocks", 60, num_attention_heads=None),
    _one_list("Mage-Flow", "mage_flow", "transformer_blocks", 12, num_attention_heads=None),
    _one_list("Lens", "lens", "transformer_blocks", 48, num_attention_heads=24),
    _one_list("LTX-Video 2B", "ltxv", "transformer_blocks", 28, cross_attention_dim=2048),
    _one_list("LTX-Video 13B", "ltxv", "transformer_blocks", 48, cross_attention_dim=4096),
    _one_list("LTX-2", "ltxav", "transformer_blocks", 48, cross_attention_dim=4096),
    _one_list("MiniMax H3", "minimax_h3", "blocks", 50, hidden_size=5376),
    _one_list("Krea 2", "krea2", "blocks", 28, features=6144),
    _one_list("Ideogram 4", "ideogram4", "layers", 34, num_attention_heads=18),
    _one_list("JoyAI-Image", "joyimage", "double_blocks", 40, hidden_size=4096),
    _one_list("Boogu-Image", "boogu", "single_stream_layers", 32, hidden_size=3360),
    _one_list("Kandinsky 5 Lite", "kandinsky5", "visual_transformer_blocks", 32, model_dim=1792),
    _one_list("Kandinsky 5 Image", "kandinsky5", "visual_transformer_blocks", 50, model_dim=2560),
    _one_list("Kandinsky 5 Pro", "kandinsky5", "visual_transformer_blocks", 60, model_dim=4096),
    _one_list("CogVideoX 2B", "cogvideox", "blocks", 30, num_attention_heads=30),
    _one_list("CogVideoX 5B", "cogvideox", "blocks", 42, num_attention_heads=48),
    _one_list("PixArt Alpha", "pixart_alpha", "blocks", 28),
    _one_list("PixArt Sigma", "pixart_sigma", "blocks", 28),
    _one_list("AuraFlow", None, "single_layers", 32, cond_seq_dim=2048),
    _one_list("ACE-Step 1.5", None, "decoder.layers", 24, audio_model="ace1.5", hidden_size=2048),
    _unet("SDXL", [0, 0, 2, 2, 10, 10], 10, {0: 10, 1: 10, 2: 10, 3: 2, 4: 2, 5: 2}),
    _unet("SDXL's refiner", [0, 0, 4, 4, 4, 4, 0, 0], 4, dict.fromkeys(range(3, 9), 4)),
)


def depths_of(names: Collection[str]) -> dict[str, int]:
    return {name: max(numbers) + 1 for name, numbers in numbered_lists(names).items()}


def too_shallow(blocks: str, found: int, stated: int) -> BadFile:
    return BadFile(
        f"is incomplete: its header counts {stated:,} blocks in {blocks[:200]}, and it has {found}",
        "Download it again, or ask its maker for a file whose header fits.",
    )


def _json(text: Any) -> dict[str, Any]:
    """Anybody may write anything into a header, and only what can be read counts as proof."""
    with suppress(BadFile):
        return parse_json(text, "its metadata")
    return {}


def _within(settings: dict[str, Any], key: str) -> dict[str, Any]:
    return settings[key] if isinstance(settings.get(key), dict) else {}


def block_count(metadata: dict[str, Any]) -> int:
    """What a GGUF says, or 0."""
    count = metadata.get(f"{metadata.get('general.architecture')}.block_count")
    return count if isinstance(count, int) else 0


def refuse_lost_layers(names: Collection[str], metadata: dict[str, Any]) -> None:
    """A header names the layers that were quantised, or flattened. `names` are as stored, since those are too."""
    listed = [f"{layer}.weight" for layer in _within(_json(metadata.get("_quantization_metadata")), "layers")]
    listed += [key.removeprefix(TRUE_SHAPE) for key in metadata if key.startswith(TRUE_SHAPE)]
    if not listed:
        return
    found, stated = (depths_of([_PREFIX.sub("", name) for name in each]) for each in (names, listed))
    for blocks, depth in stated.items():
        if found.get(blocks, depth) < depth:  # a list that is not there at all belongs to a part that was left out
            raise too_shallow(blocks, found[blocks], depth)


def _stated_depths(metadata: dict[str, Any]) -> Iterator[tuple[tuple[str, ...], int]]:
    config = _json(metadata.get("config"))
    for settings in config, _within(config, "transformer"), {"block_count": block_count(metadata)}:
        yield from ((lists, settings[key]) for key, lists in _SETTINGS.items() if isinstance(settings.get(key), int))


def check_depth(settings: dict[str, Any], names: Collection[str], metadata: dict[str, Any]) -> list[Finding]:
    """`settings` and `names` are ComfyUI's."""
    found = depths_of(names)
    if "double_blocks" in found:
        found.setdefault("single_blocks", 0)
    for lists, stated in _stated_depths(metadata):
        if (blocks := next((name for name in lists if name in found), None)) is None:
            continue
        counts_both = blocks == "double_blocks" and stated == found[blocks] + found["single_blocks"]
        if found[blocks] < stated and not counts_both:
            raise too_shallow(blocks, found[blocks], stated)
    return _unusual(settings, found)


def _unusual(settings: dict[str, Any], found: dict[str, int]) -> list[Finding]:
    def distance(family: Family) -> int:
        return sum(abs(found.get(blocks, 0) - depth) for blocks, depth in family.depths.items())

    families = [family for family in FAMILIES if all(settings.get(k) == v for k, v in family.marks.items())]
    # The one that tells most about this network, and of those the nearest.
    family = min(families, key=lambda family: (-len(family.depths), distance(family)), default=None)
    if family is None or not distance(family):
        return []
    blocks, depth = next((blocks, depth) for blocks, depth in family.depths.items() if found.get(blocks, 0) != depth)
    is_shallow = found.get(blocks, 0) < depth
    return [
        Finding(
            "unusual_depth",
            f"It has {found.get(blocks, 0)} {blocks} where {family.title} has {depth}: "
            + ("a pruned model, or an incomplete file" if is_shallow else "a model that was made deeper"),
            "ComfyUI builds as many blocks as the file has, and its header does not say how many it should have.",
            "If the model's page does not mention that, download it again and compare its checksum.",
        )
    ]
