"""The one folder of verdicts and compiled code. All in it can be worked out again.

prestartup_script.py imports this before ComfyUI has imported torch, so it must not."""

from __future__ import annotations

import atexit
import json
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import folder_paths
from comfy.cli_args import args

from ...profiling.report import try_writing_in, write_atomically

VARIABLE = "DYNO_CACHE_DIR"
MOST_BYTES = 2 << 30
# Nothing else in the folder is ever read or deleted, so it may hold other things.
VERDICTS, INDUCTOR, TRITON, DRIVER = _PARTS = "verdicts", "inductor-code", "triton-code", "driver-code"


def _wanted() -> Path:
    if named := os.environ.get(VARIABLE):
        return Path(named).expanduser().resolve()
    if os.name == "nt" and (local := os.environ.get("LOCALAPPDATA")):  # a path may have only 260 characters there
        return Path(local, "dyno")
    return Path(folder_paths.get_system_user_directory("dyno")).resolve()


def _is_open_to_clients(folder: Path) -> bool:
    """Whether an upload, a workflow or the editor's own storage could put a file there."""
    users, models = Path(folder_paths.get_user_directory()).resolve(), folder_paths.models_dir
    if folder.is_relative_to(users) and not folder.relative_to(users).as_posix().startswith("__"):
        return True
    served = [folder_paths.get_directory_by_type(kind) for kind in ("input", "output", "temp")]
    served += [Path(args.temp_directory, "temp")] if args.temp_directory else []  # not yet set as the server starts
    return any((folder / part).is_relative_to(Path(top).resolve()) for top in (*served, models) for part in _PARTS)


def _for_this_server() -> Path:
    atexit.register(shutil.rmtree, folder := tempfile.mkdtemp(prefix="dyno-"), ignore_errors=True)
    return Path(folder)


def _usable(folder: Path) -> Path:
    if _is_open_to_clients(folder):
        logging.warning(
            "Dyno keeps no compiled code in %s, since ComfyUI's clients can write there. Set %s to a folder outside "
            "the input, output, temp, models and user folders.", folder, VARIABLE,
        )  # fmt: skip
        return _for_this_server()
    try:
        for part in _PARTS:
            (folder / part).mkdir(parents=True, exist_ok=True)
            try_writing_in(folder / part)
    except OSError as fault:  # torch and Triton cannot even read a cache without writing in it
        logging.info("Dyno cannot write in %s (%s), and works on a copy.", folder, fault.strerror)
        copy = _for_this_server()
        for part in _PARTS:
            for path in _files(folder / part):
                with suppress(OSError):
                    (target := copy / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                    shutil.copyfile(path, target)
        return copy
    return folder


def _files(top: Path) -> list[Path]:
    return [Path(folder, name) for folder, _, names in os.walk(top) for name in names]


def _trim(folder: Path) -> None:
    """Deletes the oldest entries beyond the limit. One of Triton's is a folder, and is of no use in part.
    The driver limits its own."""
    entries: dict[Path, list[os.stat_result]] = {}
    for part in (VERDICTS, INDUCTOR, TRITON):
        for path in _files(folder / part):
            with suppress(OSError):  # another server was quicker
                is_group = part == TRITON and path.parent.name != TRITON
                entries.setdefault(path.parent if is_group else path, []).append(path.stat())
    total = 0
    for entry in sorted(entries, key=lambda entry: -max((file.st_mtime for file in entries[entry]), default=0)):
        if (total := total + sum(file.st_size for file in entries[entry])) > MOST_BYTES:
            with suppress(OSError):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _mend_tritons_lists(folder: Path) -> None:
    """Triton lists each kernel's files by their whole paths, which a copy of the folder outdates."""
    for path in folder.glob("*/__grp__*"):
        with suppress(OSError):
            try:
                listed = json.loads(path.read_bytes())["child_paths"]
                here = {name: str(path.with_name(name)) for name in listed}
            except (ValueError, KeyError, TypeError):
                shutil.rmtree(path.parent)
                continue
            if here != listed:
                write_atomically(path, json.dumps({"child_paths": here}))


def choose_cache_folder() -> Path:
    """torch, Triton and the driver then keep their code there, unless the user has given them a place. The driver
    hears of it only before CUDA starts."""
    folder = _usable(_wanted())
    os.environ[VARIABLE] = str(folder)  # a second call finds the same
    # torch sets its variable itself, as soon as it is asked for the place.
    inductor = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or Path(tempfile.gettempdir(), "torchinductor_"))
    if inductor.parent == Path(tempfile.gettempdir()) and inductor.name.startswith("torchinductor_"):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / INDUCTOR)
    if "TRITON_HOME" not in os.environ:
        os.environ.setdefault("TRITON_CACHE_DIR", str(folder / TRITON))
    os.environ.setdefault("CUDA_CACHE_PATH", str(folder / DRIVER))
    return folder


def open_cache_folder() -> Path:
    """As a server starts."""
    _trim(folder := choose_cache_folder())
    _mend_tritons_lists(folder / TRITON)
    return folder
