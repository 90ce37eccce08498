from __future__ import annotations

import importlib.metadata
import importlib.util
import platform
from pathlib import Path
from typing import Any

import torch

from .version import VERSION


def version_of(*distributions: str) -> str | None:
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None


def _nunchaku() -> str | None:
    """Never imported: a wheel for another torch can take the process down."""
    version = version_of("nunchaku")
    spec = importlib.util.find_spec("nunchaku") if version else None
    folders = [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]
    if version and not any((folder / "models").is_dir() for folder in folders):
        return f"{version}, an unrelated package of the same name from PyPI; Dyno needs neither"
    return version


def describe(device: torch.device) -> dict[str, Any]:
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return {
        "device": device.type,
        "device_name": gpu.name if gpu else platform.processor() or platform.machine(),
        "capability": f"{gpu.major}.{gpu.minor}" if gpu else None,
        "device_memory_bytes": gpu.total_memory if gpu else None,
        "allocator": torch.cuda.get_allocator_backend() if gpu else None,
        "threads": None if gpu else torch.get_num_threads(),
        "platform": f"{platform.system()} {platform.release()}",
        "dyno": VERSION,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "triton": version_of("triton", "triton-windows", "pytorch-triton-rocm"),
        "gguf": version_of("gguf"),
        "sageattention": version_of("sageattention"),
        "nunchaku": _nunchaku(),
    }
