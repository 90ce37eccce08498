"""The host's text encoders with two narrow layers. It knows them at true size only, so detection is pinned."""

import comfy.sd
import comfy.sd1_clip
import comfy.text_encoders.llama as llama
import gguf

from support import encoders
from support.llama_cpp import llama_cpp_names, random_like

_T5 = {"d_model": 64, "d_ff": 64, "num_heads": 2, "num_layers": 2}
_CLIP = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_hidden_layers": 3}
_DECODER = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_key_value_heads": 1}
_DECODER |= {"num_attention_heads": 2}


def shrink(monkeypatch):
    t5, clip, qwen = comfy.text_encoders.t5.T5.__init__, comfy.clip_model.CLIPTextModel.__init__, llama.Qwen3_4BConfig
    monkeypatch.setattr(comfy.text_encoders.t5.T5, "__init__", lambda self, c, *rest: t5(self, c | _T5, *rest))
    monkeypatch.setattr(comfy.clip_model.CLIPTextModel, "__init__", lambda self, c, *r: clip(self, c | _CLIP, *r))
    monkeypatch.setattr(llama, "Qwen3_4BConfig", lambda **given: qwen(**given | _DECODER))


def qwen_vl_in_fp8(folder, monkeypatch):
    """Qwen-Image's encoder as its template ships it, through the stock loader."""
    config, tower = llama.Qwen25_7BVLI_Config, comfy.text_encoders.qwen_vl.Qwen2VLVisionTransformer
    small = {"hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "num_layers": 2}
    monkeypatch.setattr(llama, "Qwen25_7BVLI_Config", lambda **given: config(**given | _DECODER))
    monkeypatch.setattr(comfy.text_encoders.qwen_vl, "Qwen2VLVisionTransformer", lambda **given: tower(**given | small))
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda tensors: comfy.sd.TEModel.QWEN25_7B)
    empty = comfy.sd.load_text_encoder_state_dicts([{}], clip_type=comfy.sd.CLIPType.QWEN_IMAGE)
    weights = {name: w.bfloat16() for name, w in random_like(empty.cond_stage_model.qwen25_7b.transformer).items()}
    tensors, markers, _ = encoders.native(weights, "fp8", lambda name, shape: ".layers." in name and len(shape) == 2)
    path = encoders.save(folder / "fp8.safetensors", encoders.with_markers(tensors, markers))
    return comfy.sd.load_clip([str(path)], None, comfy.sd.CLIPType.QWEN_IMAGE)


def write(folder, monkeypatch, family):
    """A Q8_0 GGUF, a safetensors file of the weights that it stands for, and their `type`."""
    detected, kind, architecture, label = {
        "t5": (comfy.sd.TEModel.T5_XXL, "mochi", gguf.MODEL_ARCH.T5ENCODER, "t5encoder"),
        "qwen3": (comfy.sd.TEModel.QWEN3_4B, "lumina2", gguf.MODEL_ARCH.QWEN3, "qwen3"),
    }[family]
    shrink(monkeypatch)
    monkeypatch.setattr(comfy.sd, "detect_te_model", lambda tensors: detected)
    empty = comfy.sd.load_text_encoder_state_dicts([{}], clip_type=comfy.sd.CLIPType[kind.upper()])
    network = next(m.transformer for m in empty.cond_stage_model.modules() if hasattr(m, "transformer"))
    # Rounded, as the host holds the ones that are not packed.
    weights = {name: weight.half().float() for name, weight in random_like(network).items()}
    names = llama_cpp_names(weights, architecture, 3)
    path = folder / f"{family}.gguf"
    packed = ("enc.blk", "token_embd") if family == "t5" else "blk"  # Qwen's table takes the gguf package seconds
    dense = encoders.write_gguf(
        path, {names[name]: weight for name, weight in weights.items()},
        lambda name, w: "Q8_0" if name.startswith(packed) and w.shape[-1] % 32 == 0 < w.ndim - 1 else "F32", label,
    )  # fmt: skip
    dense["token_embd.weight"] = dense["token_embd.weight"].half().float()  # as the host holds a table, packed or not
    return path, encoders.save(folder / f"{family}.safetensors", {n: dense[names[n]] for n in weights}), kind
