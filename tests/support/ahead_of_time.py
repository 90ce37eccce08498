"""Compiles, for GPUs that are not here, what Dyno's own launching code asks Triton for at a real model's sizes.

Run as a script, since Triton's interpreter cannot be turned off again. Prints a line of JSON for each kernel.
"""

# ruff: noqa: E402

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

sys.path[0] = str(Path(__file__).parents[2] / "scripts")
os.environ["TRITON_INTERPRET"] = "0"

import host
import torch
import triton
from triton.backends.compiler import GPUTarget

host.enter(["--cpu"])

from comfyui_dyno.nodes.host import cards
from comfyui_dyno.nodes.kernels import (
    attention,
    attention_triton,
    causal_conv_triton,
    dequantise_triton,
    fused_triton,
    rope_triton,
    scaled_mm_triton,
    sparsity_triton,
    vae_triton,
)
from comfyui_dyno.nodes.kernels.backends import triton_backend
from comfyui_dyno.nodes.kernels.packed_weight import Segment
from comfyui_dyno.nodes.kernels.quantise import FP8

TOKENS, WIDTH, HIDDEN = 4096, 3840, 10240  # Z-Image's
PRODUCTS = {75: (), 86: (torch.int8,), 89: (FP8, torch.int8), 90: (FP8,), 120: (FP8, torch.int8)}
# One for each decoder, and two that only the compiler could refuse.
CODECS = {
    75: ("Q4_K", "e4m3"),
    86: ("Q4_K", "Q8_0", "nf4"),
    89: ("Q4_K", "mxfp8"),
    90: ("bnb_fp4",),
    120: ("Q6_K", "e2m1"),
}
SCALES = {"int4": (64, torch.bfloat16), "uint4": (64, torch.bfloat16), "nf4": (64, torch.float32)}
SCALES |= {"bnb_fp4": SCALES["nf4"], "mxfp8": (32, torch.uint8), "e2m1": (16, torch.uint8)}
SCALES["e2m1_high_first"] = SCALES["e2m1"]
# Attention's kernels take seconds each to compile, so each card gets the first alone unless all are asked for.
ATTENTION = {
    86: ("int8+fp16",),
} | dict.fromkeys((89, 90, 120), ("int8+fp8", "int8+fp16"))


def empty(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype)  # never touched, so it takes no memory


