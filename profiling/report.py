"""The report: one strict JSON format for the nodes, the command, the library and the charts."""

from __future__ import annotations

import json
import math
import os
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

SCHEMA = 1
RUNS_WITH_NODES = 2
SCHEMA_FILE = Path(__file__).with_name("report.schema.json")

Report = dict[str, Any]
Run = dict[str, Any]


def new_report(environment: dict[str, Any], runs: list[Run], status: str, **more: Any) -> Report:
    return {"schema": SCHEMA, "status": status, "environment": environment, **more, "runs": runs}


def without_repeated_nodes(runs: list[Run]) -> list[Run]:
    """The runs of one prompt all have the same nodes. With many samplers that would square the report's size."""
    return [run | {"nodes": []} for run in runs[:-RUNS_WITH_NODES]] + runs[-RUNS_WITH_NODES:]


def _strict(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.7g}") if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(key): _strict(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_strict(item) for item in value]
    return value if value is None or isinstance(value, (str, int)) else str(value)


def to_json(value: Any) -> str:
    """NaN and infinity, which JSON lacks, become null."""
    return json.dumps(_strict(value), allow_nan=False)


def try_writing_in(folder: Path) -> None:
    """Raises the `OSError` that a file there would meet."""
    with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
        probe.write(b"\n")  # a full disk still lets an empty file be made


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives the file to write, which then takes the place of `path` at once. A link stays a link, and a pipe or a
    device is written into."""
    if path.exists() and not path.is_file():
        yield path
        return None
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield partial
        if path.exists():
            shutil.copymode(path, partial)
        for patience in (0.05, 0.2, 1.0, None):
            try:
                return os.replace(partial, path)
            except PermissionError:  # on Windows, while the server is sending the old file
                if patience is None:
                    raise
                time.sleep(patience)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def safe_name(label: str) -> str:
    """The same for the same label. Nothing in it can steer it to another folder."""
    return re.sub(r"\W+", "-", label).strip("-")[:60] or "unnamed"


def file_stem(label: str) -> str:
    """A fresh name that sorts by time. Nothing in a label can steer it to another folder."""
    words = re.sub(r"[^A-Za-z0-9]+", "-", label).strip("-")[:40]
    return "_".join(filter(None, (time.strftime("%Y%m%d-%H%M%S"), words, uuid.uuid4().hex[:6])))
