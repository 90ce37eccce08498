"""The runs so far, on disk. The search follows from its runs alone, so it resumes by asking for them again."""

from __future__ import annotations

import hashlib
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ..profiling.report import write_atomically
from ..workflows.errors import UserError
from .limits import Run


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Checkpoint:
    """`subject` is all that the runs depend on. Only its hash is written, since a workflow may hold secrets."""

    def __init__(self, path: Path | None = None, subject: object = None) -> None:
        self.path, self._subject = path, _digest(subject)
        self.runs: dict[str, Run] = {}
        with suppress(OSError, ValueError, TypeError, RecursionError):  # then the runs are made again
            match path and json.loads(path.read_bytes()):
                case {"runs": dict(runs), "check": check} if check == _digest([self._subject, runs]):
                    self.runs = {key: Run(**run) for key, run in runs.items()}

    def add(self, key: str, run: Run) -> None:
        self.runs[key] = run
        if self.path:
            runs = {key: asdict(run) for key, run in self.runs.items()}
            try:
                write_atomically(self.path, json.dumps({"check": _digest([self._subject, runs]), "runs": runs}))
            except OSError as fault:
                raise UserError(f"{self.path} cannot be written: {fault.strerror}. Make room there.") from None
