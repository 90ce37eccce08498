"""Triton compiles for a GPU without one, which shows whether a kernel would fit there."""

import os
import subprocess
import sys

import host
import pytest

pytest.importorskip("triton.backends.nvidia")

SCRIPT = """
import host, triton
host.enter(["--cpu"])
from triton.backends.compiler import GPUTarget
from comfyui_dyno.nodes.kernels.scaled_mm_triton import HOPPER, SMALL, dyno_gemm

# With the shared memory that NVIDIA's programming guide allows one block.
GPUS = (86, SMALL, "i8", 99), (89, SMALL, "fp8e4nv", 99), (90, HOPPER, "fp8e4nv", 227)
for generation, tile, codes, kilobytes in GPUS:
    for dtype in ("bf16", "fp32"):
        types = [f"*{name}" for name in (dtype, codes, "fp32", codes, "fp32", dtype, dtype, dtype)]
        types += ["i32"] * 4 + ["constexpr"] * 5
        constants = dict(zip(dyno_gemm.arg_names[12:], (*tile[:3], True, codes == "i8")))
        aligned = {(i,): [["tt.divisibility", 16]] for i in range(12) if dyno_gemm.arg_names[i] != "M"}
        source = triton.compiler.ASTSource(dyno_gemm, dict(zip(dyno_gemm.arg_names, types)), constants, aligned)
        options = {"num_warps": tile.warps, "num_stages": tile.stages}
        kernel = triton.compile(source, GPUTarget("cuda", generation, 32), options)
        print(kernel.metadata.shared / 1024 / kilobytes)
"""


def test_the_product_with_a_lora_fits_each_generations_shared_memory():
    options = {"cwd": host.ROOT / "scripts", "env": os.environ | {"TRITON_INTERPRET": "0"}, "text": True}
    shares = [float(line) for line in subprocess.check_output([sys.executable, "-c", SCRIPT], **options).split()]
    assert len(shares) == 6 and max(shares) <= 1
