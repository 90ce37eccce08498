"""Files without their last blocks or a layer of their VAE, and the healthy files that look like those."""

import json
import random
from contextlib import nullcontext
from dataclasses import replace

import comfy.model_detection
import comfy.sd
import comfy.taesd.taesd
import comfy.text_encoders.llama as llama
import folder_paths
import full_size
import pytest
import torch
from architectures import HUNYUAN_VIDEO_15, KLEIN_9B, SDXL, TINY, Z_IMAGE, is_block_matrix

from comfyui_dyno.nodes.formats.errors import BadFile, ModelFileError
from comfyui_dyno.nodes.host.load_results import load_results
from comfyui_dyno.nodes.loading import depth
from comfyui_dyno.nodes.loading.checkpoint_parts import check_vae
from comfyui_dyno.nodes.loading.encoder_parts import check_encoder
from comfyui_dyno.nodes.loading.loader_nodes import DynoLoadCheckpoint, DynoLoadModel
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from comfyui_dyno.profiling.quality import relative_error
from support import encoders, llama_cpp, tiny_clip
from support.llama_cpp import encode, random_like, stock, write_decoder
from support.models import assert_stands_for, load, weights_of
from support.vaes import random_vae


def without(weights, *parts):
    return {name: weight for name, weight in weights.items() if not any(part in name for part in parts)}


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for kind in "checkpoints", "diffusion_models":
        monkeypatch.setitem(folder_paths.folder_names_and_paths, kind, ([str(tmp_path)], {".safetensors"}))
    return tmp_path


def config(**settings):
    return {"config": json.dumps(settings)}


def quantised_layers(prefix):
    layers = [name.removesuffix(".weight") for name, w in weights_of("flux").items() if is_block_matrix(name, w.shape)]
    return {"_quantization_metadata": json.dumps({"layers": {prefix + name: "float8_e4m3fn" for name in layers}})}


@pytest.mark.parametrize("blocks", ["double_blocks", "single_blocks"])
@pytest.mark.parametrize("proof", ["diffusers' config", "ComfyUI's config", "layers", "prefixed layers", "shapes"])
def test_a_model_whose_header_counts_more_blocks_is_refused_and_a_whole_one_is_not(tmp_path, proof, blocks):
    def write(path, weights):
        if proof == "shapes":
            name = next(name for name in weights_of("flux") if name.startswith(f"{blocks}.1.") and "weight" in name)
            entry = f"comfy.gguf.orig_shape.{name}", list(weights_of("flux")[name].shape)
            encoders.write_gguf(path, weights, lambda *_: "F16", "flux", lambda writer: writer.add_array(*entry))
            return path
        if "config" in proof:
            keys = ("num_layers", "num_single_layers") if "diffusers" in proof else ("depth", "depth_single_blocks")
            return encoders.save(path, weights, config(**dict.fromkeys(keys, 2)))
        tensors = encoders.native(weights, "fp8")[0]
        return encoders.save(path, tensors, quantised_layers("model.diffusion_model." * ("prefixed" in proof)))

    load(write(tmp_path / "whole.bin", weights_of("flux")))
    with pytest.raises(ModelFileError, match=f'"cut.bin" is incomplete: .* counts 2 blocks in {blocks}, and it has 1'):
        load(write(tmp_path / "cut.bin", without(weights_of("flux"), f"{blocks}.1.")))


@pytest.mark.parametrize(("family", "stated", "is_refused"), [("wan", 3, False), ("wan", 4, True), ("flux", 4, False)])
def test_a_ggufs_block_count_may_be_that_of_both_lists(tmp_path, family, stated, is_refused):
    path = tmp_path / "m.gguf"
    encoders.write_gguf(path, weights_of(family), lambda *_: "F16", family, lambda to: to.add_block_count(stated))
    if is_refused:
        with pytest.raises(ModelFileError, match="its header counts 4 blocks in blocks, and it has 3"):
            load(path)
    else:
        load(path)


def test_no_metadata_of_any_shape_is_more_than_no_proof():
    def value(level):
        plain = [None, True, -1, 2.5, "", "{", "blocks.x", [], 0]
        keys = chance.sample(["transformer", "layers", "num_layers", "depth", "num_single_layers", "a.9.b"], 3)
        return {key: value(level + 1) for key in keys} if level < 3 and chance.random() < 0.6 else chance.choice(plain)

    chance, names = random.Random(0), list(weights_of("flux"))
    for _ in range(200):
        keys = "config", "_quantization_metadata", "general.architecture", "None.block_count"
        metadata = {key: chance.choice([json.dumps(value(0)), value(2)]) for key in keys}
        depth.refuse_lost_layers(names, metadata)
        assert depth.check_depth({}, names, metadata) == []


