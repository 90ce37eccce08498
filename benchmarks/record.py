"""benchmarks/gpu_record.json: what scripts/gpu_check.py found, whether that passes, and its tables for the docs.

Each part holds the card, the versions and the hash of the sources that it ran with, since parts can be run apart.
A row of times is one set-up; `stock` is the row that the others beside it are compared with."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paths import ROOT

FILE = ROOT / "benchmarks" / "gpu_record.json"
MOST_LOSS = 0.05
MOST_TRACES = {"a change of LoRA": 0, "a larger size": 2}  # SDXL has two kinds of transformer block
RELEASED = ", last release"
OTHER_PACK = "ComfyUI-GGUF"
CARDS_GIB = (8, 12, 16, 24)
_BY_QUALITY = ["", "Stock", "`same`", "`close`", "`draft`"]

Rows = dict[str, dict[str, Any]]


def hash_of_sources(root: Path = ROOT) -> str:
    """The same on Windows, whatever git has done to the ends of lines."""
    files = sorted(
        path.relative_to(root).as_posix() for name in ("nodes", "profiling") for path in (root / name).rglob("*.py")
    )
    contents = [(name, (root / name).read_text(encoding="utf-8")) for name in files]
    return hashlib.sha256(json.dumps(contents).encode()).hexdigest()[:16]


def read(path: Path = FILE) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def with_ratios(rows: Rows) -> Rows:
    """Above 1 is quicker."""
    for name, row in rows.items():
        if name != "stock":
            row["speed_up"] = rows["stock"]["ms"] / row["ms"]
        if released := rows.get(name + RELEASED):
            row["against_release"] = released["ms"] / row["ms"]
            row["step_against_release"] = released["step_ms"] / row["step_ms"]
    return rows


def entry_of(title: str, rows: Rows) -> dict[str, Any]:
    """A set-up that did not finish has only `failed`, whose text may hold a path. That stock runs out of memory is a
    result, and leaves the others their times. Any other failure is an error."""
    failed = {name: row["failed"] for name, row in rows.items() if "failed" in row}
    finished = {name: row for name, row in rows.items() if name not in failed}
    if not failed:
        return {"times": {title: with_ratios(rows)}}
    if list(failed) == ["stock"] and "out of memory" in failed["stock"]:
        return {"stock_ran_out_of_memory": True, "times": {title: finished}}
    return {"error": f"a prompt failed in: {', '.join(failed)}"}


def problems(part: dict[str, Any]) -> Iterator[str]:
    yield from [part["error"]] if "error" in part else []
    for name, outcome in part.get("tests", {}).items():
        yield from (f"{name}: {test} failed" for test in outcome["failed"])
    for change, traces in part.get("traced_after", {}).items():
        yield from [f"{change} compiled {traces} times"] if traces > MOST_TRACES[change] else []
    losses = {"speed_up": "stock", "against_release": "the last release", "step_against_release": "its step there"}
    for title, rows in part.get("times", {}).items():
        for name, row in ((name, row) for name, row in rows.items() if not name.endswith((RELEASED, OTHER_PACK))):
            for ratio, other in losses.items():
                if row.get(ratio, 1) < 1 - MOST_LOSS:
                    yield f"{title}, {name}: {1 - row[ratio]:.0%} slower than {other}"
            if not row.get("same_picture", True) and name != "stock":
                yield f"{title}, {name}: the first prompt gave another picture than a later one"
            if row["complaints"] and name != "stock":
                yield f"{title}, {name}: the server logged {row['complaints']} warnings or errors"


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, *rows]
    text = ["| " + " | ".join(cells) + " |" for cells in lines]
    return "\n".join([text[0], "|---" + "|--:" * (len(header) - 1) + "|", *text[1:]])


def _times(record: dict[str, Any], *parts: str) -> dict[str, Rows]:
    """By title, from those of the parts that have run."""
    return {title: rows for part in parts for title, rows in record.get(part, {}).get("times", {}).items()}


def _speed_ups(title: str, rows: Rows, files: str = "") -> list[str]:
    found = (rows.get(f"{files}, {quality}".lstrip(", ")) for quality in ("same", "close", "draft"))
    return [title, f"{rows['stock']['ms']:.0f} ms", *(f"{row['speed_up']:.2f}×" if row else "" for row in found)]


def headline(record: dict[str, Any]) -> str:
    """The README's table."""
    lines = []
    for part, card in (("qualities" if "qualities" in record else "prompt", ""), ("small-card", ", on 8 GiB")):
        for rows in _times(record, part).values():
            for files, name in (("bf16", "stock loaders"), ("gguf", "GGUF")):
                lines.append(_speed_ups(f"Z-Image, a whole prompt, {name}{card}", rows, files))
    if rows := _times(record, "sdxl").get("SDXL"):
        lines.append(_speed_ups("SDXL with two LoRAs, a whole prompt", rows))
    for rows in _times(record, "wan").values():
        lines.append(_speed_ups("Wan 2.2 with LoRAs, a whole video, on 12 GiB", rows))
    return _table(_BY_QUALITY, lines) if lines else ""