def unpack(codec, dtype, factors=None):
    block, size = dequantise_triton._BLOCKS[codec]
    group, kind = SCALES.get(codec, (None, None))
    scales = empty(HIDDEN, WIDTH // group, dtype=kind) if group else None
    segment = Segment(codec, empty(HIDDEN, WIDTH // block * size, dtype=torch.uint8), WIDTH, scales=scales)
    out_scale = empty(HIDDEN) if dtype.itemsize == 1 else None
    dequantise_triton.dequantise_into(empty(HIDDEN, WIDTH, dtype=dtype), segment, out_scale, factors)


def attend(precision, width, sparse):
    """One head of Wan at 480p. Nothing runs, so the blocks are listed by whatever the memory held."""
    q, lists = one_head(width), (1, 1, 256, 255)
    order, visits = (empty(*shape, dtype=torch.int32) for shape in ((1, 1, 32760), lists[:3]))
    listed, dropped = empty(*lists, dtype=torch.int32), empty(*lists, dtype=torch.int8)
    selection = (
        attention.Selection(order, listed, dropped, visits, *empty(2, 1, 1, width), 255, 0.25) if sparse else None
    )
    attention.attend(attention_triton.TRITON, attention.PRECISIONS[precision], q, q, q, None, selection)


def one_head(width):
    return empty(1, 32760, 40, width, dtype=torch.bfloat16).transpose(1, 2)[:, :1]


def choosing_launches(width):
    x, order, means = one_head(width)[0], empty(1, 32760, dtype=torch.int32), empty(1, 255, width)
    sparsity_triton.positions_into(order.short(), x, order, empty(255, 2, dtype=torch.int32))
    yield from ("the keys' positions", "their axes")
    sparsity_triton.moments_into(means, means, x, order)
    yield "the blocks' moments"
    sparsity_triton.weights_into(*empty(2, 1, 256, 256), x, x, order, means, means, means[:, 0], 0.1)
    yield "the blocks' weights"
    within = empty(1, 128, 256, width, dtype=x.dtype)
    sparsity_triton.blockwise_into(empty(1, 128, 256), within, x[:, :128], x, x, order, (means[:, 0],) * 2, 0.1)
    yield "the forecast"
    sparsity_triton.blockwise_into(empty(1, 64, 256), None, x[:, :64], x, x, order, (means[:, 0],) * 2, 0.1)
    yield "choosing an order"


def attention_launches(card, everything):
    cases = itertools.product(ATTENTION.get(card, ()), attention.WIDTHS[::-1], (True, False))
    for precision, width, sparse in itertools.islice(cases, None if everything else 1):
        attend(precision, width, sparse)
        packing = ("V's means", "V", "K's means", "K") if sparse else ("V", "K", "the mean of V", "the mean of K")
        name = f"{'sparse ' * sparse}attention in {precision}, {width} wide"
        yield from (name, *(f"{name}: packing {what}" for what in packing))
    for width in attention.WIDTHS if everything else attention.WIDTHS[1:] * (card >= 90):
        yield from (f"sparse attention, {width} wide: {what}" for what in choosing_launches(width))


def launches(card, everything):
    """Yields a name after each."""
    yield from attention_launches(card, everything)
    half, kernels, products = torch.float16 if card == 75 else torch.bfloat16, triton_backend(), PRODUCTS[card]
    x, wide = empty(TOKENS, WIDTH, dtype=half), empty(TOKENS, HIDDEN, dtype=half)
    down, up, hidden = empty(32, WIDTH, dtype=half), empty(HIDDEN, 32, dtype=half), empty(TOKENS, 32, dtype=half)
    targets = (half, *products) if everything else products[:1] or (half,)
    for codes in products:
        operands = empty(TOKENS, WIDTH, dtype=codes), empty(TOKENS), empty(HIDDEN, WIDTH, dtype=codes), empty(HIDDEN)
        for dtype, lora in ((half, False), (half, True), (torch.float32, True)):
            if everything or codes == products[0] or not lora:
                branch = (hidden.to(dtype), up.to(dtype)) if lora else None
                kernels.scaled_mm(*operands, empty(HIDDEN, dtype=dtype), branch, dtype, True)
                yield f"product {codes} to {dtype}{' with a LoRA' * lora}"
    for dtype in targets:
        for codec in dequantise_triton._BLOCKS if everything else CODECS[card]:
            unpack(codec, dtype)
            yield f"unpack {codec} to {dtype}"
        if card != 90 or everything:
            unpack("int4", dtype, (down, up))
            yield f"unpack SVDQuant to {dtype}"
    picture, vector = empty(1, 256, 256, 512, dtype=half).movedim(-1, 1), empty(512, dtype=half)
    for layout in (picture, empty(*picture.shape, dtype=half))[: 1 + (everything or card == 89)]:
        vae_triton.group_norm(layout, 32, vector, vector, 1e-6, True)
        vae_triton.add_bias(layout, vector)
        yield from ("a VAE's group norm", "its moments", "its sums")
        vae_triton.channel_norm(layout, vector, 1e-6, True)
        yield "a VAE's RMS norm"
    if card >= 80:
        frames = empty(1, 2, 480, 832, 96, dtype=half).movedim(-1, 1)
        causal_conv_triton.causal_conv(frames, frames, empty(96, 96, 3, 3, 3, dtype=half), vector[:96])
        yield "the convolution of Wan's VAE"
    if card == 90:  # the rest runs there
        return
    for rotation in (0, 256) if products else ():
        kernels.quantise_rows_into(empty(TOKENS, HIDDEN, dtype=products[0]), empty(TOKENS), wide, rotation)
        yield f"quantise, rotation {rotation}"
    kernels.rotate(x, 256)
    yield "rotate"
    heads = x.view(1, TOKENS, -1, 128)
    rope_triton.norm_rope(
        torch.empty_like(heads), heads, empty(1, TOKENS, 1, 64, 2, 2), empty(128, dtype=half), 1e-6, 1
    )
    yield "rotary embedding"
    heads, row = empty(1, TOKENS, 40, 128, dtype=half), empty(40 * 128, dtype=half)  # Wan's
    rope_triton.norm_rope(torch.empty_like(heads), heads, empty(1, TOKENS, 1, 64, 2, 2), row, 1e-6, 1)
    yield "rotary embedding, with a norm across heads"
    fused_triton.add_norm(x[None], x[None], x[0], x[None, :1], 1e-6)
    yield "gated norm"
    fused_triton.gate(wide, wide)
    yield "SwiGLU in 16 bits"
    if FP8 in products:
        fused_triton.gate_quantise(wide, wide, None)
        yield "SwiGLU"
        fused_triton.gate_quantise(wide, None, None)
        yield "GELU"
        fused_triton.norm_quantise(x[None], x[0], x[None, :1], 1e-6)
        yield "norm and quantise"
        fused_triton.layer_norm_quantise(heads.flatten(2), row, row, 1e-6)
        yield "layer norm and quantise"
        kernels.low_rank_mm(empty(TOKENS, WIDTH, dtype=FP8), down, empty(TOKENS))
        yield "a LoRA's first product, from codes"
    if card == 120:
        kernels.quantise_nvfp4(x, empty())
        yield "quantise to NVFP4"


def dumped(kernel, what):
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, cubin], text=True)


def spilled_bytes(kernel):
    """Of each thread's stack."""
    return int(re.search(r"STACK:(\d+)", dumped(kernel, "-res-usage"))[1])


def never_set(machine_code):
    """The uniform registers that are read before anything has written them. Some versions of ptxas leave such code
    around Hopper's matmuls, which then crash now and then."""
    written, found = set(), set()
    for operation, operands in re.findall(r"\*/\s+(?:@\S+ )?([A-Z]\S*) ([^;]*);", machine_code):
        result = re.match(r"(?:U?P\w, )?UR(\d+)\b", operands)
        read = re.sub(r"gdesc\S+", "", operands[result.end() :] if result else operands)
        found |= set(map(int, re.findall(r"UR(\d+)", read))) - written
        if result:
            count = 4 if ".128" in operation else 2 if ".64" in operation or ".WIDE" in operation else 1
            written |= set(range(int(result[1]), int(result[1]) + count))
    return sorted(found)


def main(everything):
    compiled, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, warmup, **named: compiled.append(run(*args, warmup=True, **named))
    for card in PRODUCTS:
        driver = SimpleNamespace(get_current_device=card.__int__, get_current_stream=lambda _: 0)
        driver.get_current_target = lambda card=card: GPUTarget("cuda", card, 32)
        triton.runtime.driver.set_active(driver)
        scaled_mm_triton.tiling = lambda _, card=card: scaled_mm_triton.HOPPER if card == 90 else scaled_mm_triton.SMALL
        cards.capability = lambda _, card=card: divmod(card, 10)
        for name in launches(card, everything):
            kernel = compiled.pop()
            facts = {
                "shared": kernel.metadata.shared,
                "spilled": spilled_bytes(kernel),
                "f64": ".f64" in kernel.asm["ptx"],
                "never_set": never_set(dumped(kernel, "-sass")) if "wgmma" in kernel.asm["ptx"] else [],
            }
            print(json.dumps({"card": card, "kernel": name} | facts), flush=True)


if __name__ == "__main__":
    main(bool(os.environ.get("DYNO_EVERY_KERNEL")))