def true_size(name, **settings):
    return replace(full_size.RECOGNISABLE[name], settings=full_size.RECOGNISABLE[name].settings | settings)


@pytest.mark.parametrize(
    ("architecture", "last", "said"),
    [
        (KLEIN_9B, "single_blocks.23.", "23 single_blocks where FLUX.2 klein 9B has 24"),
        (Z_IMAGE, "layers.29.", "29 layers where Z-Image has 30"),
        (HUNYUAN_VIDEO_15, "double_blocks.53.", "53 double_blocks where HunyuanVideo 1.5 has 54"),
        (SDXL, "middle_block.1.transformer_blocks.9.", "9 middle_block.1.transformer_blocks where SDXL has 10"),
        (true_size("qwen_image", num_layers=60), "transformer_blocks.59.", "59 transformer_blocks where Qwen-Image"),
        (true_size("wan", dim=1536, num_heads=12, num_layers=30), "blocks.29.", "29 blocks where Wan 1.3B has 30"),
    ],
    ids=["klein", "Z-Image", "HunyuanVideo 1.5", "SDXL", "Qwen-Image", "Wan"],
)
def test_a_depth_that_is_not_the_familys_is_said(architecture, last, said):
    def titles(header):
        settings = comfy.model_detection.model_config_from_unet(header, "").unet_config
        return [finding.title for finding in depth.check_depth(settings, header, {})]

    whole = full_size._header(architecture)
    assert titles(whole) == []
    (title,) = titles({name: tensor for name, tensor in whole.items() if not name.startswith(last)})
    assert said in title and "a pruned model" in title


def test_a_pruned_model_runs_and_the_node_says_what_it_is(folder, monkeypatch):
    family = depth.Family("Tiny", {"hidden_size": 256}, {"double_blocks": 2, "single_blocks": 3})
    monkeypatch.setattr(depth, "FAMILIES", [family])
    output = DynoLoadModel.execute(encoders.save(folder / "m.safetensors", weights_of("flux")).name)
    assert "It has 2 single_blocks where Tiny has 3: a pruned model" in output.ui["dyno_status"][1]
    assert_stands_for(output.result[0], weights_of("flux"), "flux")


@pytest.fixture
def qwen(tmp_path, monkeypatch):
    """Writes a Qwen3 of 30 blocks with only its first few, and gives the whole one's dense weights too."""
    small = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = llama.Qwen3_4BConfig
    monkeypatch.setattr(llama, "Qwen3_4BConfig", lambda **given: config(**given | small, num_hidden_layers=30))
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda tensors: comfy.sd.TEModel.QWEN3_4B)
    weights = random_like(llama.Qwen3_4B({}, torch.float32, "meta", comfy.ops.disable_weight_init))

    def write(blocks, format):
        kept = without(weights, "model.norm", *(f"layers.{block}." for block in range(blocks, 30)))
        path = tmp_path / f"{blocks}.{format}"
        if format == "gguf":
            return path, weights | write_decoder(path, "qwen3", kept, lambda writer: writer.add_block_count(30))
        return encoders.save(path, kept), weights

    return write


@pytest.mark.parametrize(("kind", "blocks_read", "format"), [("lumina2", 29, "safetensors"), ("flux2", 27, "gguf")])
def test_an_encoder_needs_exactly_the_blocks_that_its_model_reads(qwen, kind, blocks_read, format):
    path, whole = qwen(blocks_read, format)
    assert relative_error(encode(load_text_encoder((path,), kind)), encode(stock(whole, kind))) < 2e-3
    with pytest.raises(ModelFileError, match=f"is incomplete: .*(has |model.layers.){blocks_read - 1}"):
        load_text_encoder((qwen(blocks_read - 1, format)[0],), kind)


def test_a_pruned_encoder_refuses_what_would_read_its_absent_blocks(qwen):
    clip = load_text_encoder((qwen(29, "gguf")[0],), "lumina2")
    with pytest.raises(ValueError, match="only its first 29 blocks"):
        clip.generate(clip.tokenize("a boat"), max_length=1, seed=0)
    clip.clip_layer(-1)
    with pytest.raises(ValueError, match="CLIP Set Last Layer"):
        encode(clip)
    clip.clip_layer(-3)
    assert encode(clip).isfinite().all()


