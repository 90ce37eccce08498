"""Files whose headers parse, and which would still give a wrong picture."""

import json
import mmap
import random
import struct

import gguf
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.formats.containers import gguf_file, safetensors_file
from comfyui_dyno.nodes.formats.containers.sniff import open_checkpoint
from comfyui_dyno.nodes.formats.errors import BadFile, ModelFileError
from comfyui_dyno.nodes.loading import identify
from support import encoders
from support.models import assert_stands_for, load, weights_of, write


def refusal(path):
    with pytest.raises(ModelFileError, match=f'^"{path.name}" ') as caught:
        load(path)
    return str(caught.value)


def without(weights, part):
    return {name: weight for name, weight in weights.items() if not name.startswith(part)}


@pytest.mark.parametrize(
    ("family", "part"),
    [
        ("flux2", "single_blocks.0"),
        ("flux2", "double_blocks.0"),
        ("wan", "blocks.1"),
        ("flux2", "final_layer"),
        ("flux", "guidance_in.in_layer"),
    ],
)
@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
def test_a_missing_block_or_layer_is_named(tmp_path, family, part, packed):
    weights, path = without(weights_of(family), f"{part}."), tmp_path / "m.bin"
    if packed:
        encoders.write_gguf(path, weights, encoders.blocks_as("Q8_0"))
    else:
        encoders.save(path, weights)
    assert f"is incomplete: it lacks {part}" in refusal(path)


def test_a_file_without_any_one_tensor_outside_its_blocks_is_refused():
    shapes = TINY["flux"].changed((), (), depth=1, depth_single_blocks=1).shapes()
    outside = [name for name in shapes if "blocks." not in name]
    assert len(outside) == 20
    for name in outside:
        tensors = {other: torch.empty(shape, device="meta") for other, shape in shapes.items() if other != name}
        with pytest.raises(BadFile, match="is incomplete|not a diffusion model"):
            identify.conform(identify.detect(tensors, {}), tensors)


def with_zeros(path, whole, start, end):
    """In a new file, since the old one may be mapped."""
    path.unlink(missing_ok=True)
    path.write_bytes(whole[:start] + bytes(end - start) + whole[end:])
    return path


