"""Triton compiles for a GPU without one. Its interpreter accepts code that its compiler refuses."""

import os
import subprocess
import sys

import host
import pytest

pytest.importorskip("triton.backends.nvidia")

SCRIPT = """
import host, triton
host.import_pack()
from triton.backends.compiler import GPUTarget
from comfyui_dyno.nodes.kernels.dequantise_triton import _BLOCKS, PLAIN, dyno_unpack

CODECS = ("nf4", "*fp32", 64), ("bnb_fp4", "*fp32", 64), ("mxfp8", "*u8", 32), ("int4", None, 16)
for generation, out in (86, "*i8"), (90, "*bf16"):
    for codec, scales, group in CODECS:
        pointers = out, "*u8", scales, None, "*fp32", None, "*fp32" if out == "*i8" else None, None, None
        values = *pointers, *["i32"] * 6, codec, *_BLOCKS[codec], group, 32, False, *PLAIN
        arguments = list(zip(dyno_unpack.arg_names, values, strict=True))
        constants = {name: value for i, (name, value) in enumerate(arguments) if value is None or i >= 15}
        types = {name: "constexpr" if name in constants else value for name, value in arguments}
        source = triton.compiler.ASTSource(dyno_unpack, types, constants)
        kernel = triton.compile(source, GPUTarget("cuda", generation, 32), {"num_warps": PLAIN.warps})
        print(f".target sm_{generation}" in kernel.asm["ptx"] and ".f64" not in kernel.asm["ptx"])
"""


def test_the_decoders_of_nf4_mxfp8_and_w4a4_compile_for_ampere_and_hopper():
    options = {"cwd": host.ROOT / "scripts", "env": os.environ | {"TRITON_INTERPRET": "0"}, "text": True}
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], **options).split() == ["True"] * 8
