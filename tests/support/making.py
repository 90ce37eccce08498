"""Dyno Quantize and Dyno Save Model, called as a workflow calls them, and a model that is quick to make."""

from pathlib import Path

import folder_paths

from comfyui_dyno.nodes.making.nodes import DynoQuantize, DynoSaveModel
from support.models import FLUX2

SMALL = FLUX2.changed(FLUX2.latents, FLUX2.context, depth=1, depth_single_blocks=1)
WEIGHTS = dict(SMALL.weights())
MIB = 2**-10  # in GiB


def small(weights=WEIGHTS):
    return SMALL.patcher(dict(weights))


def quantised(model, format, **inputs):
    return DynoQuantize.execute(model, format, "exact", **inputs).result[0]


def saved(model=None, clip=None, prefix="made/test"):
    files = DynoSaveModel.execute(prefix, model, clip).ui["dyno_saved"]
    paths = [Path(folder_paths.get_output_directory(), f["subfolder"], f["filename"]) for f in files]
    return paths[0] if len(paths) == 1 else paths
