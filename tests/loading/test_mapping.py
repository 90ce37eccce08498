"""How a file is held in memory. Linux shows what Windows would charge for."""

import gc
from pathlib import Path

import comfy.memory_management
import comfy.model_management
import psutil
import pytest
import torch
from comfy.cli_args import args

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.engine.storage import packed
from comfyui_dyno.nodes.kernels import dequantise
from support.models import assert_stands_for, load, write

MAPS = Path("/proc/self/maps")
pytestmark = pytest.mark.skipif(not MAPS.exists(), reason="reads Linux's list of mappings")


def held(path):
    """The permissions of its mappings, and whether it is open."""
    gc.collect()
    permissions = {line.split()[1] for line in MAPS.read_text().splitlines() if line.endswith(str(path))}
    return permissions, any(file.path == str(path) for file in psutil.Process().open_files())


@pytest.mark.parametrize(("pinned_bytes", "permissions"), [(0, "r--s"), (1 << 30, "rw-p")])
def test_a_file_is_mapped_read_only_unless_the_host_would_pin_it_there(
    tmp_path, monkeypatch, pinned_bytes, permissions
):
    monkeypatch.setattr(comfy.model_management, "MAX_PINNED_MEMORY", pinned_bytes)
    path, _ = write(tmp_path, "gguf")
    model = load(path)
    assert held(path) == ({permissions}, True)
    del model
    assert held(path) == (set(), False)


@pytest.mark.parametrize("format", ["gguf", "fp8"])
def test_with_disable_mmap_the_file_is_let_go(tmp_path, monkeypatch, format):
    monkeypatch.setattr(args, "disable_mmap", True)
    path, dense = write(tmp_path, format)
    model = load(path)
    assert held(path) == (set(), False)
    path.write_bytes(b"")
    assert_stands_for(model, dense)


@pytest.mark.parametrize("format", ["gguf", "fp8"])
def test_without_dynamic_vram_the_host_is_not_sent_to_its_file_reader(tmp_path, format):
    for layer in engine_of(load(write(tmp_path, format)[0])).layers.values():
        on_another_device = torch.empty_like(layer.weight._qdata, device="meta")
        assert not comfy.memory_management.read_tensor_file_slice_into(layer.weight._qdata, on_another_device)


@pytest.mark.parametrize("format", ["gguf", "fp8", "nvfp4", "int8_rotated"])
def test_dynamic_vram_can_read_every_packed_weight_from_the_disk(tmp_path, monkeypatch, format):
    path, dense = write(tmp_path, format)
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    for name, layer in engine_of(load(path)).layers.items():
        room = torch.zeros(comfy.memory_management.vram_aligned_size(layer.weight), dtype=torch.uint8)
        (copy,) = comfy.memory_management.interpret_gathered_like([layer.weight], room)
        assert comfy.memory_management.read_tensor_file_slice_into(layer.weight, copy), name
        expected = dense[f"{name.removeprefix('diffusion_model.')}.weight"]
        torch.testing.assert_close(dequantise.dense(packed(copy)), expected, rtol=1e-4, atol=1e-5)
