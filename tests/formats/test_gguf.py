import itertools

import gguf
import pytest
import torch
from architectures import TINY

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.nodes.kernels.ggml import BLOCK_TYPES
from support import encoders
from support.models import assert_stands_for, diffusers_names, load, weights_of


def test_every_type_mixed_in_one_file(tmp_path):
    kinds = itertools.cycle([*BLOCK_TYPES, "F16", "BF16", "F32"])

    def kind_of(name, weight):
        return "BF16" if weight.ndim == 1 else next(kinds) if weight.shape[1] % 256 == 0 else "F16"

    dense = encoders.write_gguf(tmp_path / "m.gguf", weights_of("flux2"), kind_of)
    model = load(tmp_path / "m.gguf")
    assert engine_of(model).describe()["types"].keys() == BLOCK_TYPES.keys()
    assert_stands_for(model, dense)


def test_weights_stay_packed(tmp_path):
    encoders.write_gguf(tmp_path / "m.gguf", weights_of("flux2"), encoders.blocks_as("Q4_K"))
    assert load(tmp_path / "m.gguf").model_size() == pytest.approx((tmp_path / "m.gguf").stat().st_size, rel=0.02)


@pytest.mark.parametrize(
    ("label", "prefix", "name"),
    [
        ("pig", "", "m.gguf"),
        ("t5", "", "M.GGUF"),
        (None, "", "modèle à essayer (1).gguf"),
        ("unheard-of", "model.diffusion_model.", "renamed.safetensors"),
    ],
)
def test_labels_and_names_do_not_matter(tmp_path, label, prefix, name):
    weights = {prefix + key: weight for key, weight in weights_of("flux2").items()}
    dense = encoders.write_gguf(tmp_path / name, weights, encoders.blocks_as("Q4_K"), label)
    assert_stands_for(load(tmp_path / name), {key.removeprefix(prefix): weight for key, weight in dense.items()})


@pytest.mark.parametrize("token_type", ["F32", "BF16", "Q8_0"])
def test_a_token_stored_without_its_first_axis(tmp_path, detect_as, token_type):
    detect_as(TINY["z_image"])
    weights = weights_of("z_image")
    stored = {name: weight[0] if name.endswith("pad_token") else weight for name, weight in weights.items()}
    rest = encoders.blocks_as("Q5_K")
    dense = encoders.write_gguf(
        tmp_path / "z.gguf", stored, lambda n, w: token_type if "pad_token" in n else rest(n, w)
    )
    assert_stands_for(load(tmp_path / "z.gguf"), {n: w.view(weights[n].shape) for n, w in dense.items()}, "z_image")


@pytest.mark.parametrize("family", ["wan", "hunyuan_video"])
@pytest.mark.parametrize("merged", [False, True], ids=["five axes", "first two merged"])
def test_five_dimensional_weights(tmp_path, family, merged):
    weights = weights_of(family)
    stored = {name: w.flatten(0, 1) if merged and w.ndim == 5 else w for name, w in weights.items()}
    dense = encoders.write_gguf(tmp_path / "v.gguf", stored, encoders.blocks_as("Q6_K"))
    assert_stands_for(load(tmp_path / "v.gguf"), {n: w.view(weights[n].shape) for n, w in dense.items()}, family)


def test_a_unet_flattened_to_256_columns(tmp_path, detect_as):
    detect_as(TINY["sdxl"])
    weights = weights_of("sdxl")
    flat = {name for name, weight in weights.items() if weight.ndim > 1 and weight.numel() % 256 == 0}

    def true_shapes(writer):
        for name in flat:
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(weights[name].shape))

    stored = {name: weight.view(-1, 256) if name in flat else weight for name, weight in weights.items()}
    dense = encoders.write_gguf(
        tmp_path / "u.gguf", stored, lambda n, w: "Q4_K" if n in flat else "F32", extra=true_shapes
    )
    assert_stands_for(load(tmp_path / "u.gguf"), {n: w.view(weights[n].shape) for n, w in dense.items()}, "sdxl")


def test_a_rare_type_loads_and_says_that_it_is_slow(tmp_path):
    dense = encoders.write_gguf(tmp_path / "m.gguf", weights_of("flux2"), encoders.blocks_as("TQ2_0"))
    model = load(tmp_path / "m.gguf")
    assert [finding.title for finding in engine_of(model).findings] == ["TQ2_0 is slow to load and saves no memory"]
    assert_stands_for(model, dense)


def test_a_type_that_the_installed_gguf_package_lacks_is_named(tmp_path, monkeypatch):
    encoders.write_gguf(tmp_path / "rare.gguf", weights_of("flux2"), encoders.blocks_as("TQ2_0"))
    monkeypatch.delitem(gguf.GGML_QUANT_SIZES, encoders.GGML.TQ2_0)
    with pytest.raises(ModelFileError, match=r"rare.gguf.*GGML type 35.*pip install -U gguf"):
        load(tmp_path / "rare.gguf")


def test_diffusers_names_with_a_different_type_for_each_of_q_k_and_v(tmp_path):
    def kind_of(name, weight):
        special = {"to_q": "Q4_K", "to_k": "Q5_0", "to_v": "Q6_K", "add_v_proj": "F16", "norm_out": "Q8_0"}
        return next((kind for part, kind in special.items() if part in name), "Q8_0" if weight.ndim == 2 else "F32")

    # Numbering every weight shows where diffusers' converter puts it, and so where to take it back from.
    theirs = encoders.write_gguf(tmp_path / "d.gguf", diffusers_names("flux2", weights_of("flux2")), kind_of)
    positions = {n: torch.arange(w.numel(), dtype=torch.float64).view(w.shape) for n, w in weights_of("flux2").items()}
    sizes = list(itertools.accumulate((p.numel() for p in positions.values()), initial=0))
    numbered = {name: p + start for (name, p), start in zip(positions.items(), sizes, strict=False)}
    flat = torch.empty(sizes[-1])
    for name, where in diffusers_names("flux2", numbered).items():
        flat[where.long()] = theirs[name]
    assert_stands_for(load(tmp_path / "d.gguf"), {name: flat[where.long()] for name, where in numbered.items()})
