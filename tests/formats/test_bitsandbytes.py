import pytest
import torch

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats import bitsandbytes
from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.nodes.formats.state import as_dense
from support import bitsandbytes as written
from support.encoders import marker, save
from support.models import assert_stands_for, diffusers_names, load, weights_of

# Rows of whole blocks, blocks that run on into the next row, and shapes that cannot stay packed.
SHAPES = [((48, 512), 64), ((8, 256), 128), ((33, 96), 64), ((10, 50), 64), ((6, 4, 3, 3), 64)]


def read_back(stored):
    tensors = {f"w{part}": tensor for part, tensor in stored.items()}
    weight = bitsandbytes.extract(tensors)["w"]
    assert not tensors
    return as_dense(weight)


@pytest.mark.parametrize("kind", written.TABLES)
@pytest.mark.parametrize("nested", [False, True], ids=["plain scales", "nested scales"])
def test_layers_of_any_shape(kind, nested):
    for shape, block in SHAPES:
        stored, dense = written.layer(torch.randn(shape, generator=torch.manual_seed(0)), kind, nested, block)
        torch.testing.assert_close(read_back(stored), dense)


def test_layers_that_bitsandbytes_itself_wrote():
    theirs = pytest.importorskip("bitsandbytes.functional")
    for (shape, block), kind, nested in ((s, k, n) for s in SHAPES for k in written.TABLES for n in (False, True)):
        weight = torch.randn(shape, generator=torch.manual_seed(0))
        codes, state = theirs.quantize_4bit(weight, blocksize=block, quant_type=kind, compress_statistics=nested)
        stored = {"": codes} | {f".{part}": tensor for part, tensor in state.as_dict(packed=True).items()}
        torch.testing.assert_close(read_back(stored), theirs.dequantize_4bit(codes, state), rtol=1e-4, atol=1e-4)
        fixture, _ = written.layer(weight, kind, nested, block)
        assert {part: (t.dtype, t.numel()) for part, t in fixture.items() if "state" not in part} == {
            part: (t.dtype, t.numel()) for part, t in stored.items() if "state" not in part
        }


def test_a_checkpoint_as_forge_saves_it(tmp_path):
    tensors, dense = written.model(weights_of("flux"), lambda name, shape: len(shape) == 2, nested=True)
    whole = {f"model.diffusion_model.{name}": tensor for name, tensor in tensors.items()}
    model = load(save(tmp_path / "m.safetensors", whole | {"vae.decoder.conv_in.weight": torch.ones(4)}))
    assert engine_of(model).describe()["format"] == "nf4"
    assert model.model_size() < sum(weight.numel() for weight in dense.values()) * 0.6
    assert_stands_for(model, dense, "flux")


def test_a_transformer_as_diffusers_saves_it(tmp_path):
    # A row is quantised alike whether or not it is fused with others.
    tensors, _ = written.model(diffusers_names("flux2", weights_of("flux2")))
    tensors["transformer_blocks.0.attn.to_q.weight"] = (
        tensors["transformer_blocks.0.attn.to_q.weight"].view(-1, 2).view(torch.bfloat16)
    )
    assert_stands_for(load(save(tmp_path / "m.safetensors", tensors)), written.model(weights_of("flux2"))[1])


@pytest.mark.parametrize(
    ("part", "content", "cause"),
    [
        (".absmax", None, "lacks img_in.weight.absmax"),
        (".absmax", torch.ones(3), "has 3 values, not 512"),
        (".absmax", torch.full((512,), torch.nan), "other than finite numbers"),
        (".quant_map", torch.linspace(-1, 1, 16), "a scheme of bitsandbytes' that Dyno does not know"),
        (".quant_state.bitsandbytes__nf4", marker({"blocksize": 0}), "blocks of 0"),
        (".quant_state.bitsandbytes__nf4", None, "in a scheme that Dyno does not know"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_layer_is_refused(tmp_path, part, content, cause):
    stored = written.layer(weights_of("flux2")["img_in.weight"])[0] | {part: content}
    tensors = {f"img_in.weight{part}": tensor for part, tensor in stored.items() if tensor is not None}
    with pytest.raises(ModelFileError, match=cause):
        load(save(tmp_path / "m.safetensors", tensors))
