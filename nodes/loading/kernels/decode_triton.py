# mypy: ignore-errors
"""Triton decoders. In every format 16 neighbouring weights share a scale and come from neighbouring
bytes, so each decoder gives [units, 16] values, and works out scales once a unit."""

import triton
import triton.language as tl


@triton.jit
def _byte(pointer):
    return tl.load(pointer).to(tl.int32)


@triton.jit
def _half(pointer):
    return tl.load(pointer.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _run(codes, start, ALIGN: tl.constexpr):
    """16 bytes from each start. Knowing the alignment lets Triton load them in one instruction."""
    return tl.load(codes + tl.multiple_of(start, ALIGN)[:, None] + tl.arange(0, 16)[None, :]).to(tl.int32)


@triton.jit
def _fields(codes, start, shift, MASK: tl.constexpr, ALIGN: tl.constexpr):
    return (_run(codes, start, ALIGN) >> shift[:, None]) & MASK


@triton.jit
def _half_from_bits(bits):
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def e4m3(code):
    # Through float16's bits, since GPUs before Ada have no FP8 type.
    return _half_from_bits(((code & 127) << 7) | ((code & 128) << 8)) * 256.0


@triton.jit
def _e2m1(code):
    return _half_from_bits(((code & 7) << 9) | ((code & 8) << 12)) * 16384.0


@triton.jit
def _iq4(code):
    # The sixteen values of ggml.IQ4_VALUES, four signed bytes to a word.
    word = tl.where(code < 8, tl.where(code < 4, -1079142271, -152379953), tl.where(code < 12, 639175937, 1901675829))
    return (word << (24 - 8 * (code & 3))) >> 24


@triton.jit
def decode_small_block(codes, unit, CODEC: tl.constexpr, SIZE: tl.constexpr):
    """GGML's blocks of 32 weights."""
    block = (unit >> 1) * SIZE
    part = unit & 1
    if CODEC == "Q8_0":
        q = (_run(codes, block + 2 + 16 * part, 2) << 24) >> 24
    else:
        q = _fields(codes, block + (SIZE - 16), 4 * part, 15, 2)
    if CODEC == "Q5_0" or CODEC == "Q5_1":
        at = codes + block + (SIZE - 20) + 2 * part
        fifth = _byte(at) | (_byte(at + 1) << 8)
        q |= ((fifth[:, None] >> tl.arange(0, 16)[None, :]) & 1) << 4
    if CODEC == "Q4_0":
        q -= 8
    if CODEC == "Q5_0":
        q -= 16
    if CODEC == "IQ4_NL":
        q = _iq4(q)
    values = q.to(tl.float32) * _half(codes + block)[:, None]
    if CODEC == "Q4_1" or CODEC == "Q5_1":
        values += _half(codes + block + 2)[:, None]
    return values


@triton.jit
def decode_super_block(codes, unit, CODEC: tl.constexpr, SIZE: tl.constexpr):
    """GGML's blocks of 256 weights."""
    block = (unit >> 4) * SIZE
    head = codes + block
    part = unit & 15
    group = part >> 1  # of 32 weights
    lane = block + 16 * (part & 1)
    minimum = tl.zeros(unit.shape, tl.float32)
    if CODEC == "Q2_K":
        q = _fields(codes, lane + 16 + 32 * (group >> 2), 2 * (group & 3), 3, 4)
        both = _byte(head + part)
        scale = _half(head + 80) * (both & 15)
        minimum = _half(head + 82) * (both >> 4)
    elif CODEC == "Q3_K":
        q = _fields(codes, lane + 32 + 32 * (group >> 2), 2 * (group & 3), 3, 2)
        q += 4 * _fields(codes, lane, group, 1, 2) - 4
        low = (_byte(head + 96 + (part & 7)) >> (4 * (part >> 3))) & 15
        high = (_byte(head + 104 + (part & 3)) >> (2 * (part >> 2))) & 3
        scale = _half(head + 108) * (low + 16 * high - 32)
    elif CODEC == "Q6_K":
        q = _fields(codes, lane + 64 * (group >> 2) + 32 * (group & 1), 2 * (group & 2), 15, 2)
        q += 16 * _fields(codes, lane + 128 + 32 * (group >> 2), 2 * (group & 3), 3, 2) - 32
        scale = _half(head + 208) * ((_byte(head + 192 + part) << 24) >> 24)
    elif CODEC == "IQ4_XS":
        q = _iq4(_fields(codes, block + 8 + 16 * group, 4 * (part & 1), 15, 8))
        low = (_byte(head + 4 + (group >> 1)) >> (4 * (group & 1))) & 15
        high = (_byte(head + 2 + (group >> 2)) >> (2 * (group & 3))) & 3
        scale = _half(head) * (low + 16 * high - 32)
    else:
        q = _fields(codes, lane + (SIZE - 128) + 32 * (group >> 1), 4 * (group & 1), 15, 16)
        if CODEC == "Q5_K":
            q += 16 * _fields(codes, lane + 16, group, 1, 16)
        at = head + 4 + (group & 3)
        first, second, third = _byte(at), _byte(at + 4), _byte(at + 8)
        scale = _half(head) * tl.where(group < 4, first & 63, (third & 15) + 16 * (first >> 6))
        minimum = _half(head + 2) * tl.where(group < 4, second & 63, (third >> 4) + 16 * (second >> 6))
    return q.to(tl.float32) * scale[:, None] - minimum[:, None]


@triton.jit
def decode_bytes(codes, unit, CODEC: tl.constexpr):
    code = _run(codes, unit * 16, 16)
    if CODEC == "int8":
        values = ((code << 24) >> 24).to(tl.float32)
    elif CODEC == "e4m3":
        values = e4m3(code)
    else:
        values = _half_from_bits(code << 8)
    return values


@triton.jit
def decode_nibbles(codes, unit, CODEC: tl.constexpr):
    pairs = tl.load(codes + (unit * 8)[:, None] + tl.arange(0, 8)[None, :]).to(tl.int32)
    if CODEC == "e2m1_high_first":
        code = tl.interleave(pairs >> 4, pairs & 15)
    else:
        code = tl.interleave(pairs & 15, pairs >> 4)
    if CODEC == "int4":
        values = ((code ^ 8) - 8).to(tl.float32)
    elif CODEC == "uint4":
        values = code.to(tl.float32)
    else:
        values = _e2m1(code)
    return values


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """Round to the nearest value of the output type."""
    if dtype == tl.int8:
        values = tl.floor(tl.clamp(values, -127.0, 127.0) + 0.5)
    elif dtype == tl.float8e4nv:
        values = tl.clamp(values, -448.0, 448.0, propagate_nan=tl.PropagateNan.ALL)
    return values.to(dtype)
