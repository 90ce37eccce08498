"""Where the command's files go. All are checked before the first run, not after an hour of them."""

from __future__ import annotations

import errno
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..profiling.report import to_json, try_writing_in, write_atomically
from ..workflows.errors import UserError


@dataclass(frozen=True)
class Destination:
    path: Path | None  # None is the standard output
    is_stream: bool  # so writing may wait for a reader

    def write(self, content: str) -> None:
        try:
            if self.path is None:
                sys.stdout.buffer.write(content.encode(errors="replace"))
                sys.stdout.flush()
            else:
                write_atomically(self.path, content.encode(errors="replace"))
        except OSError as fault:
            raise _unwritable(self.path or "The standard output", fault) from None


def _unwritable(name: object, fault: OSError) -> UserError:
    return UserError(f"{name} cannot be written: {fault.strerror}. Choose another place.")


def _is_stdout(found: os.stat_result) -> bool:
    try:
        return os.path.samestat(found, os.fstat(sys.stdout.fileno())) and not os.path.samestat(
            found, os.stat(os.devnull)
        )
    except OSError:
        return False


def _checked(name: str) -> Destination:
    if name == "-":
        return Destination(None, True)
    path = Path(name)
    try:
        if path.is_dir() or name.endswith(("/", os.sep)):
            raise UserError(f"{name} is a folder. Name a file.")
        try:
            found = path.stat()
        except FileNotFoundError:
            pass
        else:
            if _is_stdout(found):
                return Destination(None, True)
            if not os.access(path, os.W_OK):
                raise OSError(errno.EACCES, os.strerror(errno.EACCES))
            if not stat.S_ISREG(found.st_mode):
                return Destination(path, True)
        folder = next(parent for parent in Path(os.path.realpath(path)).parents if parent.exists())
        try_writing_in(folder)
    except OSError as fault:
        raise _unwritable(name, fault) from None
    return Destination(path, False)


def _same_file(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else os.path.realpath(a) == os.path.realpath(b)


def check(names: dict[str, str | None], *inputs: Path) -> dict[str, Destination]:
    """By the option's name, for those that were given."""
    chosen: dict[str, Destination] = {}
    for option, name in names.items():
        if name is None:
            continue
        new = _checked(name)
        if new.path and not new.is_stream and any(_same_file(new.path, path) for path in inputs):
            raise UserError(
                f"--{option} {name} would overwrite the workflow or report that is read. Name another file."
            )
        for other, old in chosen.items():
            both_files = old.path and new.path and not new.is_stream and _same_file(old.path, new.path)
            if both_files or old.path is new.path is None:
                raise UserError(f"--{other} and --{option} both go to {name}. Give each a file of its own.")
        chosen[option] = new
    return chosen


@contextmanager
def json_result(name: str | None, *inputs: Path) -> Iterator[dict[str, Any]]:
    """For `--json`. Gives a dictionary to fill, which is written however the command then ends. Where it goes to the
    standard output, what is printed meanwhile goes to the standard error."""
    file, result = check({"json": name}, *inputs).get("json"), dict[str, Any]()
    try:
        with redirect_stdout(sys.stderr) if file and file.path is None else nullcontext():
            yield result
    finally:
        if file and result:
            file.write(to_json(result) + "\n")
