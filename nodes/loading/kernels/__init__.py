"""Each operation twice: in plain PyTorch (`reference`, `ggml`) and in Triton (the `*_triton` files)."""

from __future__ import annotations

import functools
from types import SimpleNamespace


@functools.cache
def triton_kernels() -> SimpleNamespace:
    """The Triton twins of the functions in `reference`. Raises where Triton cannot be imported."""
    from . import nvfp4_triton, product_triton, rows_triton, unpack_triton

    return SimpleNamespace(
        unpack_into=unpack_triton.unpack_into,
        rotate=rows_triton.rotate,
        quantise_rows_into=rows_triton.quantise_rows_into,
        quantise_nvfp4=nvfp4_triton.quantise_nvfp4,
        narrow_product=product_triton.narrow_product,
        scaled_product=product_triton.scaled_product,
    )
