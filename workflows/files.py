"""Reads JSON as people save it: with a byte-order mark, as UTF-16, or inside a PNG that ComfyUI wrote."""

from __future__ import annotations

import io
import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from PIL import PngImagePlugin

from ..profiling.prompt_marker import MARKER
from .errors import UserError

Saved = dict[str, Any]  # a workflow as the editor saves it, or as it exports it
MAX_BYTES = 256 << 20
_PNG = b"\x89PNG\r\n\x1a\n"


def _in_png(data: bytes, path: Path) -> bytes:
    # Pillow's own limits on text are for thumbnails. A workflow can hold whole pictures.
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = MAX_BYTES
    try:
        with PngImagePlugin.PngImageFile(io.BytesIO(data)) as picture:
            texts = picture.info if "prompt" in picture.info else picture.text  # the latter decodes the picture
    except (OSError, SyntaxError, ValueError) as fault:
        raise UserError(f"{path} is a damaged PNG ({fault}). Copy it again.") from None
    if not (text := texts.get("prompt") or texts.get("workflow")):
        raise UserError(f"{path} holds no workflow. Use a PNG as ComfyUI saved it: editors and chat apps strip it.")
    return text.encode()


def read_json(path: Path) -> Any:
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, so it is no workflow or report.")
        if data.startswith(_PNG):
            data = _in_png(data, path)
        if not data.strip():
            raise UserError(f"{path} is empty. Save it again.")
        try:
            return json.loads(data)  # finds the Unicode encoding by itself
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as fault:
        raise UserError(f"{path} cannot be read: {fault.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as fault:
        raise UserError(f"{path} is not valid JSON: {fault}. Save it again.") from None


def is_editors(content: Any) -> bool:
    return isinstance(content, dict) and isinstance(content.get("nodes"), list)


def read_workflow(path: Path) -> Saved:
    """One that the editor saved stays as it is, until a `Workflow` has a server's node types to read it by."""
    return checked_workflow(read_json(path), path)


def checked_workflow(content: Any, path: Path | str) -> Saved:
    if isinstance(content, dict) and isinstance(content.get("prompt"), dict) and "class_type" not in content["prompt"]:
        content = content["prompt"]
    if is_editors(content):
        if not content["nodes"]:
            raise UserError(f"{path} has no nodes. Save the workflow again.")
        return content
    nodes = content.values() if isinstance(content, dict) else ()
    if not nodes or not all(isinstance(n, dict) and isinstance(n.get("inputs", {}), dict) for n in nodes):
        raise UserError(f"{path} is not a ComfyUI workflow. Save one with File > Export or Export (API).")
    for node_id, node in content.items():
        if not isinstance(node.get("class_type"), str):
            raise UserError(
                f"Node {node_id} of {path} has no type: its pack was missing when it was exported. "
                "Install it, and export again."
            )
        # Left by an earlier run, these would have the server skip nodes, or run them again.
        node.setdefault("inputs", {}).pop(MARKER, None)
        node.pop("is_changed", None)
    return content
