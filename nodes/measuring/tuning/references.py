"""The original's outputs for each seed, in ComfyUI's temporary folder for as long as a tuning lasts."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import folder_paths
from safetensors.torch import load_file, save_file
from torch import Tensor

from ....profiling.report import replacing
from ...host.outputs import require_disk

_SESSION = "[0-9a-f]{32}"


def _folder(session: str) -> Path:
    return Path(folder_paths.get_temp_directory(), f"dyno-tuning-{session}")


def path_of(name: str) -> Path:
    if not (found := re.fullmatch(f"({_SESSION})-([0-9]{{1,9}})", name)):
        raise ValueError("This node is for dyno tune and dyno quantize, which name the reference.")
    return _folder(found[1]) / f"{found[2]}.safetensors"


def save(path: Path, tensors: Sequence[Tensor]) -> None:
    require_disk(path, sum(tensor.nbytes for tensor in tensors))
    with replacing(path) as partial:
        save_file({str(n): tensor.contiguous().clone() for n, tensor in enumerate(tensors)}, partial)


def load(path: Path) -> list[Tensor]:
    tensors = load_file(path)
    return [tensors[str(n)] for n in range(len(tensors))]


def forget(session: object) -> None:
    if isinstance(session, str) and re.fullmatch(_SESSION, session):
        shutil.rmtree(_folder(session), ignore_errors=True)
