"""Lists model files without adding `.gguf` to the lists that the stock loaders share."""

from __future__ import annotations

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
    status = Path(path).stat()
    return f"{status.st_size}:{status.st_mtime_ns}"
