# mypy: ignore-errors
"""An RMS norm and rotary embedding in one pass. `rope` has the plain reference."""

import triton
import triton.language as tl
from torch import Tensor

from .launcher import launch
from .rope import norms_across_heads


@triton.jit
def _row_times(row, even, odd):
    """A row is two float32s in one load. Loading the angles is what limits this kernel."""
    both = tl.load(row)
    left, right = both.to(tl.int32), (both >> 32).to(tl.int32)
    return left.to(tl.float32, bitcast=True) * even + right.to(tl.float32, bitcast=True) * odd


@triton.jit(do_not_specialize=["tokens", "heads"])
def dyno_norm_rope(
    out, x, angles, weight, epsilon, tokens, heads, x_b, x_t, x_h, out_b, out_t, out_h, angles_b, angles_t,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, ACROSS: tl.constexpr,
):  # fmt: skip
    batch, token = (tl.program_id(0) // tokens).to(tl.int64), (tl.program_id(0) % tokens).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    col = tl.arange(0, WIDTH)[None, :]
    values = tl.load(x + batch * x_b + token * x_t + head * x_h + col, mask=head < heads, other=0.0).to(tl.float32)
    if ACROSS:
        values *= tl.rsqrt(tl.sum(values * values) / (heads * WIDTH) + epsilon)
        values *= tl.load(weight + head * WIDTH + col, mask=head < heads, other=0.0).to(tl.float32)
    elif weight is not None:
        values *= tl.rsqrt(tl.sum(values * values, axis=1) / WIDTH + epsilon)[:, None]
        values *= tl.load(weight + col).to(tl.float32)
    # Each pair of columns has a 2 x 2 matrix.
    matrices = (angles + batch * angles_b + token * angles_t).to(tl.pointer_type(tl.int64))
    upper = matrices + 2 * tl.arange(0, WIDTH // 2)[None, :]
    even, odd = tl.split(tl.reshape(values, (HEADS, WIDTH // 2, 2)))
    turned = tl.join(_row_times(upper, even, odd), _row_times(upper + 1, even, odd))
    turned = tl.reshape(turned, (HEADS, WIDTH)).to(out.dtype.element_ty)
    tl.store(out + batch * out_b + token * out_t + head * out_h + col, turned, mask=head < heads)


def norm_rope(out: Tensor, x: Tensor, angles: Tensor, weight: Tensor | None, epsilon: float, axis: int) -> None:
    """`axis` is that of the tokens, 1 or 2. The heads have the other."""
    shape, ours, theirs = x.shape, x.stride(), out.stride()
    tokens, heads = shape[axis], shape[3 - axis]
    across = norms_across_heads(x, weight)
    # In one program, which reads a token's angles once for all of them.
    together = 1 << (heads - 1).bit_length() if across else 32 if -heads % 32 < 16 else 16
    values = (
        epsilon, tokens, heads, ours[0], ours[axis], ours[3 - axis], theirs[0], theirs[axis], theirs[3 - axis],
        angles.stride(0) if angles.shape[0] > 1 else 0, angles.stride(axis), together, shape[3], across,
    )  # fmt: skip
    launch(
        dyno_norm_rope,
        (shape[0] * tokens, -(-heads // together), 1),
        (out, x, angles, weight),
        values,
        4 if together <= 32 else 8,
    )
