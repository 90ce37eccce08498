import struct

import pytest
import torch

from comfyui_dyno.nodes.formats.errors import ModelFileError
from support import encoders
from support.models import load, lora, nunchaku_tensors, weights_of, write


def refusal(path):
    with pytest.raises(ModelFileError) as caught:
        load(path)
    assert str(caught.value).startswith(f'"{path.name}" ')
    return str(caught.value)


def safetensors(header, length=None):
    return struct.pack("<Q", length or len(header)) + header


@pytest.mark.parametrize("name", ["bad.gguf", "bad.safetensors"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"GG", "truncated"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>", "web page"),
        (b'{"error":{"message":"denied"}}', "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS"),
        (b"PK\x03\x04" + bytes(100), "pickle"),
        (bytes(4096), "neither GGUF nor safetensors"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "absurd"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**62), "absurd"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**40), "absurd"),
        (b"GGUF" + struct.pack("<IQQQcI", 3, 0, 1, 1, b"k", 9) + struct.pack("<IQ", 9, 1) * 5000, "arrays deep"),
        (b"GGUF" + struct.pack("<IQQQcIQQIQ", 3, 1, 0, 1, b"w", 2, 2**40, 2**40, 0, 0), "absurd"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 9, 4_000_000), "4,000,000 arrays"),
        (b"GGUF" + struct.pack("<IQQQcIIQIQ", 3, 0, 1, 1, b"k", 9, 9, 2, 0, 10**7), "10,000,000 numbers"),
        (b"GGUF" + struct.pack("<IQQQcIIQQ", 3, 0, 1, 1, b"k", 9, 8, 2, 99), "ends inside its header"),
        (safetensors(b'{"k":[' + b"[]," * 250_000 + b"[]]}"), "values in its header"),
        (safetensors(b'{"k":[' + b"0," * 1_000_001 + b"0]}"), "values in its header"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (safetensors(b"{}", 2**60), "absurd"),
        (safetensors(b'{"a":' * 100000), "not a JSON object"),
        (safetensors(b'{"w":{"dtype":"F32","shape":[1000000000,1000000000],"data_offsets":[0,4]}}'), "absurd"),
        (safetensors(b"{}"), "not a diffusion model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_a_model_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert cause in refusal(tmp_path / name)


@pytest.mark.parametrize("format", ["gguf", "nvfp4"])
def test_a_file_cut_anywhere_is_truncated(tmp_path, format):
    path, _ = write(tmp_path, format)
    whole = path.read_bytes()
    for size in (5, 12, 30, 1000, len(whole) // 2, len(whole) - 40):
        (tmp_path / "cut.gguf").write_bytes(whole[:size])
        assert "truncated" in refusal(tmp_path / "cut.gguf")


def test_a_lora_is_named(tmp_path):
    assert "is a LoRA" in refusal(encoders.save(tmp_path / "style.safetensors", lora(weights_of("flux2"), 0.1)))


@pytest.mark.parametrize(
    "name", ["blk.0.attn_q.weight", "encoder.block.0.layer.0.layer_norm.weight", "model.embed_tokens.weight"]
)
def test_a_text_encoder_is_named(tmp_path, name):
    encoders.write_gguf(tmp_path / "t5.gguf", {name: torch.ones(4)}, lambda *_: "F32")
    assert "is a text encoder" in refusal(tmp_path / "t5.gguf")


def test_a_file_that_lacks_a_layer_is_refused(tmp_path):
    weights = weights_of("flux2")
    del weights["single_blocks.1.linear2.weight"]
    encoders.write_gguf(tmp_path / "m.gguf", weights, encoders.blocks_as("Q8_0"))
    assert "lacks single_blocks.1.linear2.weight" in refusal(tmp_path / "m.gguf")


def test_a_transposed_layer_is_refused(tmp_path):
    weights = weights_of("flux2")
    weights["single_blocks.1.linear2.weight"] = weights["single_blocks.1.linear2.weight"].T
    encoders.write_gguf(tmp_path / "m.gguf", weights, encoders.blocks_as("Q8_0"))
    assert "has the shape [1024, 256], not [256, 1024]" in refusal(tmp_path / "m.gguf")


@pytest.mark.parametrize("part", ["smooth_factor", "proj_up"])
def test_a_nunchaku_layer_that_lacks_a_part_is_refused(tmp_path, part):
    tensors = dict(nunchaku_tensors("flux2", False)[0])
    del tensors[f"transformer_blocks.1.ff.linear_in.{part}"]
    assert f"lacks transformer_blocks.1.ff.linear_in.{part}" in refusal(
        encoders.save(tmp_path / "n.safetensors", tensors)
    )
