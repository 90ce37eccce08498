"""Files that our nodes leave in ComfyUI's output folder."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import folder_paths
from comfy_api.latest import io

from ...profiling.report import file_stem

SUBFOLDER = "dyno"
ORIGIN = [io.Hidden.unique_id, io.Hidden.extra_pnginfo]  # what `report_ui` needs of a node


def folder() -> Path:
    return Path(folder_paths.get_output_directory(), SUBFOLDER)


def new_path(label: str, suffix: str) -> Path:
    return folder() / f"{file_stem(label)}{suffix}"


def list_saved(suffix: str) -> list[str]:
    """Ours from the output folder, newest first, and those that users have put in the input folder."""
    made = sorted((path.name for path in folder().glob(f"*{suffix}")), reverse=True)
    return list(
        dict.fromkeys(
            [*made, *sorted(path.name for path in Path(folder_paths.get_input_directory()).glob(f"*{suffix}"))]
        )
    )


def find_saved(name: str) -> Path:
    for place in (folder(), Path(folder_paths.get_input_directory())):
        if (path := place / Path(name).name).is_file():
            return path
    raise FileNotFoundError(f'"{name}" is in neither output/{SUBFOLDER} nor the input folder. Copy it to one of them.')


def entry(path: Path) -> dict[str, str]:
    """What `/view` needs to serve the file."""
    return {"filename": path.name, "subfolder": SUBFOLDER, "type": "output"}


def report_ui(path: Path, hidden: Any) -> dict[str, list[Any]]:
    """Names the workflow too: the frontend hands a result to the node with that id in whichever tab is open."""
    match getattr(hidden, "extra_pnginfo", None):
        case {"workflow": {"id": str(workflow)}}:
            origin = [{"workflow": workflow, "node": str(hidden.unique_id)}]
        case _:
            origin = []
    return {"dyno_report": [entry(path)], "dyno_origin": origin}
