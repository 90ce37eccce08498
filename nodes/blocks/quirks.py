"""What a block's calls do not show. Each entry is keyed on the block's class, so it holds for every network
that uses the class or a subclass of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..host.other_packs import patches_around_layers
from ..host.wrappers import uncompiled


@dataclass(frozen=True)
class Quirks:
    parameters: tuple[str, ...] = ()  # the names of its positional arguments, where `forward` takes `*args`
    # Parts of a stream that must each be steady before a step is skipped, from the arguments by name.
    spans: Callable[[dict[str, Any]], list[slice]] | None = None
    skippable: bool = True
    worth_compiling: bool = True
    takes_token_counts: bool = False  # as integers, which only a compile for any size leaves free
    is_convolutional: bool = False  # a block by itself, in no list of its like
    is_enclosed: bool = False  # its result stays inside its parent, where no patch between blocks sees it
    # Children that can be compiled and replayed by themselves, where another pack's code runs between them.
    pieces: tuple[str, ...] = ()
    # The options that matter to this call. Compiled code is specialised on each one that the block reads.
    own_options: Callable[[dict[str, Any]], dict[str, Any]] | None = None


def _audio_and_video(arguments: dict[str, Any]) -> list[slice]:
    return [slice(start, end) for start, end, *_ in arguments["mod_segments"][-2:]]


def replacement_in(options: dict[str, Any], name: str) -> Any:
    """The patch, if any, that stands in for this attention in the UNet's block that is being called."""
    by_address, place = options.get("patches_replace", {}).get(name, {}), options.get("block")
    own = (place[0], place[1], options.get("block_index", 0)) if place is not None else None
    return by_address.get(own if own in by_address else place)


def _without_other_blocks_patches(options: dict[str, Any]) -> dict[str, Any]:
    is_named = any(replacement_in(options, name) is not None for name in options.get("patches_replace", {}))
    if is_named or patches_around_layers(options):
        return options
    return {key: value for key, value in options.items() if key not in _FOR_PATCHES}


UNET = "comfy.ldm.modules.diffusionmodules.openaimodel"
UNET_TRANSFORMER_BLOCK = "comfy.ldm.modules.attention.BasicTransformerBlock"
CONVOLUTIONAL = (f"{UNET}.ResBlock", f"{UNET}.Upsample", f"{UNET}.Downsample")
_FOR_PATCHES = ("block", "block_index", "patches", "patches_replace")

QUIRKS = {
    # A hundredth of the step, and it would be compiled again for each length of prompt.
    "comfy.ldm.hunyuan_video.model.TokenRefinerBlock": Quirks(worth_compiling=False),
    "comfy.ldm.minimax.model.DiTBlock": Quirks(spans=_audio_and_video, takes_token_counts=True),
    # A UNet's blocks lie between convolutions, at several sizes.
    UNET_TRANSFORMER_BLOCK: Quirks(
        skippable=False, is_enclosed=True, pieces=("attn1", "attn2", "ff"), own_options=_without_other_blocks_patches
    ),
    **dict.fromkeys(CONVOLUTIONAL, Quirks(skippable=False, worth_compiling=False, is_convolutional=True)),
    "comfy.ldm.modules.diffusionmodules.mmdit.JointBlock": Quirks(parameters=("context", "x")),
}


@functools.cache
def _for_class(kind: Any) -> Quirks:
    names = (f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__)
    return next((QUIRKS[name] for name in names if name in QUIRKS), Quirks())


def quirks_of(block: Any) -> Quirks:
    kind: Any = type(uncompiled(block))
    return _for_class(kind)
