"""What 16-bit products, a GGUF type and an 8-bit product do to a trained T5's conditioning.
Without a GPU the 8-bit products are emulated.

python benchmarks/conditioning.py FILE, where FILE is model.safetensors of google-t5/t5-base
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import paths  # noqa: F401

import host  # isort: skip
import torch

host.enter([] if torch.cuda.is_available() else ["--cpu"])
import comfy.sd  # noqa: E402
import comfy.utils  # noqa: E402
import gguf  # noqa: E402

from comfyui_dyno.nodes.engine.binding import Options, engine_of  # noqa: E402
from comfyui_dyno.nodes.host import cards  # noqa: E402
from comfyui_dyno.nodes.kernels import selfcheck  # noqa: E402
from comfyui_dyno.nodes.levers.text_encoder.fast_encoder import fast_encoder  # noqa: E402
from comfyui_dyno.nodes.loading.text_encoder_loader import load_text_encoder  # noqa: E402
from comfyui_dyno.profiling.quality import relative_error  # noqa: E402
from support import encoders  # noqa: E402
from support.llama_cpp import llama_cpp_names, stock  # noqa: E402

TYPE = "stable_audio"  # the model that ComfyUI builds t5-base for
PROMPTS = (
    "A lighthouse on a rocky coast at dusk, long exposure",
    "Portrait of an old fisherman mending a green net, soft window light, shallow depth of field, 85 mm",
    "Three paper boats float down a flooded street while a cat watches from the roof of a yellow van",
)


def conditionings(clip: Any) -> list[torch.Tensor]:
    return [clip.encode_from_tokens_scheduled(clip.tokenize(prompt))[0][0] for prompt in PROMPTS]


def error(found: list[torch.Tensor], expected: list[torch.Tensor]) -> str:
    return f"{statistics.fmean(map(relative_error, found, expected)):.2%}"


def main(file: str, folder: Path) -> None:
    weights = {n: w for n, w in comfy.utils.load_torch_file(file).items() if n.startswith(("encoder.", "shared."))}
    original = conditionings(stock(weights, TYPE))
    cards.sixteen_bit_products = lambda device: (torch.float16, torch.bfloat16)
    selfcheck.Verdict.slower = False  # type: ignore[assignment,method-assign]
    for dtype in (torch.float16, torch.bfloat16):
        encoders.save(path := folder / "half.safetensors", {name: w.to(dtype) for name, w in weights.items()})
        clip = comfy.sd.load_clip([str(path)], None, comfy.sd.CLIPType[TYPE.upper()], {"dtype": dtype})
        plain, same = conditionings(clip), conditionings(fast_encoder(clip))
        print(f"{dtype}: stock is {error(plain, original)} from the original, `same` {error(same, plain)} from stock")
    names = llama_cpp_names(weights, gguf.MODEL_ARCH.T5ENCODER, 12)
    for kind in ("Q8_0", "Q4_K"):
        stored = {names[name]: weight for name, weight in weights.items()}
        kind_of = lambda name, w, kind=kind: kind if w.ndim == 2 and w.shape[1] % 256 == 0 else "F32"  # noqa: E731
        encoders.write_gguf(path := folder / f"{kind}.gguf", stored, kind_of, "t5encoder")
        exact = conditionings(load_text_encoder((path,), TYPE))
        print(f"{kind}, exact: {error(exact, original)} from the original", flush=True)
        same = conditionings(fast_encoder(load_text_encoder((path,), TYPE)))
        print(f"{kind}, `same`: {error(same, exact)} from exact", flush=True)
        for product in ("fp8", "int8"):
            clip = load_text_encoder((path,), TYPE, compute="fast")
            engine = engine_of(clip.patcher)
            engine.options, engine.plans = Options("fast", product), {}
            engine.bind(clip.patcher)
            found, ran = conditionings(clip), engine.describe()["paths"]
            print(f"{kind}, {ran}: {error(found, original)} from the original, {error(found, exact)} from exact")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, torch.inference_mode():
        main(sys.argv[1], Path(scratch))
