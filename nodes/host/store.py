"""What is worth knowing after a restart, kept by GPU and versions.

Each entry is one small file, named by a hash of all that it depends on and written atomically. So servers share the
folder without a lock, and a stale entry is never found. One that cannot be read or written is worked out again.
"""

from __future__ import annotations

import functools
import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ...profiling.report import write_atomically
from .cards import capability
from .facts import describe_environment, package_versions

# These differ between workers with one kind of GPU and one image, and change no verdict.
_INCIDENTAL = ("platform", "flags", "device_memory_bytes", "comfyui-frontend-package")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@functools.cache
def _own_source() -> str:
    """A checkout's version number does not change with every commit."""
    return _digest(*(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))


@functools.cache
def _machine(device: torch.device) -> str:
    facts = describe_environment(device) | package_versions(device)
    return _digest([fact for fact in facts.items() if fact[0] not in _INCIDENTAL], capability(device), _own_source())


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def _path(self, device: torch.device, key: object) -> Path:
        return self.folder / f"{_digest(_machine(device), key)[:32]}.json"

    def get(self, device: torch.device, key: object) -> Any:
        """None if there is none. `key` must have the same `repr` in every process."""
        path = self._path(device, key)
        with suppress(OSError, ValueError, RecursionError):
            match json.loads(path.read_bytes()):
                case {"value": value, "check": check} if check == _digest(path.name, value):
                    return value
        return None

    def put(self, device: torch.device, key: object, value: Any) -> None:
        path = self._path(device, key)
        with suppress(OSError):
            write_atomically(path, json.dumps({"value": value, "check": _digest(path.name, value)}))

    def empty(self) -> None:
        with suppress(OSError):
            for path in self.folder.glob("*.json"):
                path.unlink(missing_ok=True)  # another server may have been quicker
