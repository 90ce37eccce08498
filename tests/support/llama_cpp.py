"""Text encoders as llama.cpp's convert_hf_to_gguf.py writes them, named by the gguf package's own tables."""

import base64
import io
import json
import re

import comfy.sd
import gguf
import sentencepiece
import torch
from transformers.convert_slow_tokenizer import bytes_to_unicode

from support import encoders

PROMPT = "a red sailboat,  sous la lune é\n\n<b> "
_WORDS = ["a red sailboat", "under the moon", "sous la lune", "a tree, a house", "user model system"] * 9
_TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_GEMMA_WORDS = ["<mask>", "<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "<b>"]


def stock(weights, kind, *more):
    states = [dict(tensors) for tensors in (weights, *more)]
    return comfy.sd.load_text_encoder_state_dicts(states, clip_type=comfy.sd.CLIPType[kind.upper()])


def random_like(network):
    generator = torch.Generator().manual_seed(0)
    noise = {name: torch.randn(tensor.shape, generator=generator) for name, tensor in network.state_dict().items()}
    return {name: n * n[0].numel() ** -0.5 if n.ndim > 1 else 1 + n / 10 for name, n in noise.items()}


def encode(clip, **options):
    (tensor, extras), *_ = clip.encode_from_tokens_scheduled(clip.tokenize(PROMPT, **options))
    return extras.get("conditioning_llama3", tensor)


def q8(name, weight):
    """A true-size vocabulary takes the gguf package seconds to decode."""
    return "Q8_0" if weight.ndim == 2 and weight.shape[1] % 32 == 0 and len(weight) < 10**5 else "F32"


def llama_cpp_names(weights, architecture, blocks):
    table = gguf.get_tensor_name_map(architecture, blocks)
    return {name: table.get_name(name, try_suffixes=(".weight", ".bias")) for name in weights}


def write_decoder(path, label, weights, vocabulary=lambda writer: None, **options):
    """The language model of an encoder with two heads for q and one for k. Gives the dense weights."""
    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == label)
    names = llama_cpp_names([name for name in weights if name.startswith("model.")], architecture, 48)
    heads = {"q_proj": 2, "k_proj": 1} if label in ("llama", "mistral3") else {}
    stored, dense = {}, {}
    for name, theirs in names.items():
        weight = weights[name]
        dense[name] = encoders.ggml_blocks(weight, q8(name, weight))[1]
        if "embed" in name and q8(name, weight) != "F32":
            dense[name] = dense[name].half().float()  # a packed table is unpacked to fp16
        for count in (count for part, count in heads.items() if part in name):
            weight = weight.view(count, 2, -1, weight.shape[1]).transpose(1, 2).reshape(weight.shape)
        stored[theirs] = weight + 1 if label.startswith("gemma") and name.endswith("norm.weight") else weight

    def metadata(writer):
        writer.add_head_count(2)
        writer.add_head_count_kv(1)
        vocabulary(writer)

    encoders.write_gguf(path, stored, q8, label, metadata, **options)
    return dense


def write_qwen3vl_tower(path, tower, taps):
    stored = {}
    for name, weight in tower.items():
        if match := re.match(r"visual\.deepstack_merger_list\.(\d)\.(?:linear_)?(.+)", name):
            stored[f"v.deepstack.{taps[int(match[1])]}.{match[2]}"] = weight
        elif match := re.match(r"visual\.merger\.(\w+)\.(\w+)", name):
            stored[{"norm": "v.post_ln.", "linear_fc1": "mm.0.", "linear_fc2": "mm.2."}[match[1]] + match[2]] = weight
        else:
            stored[llama_cpp_names([name], gguf.MODEL_ARCH.MMPROJ, 4)[name]] = weight
    stored["v.patch_embd.weight"], stored["v.patch_embd.weight.1"] = stored["v.patch_embd.weight"].unbind(2)
    encoders.write_gguf(path, stored, lambda *_: "F32", "clip")


def write_gemma_tower(path, tower):
    original = {
        re.sub("^vision_model", r"vision_tower.\g<0>", n).replace("_weight", ".weight"): w for n, w in tower.items()
    }
    names = llama_cpp_names(original, gguf.MODEL_ARCH.MMPROJ, 4)
    stored = {names[name]: weight + ("soft_emb_norm" in name) for name, weight in original.items()}
    encoders.write_gguf(path, stored, lambda *_: "F32", "clip")


def _trained(**settings):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(_WORDS), model_writer=model, byte_fallback=True, hard_vocab_limit=False,
        pad_id=0, eos_id=1, bos_id=2, unk_id=3, normalization_rule_name="identity", minloglevel=2, **settings,
    )  # fmt: skip
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = range(len(pieces))
    kinds = [2 if pieces.is_unknown(i) else 3 if pieces.is_control(i) else 6 if pieces.is_byte(i) else 1 for i in ids]
    vocabulary = [[pieces.id_to_piece(i), pieces.get_score(i), kinds[i]] for i in ids]
    return {"spiece_model": torch.tensor(list(model.getvalue()), dtype=torch.uint8)}, vocabulary


def _add(writer, vocabulary):
    for add, items in zip(
        (writer.add_token_list, writer.add_token_scores, writer.add_token_types),
        zip(*vocabulary, strict=True),
        strict=True,
    ):
        add(list(items))


def umt5_tokenizer():
    """What ComfyUI's own file holds, and what puts it in a GGUF's metadata."""
    tensors, vocabulary = _trained(vocab_size=290)
    return tensors, lambda writer: (_add(writer, vocabulary), writer.add_eos_token_id(1))


def gemma_tokenizer():
    tensors, vocabulary = _trained(
        vocab_size=330, model_type="bpe", user_defined_symbols=_GEMMA_WORDS, add_dummy_prefix=False,
        remove_extra_whitespaces=False, bos_piece="<bos>", eos_piece="<eos>",
    )  # fmt: skip
    # The converter overwrites the tokens that tokenizer_config.json lists.
    for token in vocabulary[: 4 + len(_GEMMA_WORDS)]:
        special = len(token[0]) > 4 and token[0].startswith("<")
        token[:] = token[0].replace("▁", " "), -1000.0, 3 if special else 4
    vocabulary += [[f"[PAD{i}]", -10000.0, 5] for i in range(3)]
    return tensors, lambda writer: (_add(writer, vocabulary), writer.add_add_space_prefix(False))


def tekken_tokenizer():
    special = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", *(f"<SPECIAL_{i}>" for i in range(5, 17))]
    special += ["[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"]
    merged = [b" a", b"re", b" re", b" red", b"ou", b"\n\n", "é".encode(), " é".encode()]
    ordinary, spelling = [bytes([i]) for i in range(256)] + merged, bytes_to_unicode()
    model = {
        "config": {
            "default_vocab_size": len(special) + len(ordinary),
            "default_num_special_tokens": len(special),
            "pattern": _TEKKEN_PATTERN,
        },
        "vocab": [{"rank": i, "token_bytes": base64.b64encode(token).decode()} for i, token in enumerate(ordinary)],
        "special_tokens": [{"rank": i, "token_str": token} for i, token in enumerate(special)],
    }
    # A token that tokenizer.json adds without calling it special becomes a user-defined one.
    vocabulary = [(token, 0.0, 4 if token == "<SPECIAL_9>" else 3) for token in special]
    vocabulary += [("".join(spelling[byte] for byte in token), 0.0, 1) for token in ordinary]
    tensors = {"tekken_model": torch.tensor(list(json.dumps(model).encode()), dtype=torch.uint8)}
    return tensors, lambda writer: (_add(writer, vocabulary), writer.add_tokenizer_pre("tekken"))
