"""What a workflow has shown of each linear layer: its inputs' second moments, and how much its errors matter."""

from __future__ import annotations

import statistics
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ...profiling.report import replacing
from ..formats.containers import safetensors_file
from ..formats.containers.sniff import open_checkpoint
from ..formats.errors import BadFile, naming
from ..kernels.rounding import Moments, block_width

SUFFIX = ".calibration.safetensors"
_VERSION = "1"
_AGAIN = "Run the workflow with Dyno Calibrate on this model, under a new label."


@dataclass
class Layer:
    """Sums, so that runs can be added to each other."""

    moments: Tensor  # over calls, of the mean of x xᵀ in blocks
    calls: float = 0.0
    injected: float = 0.0  # over probes, of the squared error that was put into the layer's output
    felt: float = 0.0  # and of its share of the squared change in the model's output


@dataclass
class Calibration:
    layers: dict[str, Layer] = field(default_factory=dict)  # by the weight's name
    probes: int = 0
    model: str | None = None  # the fingerprint of the weights that were watched, where the file has one

    def moments(self, name: str, device: torch.device) -> Moments | None:
        layer = self.layers.get(name)
        return Moments(layer.moments.to(device) / layer.calls) if layer and layer.calls else None

    def sensitivities(self) -> dict[str, float]:
        return {name: layer.felt / layer.injected for name, layer in self.layers.items() if layer.injected}

    def typical_effect(self) -> float:
        """Of a probe on one layer. It stands in for the layers that the workflow never ran."""
        return statistics.median([layer.felt for layer in self.layers.values() if layer.injected] or [1.0]) / max(
            1, self.probes
        )

    def write(self, path: Path) -> None:
        tensors: dict[str, Tensor] = {}
        for name, layer in self.layers.items():
            sums = torch.tensor([layer.calls, layer.injected, layer.felt], dtype=torch.float64)
            tensors |= {f"{name}.moments": layer.moments, f"{name}.sums": sums}
        header = {"dyno_calibration": _VERSION, "probes": str(self.probes)} | (
            {"model": self.model} if self.model else {}
        )
        with replacing(path) as partial:
            safetensors_file.write(partial, tensors.items, header)


def model_of(path: Path) -> str | None:
    with naming(path):
        return open_checkpoint(path).metadata.get("model")


def _is_sound(moments: Tensor, sums: Tensor) -> bool:
    if moments.dtype != torch.float32 or sums.shape != (3,):
        return False
    return bool(moments.isfinite().all() and sums.isfinite().all() and (sums >= 0).all())


def read(path: Path, shapes: dict[str, tuple[int, ...]]) -> Calibration:
    """`shapes` are those of the model that it has to fit."""
    with naming(path):
        file = open_checkpoint(path)
        version, probes = file.metadata.get("dyno_calibration"), str(file.metadata.get("probes"))
        if version is None or not probes.isdecimal():
            raise BadFile("is not a calibration", _AGAIN)
        if version != _VERSION:
            raise BadFile("was written by a newer Dyno", "Update Dyno.")
        found = Calibration(probes=int(probes), model=file.metadata.get("model"))
        for name in (key.removesuffix(".sums") for key in file.tensors if key.endswith(".sums")):
            moments, sums = file.tensors.get(f"{name}.moments"), file.tensors[f"{name}.sums"]
            if moments is None or not _is_sound(moments, sums):
                raise BadFile(f"is damaged at {name}", _AGAIN)
            cols = shapes.get(name, (0,))[-1]
            if not cols or moments.shape != (cols // block_width(cols), *[block_width(cols)] * 2):
                raise BadFile(f"was made for another model: this one has no {name} of that size", _AGAIN)
            found.layers[name] = Layer(moments, *sums.tolist())
        return found
