"""Which parts a text encoder's file may lack: those that its model never reads. Z-Image, for one, takes the result of
the last block but one, and FLUX.2 those of three blocks in the middle."""

from __future__ import annotations

import re
import weakref
from collections.abc import Collection
from functools import partial
from typing import Any

from comfy.sd1_clip import SDClipModel
from comfy.sdxl_clip import SDXLClipModel
from torch import nn

from .completeness import lacks, parameter_shapes
from .depth import depths_of

# The lists of blocks that text goes through.
STACKS = (
    "model.layers", "model.language_model.layers", "model.encoder.layers", "encoder.block", "text_model.encoder.layers",
)  # fmt: skip


def encoders_of(clip: Any) -> dict[str, Any]:
    return {name: module for name, module in clip.cond_stage_model.named_modules() if isinstance(module, SDClipModel)}


def _is_pooled(clip: Any, name: str) -> bool:
    """CLIP's pooled output comes from its last block. SD 2 makes no use of it, and SDXL only of CLIP-G's."""
    return name == "clip_g" or (name == "clip_l" and not isinstance(clip.cond_stage_model, SDXLClipModel))


def _reads(encoder: Any, is_pooled: bool) -> tuple[int, bool]:
    """How many blocks its output depends on as it is set now, and whether on the norm after them."""
    count, layer = encoder.num_layers, encoder.layer
    if is_pooled or layer in ("last", "all"):
        return count, True
    if isinstance(layer, list):  # these are inputs of blocks, and the one after the last is the normed result
        return min(count, max(layer)), max(layer) >= count or encoder.layer_norm_hidden_state
    return encoder.layer_idx % count + 1, encoder.layer_norm_hidden_state


def _shares_keys(encoder: Any, block: int) -> bool:
    """Gemma 4's later blocks take their keys and values from earlier ones."""
    config = getattr(getattr(encoder.transformer, "model", None), "config", None)
    return bool(block >= encoder.num_layers - getattr(config, "num_kv_shared_layers", 0))


def _guard(owner: weakref.ref[Any], depth: int, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
    """Other nodes can ask for more than the model does."""
    if kwargs.get("past_key_value") is not None or _reads(owner(), False)[0] > depth:
        raise ValueError(
            f"This text encoder's file has only its first {depth} blocks. That is enough for its model, but not to "
            "write text or for this setting of CLIP Set Last Layer. Use the whole encoder for those."
        )


def check_encoder(clip: Any, name: str, present: Collection[str], owner: str = "") -> None:
    """`present` names the tensors that the host gave to the encoder of that name. `owner` goes into the message."""
    encoder, depths = encoders_of(clip)[name], depths_of(present)
    blocks_read, reads_norm = _reads(encoder, _is_pooled(clip, name))
    # A whole part may be left out, such as CLIP's projection or a tower for pictures or sound. T5's table is a part.
    parts = {"shared", *(tensor.partition(".")[0] for tensor in present)}
    if not any(blocks.startswith("visual.blocks") for blocks in depths):
        parts.discard("visual")  # the host knows Qwen3-VL by two tensors of its tower, which may be there alone

    def is_needed(tensor: str) -> bool:
        if (block := re.match(r"(.+?)\.(\d+)\.", tensor)) and block[1] in STACKS:
            is_shared = re.search(r"self_attn\.[kv]_", tensor) and _shares_keys(encoder, int(block[2]))
            return int(block[2]) < max(blocks_read, depths.get(block[1], 0)) and not is_shared
        if tensor == "model.norm.weight":
            return reads_norm or depths.get("model.layers") == encoder.num_layers
        return tensor.partition(".")[0] in parts and "lm_head" not in tensor  # that one only writes text

    if needed := [
        tensor for tensor in parameter_shapes(encoder.transformer) if tensor not in present and is_needed(tensor)
    ]:
        raise lacks([owner + tensor for tensor in needed])
    modules = dict(encoder.transformer.named_modules())
    for blocks in depths.keys() & STACKS:
        if (first_absent := modules.get(f"{blocks}.{depths[blocks]}")) is not None:
            guard = partial(_guard, weakref.ref(encoder), depths[blocks])
            first_absent.register_forward_pre_hook(guard, with_kwargs=True)
