"""Lets a script, a test or a benchmark import ComfyUI and this checkout, with nothing installed."""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def comfyui_dir() -> Path:
    return Path(os.environ.get("COMFYUI_DIR") or ROOT / ".dev" / "ComfyUI").resolve()


def import_pack() -> None:
    if "comfyui_dyno" not in sys.modules:
        spec = importlib.util.spec_from_file_location("comfyui_dyno", ROOT / "__init__.py")
        assert spec and spec.loader
        sys.modules["comfyui_dyno"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def enter(flags: list[str]) -> None:
    """Call this before importing anything of ComfyUI's. `flags` are those of its `main.py`."""
    # With the repository on the path, our `nodes` folder would hide the host's `nodes.py`.
    sys.path[:] = [str(comfyui_dir()), *(entry for entry in sys.path if Path(entry).resolve() != ROOT)]
    ours, sys.argv = sys.argv, ["main.py", *flags]
    importlib.import_module("comfy.options").enable_args_parsing()
    importlib.import_module("comfy.cli_args")
    sys.argv = ours
    import_pack()