def wan_by_quality(record: dict[str, Any]) -> str:
    lines = [
        _speed_ups(f"{title}, {what}", rows)
        for part, what in (("wan", "a whole video"), ("families", "a step"))
        for title, rows in _times(record, part).items()
    ]
    return _table(_BY_QUALITY, lines) if lines else ""


def sdxl(record: dict[str, Any]) -> str:
    lines = [_speed_ups(title, rows) for title, rows in _times(record, "sdxl", "sdxl-card").items()]
    return _table(_BY_QUALITY, lines) if lines else ""


def sdxl_stages(record: dict[str, Any]) -> str:
    keys, lines = ("text_ms", "sampler_ms", "decode_ms", "save_ms", "ms", "step_ms", "patch_ms", "busy_ms"), []
    for title, rows in _times(record, "sdxl", "sdxl-card").items():
        for name, row in rows.items():
            lines.append([f"{title}, {name}", *(f"{row[key]:.0f}" if row.get(key) else "" for key in keys)])
    header = ["Set-up", "Text", "Sampler", "Decode", "Save", "All", "A step", "In the patch", "GPU busy"]
    return _table(header, lines) if lines else ""


def wan(record: dict[str, Any]) -> str:
    """In seconds, where each whole job's time went."""
    keys, lines = ("text_ms", "encode_ms", "first_ms", "second_ms", "decode_ms", "ms"), []
    for title, rows in _times(record, "wan", "wan-720p").items():
        for name, row in ((name, rows[name]) for name in ("stock", "same", "close", "draft") if name in rows):
            sizes = (f"{row[key]:.0f}" for key in ("main_memory_gib", "read_gib"))
            times = (f"{row[key] / 1e3:.1f}" for key in keys)
            lines.append([f"{title}, {name}", *times, f"{row['speed_up']:.2f}" if "speed_up" in row else "", *sizes])
    header = ["Set-up", "Text", "Encode", "First expert", "Second", "Decode", "All", "Speed-up", "GiB held", "GiB read"]
    return _table(header, lines) if lines else ""


def prompts(record: dict[str, Any]) -> str:
    """Where each whole prompt's time went."""
    keys, lines = ("text_ms", "sampler_ms", "decode_ms", "save_ms", "ms", "step_ms"), []
    for part in ("prompt", "qualities", "small-card", "qwen-image"):
        for rows in _times(record, part).values():
            for name, row in rows.items():
                ratios = (f"{row[key]:.2f}" if row.get(key) else "" for key in ("new_over_seen", "speed_up"))
                lines.append([f"`{part}`: {name}", *(f"{row[key]:.0f}" for key in keys), *ratios])
    header = ["Part and set-up", "Text", "Sampler", "Decode", "Save", "All", "A step", "New over seen", "Speed-up"]
    return _table(header, lines) if lines else ""


def first_prompts(record: dict[str, Any]) -> str:
    rows, lines = _times(record, "qualities").get("Z-Image", {}), []
    for name, row in rows.items():
        times = ((row[key], rows["stock"][key]) for key in ("restarted_ms", "empty_caches_ms"))
        lines.append([name, *(cell for ms, stock in times for cell in (f"{ms / 1e3:.1f}", f"{ms / stock:.2f}"))])
    return (
        _table(["Set-up", "After a restart, s", "Over stock", "With empty caches, s", "Over stock"], lines)
        if lines
        else ""
    )


def by_card(record: dict[str, Any], set_up: str, against: str) -> str:
    """How many times as fast a step of each model is as in the other set-up, whose own time is in brackets."""
    lines: dict[str, list[str]] = {}
    for title, rows in _times(record, "by-card", "wan-card").items():
        if {set_up, against} <= rows.keys():
            cell = f"{rows[against]['ms'] / rows[set_up]['ms']:.1f}× ({rows[against]['ms']:.0f} ms)"
            lines.setdefault(title.rpartition(" on ")[0], []).append(cell)
    header = ["Model", *(f"{gib} GB" for gib in CARDS_GIB)]
    return _table(header, [[model, *cells] for model, cells in lines.items()]) if lines else ""


def main_memory(record: dict[str, Any]) -> str:
    """The most on any card."""
    most: dict[str, dict[str, float]] = {}
    for title, rows in _times(record, "by-card", "wan-card").items():
        own = most.setdefault(title.rpartition(" on ")[0], {})
        own |= {name: max(row["main_memory_gib"], own.get(name, 0)) for name, row in rows.items()}
    lines = [
        [model, *(f"{own[name]:.0f}" if name in own else "" for name in ("same", "gguf, close"))]
        for model, own in most.items()
    ]
    return _table(["Model", "FP8, or LTX's bf16", "GGUF"], lines) if lines else ""


def gains(record: dict[str, Any]) -> list[str]:
    """The tables of docs/models.md."""
    pairs = ("same", "stock"), ("gguf, close", "stock"), ("gguf, close", OTHER_PACK)
    return [*(by_card(record, *pair) for pair in pairs), wan_by_quality(record), sdxl(record), main_memory(record)]
