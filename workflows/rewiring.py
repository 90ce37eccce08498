"""Edits a user's prompt so that it runs another model, on other seeds, and saves nothing."""

from __future__ import annotations

from pathlib import PureWindowsPath
from typing import Any

from .errors import UserError
from .graph import Link, Prompt, is_link

SEEDS = ("seed", "noise_seed")


def _gives(node: dict[str, Any], node_types: dict[str, Any]) -> list[Any]:
    return node_types[node["class_type"]].get("output", [])


def loader_of(prompt: Prompt, node_types: dict[str, Any], file: str) -> Link:
    """Where this file's model comes from: the loader that names it, or else the only one."""
    models = {
        i: _gives(node, node_types).index("MODEL") for i, node in prompt.items() if "MODEL" in _gives(node, node_types)
    }
    loaders = [i for i in models if not any(is_link(v) and v[0] in models for v in prompt[i]["inputs"].values())]
    name = PureWindowsPath(file).name  # it splits at either slash

    def names_it(node: str) -> bool:
        return any(isinstance(v, str) and PureWindowsPath(v).name == name for v in prompt[node]["inputs"].values())

    found = list(filter(names_it, loaders)) or loaders
    if len(found) != 1:
        raise UserError(
            f"The workflow has {len(found)} model loaders that could stand for {name}. Choose that file in just one."
        )
    return [found[0], models[found[0]]]


def relinked(prompt: Prompt, old: Link, new: Link) -> Prompt:
    return {i: n | {"inputs": {k: new if v == old else v for k, v in n["inputs"].items()}} for i, n in prompt.items()}


def reseeded(prompt: Prompt, by: int) -> Prompt:
    def moved(seed: Any) -> int:
        return ((seed if isinstance(seed, int) else 0) + by) % 2**31

    return {
        i: n | {"inputs": {k: moved(v) if k in SEEDS else v for k, v in n["inputs"].items()}} for i, n in prompt.items()
    }


def previewed(prompt: Prompt, node_types: dict[str, Any]) -> Prompt:
    """Its pictures and frames go to the server's temporary folder. Where it has none, it ends at its latents."""
    used = {value[0] for node in prompt.values() for value in node["inputs"].values() if is_link(value)}
    ends = {i for i, node in prompt.items() if node_types[node["class_type"]].get("output_node") and i not in used}
    framing = [n for i, n in prompt.items() if i in ends or "VIDEO" in _gives(n, node_types)]
    previews = [
        ("PreviewImage", {"images": n["inputs"]["images"]}) for n in framing if is_link(n["inputs"].get("images"))
    ]
    samplers = [
        i
        for i, n in prompt.items()
        if _gives(n, node_types)[:1] == ["LATENT"] and {"model", "guider"} & n["inputs"].keys()
    ]
    previews = previews or [("PreviewAny", {"source": [i, 0]}) for i in samplers]
    if not previews:
        raise UserError("The workflow samples nothing, so it cannot calibrate. Use one that makes a picture.")
    kept = {i: node for i, node in prompt.items() if i not in ends}
    return kept | {
        f"dyno_preview_{n}": {"class_type": kind, "inputs": inputs} for n, (kind, inputs) in enumerate(previews)
    }
