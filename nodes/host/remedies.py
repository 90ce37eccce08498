"""What to do where Triton or a compile has failed."""

from __future__ import annotations

import importlib.util
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import torch

# By torch, from what its Linux wheels require. Those for Windows install no Triton.
_TRITON_FOR = {
    "2.7": "3.3", "2.8": "3.4", "2.9": "3.5", "2.10": "3.6", "2.11": "3.6",
    "2.12": "3.7", "2.13": "3.7", "2.14": "3.8", "2.15": "3.9", "2.16": "3.9",
}  # fmt: skip


def _is_windows() -> bool:
    return os.name == "nt"


def _install_triton() -> str:
    package = "triton-windows" if _is_windows() else "triton"
    version = _TRITON_FOR.get(".".join(torch.__version__.split(".")[:2]))
    pip = "python_embeded\\python.exe -m pip" if Path(sys.executable).parent.name == "python_embeded" else "pip"
    command = f': {pip} install "{package}=={version}.*"' if version else f", from the package {package}"
    return f"Install the Triton that matches your torch{command}. Use ComfyUI's own Python, then restart."


def _install_headers() -> str:
    if not _is_windows():
        return "Install Python's headers (python3-dev), and restart ComfyUI."
    return (
        f"Portable ComfyUI lacks Python's include and libs folders. Copy both from a full Python "
        f"{sysconfig.get_python_version()} into python_embeded, and restart. Triton brings its own C compiler."
    )


def _has_headers() -> bool:
    libraries = not _is_windows() or any(Path(sys.base_prefix, "libs").glob("python3*.lib"))
    return libraries and Path(sysconfig.get_path("include"), "Python.h").is_file()


def missing_for_triton() -> str | None:
    """How to get what this machine lacks, or None if it seems to lack nothing."""
    if importlib.util.find_spec("triton") is None:
        return _install_triton()
    if not _has_headers():
        return _install_headers()
    if not _is_windows() and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
        return "Install a C compiler (gcc), and restart ComfyUI."
    return None


def triton_remedy() -> str:
    """From what this machine lacks, since a failed build says little more than its exit code."""
    return missing_for_triton() or _install_triton()


def remedy_for(failure: str, device: torch.device) -> str:
    """For a compile that failed. On a GPU, Inductor builds only through Triton."""
    text = failure.lower()
    if "no space" in text:
        return "Free some disk space for Dyno's cache folder. The next run compiles again."
    if "python.h" in text:
        return _install_headers()
    if "too long" in text or ("filenotfound" in text and _is_windows()):
        return "Set DYNO_CACHE_DIR to a short path, such as C:\\dyno, and restart ComfyUI."
    if "triton" in text or (device.type == "cuda" and ("compiler" in text or "calledprocesserror" in text)):
        return triton_remedy()
    if "compiler" in text or "c++" in text:
        return "Install a C++ compiler (g++ on Linux, Visual Studio's Build Tools on Windows), and restart ComfyUI."
    return "Bypass Dyno Compile for this model, and report this message."
