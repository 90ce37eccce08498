"""Files that our nodes leave in ComfyUI's output folder."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
from pathlib import Path
from typing import Any
from urllib.parse import quote

import folder_paths
from comfy_api.latest import io
from comfy_execution.utils import get_executing_context

from ...profiling.report import file_stem, try_writing_in, write_atomically

SUBFOLDER = "dyno"
IN_OUTPUT = " [output]"  # as the host marks a name that is not in the input folder
ORIGIN = [io.Hidden.unique_id, io.Hidden.extra_pnginfo]  # what `report_ui` needs of a node


def folder() -> Path:
    return Path(folder_paths.get_output_directory(), SUBFOLDER)


def require_room() -> None:
    """Before a measurement, whose result would be lost at its end."""
    try:
        folder().mkdir(parents=True, exist_ok=True)
        try_writing_in(folder())
    except OSError as fault:
        raise OSError(
            f"Dyno cannot write in {folder()}: {fault.strerror}. "
            "Make room in ComfyUI's output folder, or make it writable."
        ) from None


def require_disk(path: Path, size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(path.parent).free) < size:
        raise OSError(
            f"The file needs {size / 2**30:.3g} GiB, and {path.parent} has {free / 2**30:.3g} free. Make room there."
        )


def new_path(label: str, suffix: str) -> Path:
    return folder() / f"{file_stem(label)}{suffix}"


def _inputs() -> Path:
    return Path(folder_paths.get_input_directory())


def list_saved(suffix: str) -> list[str]:
    """Ours from the output folder, newest first, and those that users have put in the input folder.

    Browsers and file managers put their marks before the last dot, as in `a.preset (1).json`."""
    kind, _, extension = suffix.rpartition(".")
    pattern = re.compile(rf"(?!\._).*{re.escape(kind)}.*\.{extension}", re.IGNORECASE)  # `._x` is macOS's metadata
    made, brought = (
        sorted(path.name for path in place.glob("*") if pattern.fullmatch(path.name) and path.is_file())
        for place in (folder(), _inputs())
    )
    return [*(name + IN_OUTPUT if (_inputs() / name).is_file() else name for name in reversed(made)), *brought]


def _found(name: str) -> list[Path]:
    """The input folder comes first: a copy is there because the user put it there, and may have edited it."""
    places = [folder()] if name.endswith(IN_OUTPUT) else [_inputs(), folder()]
    return [path for place in places if os.path.isfile(path := place / Path(name.removesuffix(IN_OUTPUT)).name)]


def _missing(name: str) -> str:
    where = (
        f"not in output/{SUBFOLDER}"
        if name.endswith(IN_OUTPUT)
        else f"in neither output/{SUBFOLDER} nor the input folder"
    )
    return f'"{name.removesuffix(IN_OUTPUT)}" is {where}. Put it back, or press R and choose another.'


def find_saved(name: str) -> Path:
    if not (found := _found(name)):
        raise FileNotFoundError(_missing(name))
    return found[0]


def check_saved(name: object) -> bool | str:
    """For `validate_inputs`, where a linked name is None. The host would only say that a value is not in a list."""
    return name is None or bool(_found(str(name))) or _missing(str(name))


def version_of_saved(name: str | None) -> str:
    """For `fingerprint_inputs`."""
    return " ".join(f"{path.stat().st_size}:{path.stat().st_mtime_ns}" for path in _found(name or ""))


def namesakes(name: str) -> list[str]:
    """A status line, if the name could mean either of two files."""
    return [f'This is the input folder\'s copy. The other is "{name}{IN_OUTPUT}".'] if len(_found(name)) > 1 else []


def entry(path: Path) -> dict[str, str]:
    """What `/view` needs to serve the file."""
    return {"filename": path.name, "subfolder": SUBFOLDER, "type": "output"}


def _list_for_prompt(node: str, ui: dict[str, list[Any]]) -> None:
    """A page that was closed asks the server's history for its reports, and this list once the history is gone."""
    if context := get_executing_context():
        path = folder() / "prompts" / f"{quote(context.prompt_id, safe='')}.json"
        with contextlib.suppress(OSError, ValueError):  # the report's own file says if the folder is unfit
            listed = json.loads(path.read_bytes()) if path.exists() else {}
            write_atomically(path, json.dumps(listed | {node: ui}))


def report_ui(path: Path, hidden: Any) -> dict[str, list[Any]]:
    """Names the workflow too: the frontend hands a result to the node with that id in whichever tab is open."""
    ui: dict[str, list[Any]] = {"dyno_report": [entry(path)], "dyno_origin": []}
    match getattr(hidden, "extra_pnginfo", None):
        case {"workflow": {"id": str(workflow)}}:
            ui["dyno_origin"] = [{"workflow": workflow, "node": str(hidden.unique_id)}]
            _list_for_prompt(str(hidden.unique_id), ui)
    return ui
