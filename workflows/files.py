"""Reads JSON as people save it: with a byte-order mark, as UTF-16, or inside a PNG that ComfyUI wrote."""

from __future__ import annotations

import json
import struct
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..profiling.prompt_marker import MARKER
from .errors import UserError

Saved = dict[str, Any]  # a workflow as the editor saves it, or as it exports it
MAX_BYTES = 256 << 20
_PNG = b"\x89PNG\r\n\x1a\n"


def _png_texts(data: bytes) -> dict[bytes, bytes]:
    texts, at = {}, len(_PNG)
    while at + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, at)
        key, _, text = data[at + 8 : at + 8 + length].partition(b"\0")
        if kind == b"iTXt":
            compressed, text = text[:1] == b"\1", text[2:].split(b"\0", 2)[-1]
            texts[key] = zlib.decompressobj().decompress(text, MAX_BYTES) if compressed else text
        elif kind in (b"tEXt", b"zTXt"):
            text = zlib.decompressobj().decompress(text[1:], MAX_BYTES) if kind == b"zTXt" else text
            texts[key] = text.decode("latin-1").encode()
        at += length + 12
    return texts


def read_json(path: Path) -> Any:
    try:
        with nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise UserError(f"{path} is larger than {MAX_BYTES >> 20} MiB, so it is no workflow or report.")
        if data.startswith(_PNG):
            texts = _png_texts(data)
            if not (data := texts.get(b"prompt") or texts.get(b"workflow") or b""):
                raise UserError(
                    f"{path} holds no workflow. Use a PNG as ComfyUI saved it: editors and chat apps strip it."
                )
        if not data.strip():
            raise UserError(f"{path} is empty. Save it again.")
        try:
            return json.loads(data)  # finds the Unicode encoding by itself
        except UnicodeDecodeError:
            raise UserError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except OSError as fault:
        raise UserError(f"{path} cannot be read: {fault.strerror}. Check the path.") from None
    except (ValueError, RecursionError, zlib.error) as fault:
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
