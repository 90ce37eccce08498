"""Gemma, Mistral and Qwen3-VL as GGUF, and encoders that lack a part. The host's own detection runs where it can."""

import functools

import comfy.ops
import comfy.sd
import comfy.text_encoders.flux
import comfy.text_encoders.llama as llama
import comfy.text_encoders.qwen3vl as qwen3vl
import gguf
import pytest
import torch
from transformers.integrations.mistral import MistralConverter

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats import llama_cpp as reader
from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from comfyui_dyno.profiling.quality import relative_error
from support import bitsandbytes, encoders, llama_cpp, tiny_clip
from support.llama_cpp import PROMPT, encode, q8, random_like, stock, write_decoder

SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"num_hidden_layers": 3}
PICTURE = torch.rand(1, 64, 64, 3, generator=torch.Generator().manual_seed(0))


def weights_of(network_class):
    return random_like(network_class({}, torch.float32, "meta", comfy.ops.disable_weight_init))


def shrink(monkeypatch, config, **more):
    original = getattr(llama, config)
    monkeypatch.setattr(llama, config, lambda **given: original(**given | SMALL | more))


def assert_same(clip, expected, **options):
    assert clip.tokenize(PROMPT) == expected.tokenize(PROMPT)
    assert relative_error(encode(clip, **options), encode(expected, **options)) < 2e-3


@pytest.fixture
def gemma(monkeypatch):
    for config in ("Gemma2_2B_Config", "Gemma3_4B_Config"):
        shrink(monkeypatch, config, vocab_size=400)
    shrink(monkeypatch, "Gemma3_12B_Config", vocab_size=400, num_hidden_layers=48)
    small = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2}
    for key, value in (small | {"image_size": 224}).items():
        monkeypatch.setitem(llama.GEMMA3_VISION_CONFIG, key, value)
    return llama_cpp.gemma_tokenizer()


@pytest.mark.parametrize(("label", "network"), [("gemma2", llama.Gemma2_2B), ("gemma3", llama.Gemma3_4B)])
def test_gemma(tmp_path, gemma, label, network):
    tokenizer, vocabulary = gemma
    dense = write_decoder(tmp_path / "g.gguf", label, weights_of(network), vocabulary)
    clip, expected = load_text_encoder((tmp_path / "g.gguf",), "lumina2"), stock(dense | tokenizer, "lumina2")
    assert len(engine_of(clip.patcher).layers) == 21
    assert_same(clip, expected)
    for text in ("<start_of_turn>user\n<mask>   <bos><unk>[PAD1]", " 猫 ", "<b>a house<end_of_turn>\n"):
        assert clip.tokenize(text) == expected.tokenize(text)


def test_gemma_3_without_the_spare_rows_of_its_table():
    metadata = {"general.architecture": "gemma3", "tokenizer.ggml.tokens": ["<unk>"]}
    metadata |= {"tokenizer.ggml.scores": [0.0], "tokenizer.ggml.token_type": [3]}
    table = reader.to_comfy({"token_embd.weight": torch.ones(262144, 2)}, metadata)["model.embed_tokens.weight"]
    assert table.shape == (llama.Gemma3_12B_Config.vocab_size, 2) and table.sum() == 2 * 262144


def test_gemma_3_reads_pictures_with_its_mmproj(tmp_path, gemma):
    (tokenizer, vocabulary), weights = gemma, weights_of(llama.Gemma3_12B)
    dense = write_decoder(tmp_path / "g.gguf", "gemma3", weights, vocabulary)
    llama_cpp.write_gemma_tower(tmp_path / "mmproj.gguf", {n: w for n, w in weights.items() if n not in dense})
    clip = load_text_encoder((tmp_path / "mmproj.gguf", tmp_path / "g.gguf"), "ltxv")
    seen = []
    for encoder in clip, stock(weights | dense | tokenizer, "ltxv"):
        tokens = encoder.tokenize(PROMPT, image=PICTURE, skip_template=False)
        words = [token for token, _ in tokens[0] if token != 0]  # without the padding to 1024
        seen.append(encoder.cond_stage_model([words])[0])
    assert seen[0].shape[-2] > 256 and relative_error(*seen) < 2e-4


def tekken(folder, data):
    """ComfyUI 0.30's own function calls this converter in a way that newer transformers refuse."""
    (folder / "tekken.json").write_bytes(data.numpy().tobytes())
    return {"tokenizer_object": MistralConverter(str(folder / "tekken.json")).converted(), "legacy": False}


