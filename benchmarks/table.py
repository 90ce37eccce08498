"""Turns the parts' results into a Markdown table, for a bug report."""

from __future__ import annotations

import json
import statistics
from pathlib import Path
from typing import Any

PSNR_FILE = "psnr.json"
_NAMES = {
    "gguf": "GGUF",
    "nvfp4": "NVFP4",
    "svdquant": "SVDQuant",
    "int8_rotated": "int8",
    "fp8": "FP8",
    "peer": "ComfyUI-GGUF",
}


def _psnr(scores: dict[str, float], phase: str, name: str) -> str:
    mode = {"exact": "exact", "fast": "fp8", "levers": "fp8", "int8": "int8"}.get(phase.split()[0])
    score = scores.get(f"{name} {mode}") if "LoRA" not in phase else None
    return "" if score is None else f"{score:.1f}"


def _rows(results: dict[str, Any], scores: dict[str, float]) -> list[str]:
    lines, baseline_shown = [], False
    for key, row in results.items():
        phase, _, name = key.rpartition(", ")
        if "failed" in row:
            lines.append(f"| {key} | failed: {row['failed'].splitlines()[0][:120]} |")
        if "faster" not in row or (name == "bf16" and baseline_shown and "default" not in phase):
            continue
        if name == "bf16" and "compile_s" not in row and "default" not in phase:
            phase, baseline_shown = "stock", True
        if name in ("peer", "stock int8") and phase == "levers":
            phase = "compiled by block"
        memory = "" if row["memory_gib"] is None else f"{row['memory_gib']:.1f}"
        cells = (
            _NAMES.get(name, name),
            phase,
            f"{row['ms']:.1f}",
            f"{row['faster']:.2f}",
            f"{statistics.median(row['python_ms']):.0f}" if row.get("python_ms") else "",
            memory,
            f"{row['first_step_s']:.1f}",
        )
        lines.append(f"| {' | '.join(cells)} | {_psnr(scores, phase, name)} |")
    return lines


def _card_rows(results: dict[str, Any]) -> list[str]:
    lines = ["| Card, GiB | Set-up | ms | Streamed, GiB | Host memory, GiB |", "|--:|---|--:|--:|--:|"]
    for key, row in results.items():
        if "card" in row:
            streamed = f"{row['streamed_gib']:.1f}" if "streamed_gib" in row else ""
            lines.append(f"| {key.replace(', ', ' | ')} | {row['ms']:.0f} | {streamed} | {row['host_gib']:.1f} |")
    return lines


def _ratio_rows(ratios: dict[str, Any]) -> list[str]:
    rows = (f"| {name} | {f'{value:.2f}' if isinstance(value, float) else value} |" for name, value in ratios.items())
    return ["| Against stock bf16 | Dyno |", "|---|--:|", *rows]


def _own_rows(results: dict[str, Any]) -> list[str]:
    """For a part whose figures are named as its columns are."""

    def cell(value: Any) -> str:
        return f"{value:.2f}" if isinstance(value, float) else str(value or "").partition("\n")[0][:120]

    titles = list(dict.fromkeys(title for row in results.values() for title in row))
    rows = [["", *titles], ["---"] * (1 + len(titles))]
    rows += [[name, *(cell(row.get(title)) for title in titles)] for name, row in results.items()]
    return [f"| {' | '.join(row)} |" for row in rows]


def table(folder: Path) -> str:
    scores = json.loads((folder / PSNR_FILE).read_text()) if (folder / PSNR_FILE).exists() else {}
    sections = []
    for path in sorted(set(folder.glob("*.json")) - {folder / PSNR_FILE}):
        part = json.loads(path.read_text())
        header = (
            "| Weights | Set-up | ms a step | Speed-up | Python, ms | GiB | First step, "
            "s | Demo PSNR, dB |\n|---|---|--:|--:|--:|--:|--:|--:|"
        )
        rows = (
            _card_rows(part["results"]) if path.name.startswith("cards") else [header, *_rows(part["results"], scores)]
        )
        rows = _ratio_rows(part["results"]["ratios"]) if "ratios" in part["results"] else rows
        rows = _own_rows(part["results"]) if path.name.startswith(("attention", "sparse", "quantise")) else rows
        sections.append("\n".join([f"### {part['title']}\n\n{part['machine']}\n", *rows]))
    return "\n\n".join(sections)
