"""GGUF text encoders, named by llama.cpp's own tables, against the stock loader on the dense weights."""

import functools
import io

import comfy.sd
import comfy.text_encoders.llama as llama
import comfy.text_encoders.qwen_vl
import comfy.text_encoders.t5
import gguf
import pytest
import sentencepiece
import torch

from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from comfyui_dyno.profiling.quality import relative_error
from support import encoders
from support.models import write

ARCH, TE = gguf.MODEL_ARCH, comfy.sd.TEModel
PROMPT = "a red sailboat,  sous la lune é"
# What ComfyUI detects, its type, its configuration, and llama.cpp's name for it.
DECODERS = {
    "qwen3": (TE.QWEN3_4B, "lumina2", "Qwen3_4BConfig", ARCH.QWEN3),
    "qwen2vl": (TE.QWEN25_7B, "qwen_image", "Qwen25_7BVLI_Config", ARCH.QWEN2VL),
    "llama": (TE.LLAMA3_8, "hidream", "Llama2Config", ARCH.LLAMA),
}


def stock(weights, kind):
    return comfy.sd.load_text_encoder_state_dicts([dict(weights)], clip_type=comfy.sd.CLIPType[kind.upper()])


def network_of(clip):
    return next(m.transformer for m in clip.cond_stage_model.modules() if hasattr(m, "transformer"))


def random_weights(kind, seed_tensors):
    generator = torch.Generator().manual_seed(0)
    shapes = {name: tensor.shape for name, tensor in network_of(stock(seed_tensors, kind)).state_dict().items()}
    noise = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return {name: n * n[0].numel() ** -0.5 if n.ndim > 1 else 1 + n / 10 for name, n in noise.items()}


def encode(clip, **options):
    (tensor, extras), *_ = clip.encode_from_tokens_scheduled(clip.tokenize(PROMPT, **options))
    return extras.get("conditioning_llama3", tensor)


def q8(name, weight):
    return "Q8_0" if weight.ndim == 2 and weight.shape[1] % 32 == 0 else "F32"


def llama_cpp_names(weights, architecture, blocks):
    table = gguf.get_tensor_name_map(architecture, blocks)
    return {name: table.get_name(name, try_suffixes=(".weight", ".bias")) for name in weights}


