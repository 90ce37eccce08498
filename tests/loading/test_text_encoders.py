"""GGUF text encoders, named by llama.cpp's own tables, against the stock loader on the dense weights."""

import functools

import comfy.sd
import comfy.text_encoders.llama as llama
import comfy.text_encoders.qwen_vl
import comfy.text_encoders.t5
import gguf
import pytest
import torch

from comfyui_dyno.nodes.engine import dispatch
from comfyui_dyno.nodes.engine.binding import engine_of
from comfyui_dyno.nodes.formats.errors import ModelFileError
from comfyui_dyno.nodes.loading import loader_nodes, text_encoder_loader
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder
from comfyui_dyno.nodes.making.nodes import DynoSaveModel
from comfyui_dyno.profiling.quality import relative_error
from support import encoders, llama_cpp
from support.llama_cpp import PROMPT, encode, llama_cpp_names, q8, random_like, stock, umt5_tokenizer, write_decoder
from support.models import write

ARCH, TE = gguf.MODEL_ARCH, comfy.sd.TEModel
# What ComfyUI detects, its type, and its configuration, by llama.cpp's name for it.
DECODERS = {
    "qwen3": (TE.QWEN3_4B, "lumina2", "Qwen3_4BConfig"),
    "qwen2vl": (TE.QWEN25_7B, "qwen_image", "Qwen25_7BVLI_Config"),
    "llama": (TE.LLAMA3_8, "hidream", "Llama2Config"),
}


def network_of(clip):
    return next(m.transformer for m in clip.cond_stage_model.modules() if hasattr(m, "transformer"))


def random_weights(kind, seed_tensors):
    return random_like(network_of(stock(seed_tensors, kind)))


@pytest.fixture
def tiny_decoder(monkeypatch):
    def use(label):
        detected, kind, config = DECODERS[label]
        small = {
            "hidden_size": 32,
            "intermediate_size": 64,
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


@pytest.mark.parametrize("label", DECODERS)
def test_decoders(tmp_path, tiny_decoder, label):
    dense = write_decoder(tmp_path / "te.gguf", label, tiny_decoder(label))
    clip = load_text_encoder((tmp_path / "te.gguf",), DECODERS[label][1])
    assert len(engine_of(clip.patcher).layers) == 21
    assert relative_error(encode(clip), encode(stock(dense, DECODERS[label][1]))) < 2e-3


def test_compute_is_exact_unless_it_is_set_and_outlasts_a_reload(tmp_path, tiny_decoder, monkeypatch):
    write_decoder(tmp_path / "te.gguf", "qwen3", tiny_decoder("qwen3"))
    monkeypatch.setattr(loader_nodes, "find_file", lambda _, name: tmp_path / name)
    monkeypatch.setattr(dispatch._Planner, "_choose", lambda planner, names, _: planner._force(names, "int8"))
    plain, fast = (
        loader_nodes.DynoLoadTextEncoder.execute("te.gguf", "lumina2", **more) for more in ({}, {"compute": "fast"})
    )
    assert "21 layers exact" in plain.ui["dyno_status"][0] and "21 layers int8" in fast.ui["dyno_status"][0]
    assert 1e-4 < relative_error(encode(fast.result[0]), encode(plain.result[0])) < 0.05
    reload, arguments = fast.result[0].patcher.cached_patcher_init
    assert engine_of(reload(*arguments, disable_dynamic=True)).compute == "fast"


def test_a_table_that_is_decoded_in_slabs_is_what_the_gguf_package_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(text_encoder_loader, "_SLAB", 5 * 256)
    dense = encoders.write_gguf(tmp_path / "t.gguf", {"shared.weight": torch.randn(23, 256)}, lambda *_: "Q6_K")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    found = text_encoder_loader._read(text_encoder_loader._open(tmp_path / "t.gguf", False), True, device)
    assert torch.equal(found["shared.weight"], dense["shared.weight"].half())


def test_a_table_that_stays_packed_is_looked_up_patched_and_multiplied_as_a_dense_one(
    tmp_path, tiny_decoder, monkeypatch
):
    weights = tiny_decoder("qwen3")
    monkeypatch.setattr(llama_cpp, "q8", lambda _, weight: "Q8_0" if weight.ndim == 2 else "F32")
    dense = write_decoder(tmp_path / "te.gguf", "qwen3", weights)
    clip, expected = load_text_encoder((tmp_path / "te.gguf",), "lumina2"), stock(dense, "lumina2")
    assert len(engine_of(clip.patcher).layers) == 22
    tokens, x = torch.tensor([[0, 7, 7, 151935]], device=clip.patcher.load_device), torch.randn(1, 1, 32)
    rows = network_of(clip).get_input_embeddings()(tokens, out_dtype=torch.float32)
    assert torch.equal(rows.cpu(), dense["model.embed_tokens.weight"].half().float()[tokens.cpu()])
    logits = network_of(clip).logits(x.to(tokens.device)).cpu()
    assert relative_error(logits, x @ dense["model.embed_tokens.weight"].T) < 2e-3
    planner = dispatch._Planner(engine_of(clip.patcher).layers, tokens.device, torch.float32, with_lora=False)
    assert planner._check(list(planner.layers), lambda sample, _: sample.load().shape, None) == (16384, 32)
    plain = encode(clip)
    assert relative_error(plain, encode(expected)) < 2e-3
    change = {"qwen3_4b.transformer.model.embed_tokens.weight": ("diff", (torch.randn(151936, 32) / 9,))}
    assert clip.add_patches(change) and expected.add_patches(change)
    assert relative_error(encode(clip), encode(expected)) < 2e-3 < relative_error(encode(clip), plain)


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


@pytest.mark.parametrize("kind", ["mochi", "wan", "cosmos"], ids=["T5", "UMT5", "T5 without a gate"])
def test_t5(tmp_path, monkeypatch, kind):
    small = {"d_model": 64, "d_ff": 64, "num_heads": 4, "num_layers": 2, "vocab_size": 32128}
    build = comfy.text_encoders.t5.T5.__init__
    monkeypatch.setattr(comfy.text_encoders.t5.T5, "__init__", lambda self, config, *a: build(self, config | small, *a))
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda tensors: TE.T5_XXL_OLD if kind == "cosmos" else TE.T5_XXL)
    extra, vocabulary = umt5_tokenizer()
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
    encoders.write_gguf(tmp_path / "g.gguf", {"token_embd.weight": torch.ones(4, 4)}, q8, "phi3")
    with pytest.raises(ModelFileError, match='"g.gguf" is a text encoder of the kind "phi3"'):
        load_text_encoder((tmp_path / "g.gguf",), "lumina2")


def test_dyno_save_model_writes_an_encoder_that_the_stock_loader_opens(tmp_path, tiny_decoder):
    write_decoder(tmp_path / "te.gguf", "qwen3", tiny_decoder("qwen3"))
    clip = load_text_encoder((tmp_path / "te.gguf",), "lumina2")
    (file,) = DynoSaveModel.execute("te", clip=clip).ui["dyno_saved"]
    again = comfy.sd.load_clip([str(tmp_path / "output" / file["filename"])], clip_type=comfy.sd.CLIPType.LUMINA2)
    assert relative_error(encode(again), encode(clip)) < 2e-3
