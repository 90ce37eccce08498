"""Whatever is done to a header, the file is read or refused: no other error, and no hang.
DYNO_FUZZ_ROUNDS=100000 makes a long run of it."""

import json
import os
import random
import struct

import pytest
import torch

from comfyui_dyno.nodes.formats import diffusers_names, llama_cpp
from comfyui_dyno.nodes.formats.containers.sniff import open_checkpoint
from comfyui_dyno.nodes.formats.errors import BadFile, ModelFileError
from comfyui_dyno.nodes.formats.reading import read_state
from comfyui_dyno.nodes.formats.state import as_dense
from support import bitsandbytes, encoders, svdquant

ROUNDS = int(os.environ.get("DYNO_FUZZ_ROUNDS", 500))
NUMBERS = [0, 1, 2, 3, 8, 9, 30, 32, 255, 256, 2**31, 2**32 - 1, 2**63, 2**64 - 1]
ODD_VALUES = [*NUMBERS, -1, 1.5, None, True, "", "nvfp4", "\ud800", [], [[]], [-1], [0, 0], {}, {"format": []}]


def is_read(path, content):
    path.unlink(missing_ok=True)
    path.write_bytes(content)
    try:
        checkpoint = open_checkpoint(path)
        values = diffusers_names.to_comfy(read_state(checkpoint).values)
        for value in llama_cpp.to_comfy(values, checkpoint.metadata).values():
            as_dense(value)
    except (BadFile, ModelFileError):
        return False
    return True


def gguf_file(path):
    def metadata(writer):
        writer.add_array("comfy.gguf.orig_shape.blk.0.ffn_up.weight", [4, 16])
        writer.add_array("nested", [["x"], ["y", "z"]])
        writer.add_head_count(1)
        writer.add_custom_alignment(32)
        writer.add_uint16("split.count", 1)

    tensors = dict.fromkeys(("token_embd.weight", "blk.0.attn_q.weight", "blk.0.ffn_up.weight"), torch.ones(2, 32))
    tensors |= {"blk.0.attn_q.bias": torch.ones(2), "blk.0.attn_q.weight_scale": torch.ones(1)}
    encoders.write_gguf(path, tensors, lambda n, w: "Q8_0" if w.ndim == 2 else "F32", "llama", metadata)
    return path.read_bytes(), 8 * 32


def safetensors_file(path):
    return encoders.save(path, {"a.weight": torch.ones(2, 32), "a.bias": torch.ones(2)}, {"k": "v"}).read_bytes(), 264


@pytest.mark.parametrize("write", [gguf_file, safetensors_file])
def test_damaged_bytes(tmp_path, write):
    (whole, data_size), chance, read = write(tmp_path / "whole"), random.Random(0), 0
    assert is_read(tmp_path / "m", whole)
    for _ in range(ROUNDS):
        damaged = bytearray(whole)
        for _ in range(chance.randint(1, 3)):
            at, width = chance.randrange(len(whole) - data_size), chance.choice([1, 1, 1, 4, 8])
            number = struct.pack("<Q", chance.choice([*NUMBERS, chance.randrange(256), *b'9-"[{']))[:width]
            damaged[at : at + chance.choice([width] * 8 + [0, 2 * width])] = number
        read += is_read(tmp_path / "m", damaged)
    assert 0 < read < ROUNDS / 2


def quantised_layer(format):
    """Its tensors and its metadata."""
    weights = {"layers.0.w.weight": torch.randn(128, 256, generator=torch.manual_seed(0))}
    if format == "nf4":
        return bitsandbytes.model(weights, lambda *_: True, nested=True)[0], {}
    if format == "svdquant":
        manifest = {"version": 1, "nunchaku_format_version": 1, "targets": [{"checkpoint_prefix": "layers.0.w"}]}
        weights["layers.0.img_mod.1.weight"] = weights["layers.0.w.weight"]
        return svdquant.lite_model(weights, True)[0], {"quantization_config": {"runtime_manifest": manifest}}
    tensors, markers, _ = encoders.native(weights, format, lambda *_: True)
    markers["layers.0.w"] |= {"convrot_groupsize": 256, "params": {}}
    return tensors | {"layers.0.w.input_scale": torch.ones(())}, {"_quantization_metadata": {"layers": markers}}


def changed(value, chance):
    """With one thing in it replaced or left out."""
    if not isinstance(value, (dict, list)) or not value or chance.random() < 0.15:
        return chance.choice(ODD_VALUES)
    value, key = value.copy(), chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = changed(value[key], chance)
    if chance.random() < 0.2:
        del value[key]
    return value


def misdescribed(entry, chance):
    """The same bytes under another type or shape, which the container cannot notice."""
    size = entry["data_offsets"][1] - entry["data_offsets"][0]
    dtype, width = chance.choice(
        [("U8", 1), ("I8", 1), ("BOOL", 1), ("F8_E4M3", 1), ("F8_E8M0", 1), ("F16", 2), ("I32", 4), ("F32", 4)]
    )
    shape = chance.choice(
        [
            entry["shape"],
            [],
            [0],
            [0, 64],
            [1, size // width],
            [size // width, 1],
            [size // width],
            [1, 1, size // width],
        ]
    )
    length = width * torch.Size(shape).numel()
    return {
        "dtype": dtype,
        "shape": shape,
        "data_offsets": [entry["data_offsets"][0], entry["data_offsets"][0] + length],
    }


@pytest.mark.parametrize("format", ["fp8", "int8_rotated", "nvfp4", "mxfp8", "convrot_w4a4", "nf4", "svdquant"])
def test_a_quantised_layer_described_wrongly(tmp_path, format):
    (tensors, metadata), chance, read = quantised_layer(format), random.Random(0), 0
    whole = encoders.save(tmp_path / "whole", tensors).read_bytes()
    length = int.from_bytes(whole[:8], "little")
    for _ in range(ROUNDS // 5):
        header, name = json.loads(whole[8 : 8 + length]), chance.choice(list(tensors))
        header["__metadata__"] = {key: json.dumps(value) for key, value in metadata.items()}
        match chance.randrange(6):
            case 0:
                header["__metadata__"] = {key: json.dumps(changed(value, chance)) for key, value in metadata.items()}
            case 1:
                header = changed(header, chance)
            case 2:
                del header[name]
            case _:
                header[name] = misdescribed(header[name], chance)
        text = json.dumps(header).encode()
        read += is_read(tmp_path / "m", struct.pack("<Q", len(text)) + text + whole[8 + length :])
    assert 0 < read < ROUNDS // 5