@pytest.fixture
def tiny_decoder(monkeypatch):
    def use(label):
        detected, kind, config, _ = DECODERS[label]
        small = {
            "hidden_size": 256,
            "intermediate_size": 256,
            "num_hidden_layers": 3,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
        }
        monkeypatch.setattr(llama, config, functools.partial(getattr(llama, config), **small))
        tower = comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer

        def small_tower(**options):
            return tower(**options | {"hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "num_layers": 2})

        monkeypatch.setattr(comfy.text_encoders.qwen_vl, "Qwen2VLVisionTransformer", small_tower)
        monkeypatch.setattr(comfy.sd, "detect_te_model", lambda tensors: detected)
        return random_weights(kind, {})

    return use


def write_decoder(path, label, weights):
    names = llama_cpp_names([name for name in weights if name.startswith("model.")], DECODERS[label][3], 3)
    heads = {"q_proj": 2, "k_proj": 1} if label == "llama" else {}
    stored, dense = {}, {}
    for name, theirs in names.items():
        weight = weights[name]
        dense[name] = encoders.ggml_blocks(weight, q8(name, weight))[1]
        for count in (count for part, count in heads.items() if part in name):  # as llama.cpp's converter does
            weight = weight.view(count, 2, -1, 256).transpose(1, 2).reshape(weight.shape)
        stored[theirs] = weight
    encoders.write_gguf(path, stored, q8, label, lambda writer: (writer.add_head_count(2), writer.add_head_count_kv(1)))
    return dense


@pytest.mark.parametrize("label", DECODERS)
def test_decoders(tmp_path, tiny_decoder, label):
    dense = write_decoder(tmp_path / "te.gguf", label, tiny_decoder(label))
    clip = load_text_encoder((tmp_path / "te.gguf",), DECODERS[label][1])
    assert len(engine_of(clip.patcher).layers) == 21
    assert relative_error(encode(clip), encode(stock(dense, DECODERS[label][1]))) < 2e-3


def test_qwen_reads_pictures_with_its_mmproj_and_says_so_without(tmp_path, tiny_decoder):
    weights = tiny_decoder("qwen2vl")
    dense = write_decoder(tmp_path / "te.gguf", "qwen2vl", weights)
    tower = {name: weight for name, weight in weights.items() if name.startswith("visual.")}
    split = {}
    for name, weight in tower.items():
        parts = zip("qkv", weight.chunk(3), strict=True) if ".qkv." in name else [("qkv", weight)]
        split |= {name.replace(".qkv.", f".{part}."): piece for part, piece in parts}
    stored = {theirs: split[name] for name, theirs in llama_cpp_names(split, ARCH.MMPROJ, 3).items()}
    stored["v.patch_embd.weight"], stored["v.patch_embd.weight.1"] = stored["v.patch_embd.weight"].unbind(2)
    encoders.write_gguf(tmp_path / "mmproj.gguf", stored, lambda *_: "F32", "clip")

    pictures = {"images": [torch.rand(1, 56, 56, 3, generator=torch.Generator().manual_seed(0))]}
    clip = load_text_encoder((tmp_path / "te.gguf", tmp_path / "mmproj.gguf"), "qwen_image")
    assert relative_error(encode(clip, **pictures), encode(stock(dense | tower, "qwen_image"), **pictures)) < 2e-3
    with pytest.raises(ValueError, match="load its mmproj file"):
        encode(load_text_encoder((tmp_path / "te.gguf",), "qwen_image"), **pictures)


def trained_tokenizer():
    model, words = io.BytesIO(), ["a red sailboat", "under the moon", "sous la lune", "a tree, a house"] * 9
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(words), model_writer=model, vocab_size=284, byte_fallback=True, hard_vocab_limit=False,
        pad_id=0, eos_id=1, bos_id=2, unk_id=3, normalization_rule_name="identity", minloglevel=2,
    )  # fmt: skip
    return model.getvalue()


@pytest.mark.parametrize("kind", ["mochi", "wan"], ids=["T5", "UMT5"])
def test_t5(tmp_path, monkeypatch, kind):
    small, build = (
        {"d_model": 256, "d_ff": 256, "num_heads": 4, "num_layers": 2, "vocab_size": 32128},
        comfy.text_encoders.t5.T5.__init__,
    )
    monkeypatch.setattr(comfy.text_encoders.t5.T5, "__init__", lambda self, config, *a: build(self, config | small, *a))
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda tensors: TE.T5_XXL)
    proto = trained_tokenizer()
    pieces, extra = (
        sentencepiece.SentencePieceProcessor(model_proto=proto),
        {"spiece_model": torch.tensor(list(proto), dtype=torch.uint8)},
    )

    def vocabulary(writer):
        ids = range(len(pieces))
        writer.add_token_list([pieces.id_to_piece(i) for i in ids])
        writer.add_token_scores([pieces.get_score(i) for i in ids])
        writer.add_token_types(
            [2 if pieces.is_unknown(i) else 3 if pieces.is_control(i) else 6 if pieces.is_byte(i) else 1 for i in ids]
        )
        writer.add_eos_token_id(1)

    weights = random_weights(kind, extra)
    names = llama_cpp_names(weights, ARCH.T5ENCODER, 2)
    theirs = encoders.write_gguf(
        tmp_path / "t5.gguf", {names[n]: w for n, w in weights.items()}, q8, "t5encoder", vocabulary
    )
    clip, expected = (
        load_text_encoder((tmp_path / "t5.gguf",), kind),
        stock({n: theirs[t] for n, t in names.items()} | extra, kind),
    )
    assert clip.tokenize(PROMPT) == expected.tokenize(PROMPT)
    assert relative_error(encode(clip), encode(expected)) < 5e-3


def test_what_is_not_a_supported_encoder_is_refused(tmp_path):
    with pytest.raises(ModelFileError, match="not a text encoder"):
        load_text_encoder((write(tmp_path, "gguf")[0],), "flux")
    encoders.write_gguf(tmp_path / "g.gguf", {"token_embd.weight": torch.ones(4, 4)}, q8, "gemma3")
    with pytest.raises(ModelFileError, match='"g.gguf" is a text encoder of the kind "gemma3"'):
        load_text_encoder((tmp_path / "g.gguf",), "lumina2")
