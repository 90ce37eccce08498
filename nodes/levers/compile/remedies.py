"""What to do about a compile that failed."""

from __future__ import annotations

import os


def remedy_for(failure: str) -> str:
    text = failure.lower()
    if "no space" in text:
        return "Free some disk space where torch keeps its cache. The next run compiles again."
    if "python.h" in text:
        return (
            "Install Python's headers: "
            "python3-dev on Linux, or the include and libs folders for portable ComfyUI. Then restart."
        )
    if "triton" in text:
        return "Install the Triton that matches your torch (triton-windows on Windows), and restart ComfyUI."
    if "too long" in text or "filenotfound" in text and os.name == "nt":
        return "Set TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR to a short path, such as C:\\tc, and restart ComfyUI."
    if "compiler" in text or "c++" in text:
        return "Install a C++ compiler (g++ on Linux, Visual Studio's Build Tools on Windows), and restart ComfyUI."
    return "Bypass Dyno Compile for this model, and report this message."