@pytest.mark.parametrize(
    ("label", "detected", "config", "network", "depth"),
    [
        ("llama", comfy.sd.TEModel.MISTRAL3_24B, "Mistral3Small24BConfig", llama.Mistral3Small24B, 31),
        ("mistral3", comfy.sd.TEModel.MINISTRAL_3_3B, "Ministral3_3BConfig", llama.Ministral3_3B, 3),
    ],
    ids=["Mistral Small", "Ministral"],
)
def test_mistral(tmp_path, monkeypatch, label, detected, config, network, depth):
    shrink(monkeypatch, config, vocab_size=400, num_hidden_layers=depth)
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda tensors: detected)  # it goes by the width
    if not hasattr(comfy.text_encoders.flux, "from_tekken_json"):  # ComfyUI 0.33 has a reader of its own
        monkeypatch.setattr(comfy.text_encoders.flux, "load_mistral_tokenizer", functools.partial(tekken, tmp_path))
    tokenizer, vocabulary = llama_cpp.tekken_tokenizer()
    dense = write_decoder(tmp_path / "m.gguf", label, weights_of(network), vocabulary)
    assert_same(load_text_encoder((tmp_path / "m.gguf",), "flux2"), stock(dense | tokenizer, "flux2"))


def test_a_host_that_cannot_build_mistrals_tokenizer_is_named(tmp_path, monkeypatch):
    shrink(monkeypatch, "Ministral3_3BConfig", vocab_size=400)
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda tensors: comfy.sd.TEModel.MINISTRAL_3_3B)
    monkeypatch.setattr(comfy.text_encoders.flux, "load_mistral_tokenizer", lambda data: MistralConverter(vocab={}))
    write_decoder(tmp_path / "m.gguf", "mistral3", weights_of(llama.Ministral3_3B), llama_cpp.tekken_tokenizer()[1])
    with pytest.raises(ModelFileError, match="Mistral's tokenizer with the installed transformers. Update ComfyUI"):
        load_text_encoder((tmp_path / "m.gguf",), "flux2")


def test_qwen3_vl_with_and_without_its_mmproj(tmp_path, monkeypatch):
    config = functools.partial(llama.Qwen3VL_8BConfig, **SMALL, lm_head=False)
    tower_config = {"hidden_size": 64, "intermediate_size": 32, "depth": 3, "deepstack_visual_indexes": [1, 2]}
    monkeypatch.setitem(qwen3vl.QWEN3VL_CONFIGS, "qwen3vl_8b", config)
    monkeypatch.setitem(qwen3vl.QWEN3VL_VISION, "qwen3vl_8b", tower_config)
    weights, paths = weights_of(qwen3vl.Qwen3VL), (tmp_path / "q.gguf", tmp_path / "mmproj.gguf")
    dense = write_decoder(paths[0], "qwen3vl", weights)
    tower = {name: weight for name, weight in weights.items() if name not in dense}
    llama_cpp.write_qwen3vl_tower(paths[1], tower, [1, 2])
    expected = stock(dense | {f"model.{name}": weight for name, weight in tower.items()}, "boogu")

    assert_same(load_text_encoder(paths, "boogu"), expected, images=[PICTURE])
    alone = load_text_encoder(paths[:1], "boogu")
    assert_same(alone, expected)
    with pytest.raises(ValueError, match="load its mmproj file"):
        encode(alone, images=[PICTURE])

    del tower["visual.blocks.1.norm1.weight"]
    llama_cpp.write_qwen3vl_tower(tmp_path / "part.gguf", tower, [1, 2])
    with pytest.raises(ModelFileError, match='with "part.gguf" is incomplete: it lacks visual.blocks.1.norm1.weight'):
        load_text_encoder((paths[0], tmp_path / "part.gguf"), "boogu")
    with pytest.raises(ModelFileError, match='"mmproj.gguf" is only a vision tower'):
        load_text_encoder(paths[1:], "boogu")


