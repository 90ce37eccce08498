"""How the command and a server tell whether they mean the same file."""

from __future__ import annotations

import hashlib
from functools import partial
from pathlib import Path


def stamp_of(path: Path) -> dict[str, int]:
    """Equal for one file, whichever path or link leads to it. A copy has another."""
    status = path.stat()
    return {"bytes": status.st_size, "changed": status.st_mtime_ns, "inode": status.st_ino}


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, 1 << 22), b""):
            digest.update(chunk)
    return digest.hexdigest()
