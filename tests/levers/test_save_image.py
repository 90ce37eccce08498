"""Each file is held to the stock node's, and read back by Pillow."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import folder_paths
import host
import nodes
import numpy as np
import pytest
import torch
from comfy.cli_args import args
from PIL import Image, ImageDraw

from comfyui_dyno.nodes.levers.save_image import png
from comfyui_dyno.nodes.levers.save_image.node import DynoSaveImage

PROMPT, EXTRA = {"1": {"inputs": {"text": "café \U0001f6a2"}}}, {"workflow": {"nodes": []}, "note": "x"}


def saved(ours, images, prefix="a/b"):
    """Each node has an output folder of its own."""
    folder = Path(folder_paths.get_output_directory(), str(ours))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder_paths, "output_directory", str(folder))
        patch.setattr(DynoSaveImage, "hidden", SimpleNamespace(prompt=PROMPT, extra_pnginfo=EXTRA))
        if ours:
            ui = (output := DynoSaveImage.execute(images, prefix)).ui
            assert output.result[0] is images
        else:
            ui = nodes.SaveImage().save_images(images, prefix, PROMPT, EXTRA)["ui"]
    return ui, [folder / entry["subfolder"] / entry["filename"] for entry in ui["images"]]


def photograph(height, width, channels=3, grain=0.01, seed=0):
    """Detail at every scale, as in nature."""
    generator, picture = torch.Generator().manual_seed(seed), torch.full((1, channels, height, width), 0.5)
    for cells in (2, 6, 18, 54, 160):
        noise = torch.randn(1, channels, cells, cells, generator=generator) * 0.3 / cells**0.5
        picture += torch.nn.functional.interpolate(noise, (height, width), mode="bicubic")
    return (picture + grain * torch.randn(picture.shape, generator=generator)).movedim(1, -1)


def drawing(shapes, size=384):
    draw, pen = random.Random(shapes), ImageDraw.Draw(picture := Image.new("RGB", (size, size), "white"))
    for _ in range(shapes):
        x, y, colour = draw.randrange(size), draw.randrange(size), tuple(draw.randbytes(3))
        pen.ellipse((x, y, x + draw.randrange(60), y + draw.randrange(60)), colour, "black")
    return torch.from_numpy(np.array(picture))[None] / 255


def pictures():
    example = Image.open(host.comfyui_dir() / "input" / "example.png").convert("RGB")
    on_white = torch.ones(1, 384, 384, 3)
    on_white[:, 60:330, 40:340] = photograph(270, 300)
    return {
        "grainy": photograph(384, 384, grain=0.03),
        "smooth": photograph(384, 384, grain=0),
        "with alpha": photograph(200, 131, 4),
        "on white": on_white,
        "grey": photograph(384, 384, 1).expand(-1, -1, -1, 3),
        "tiled": photograph(64, 64).repeat(1, 6, 6, 1),
        "pixel art": photograph(48, 48).repeat_interleave(8, 1).repeat_interleave(8, 2),
        "flat": drawing(20),
        "busy": drawing(2000),
        "example": torch.from_numpy(np.array(example))[None] / 255,
        "one pixel": torch.tensor([[[[-0.5, 0.5, 1.5]]]]),
        "half": photograph(130, 70).half(),
    }


@pytest.mark.parametrize("name", pictures())
def test_the_same_pixels_and_text_in_a_file_at_most_a_tenth_larger(name):
    (ui, [ours]), (stock_ui, [theirs]) = (saved(is_ours, pictures()[name]) for is_ours in (True, False))
    Image.open(ours).verify()
    found, expected = Image.open(ours), Image.open(theirs)
    assert ui == stock_ui and found.info == expected.info and "café" not in found.info["prompt"]
    assert found.mode == expected.mode and np.array_equal(found, expected)
    assert ours.stat().st_size <= 1.1 * theirs.stat().st_size
    assert (ours.read_bytes() != theirs.read_bytes()) >= (name in ("grainy", "smooth", "with alpha", "on white"))


@pytest.mark.parametrize("kind", png._FILTERS)
def test_every_filter_is_undone_by_another_decoder(monkeypatch, tmp_path, kind):
    monkeypatch.setattr(png, "_filter_for", lambda pixels: kind)
    draw = np.random.default_rng(kind)
    with ThreadPoolExecutor(2) as threads:
        for _ in range(12):
            shape = draw.integers(1, 200), draw.integers(1, 40), draw.choice([3, 4])
            pixels = draw.choice(np.array([0, 1, 2, 127, 128, 254, 255, *draw.integers(256, size=3)], np.uint8), shape)
            (path := tmp_path / "picture.png").write_bytes(png.encode(pixels, None, threads))
            assert np.array_equal(Image.open(path), pixels)


@pytest.mark.parametrize("prefix", ["x", "deep/er/%width%x%height%", "take %batch_num%"])
def test_a_batch_has_the_stock_names_in_order_and_nothing_is_overwritten(prefix):
    batch = torch.cat([photograph(130, 20, seed=seed) for seed in range(3)])
    (ui, files), (stock_ui, stock_files) = saved(True, batch, prefix), saved(False, batch, prefix)
    assert ui == stock_ui and all(map(np.array_equal, map(Image.open, files), map(Image.open, stock_files)))
    again = saved(True, batch, prefix)[1]
    assert sorted(files[0].parent.iterdir()) == sorted(files + again) and len(set(files + again)) == 6


def test_no_metadata_if_the_server_was_told_so(monkeypatch):
    monkeypatch.setattr(args, "disable_metadata", True)
    assert [Image.open(saved(True, picture)[1][0]).info for picture in (photograph(130, 90), drawing(3))] == [{}, {}]


def test_a_prefix_cannot_leave_the_output_folder():
    with pytest.raises(Exception, match="outside the output folder"):
        saved(True, drawing(1), "../../elsewhere/x")