def test_a_sharded_encoder_whichever_of_its_shards_are_chosen(tmp_path, gemma):
    tokenizer, vocabulary = gemma
    dense = write_decoder(tmp_path / "g.gguf", "gemma2", weights_of(llama.Gemma2_2B), vocabulary, split_max_tensors=20)
    first, second = sorted(tmp_path.glob("g-*.gguf"))
    for paths in (second,), (first, second):
        assert_same(load_text_encoder(paths, "lumina2"), stock(dense | tokenizer, "lumina2"))


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ("model.layers.1.", "is incomplete: it lacks model.layers.1"),
        ("model.layers.2.mlp.up_proj.", "is incomplete: it lacks model.layers.2.mlp.up_proj.weight"),
        ("model.layers.1.input_layernorm.", "is incomplete: it lacks model.layers.1.input_layernorm.weight"),
        ("model.norm.", "is incomplete: it lacks model.norm.weight"),
        ("model.embed_tokens.", "is incomplete: it lacks the table"),
    ],
)
def test_an_encoder_that_lacks_a_part_is_refused(tmp_path, gemma, part, cause):
    weights = {name: weight for name, weight in weights_of(llama.Gemma2_2B).items() if not name.startswith(part)}
    write_decoder(tmp_path / "g.gguf", "gemma2", weights, gemma[1])
    with pytest.raises(ModelFileError, match=f'"g.gguf" {cause}'):
        load_text_encoder((tmp_path / "g.gguf",), "lumina2")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.embed_tokens.weight", "does not load as lumina2: .*size mismatch"),
        ("model.layers.0.mlp.up_proj.weight", "is not of the size"),
    ],
)
def test_an_encoder_of_a_size_that_the_host_lacks_is_refused(tmp_path, gemma, name, cause):
    write_decoder(tmp_path / "g.gguf", "gemma2", weights_of(llama.Gemma2_2B) | {name: torch.ones(96, 32)}, gemma[1])
    with pytest.raises(ModelFileError, match=f'"g.gguf" {cause}'):
        load_text_encoder((tmp_path / "g.gguf",), "lumina2")


def test_an_encoder_without_the_last_block_which_its_model_never_reads(tmp_path, gemma):
    (tokenizer, vocabulary), weights = gemma, weights_of(llama.Gemma2_2B)
    pruned = {name: weight for name, weight in weights.items() if not name.startswith(("model.layers.2", "model.norm"))}
    dense = write_decoder(tmp_path / "g.gguf", "gemma2", pruned, vocabulary)
    assert_same(load_text_encoder((tmp_path / "g.gguf",), "lumina2"), stock(weights | dense | tokenizer, "lumina2"))


@pytest.fixture
def flux_encoders(tmp_path, monkeypatch):
    """T5's weights, CLIP-L's without a projection as FLUX.1 is published, and a file of those."""
    tiny_clip.shrink(monkeypatch)
    empty = stock({}, "flux", {}).cond_stage_model
    clip_l = random_like(empty.clip_l.transformer)
    del clip_l["text_projection.weight"]
    return random_like(empty.t5xxl.transformer), clip_l, encoders.save(tmp_path / "clip_l.safetensors", clip_l)


@pytest.mark.parametrize("writer", ["llama.cpp", "stable-diffusion.cpp", "bitsandbytes"])
def test_a_packed_t5_beside_a_clip_l_without_its_projection(tmp_path, flux_encoders, writer):
    (t5, clip_l, clip_path), path = flux_encoders, tmp_path / "t5.bin"
    if writer == "bitsandbytes":
        tensors, dense = bitsandbytes.model(
            t5, lambda name, shape: "block" in name and shape[-1] % 64 == 0 and len(shape) == 2
        )
        encoders.save(path, tensors)
    else:
        names = llama_cpp.llama_cpp_names(t5, gguf.MODEL_ARCH.T5ENCODER, 2)
        if writer == "stable-diffusion.cpp":
            names = {name: f"text_encoders.t5xxl.transformer.{name}" for name in t5}
        stored = encoders.write_gguf(path, {names[name]: weight for name, weight in t5.items()}, q8, "t5encoder")
        dense = {name: stored[theirs] for name, theirs in names.items()}
    ours, theirs = load_text_encoder((path, clip_path), "flux"), stock(dense, "flux", clip_l)
    assert len(engine_of(ours.patcher).layers) == 14 + (writer == "llama.cpp")  # its table stays packed
    results = [clip.encode_from_tokens(clip.tokenize(PROMPT), return_pooled=True) for clip in (ours, theirs)]
    for result, expected in zip(*results, strict=True):
        assert relative_error(result, expected) < 5e-3


def test_a_type_that_needs_an_encoder_which_no_file_holds_is_refused(tmp_path, flux_encoders):
    names = llama_cpp.llama_cpp_names(t5 := flux_encoders[0], gguf.MODEL_ARCH.T5ENCODER, 2)
    encoders.write_gguf(path := tmp_path / "t5.gguf", {names[name]: t5[name] for name in t5}, q8, "t5encoder")
    with pytest.raises(ModelFileError, match='"t5.gguf" does not load as flux: ComfyUI built a CLIPTextModel'):
        load_text_encoder((path, path), "flux")