def test_a_t5_that_the_host_takes_for_another_without_its_last_block_is_called_incomplete(tmp_path):
    shapes = {f"enc.blk.{block}.attn_k.weight": (32, 32) for block in range(23)} | {"token_embd.weight": (8, 32)}
    tensors = {name: torch.ones(shape) for name, shape in shapes.items()}
    encoders.write_gguf(tmp_path / "t5.gguf", tensors, llama_cpp.q8, "t5encoder", lambda to: to.add_block_count(24))
    with pytest.raises(ModelFileError, match="its header counts 24 blocks in encoder.block, and it has 23"):
        load_text_encoder((tmp_path / "t5.gguf",), "mochi")


@pytest.fixture
def open_checkpoint_without(folder, monkeypatch):
    """A FLUX.1 with all its parts, and a T5 in the host's own FP8 if that is asked for."""
    tiny_clip.shrink(monkeypatch)
    whole = prefixed(
        "model.diffusion_model.", TINY["flux"].changed((), (), depth=1).model().diffusion_model.state_dict()
    )
    whole = {name: torch.ones_like(tensor) for name, tensor in whole.items()}
    whole |= prefixed("vae.", random_like(comfy.taesd.taesd.TAESD(latent_channels=16)))
    whole |= prefixed("text_encoders.", random_like(stock({}, "flux", {}).cond_stage_model))

    def run(*parts, fp8=False):
        tensors = without(whole, *parts)
        if fp8:
            tensors, markers, _ = encoders.native(tensors, "fp8", lambda name, _: "DenseReluDense" in name)
            tensors = encoders.with_markers(tensors, markers)
        return DynoLoadCheckpoint.execute(encoders.save(folder / "all.safetensors", tensors).name).ui["dyno_status"]

    return run


@pytest.mark.parametrize(
    ("part", "said", "fp8"),
    [
        ("taesd_decoder.3.conv.0.", "the VAE's taesd_decoder.3.conv.0.bias and 1 other", False),
        ("taesd_encoder.0.weight", "the VAE's taesd_encoder.0.weight", False),
        ("taesd_decoder.1.weight", "a VAE that is incomplete", False),
        ("encoder.block.1.", "t5xxl's encoder.block.1.", False),
        ("block.0.layer.0.SelfAttention.q.", "t5xxl's encoder.block.0.layer.0.SelfAttention.q.weight", True),
        ("text_model.encoder.layers.2.", "clip_l's text_model.encoder.layers.2.", False),
    ],
)
def test_a_checkpoint_that_lacks_a_layer_of_any_part_is_refused(open_checkpoint_without, part, said, fp8):
    with pytest.raises(ModelFileError, match=f'^"all.safetensors" .*{said}'):
        open_checkpoint_without(part, fp8=fp8)


def test_a_checkpoint_may_lack_what_nothing_reads_and_says_if_it_lacks_a_whole_encoder(open_checkpoint_without):
    assert len(open_checkpoint_without("text_projection", "logit_scale", "vae_s", fp8=True)) == 1
    _, vae, clip = open_checkpoint_without("clip_l.", "taesd_encoder.")
    assert "no encoder in its VAE" in vae and "no clip_l text encoder" in clip


@pytest.mark.parametrize(("lacking", "is_refused"), [("clip_l", False), ("clip_g", True)])
def test_sdxl_reads_the_last_block_of_clip_g_alone(monkeypatch, lacking, is_refused):
    tiny_clip.shrink(monkeypatch)
    clip = stock({}, "stable_diffusion", {})
    present = without(getattr(clip.cond_stage_model, lacking).transformer.state_dict(), "layers.2.")
    with pytest.raises(BadFile, match="lacks text_model.encoder.layers.2") if is_refused else nullcontext():
        check_encoder(clip, lacking, present)


def judged_vae(tensors):
    with load_results() as results:
        vae = comfy.sd.VAE(dict(tensors))
    return check_vae(vae, tensors, results)


@pytest.mark.filterwarnings("ignore:for .* copying from a non-meta")
@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("sd", ["post_quant_conv.", "post_quant_conv.weight", "decoder.conv_in.", "decoder.up.0.block.2.norm2."]),
        ("flux2", ["bn.running_var", "encoder.down.2.downsample."]),
        ("wan", ["decoder.middle.0.residual.0.gamma", "decoder.upsamples.14."]),
    ],
)
def test_a_true_size_vae_is_refused_without_a_layer_even_one_by_which_the_host_knows_it(name, parts):
    with torch.device("meta"):
        whole = random_vae(name, narrow=False).first_stage_model.state_dict()
        assert judged_vae(whole) == []
        for part in parts:
            with pytest.raises(BadFile, match="incomplete"):
                judged_vae(without(whole, part))
