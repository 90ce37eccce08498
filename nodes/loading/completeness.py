"""Refuses a file that holds only part of its network. ComfyUI logs a line, and runs on what the memory held."""

from __future__ import annotations

import re
from collections.abc import Collection

import torch
from torch import nn

from ...profiling.finding import Finding
from ..engine.layer import Linear
from ..formats import mmproj
from ..formats.containers.checkpoint import numbered_lists
from ..formats.errors import BadFile

# LTX-2's first files keep these with the text encoder, which then runs them.
_MAY_BE_ELSEWHERE = ("video_embeddings_connector.", "audio_embeddings_connector.")
# ACE-Step builds these for training, and never runs them.
_NEVER_RUN = ("projectors.",)
# Detection may look for the second of a pair to decide whether a part exists at all.
_PAIRS = {".bias": ".weight", ".out_layer.weight": ".in_layer.weight", ".linear_2.weight": ".linear_1.weight"}


def parameter_shapes(network: nn.Module) -> dict[str, tuple[int, ...]]:
    """Our linear layers, and the host's quantised ones, have no parameter until one is loaded."""
    linear = {
        f"{name}.weight": (layer.out_features, layer.in_features)
        for name, layer in network.named_modules()
        if isinstance(layer, Linear) or (hasattr(layer, "in_features") and getattr(layer, "weight", ()) is None)
    }
    return {name: tuple(p.shape) for name, p in network.named_parameters()} | linear


def lacks(names: Collection[str]) -> BadFile:
    more = f" and {len(names) - 1} other tensors" if len(names) > 1 else ""
    return BadFile(
        f"is incomplete: it lacks {min(names)[:200]}{more}",
        "Download it again. If it is one of several shards, give it back its original name, beside the others.",
    )


def _gap(name: str, numbers: set[int]) -> str | None:
    return next((f"{name}.{number}" for number in range(len(numbers)) if number not in numbers), None)


def refuse_missing_block(names: Collection[str]) -> None:
    """By the names alone, where there is no network to hold them against."""
    for name, numbers in numbered_lists(names).items():
        if re.fullmatch(r"[a-z_.]*(blocks?|layers)", name) and (gap := _gap(name, numbers)):
            raise lacks([gap])


def _refuse_strays(network: nn.Module, wanted: Collection[str], names: Collection[str]) -> None:
    """Detection counts blocks up to the first that is missing, and builds a smaller network without a word."""
    modules, strays = dict(network.named_modules()), [name for name in names if name not in wanted]
    stored = numbered_lists(names)
    for name, numbers in numbered_lists(strays).items():
        blocks = modules.get(name)
        if not isinstance(blocks, nn.ModuleList) or max(numbers) < len(blocks):
            continue
        if gap := _gap(name, stored[name] | set(range(len(blocks)))):
            raise lacks([gap])
    for stray, (has, needs) in ((stray, pair) for stray in strays for pair in _PAIRS.items()):
        if stray.endswith(has) and (partner := stray.removesuffix(has) + needs) not in names:
            layer = partner.removesuffix("weight")
            if all(name.endswith(".bias") or not name.startswith(layer) for name in names):
                raise lacks([partner])


def check_network(network: nn.Module, wanted: Collection[str], names: Collection[str]) -> list[Finding]:
    """`wanted` names the network's parameters, and `names` the file's tensors."""
    missing = {name for name in wanted if name not in names and not name.startswith(_NEVER_RUN)}
    absent = tuple(part for part in _MAY_BE_ELSEWHERE if not any(name.startswith(part) for name in names))
    if needed := [name for name in missing if not name.startswith(absent)]:
        raise lacks(needed)
    _refuse_strays(network, wanted, names)
    if not missing:
        return []
    return [
        Finding(
            "missing_tensors",
            f"The file lacks {len(missing)} tensors",
            f"ComfyUI's network has {' and '.join(part.rstrip('.') for part in absent)}, and the file does not.",
            "Load the embeddings connector file that came with it beside the text encoder.",
        )
    ]


def fill_encoder(network: nn.Module) -> None:
    """For one that was built of our layers. ComfyUI runs the parts that a healthy file may lack all the same, so they
    get zeros. A vision tower or `lm_head` stays empty, and says so if it is ever run."""
    for name, layer in network.named_modules():
        if not isinstance(layer, Linear):
            continue
        shape = layer.out_features, layer.in_features
        if layer.weight is not None and tuple(layer.weight.shape) != shape:
            cause = (
                f"is not of the size that ComfyUI takes it for: {name} is {list(layer.weight.shape)}, not {list(shape)}"
            )
            raise BadFile(cause, "Check `type`, and that this is the encoder that the model was made for.")
        if layer.weight is None and not name.startswith(mmproj.PREFIXES) and not name.endswith("lm_head"):
            layer.weight = nn.Parameter(torch.zeros(shape, dtype=layer.weight_comfy_model_dtype), False)
