"""The models and inputs that a prompt names. Runs that were made before one of them changed say nothing of it now."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

import folder_paths

from ....tuning.checkpoint import Files
from ....workflows.graph import Graph

_LONGEST_NAME = 1024


def _texts(value: object) -> Iterator[str]:
    """Some packs keep a list of LoRAs in one input."""
    waiting = [value]
    for each in waiting:
        if isinstance(each, str):
            yield each
        elif isinstance(each, (dict, list)):
            waiting += each.values() if isinstance(each, dict) else each


def _paths(text: str, may_be_absolute: bool) -> Iterator[str | None]:
    for name in re.findall(r"embedding:([^\s,:()]+)", text):
        for suffix in ("", *sorted(folder_paths.supported_pt_extensions)):
            yield folder_paths.get_full_path("embeddings", name + suffix)
    if not 0 < len(text) <= _LONGEST_NAME:
        return
    if os.path.isabs(text):
        yield text if may_be_absolute else None
    elif "." in text and ".." not in Path(text).parts:
        yield from (folder_paths.get_full_path(folder, text) for folder in sorted(folder_paths.folder_names_and_paths))
        yield folder_paths.get_annotated_filepath(text)


def files_of(graph: Graph) -> Files:
    """Only another pack's node takes a path outside ComfyUI's folders."""
    found = set()
    for node, saved in graph.prompt.items():
        for text in _texts([value for name, value in saved["inputs"].items() if name not in graph.links(node)]):
            with contextlib.suppress(OSError, ValueError):  # most texts name no file
                for path in filter(None, _paths(text, not graph.is_stock(node))):
                    if os.path.exists(path):
                        found.add((text, (status := os.stat(path)).st_size, status.st_mtime_ns, status.st_ctime))
    stamp = hashlib.sha256(json.dumps(sorted(file[:3] for file in found)).encode()).hexdigest()
    return Files(stamp, max((max(mtime / 1e9, ctime) for *_, mtime, ctime in found), default=0.0))
