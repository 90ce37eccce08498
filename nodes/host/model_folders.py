"""Lists model files without adding `.gguf` to the lists that the stock loaders share.

ComfyUI looks for models in only a few folders of its output folder. Searching all of it would be slow where there are
many pictures, so a file that Dyno saves elsewhere in it is noted in a list."""

from __future__ import annotations

import glob
import json
import os
import re
from pathlib import Path

import folder_paths
from filelock import FileLock

from ...profiling.report import write_atomically
from . import outputs

SUFFIXES = (".gguf", ".safetensors", ".sft")


def _list_of(folder: str) -> Path:
    return outputs.folder() / "saved" / f"{folder}.json"


def _saved(folder: str) -> dict[str, str]:
    """Paths by name, of those that are still there."""
    root = Path(folder_paths.get_output_directory())
    try:
        names = [Path(name) for name in json.loads(_list_of(folder).read_bytes())]
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
    inside = (name for name in names if not name.anchor and ".." not in name.parts)
    return {name.as_posix() + outputs.IN_OUTPUT: str(root / name) for name in inside if os.path.isfile(root / name)}


def make_known(folder: str, path: Path) -> str:
    """The name under which the loader of that folder lists a file of the output folder from now on."""
    for root in filter(path.is_relative_to, folder_paths.get_folder_paths(folder)):
        if _path_of(folder, name := str(path.relative_to(root))) == str(path):  # or another file has that name
            return name
    name = path.relative_to(folder_paths.get_output_directory()).as_posix()
    with FileLock(_list_of(folder).with_suffix(".lock")):  # servers can share an output folder
        earlier = {known.removesuffix(outputs.IN_OUTPUT) for known in _saved(folder)}
        write_atomically(_list_of(folder), json.dumps(sorted({*earlier, name})))
    return name + outputs.IN_OUTPUT


def list_files(folder: str) -> list[str]:
    found = (
        name
        for root in folder_paths.get_folder_paths(folder)
        for name in folder_paths.recursive_search(root, excluded_dir_names=[".git"])[0]
    )
    return [*sorted({name for name in found if name.lower().endswith(SUFFIXES)}), *_saved(folder)]


def _path_of(folder: str, name: str) -> str | None:
    return _saved(folder).get(name) or folder_paths.get_full_path(folder, name)


def find_file(folder: str, name: str) -> Path:
    return Path(_path_of(folder, name) or folder_paths.get_full_path_or_raise(folder, name))


def version_of(folder: str, name: str | None) -> str:
    """Changes when the file is replaced, so that a repaired download is loaded afresh."""
    path = _path_of(folder, name) if name else None
    if path is None:
        return ""
    shards = re.sub(r"\d+(-of-\d+\.[\w.]+)$", r"*\1", glob.escape(path))  # any shard stands for them all
    statuses = (Path(shard).stat() for shard in sorted(glob.glob(shards)))
    return " ".join(f"{status.st_size}:{status.st_mtime_ns}" for status in statuses)