@pytest.mark.parametrize("format", ["gguf", "nvfp4", "svdquant", "dense"])
def test_a_download_that_stopped_anywhere_or_left_a_hole_is_refused(tmp_path, format):
    path = tmp_path / "part.bin"
    whole = (encoders.save(path, weights_of("flux2")) if format == "dense" else write(tmp_path, format)[0]).read_bytes()
    size, chance = len(whole), random.Random(0)
    assert "is an unfinished download" in refusal(with_zeros(path, whole, size // 2, size))
    for start in (chance.randrange(size // 20, size * 3 // 4) for _ in range(8)):
        for end in (size, start + size // 5):
            with pytest.raises(BadFile, match="is an unfinished download"):
                open_checkpoint(with_zeros(path, whole, start, end))


def in_memory(path):
    """A copy that may be changed, and what reads it."""
    memory = mmap.mmap(-1, path.stat().st_size)
    memory[:] = path.read_bytes()
    return memory, gguf_file.read if memory[:4] == b"GGUF" else safetensors_file.read


def assert_hole_is_found(memory, read, start, end):
    before, memory[start:end] = memory[start:end], bytes(end - start)
    with pytest.raises(BadFile, match="is an unfinished download"):
        read(memory)
    memory[start:end] = before


@pytest.mark.parametrize("format", ["gguf", "nvfp4", "svdquant", "fp8", "dense"])
def test_a_hole_of_a_256th_of_the_file_is_found_wherever_it_is(tmp_path, format):
    path = encoders.save(tmp_path / "m.bin", weights_of("flux2")) if format == "dense" else write(tmp_path, format)[0]
    (memory, read), chance = in_memory(path), random.Random(0)
    for start in chance.sample(range(len(memory) // 100, len(memory) * 255 // 256), 50):
        assert_hole_is_found(memory, read, start, start + len(memory) // 256)


def test_a_small_hole_at_either_end_of_any_matrix_is_found(tmp_path):
    memory, read = in_memory(path := write(tmp_path, "gguf")[0])
    matrices = [tensor for tensor in gguf.GGUFReader(path).tensors if len(tensor.shape) == 2]
    assert len(matrices) > 25
    for start, size in ((int(tensor.data_offset), int(tensor.n_bytes)) for tensor in matrices):
        assert_hole_is_found(memory, read, start, start + 6500)
        assert_hole_is_found(memory, read, start + size - 6500, start + size)


def test_a_hole_in_a_table_of_positions_is_found(tmp_path):
    table = torch.randn(1, 512, 96, generator=torch.Generator().manual_seed(0))  # SD3's is a fortieth of its file
    assert_hole_is_found(*in_memory(encoders.save(tmp_path / "m.safetensors", {"pos_embed": table})), 50_000, 60_000)


def test_a_flattened_convolution_is_judged_by_its_true_rows(tmp_path):
    weight = torch.randn(256, 80, 3, 3, generator=torch.Generator().manual_seed(0))
    weight[11:50] = 0  # these rows begin and end inside a block

    def true_shape(writer):
        writer.add_array("comfy.gguf.orig_shape.conv.weight", list(weight.shape))

    path = tmp_path / "m.gguf"
    encoders.write_gguf(path, {"conv.weight": weight.view(-1, 256)}, lambda *_: "Q8_0", "sdxl", true_shape)
    memory, read = in_memory(path)
    read(memory)
    assert_hole_is_found(memory, read, len(memory) - 20 * 765 - 380, len(memory) - 5 * 765 - 380)


def test_a_download_that_stopped_between_two_tensors_is_refused(tmp_path):
    path, _ = write(tmp_path, "gguf")
    starts, whole = [int(tensor.data_offset) for tensor in gguf.GGUFReader(path).tensors], path.read_bytes()
    for start in starts[0], starts[len(starts) // 2]:
        assert "is an unfinished download" in refusal(with_zeros(tmp_path / "part.gguf", whole, start, len(whole)))


def zeroed(weights, part, rows=slice(None), cols=slice(None)):
    weights = {name: weight.clone() if part in name else weight for name, weight in weights.items()}
    for weight in (weight for name, weight in weights.items() if part in name):
        (weight[rows, cols] if weight.ndim == 2 else weight).zero_()
    return weights


ZEROS = {
    "a layer": ("single_blocks.0.linear1",),
    "the last layers of a GGUF": ("final_layer",),
    "the last layers of a safetensors file": ("txt_in",),
    "a whole block": ("double_blocks.1.",),
    "every modulation": ("modulation",),
    "some rows": ("linear1", slice(333, None)),
    "some columns": ("linear2", slice(None), slice(300, None)),
}


@pytest.mark.parametrize("zeros", ZEROS)
def test_what_was_trained_to_zero_loads(tmp_path, zeros):
    weights = zeroed(weights_of("flux2"), *ZEROS[zeros])
    assert open_checkpoint(encoders.save(tmp_path / "m.safetensors", weights)).tensors.keys() == weights.keys()
    dense = encoders.write_gguf(tmp_path / "m.gguf", weights, encoders.blocks_as("Q8_0"))
    model = load(tmp_path / "m.gguf")
    if zeros != "the last layers of a GGUF":  # which gives no output to compare
        assert_stands_for(model, dense)


def test_any_mix_of_zero_rows_columns_and_single_weights_loads(tmp_path):
    chance, generator = random.Random(0), torch.Generator().manual_seed(0)
    for turn in range(60):
        weights = {}
        for layer in range(6):
            rows, cols = chance.choice([64, 200]), chance.choice([96, 256, 512])
            weight = torch.randn(rows, cols, generator=generator)
            weight *= torch.rand(rows, cols, generator=generator) > chance.choice([0, 0, 0.5, 0.99])
            top, width = chance.randrange(9, rows // 2), chance.choice([0, chance.randrange(cols * 3 // 4)])
            weight[top : chance.choice([rows, rows - 9, top])] = 0
            weight[:, chance.choice([slice(width), slice(cols - width, None)])] = 0
            weights[f"blocks.{layer}.weight"] = weight
        path = tmp_path / f"{turn}.bin"
        if turn % 2:
            encoders.write_gguf(path, weights, lambda *_: "Q8_0")
        else:
            encoders.save(path, {name: weight.bfloat16() for name, weight in weights.items()})
        assert open_checkpoint(path).tensors.keys() == weights.keys()


def test_a_healthy_file_is_only_sampled(tmp_path):
    class Counted(mmap.mmap):
        read_bytes = 0

        def __getitem__(self, place):
            self.read_bytes += len(found := super().__getitem__(place))
            return found

    path = encoders.save(tmp_path / "m.safetensors", weights_of("flux2"))
    with path.open("r+b") as file:
        safetensors_file.read(memory := Counted(file.fileno(), 0))
    assert memory.read_bytes < path.stat().st_size / 100


def test_a_header_that_leaves_out_a_tensor_which_is_there_is_refused(tmp_path):
    path = encoders.save(tmp_path / "m.safetensors", weights_of("flux2"))
    whole = path.read_bytes()
    length = int.from_bytes(whole[:8], "little")
    header = json.dumps(without(json.loads(whole[8 : 8 + length]), "single_blocks.1."), separators=(",", ":"))
    path.write_bytes(whole[:8] + header.encode().ljust(length) + whole[8 + length :])
    assert "bytes unused after single_blocks.0." in refusal(path)


@pytest.mark.parametrize("name", ["double_blocks.0.img_attn.qkv.weight", "final_layer.adaLN_modulation.1.weight"])
def test_a_gguf_type_that_leaves_a_hole_is_refused(tmp_path, name):
    path = tmp_path / "m.gguf"
    encoders.write_gguf(path, weights_of("flux2"), lambda name, weight: "Q8_0" if weight.ndim == 2 else "F32")
    whole = bytearray(path.read_bytes())
    struct.pack_into("<I", whole, whole.index(name.encode()) + len(name) + 4 + 2 * 8, encoders.GGML.Q4_0)
    path.write_bytes(whole)
    assert f"bytes unused after {name}" in refusal(path)


def test_bytes_after_a_ggufs_last_tensor_do_no_harm(tmp_path):
    path, dense = write(tmp_path, "gguf")
    path.write_bytes(path.read_bytes() + b"x" * 65)
    assert_stands_for(load(path), dense)


def test_endless_blocks_are_refused_before_any_is_built(tmp_path):
    stubs = {f"single_blocks.{i}.linear1.weight": torch.ones(1) for i in range(2, 10_000)}
    path = encoders.save(tmp_path / "m.safetensors", weights_of("flux2") | stubs)
    assert "10,000 blocks in single_blocks, and Dyno reads up to 128" in refusal(path)


def test_a_unet_with_endless_blocks_in_many_lists_is_refused(tmp_path):
    stubs = {f"output_blocks.{i}.1.transformer_blocks.{j}.x": torch.ones(1) for i in (3, 4) for j in range(100)}
    assert "200 blocks in its lists of transformer blocks" in refusal(encoders.save(tmp_path / "m.safetensors", stubs))


def test_sizes_that_make_no_network_are_refused(tmp_path):
    weights = weights_of("flux2") | {"img_in.weight": torch.ones(200, 128), "txt_in.weight": torch.ones(200, 256)}
    assert "can build no network of its sizes" in refusal(encoders.save(tmp_path / "m.safetensors", weights))


def test_a_depth_that_only_the_metadata_claims_is_refused(tmp_path):
    tensors = {"adaln_single.emb.timestep_embedder.linear_1.bias": torch.ones(4)}
    tensors["transformer_blocks.0.attn2.to_k.weight"] = torch.ones(64, 64)
    path = encoders.save(
        tmp_path / "m.safetensors", tensors, {"config": json.dumps({"transformer": {"num_layers": 10**4}})}
    )
    assert "that num_layers is 10,000" in refusal(path)
