"""How the command and a server tell whether they mean the same file."""

from __future__ import annotations

import hashlib
from functools import partial
from pathlib import Path


def stamp_of(path: Path) -> list[int]:
    """Its size, its time and its inode, which are the same whichever path or link leads to it."""
    status = path.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ino]


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, 1 << 22), b""):
            digest.update(chunk)
    return digest.hexdigest()
