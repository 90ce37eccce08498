from __future__ import annotations

import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import folder_paths
import numpy as np
from comfy.cli_args import args
from comfy_api.latest import io
from PIL.PngImagePlugin import PngInfo
from torch import Tensor

from ...host import numbered_files
from . import png

THREADS = min(8, os.cpu_count() or 1)
# Two pools, since a picture waits for its strips. Their threads start when they are first needed.
_strips, _pictures = (ThreadPoolExecutor(THREADS, "dyno-save") for _ in range(2))


def _text(prompt: Any, extra: dict[str, Any] | None) -> PngInfo | None:
    if args.disable_metadata:
        return None
    text = PngInfo()
    for key, value in [*([] if prompt is None else [("prompt", prompt)]), *(extra or {}).items()]:
        text.add_text(key, json.dumps(value))
    return text


def _as_bytes(image: Tensor) -> np.ndarray:
    """Rounded down, as the stock node does. A strip at a time stays in the CPU's cache."""
    values = image.cpu().numpy()
    pixels = np.empty(values.shape, np.uint8)

    def strip(start: int) -> None:
        scaled = 255.0 * values[start : start + png.STRIP_ROWS]
        pixels[start : start + png.STRIP_ROWS] = np.clip(scaled, 0, 255, out=scaled).astype(np.uint8)

    list(_strips.map(strip, range(0, len(values), png.STRIP_ROWS)))
    return pixels


class DynoSaveImage(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoSaveImage",
            display_name="Dyno Save Image",
            category="Dyno",
            description="Save Image, several times as fast. The names, the pixels and the metadata are the same.",
            inputs=[
                io.Image.Input("images", tooltip="The images to save."),
                io.String.Input(
                    "filename_prefix",
                    default="ComfyUI",
                    tooltip="As on Save Image: it may name a folder, and hold %date:yyyy-MM-dd% or %KSampler.seed%.",
                ),
            ],
            outputs=[io.Image.Output("images")],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, images: Tensor, filename_prefix: str) -> io.NodeOutput:
        height, width = images[0].shape[:2]
        output, text = folder_paths.get_output_directory(), _text(cls.hidden.prompt, cls.hidden.extra_pnginfo)
        folder, name, first, subfolder, _ = folder_paths.get_save_image_path(filename_prefix, output, width, height)
        saved = []
        for place, file in enumerate(_pictures.map(lambda image: png.encode(_as_bytes(image), text, _strips), images)):
            own = name.replace("%batch_num%", str(place))
            path = numbered_files.write_bytes(Path(folder), own, first + place, ".png", file)
            saved.append({"filename": path.name, "subfolder": subfolder, "type": "output"})
        return io.NodeOutput(images, ui={"images": saved})
