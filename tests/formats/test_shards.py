import pytest
import torch

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats.containers.sniff import open_checkpoint
from comfyui_dyno.nodes.formats.errors import ModelFileError
from support import encoders
from support.models import assert_stands_for, load, weights_of


def gguf_shards(folder, weights=None, per_shard=20, **options):
    weights = weights or weights_of("flux2")
    dense = encoders.write_gguf(
        folder / "m.gguf", weights, encoders.blocks_as("Q8_0"), split_max_tensors=per_shard, **options
    )
    return sorted(folder.glob("m-*.gguf")), dense


def safetensors_shards(folder, first=1, count=3):
    """A layer's weight, scale and marker fall in different shards, as they may when a writer splits by size."""
    tensors, markers, dense = encoders.native(weights_of("flux2"), "int8_rotated")
    tensors = sorted(encoders.with_markers(tensors, markers).items())
    names = [f"diffusion_pytorch_model-{first + i:05}-of-{count:05}.safetensors" for i in range(3)]
    return [encoders.save(folder / name, dict(tensors[i::3])) for i, name in enumerate(names)], dense


def refusal(path):
    with pytest.raises(ModelFileError) as caught:
        load(path)
    return str(caught.value)


@pytest.mark.parametrize("write", [gguf_shards, safetensors_shards])
def test_any_shard_loads_them_all_and_a_missing_or_cut_one_is_named(tmp_path, write):
    paths, dense = write(tmp_path)
    assert len(paths) == 3
    for path in paths[0], paths[2]:
        assert_stands_for(load(path), dense)
    cut = paths[1].read_bytes()[:-5000]
    paths[1].unlink()
    assert f'"{paths[0].name}" is one of 3 shards, and "{paths[1].name}" is missing' in refusal(paths[0])
    paths[1].write_bytes(cut)
    assert f'"{paths[1].name}" is truncated' in refusal(paths[0])


@pytest.mark.parametrize("count", [2, 3])
def test_shards_that_count_from_zero(tmp_path, count):
    paths, _ = safetensors_shards(tmp_path, 0, count)
    assert len(engine_of(load(paths[1])).layers) == 20


def test_the_first_shards_metadata_holds_for_the_others(tmp_path):
    weights = {f"layer.{i}.weight": torch.ones(2, 256) for i in range(2)}
    true_shape = "comfy.gguf.orig_shape.layer.1.weight", [8, 4, 4, 4]
    paths, _ = gguf_shards(
        tmp_path, weights, 1, extra=lambda writer: writer.add_array(*true_shape), small_first_shard=True
    )
    assert open_checkpoint(paths[-1]).tensors["layer.1.weight"].shape == (8, 4, 4, 4)


def test_a_renamed_gguf_shard_is_refused(tmp_path):
    paths, _ = gguf_shards(tmp_path)
    assert "is one of 3 shards, and its name does not lead" in refusal(paths[0].rename(tmp_path / "klein.gguf"))


def test_a_whole_gguf_may_have_a_shards_name(tmp_path):
    path = tmp_path / "m-00001-of-00002.gguf"
    encoders.write_gguf(path, weights_of("flux2"), encoders.blocks_as("Q8_0"))
    assert len(engine_of(load(path)).layers) == 20


@pytest.mark.parametrize("write", [gguf_shards, safetensors_shards])
def test_the_same_shard_under_two_names_is_refused(tmp_path, write):
    paths, _ = write(tmp_path)
    paths[2].write_bytes(paths[1].read_bytes())
    assert f'"{paths[2].name}" does not belong with them' in refusal(paths[0])
