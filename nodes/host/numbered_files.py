"""Files in the output folder. Each appears whole, under a number that no other file has, however many servers
share the folder. Until then it is a hidden `.part` beside a lock, which the system releases if the server dies."""

from __future__ import annotations

import os
import re
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path

import folder_paths
from filelock import FileLock

DEFAULT_NAME = "Dyno"
# `report.replacing` names its own parts alike, and takes no lock.
_UNFINISHED = re.compile(r"\.[0-9a-f]{32}\.(part|lock)")
_LONGEST_PAUSE = 3600  # in seconds, of a writer that holds no lock

_written: dict[Path, str] = {}  # by this process, with each one's prefix
_gone: list[str] = []  # the prefix of each that has been moved or deleted since


def _lock_of(part: Path) -> Path:
    return part.with_suffix(".lock")


def _remove_if_abandoned(part: Path) -> None:
    lock = _lock_of(part)
    with suppress(OSError):  # it is being written, or another server has just removed it
        if lock.exists() or time.time() - part.stat().st_mtime > _LONGEST_PAUSE:
            with FileLock(lock, timeout=0):
                part.unlink(missing_ok=True)
            lock.unlink(missing_ok=True)


def remove_abandoned_parts(top: str | Path) -> None:
    """What killed servers have left in this folder and below it."""
    for folder, _, names in os.walk(top):
        for name in filter(_UNFINISHED.fullmatch, names):
            _remove_if_abandoned(Path(folder, name).with_suffix(".part"))


def _place(prefix: str) -> tuple[Path, str, int]:
    """The folder, the name and the first number to try. The host miscounts if a prefix does not end in a name."""
    if os.path.basename(prefix) in ("", ".", ".."):
        prefix = os.path.join(prefix, DEFAULT_NAME)
    folder, name, number, *_ = folder_paths.get_save_image_path(prefix, folder_paths.get_output_directory())
    return Path(folder), name, number


def _claimed(folder: Path, name: str, first: int, ending: str) -> Path:
    """An empty file that was not there before. Unlike a hard link, that works on every file system."""
    paths = (folder / f"{name}_{number:05}_{ending}" for number in count(first))
    while True:
        with suppress(FileExistsError):
            (path := next(paths)).touch(exist_ok=False)
            return path


def write(prefix: str, ending: str, fill: Callable[[Path], None]) -> Path:
    """`prefix` is as on the stock save nodes, and `fill` writes the file that it is given."""
    folder, name, number = _place(prefix)
    remove_abandoned_parts(folder)
    part = folder / f".{uuid.uuid4().hex}.part"
    try:
        with FileLock(_lock_of(part)):
            fill(part)
            path = part.replace(_claimed(folder, name, number, ending))
    finally:
        part.unlink(missing_ok=True)
        _lock_of(part).unlink(missing_ok=True)
    _written[path] = prefix
    return path


def write_bytes(folder: Path, name: str, first: int, ending: str, data: bytes) -> Path:
    """For a file that is written in a moment, and so needs no lock."""
    part = folder / f".{uuid.uuid4().hex}.part"
    try:
        part.write_bytes(data)
        return part.replace(_claimed(folder, name, first, ending))
    finally:
        part.unlink(missing_ok=True)


def count_gone(prefix: str | None) -> int:
    """For `fingerprint_inputs`, where a linked prefix is None. It rises when a file that was written is missed."""
    _gone.extend(_written.pop(path) for path in list(_written) if not path.exists())
    return len(_gone) if prefix is None else _gone.count(prefix)
