"""Has the host run a measuring node in every prompt, where it would serve the last result."""

from __future__ import annotations

import itertools
from typing import Any

from comfy_api.latest import io

_prompts = itertools.count()


class AlwaysMeasures(io.ComfyNode):
    @classmethod
    def fingerprint_inputs(cls, **_: Any) -> int:
        return next(_prompts)  # NaN would do it too, but ends up in saved prompts, and is not JSON


def forget_change_markers(request: dict[str, Any]) -> dict[str, Any]:
    """A prompt taken from a PNG or from /history holds each node's last marker, which bypasses the counter."""
    prompt = request.get("prompt")
    for node in prompt.values() if isinstance(prompt, dict) else ():
        if isinstance(node, dict) and str(node.get("class_type")).startswith("Dyno"):
            node.pop("is_changed", None)
    return request
