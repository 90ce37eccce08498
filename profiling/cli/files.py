"""Reads JSON as people save it: with a byte-order mark, as UTF-16, or inside a PNG that ComfyUI wrote."""

from __future__ import annotations

import json
import math
import struct
import sys
import zlib
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from ..report import SCHEMA, Report
from .errors import UserError

MAX_BYTES = 256 << 20
_PNG = b"\x89PNG\r\n\x1a\n"
_OPTIONAL: dict[str, Any] = dict.fromkeys(("label", "machine", "prompt_id"), str) | {"nodes": list, "outputs": list}
_OPTIONAL |= dict.fromkeys(("settings", "sampler_node", "environment"), dict)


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


def read_report(path: Path) -> Report:
    report = read_json(path)
    match report:
        case {"schema": int(version) | float(version)} if version > SCHEMA:
            raise UserError(f"{path} is a report of format {version}, from a newer Dyno. Update Dyno to read it.")
        case {"schema": int() | float(), "environment": dict(), "runs": list(runs)} if all(map(_is_run, runs)):
            return report
    raise UserError(f"{path} is not a Dyno report. Write one with `dyno run WORKFLOW --json FILE`.")


def _is_run(run: Any) -> bool:
    if not isinstance(run, dict) or not isinstance(steps := run.get("steps"), list):
        return False
    if not all(isinstance(run.get(key), kind | None) for key, kind in _OPTIONAL.items()):
        return False
    return (
        all(isinstance(step, dict) and _is_time(step.get("ms")) for step in steps)
        and all(isinstance(node, dict) for node in run.get("nodes") or ())
        and (not run.get("sampler_node") or run["sampler_node"].keys() >= {"id", "title"})
    )


def _is_time(ms: Any) -> bool:
    return type(ms) in (int, float) and 0 <= ms < math.inf  # NaN would pass any gate
