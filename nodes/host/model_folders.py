"""Lists model files without adding `.gguf` to the lists that the stock loaders share."""

from __future__ import annotations

import glob
import re
from pathlib import Path

import folder_paths

SUFFIXES = (".gguf", ".safetensors", ".sft")


def list_files(folder: str) -> list[str]:
    found = (
        name
        for root in folder_paths.get_folder_paths(folder)
        for name in folder_paths.recursive_search(root, excluded_dir_names=[".git"])[0]
    )
    return sorted({name for name in found if name.lower().endswith(SUFFIXES)})


def find_file(folder: str, name: str) -> Path:
    return Path(folder_paths.get_full_path_or_raise(folder, name))


def version_of(folder: str, name: str | None) -> str:
    """Changes when the file is replaced, so that a repaired download is loaded afresh."""
    path = folder_paths.get_full_path(folder, name) if name else None
    if path is None:
        return ""
    shards = re.sub(r"\d+(-of-\d+\.[\w.]+)$", r"*\1", glob.escape(path))  # any shard stands for them all
    statuses = (Path(shard).stat() for shard in sorted(glob.glob(shards)))
    return " ".join(f"{status.st_size}:{status.st_mtime_ns}" for status in statuses)
