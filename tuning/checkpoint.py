"""The runs so far, so that a search that was stopped can go on. Each holds its own original's time."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from ..profiling.report import write_atomically
from ..workflows.errors import UserError
from .limits import Run

_START = b'{"check": '


class Files(NamedTuple):
    """The models and inputs that a workflow names, as its server finds them."""

    stamp: str
    changed_at: float  # of the last that changed, in seconds since 1970


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def key_of(setting: object, seed: int, count: int) -> str:
    return f"{' + '.join(sorted(str(setting).split(' + ')))}, seed {seed}, run {count}"


def may_hold_progress(path: Path) -> bool:
    """False for a file of the user's that happens to have the name."""
    try:
        with path.open("rb") as file:
            return _START.startswith(file.read(len(_START)))
    except OSError as fault:
        return isinstance(fault, FileNotFoundError)


def _from_format_1(runs: dict[str, Run]) -> dict[str, Run]:
    """Its times have no original beside them, so only its outputs count. The original had previews of its own."""
    theirs = {run.seed: run.previews for key, run in runs.items() if key.startswith("original,") and run.previews}
    found = {}
    for key, run in runs.items():
        setting, _, count = key.rsplit(", ", 2)
        previews = [{"original": a, "tuned": b} for a, b in zip(theirs.get(run.seed, ()), run.previews, strict=False)]
        found[key_of(setting, run.seed, int(count.removeprefix("run ")))] = replace(run, previews=previews)
    return found


class Checkpoint:
    """Without a path it lasts as long as the object."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.runs: dict[str, Run] = {}
        self._content: Any = None
        with suppress(OSError, ValueError, RecursionError):  # then the runs are made again
            self._content = path and json.loads(path.read_bytes())

    def open(self, subject: object, files: Files) -> bool:
        """Takes up the runs that were made of this subject. True if there were some, and its files have changed.

        `subject` is all else that they depend on. Only its hash is kept, since a workflow may hold secrets."""
        self._subject, self._stamp, self.runs = _digest(subject), files.stamp, {}
        match self._content:
            case {"runs": dict(saved), "check": check, **more} if check == _digest([self._subject, saved]):
                runs = {key: Run(**run) for key, run in saved.items()}
                if "files" in more:
                    self.runs = runs if more["files"] == files.stamp else {}
                elif self.path and files.changed_at <= self.path.stat().st_mtime:
                    self.runs = _from_format_1(runs)
                return not self.runs
        return False

    def add(self, key: str, run: Run) -> None:
        self.runs[key] = run
        runs = {key: asdict(run) for key, run in self.runs.items()}
        self._content = {"check": _digest([self._subject, runs]), "format": 2, "files": self._stamp, "runs": runs}
        if self.path:
            try:
                write_atomically(self.path, json.dumps(self._content))
            except OSError as fault:
                raise UserError(f"{self.path} cannot be written: {fault.strerror}. Make room there.") from None
