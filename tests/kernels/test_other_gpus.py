"""Triton compiles for a GPU without one, which shows whether a kernel would fit there. Its interpreter accepts code
that its compiler refuses. With DYNO_EVERY_KERNEL=1, every format is compiled for every card, which takes minutes."""

import json
import subprocess
import sys

import host
import pytest

pytest.importorskip("triton.knobs")

# What NVIDIA's programming guide allows one block.
SHARED_KILOBYTES = {75: 64, 86: 99, 89: 99, 90: 227, 120: 99}
MOST_SPILLED_BYTES = 16  # an exact division is a call, which takes 8


def test_each_kernel_that_a_card_would_use_fits_its_shared_memory_and_its_registers():
    printed = subprocess.check_output([sys.executable, host.ROOT / "tests/support/ahead_of_time.py"], text=True)
    kernels = list(map(json.loads, printed.splitlines()))
    assert {kernel["card"] for kernel in kernels} == SHARED_KILOBYTES.keys()
    assert [k for k in kernels if k["shared"] > SHARED_KILOBYTES[k["card"]] << 10] == []
    assert [k for k in kernels if k["spilled"] > MOST_SPILLED_BYTES or k["f64"] or k["never_set"]] == []
