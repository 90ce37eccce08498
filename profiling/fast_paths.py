"""The names by which `dyno doctor --require` knows the rows of Dyno Doctor's table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple


class FastPath(NamedTuple):
    checks: tuple[str, ...]  # that give its rows, with those that they depend on
    rows: str  # a pattern
    needs_every_row: bool = False  # otherwise they are back ends, of which one will do


FAST_PATHS = {
    "dense": FastPath(("a dense layer",), r"dense layer$"),
    "triton": FastPath(("unpacking",), r"unpacking$|^Triton kernels", True),
    "fused": FastPath(("unpacking", "fused kernels"), r"^fused ", True),
    "int8": FastPath(("unpacking", "matmuls"), r", int8 \(|^(8-bit )?matmuls"),
    "fp8": FastPath(("unpacking", "matmuls"), r", fp8 \(|^(8-bit )?matmuls"),
    "4bit": FastPath(("unpacking", "matmuls"), r", 4bit|^matmuls"),
    "attention": FastPath(("attention",), r"^attention(?!, 8bit|, sparse)"),
    "8bit-attention": FastPath(("8-bit and sparse attention",), r"^attention, 8bit|^8-bit and sparse"),
    "sparse-attention": FastPath(("8-bit and sparse attention",), r"^attention, .*sparse|^8-bit and sparse"),
    "compile": FastPath(("compile",), r"^compile$"),
    "cuda-graphs": FastPath(("compile",), r"^CUDA graphs"),
    "streaming": FastPath(("streaming",), r"^streaming"),
}


def parse_names(text: str) -> list[str]:
    names = [re.sub(r"[ _]", "-", name.strip().lower()) for name in text.split(",") if name.strip()]
    if unknown := set(names) - set(FAST_PATHS):
        raise ValueError(f"{min(unknown)} is not one of {', '.join(FAST_PATHS)}")
    return names


def why_not_working(name: str, rows: Sequence[dict[str, Any]]) -> str | None:
    path = FAST_PATHS[name]
    own = [row for row in rows if re.search(path.rows, row["path"])]
    failed = [row for row in own if row["verdict"] == "failed"]
    if any(row["verdict"] == "works" for row in own) and not (failed and path.needs_every_row):
        return None
    return next((row["reason"] for row in [*failed, *own] if row["reason"]), "this device has no such path")
