# mypy: ignore-errors
"""Triton decoders. In every format 16 neighbouring weights share a scale and come from neighbouring
bytes, so each decoder gives [units, 16] values, times a `gain` that joins each unit's scale.

Unpacking is bound by arithmetic unless a weight takes fewer than about eight instructions. So codes are
put together in 32-bit words, four or eight at a time.
"""

import triton
import triton.language as tl

EACH_BYTE = tl.constexpr(0x01010101)


@triton.jit
def _byte(pointer):
    return tl.load(pointer).to(tl.int32)


@triton.jit
def _half(pointer):
    return tl.load(pointer.to(tl.pointer_type(tl.float16))).to(tl.float32)


@triton.jit
def _aligned_words(codes, start, COUNT: tl.constexpr):
    first = tl.multiple_of(start >> 2, COUNT)
    return tl.load(codes.to(tl.pointer_type(tl.int32)) + first[:, None] + tl.arange(0, COUNT)[None, :])


@triton.jit
def _straddling(low, high, shift):
    return (((high.to(tl.uint64) << 32) | low.to(tl.uint64)) >> shift.to(tl.uint64)).to(tl.int32)


@triton.jit
def _words(codes, start, SIZE: tl.constexpr):
    """The 16 bytes from each start, in blocks of SIZE bytes, as [units, 4] words."""
    if SIZE % 16 == 0:
        words = _aligned_words(codes, start, 4)
    else:
        base = codes.to(tl.pointer_type(tl.uint32))
        at = base + (start >> 2)
        a, b, c, d = tl.load(at), tl.load(at + 1), tl.load(at + 2), tl.load(at + 3)
        if SIZE % 4:  # every other block begins in the middle of a word
            e, shift = tl.load(base + ((start + 15) >> 2)), 8 * (start & 2)
            a, b = _straddling(a, b, shift), _straddling(b, c, shift)
            c, d = _straddling(c, d, shift), _straddling(d, e, shift)
        words = tl.reshape(tl.join(tl.join(a, c), tl.join(b, d)), (start.shape[0], 4)).to(tl.int32)
    return words


@triton.jit
def _fields(codes, start, shift, MASK: tl.constexpr, SIZE: tl.constexpr):
    """Some bits of each of 16 bytes."""
    return (_words(codes, start, SIZE) >> shift[:, None]) & (MASK * EACH_BYTE)


@triton.jit
def _as_units(values):
    return tl.reshape(values, (values.shape[0], 16))


@triton.jit
def _integers(words, scale, ZERO: tl.constexpr, BITS: tl.constexpr):
    """`(field - ZERO) * scale` for each field of the words. Read as a subnormal float, a field needs no
    conversion and seldom a shift. The factor that this leaves is too large for one float, hence two."""
    bit = BITS * tl.arange(0, 32 // BITS)[None, None, :]
    place = bit & 15
    fields = ((words[:, :, None] >> (bit - place)) & (((1 << BITS) - 1) << place)).to(tl.float32, bitcast=True)
    small = fields * ((254 - place) << 23).to(tl.float32, bitcast=True) - ZERO * 2.0**-22
    return _as_units(small) * (scale * 2.0**22)[:, None]


@triton.jit
def _small_float(top, BITS: tl.constexpr, EXPONENT: tl.constexpr):
    """The float in a word's highest bits. It goes through float32's bits: GPUs before Ada have no FP8 type."""
    kept: tl.constexpr = (((1 << (BITS - 1)) - 1) << (24 + EXPONENT - BITS)) - (1 << 31)
    return ((top >> (8 - EXPONENT)) & kept).to(tl.float32, bitcast=True) * 2.0 ** (128 - (1 << (EXPONENT - 1)))


@triton.jit
def e4m3(code):
    return _small_float(code << 24, 8, 4)


@triton.jit
def _bytes(words):
    return _as_units(words[:, :, None] >> (8 * tl.arange(0, 4))[None, None, :]) & 255


@triton.jit
def _iq4(words, scale):
    # The sixteen values of ggml.IQ4_VALUES, four signed bytes to a word.
    code = _bytes(words)
    word = tl.where(code < 8, tl.where(code < 4, -1079142271, -152379953), tl.where(code < 12, 639175937, 1901675829))
    return ((word << (24 - 8 * (code & 3))) >> 24).to(tl.float32) * scale[:, None]


@triton.jit
def decode_small_block(codes, row_start, unit, gain, CODEC: tl.constexpr, SIZE: tl.constexpr):
    """GGML's blocks of 32 weights."""
    block = row_start + (unit >> 1) * SIZE
    part = unit & 1
    if CODEC == "Q8_0":
        words = _words(codes, block + 2 + 16 * part, SIZE) ^ (EACH_BYTE * 128 - (1 << 32))
    else:
        words = _fields(codes, block + (SIZE - 16), 4 * part, 15, SIZE)
    if CODEC == "Q5_0" or CODEC == "Q5_1":
        at = codes + block + (SIZE - 20) + 2 * part
        fifths = ((_byte(at) | (_byte(at + 1) << 8))[:, None] >> (4 * tl.arange(0, 4))[None, :]) & 15
        words |= (fifths * 0x02040810) & (16 * EACH_BYTE)  # the product sends each of four bits to its own byte
    scale = _half(codes + block) * gain
    if CODEC == "IQ4_NL":
        values = _iq4(words, scale)
    else:
        values = _integers(words, scale, 128 * (CODEC == "Q8_0") + 16 * (CODEC == "Q5_0") + 8 * (CODEC == "Q4_0"), 8)
    if CODEC == "Q4_1" or CODEC == "Q5_1":
        values += (_half(codes + block + 2) * gain)[:, None]
    return values


@triton.jit
def decode_super_block(codes, row_start, unit, gain, CODEC: tl.constexpr, SIZE: tl.constexpr):
    """GGML's blocks of 256 weights."""
    block = row_start + (unit >> 4) * SIZE
    head = codes + block
    part = unit & 15
    group = part >> 1  # of 32 weights
    lane = block + 16 * (part & 1)
    minimum = tl.zeros(unit.shape, tl.float32)
    if CODEC == "Q2_K":
        words = _fields(codes, lane + 16 + 32 * (group >> 2), 2 * (group & 3), 3, SIZE)
        both = _byte(head + part)
        scale = _half(head + 80) * (both & 15)
        minimum = _half(head + 82) * (both >> 4) * gain
    elif CODEC == "Q3_K":
        words = _fields(codes, lane + 32 + 32 * (group >> 2), 2 * (group & 3), 3, SIZE)
        words += 4 * _fields(codes, lane, group, 1, SIZE)
        low = (_byte(head + 96 + (part & 7)) >> (4 * (part >> 3))) & 15
        high = (_byte(head + 104 + (part & 3)) >> (2 * (part >> 2))) & 3
        scale = _half(head + 108) * (low + 16 * high - 32)
    elif CODEC == "Q6_K":
        words = _fields(codes, lane + 64 * (group >> 2) + 32 * (group & 1), 2 * (group & 2), 15, SIZE)
        words += 16 * _fields(codes, lane + 128 + 32 * (group >> 2), 2 * (group & 3), 3, SIZE)
        scale = _half(head + 208) * ((_byte(head + 192 + part) << 24) >> 24)
    elif CODEC == "IQ4_XS":
        words = _fields(codes, block + 8 + 16 * group, 4 * (part & 1), 15, SIZE)
        low = (_byte(head + 4 + (group >> 1)) >> (4 * (group & 1))) & 15
        high = (_byte(head + 2 + (group >> 2)) >> (2 * (group & 3))) & 3
        scale = _half(head) * (low + 16 * high - 32)
    else:
        words = _fields(codes, lane + (SIZE - 128) + 32 * (group >> 1), 4 * (group & 1), 15, SIZE)
        if CODEC == "Q5_K":
            words += 16 * _fields(codes, lane + 16, group, 1, SIZE)
        at = head + 4 + (group & 3)
        first, second, third = _byte(at), _byte(at + 4), _byte(at + 8)
        scale = _half(head) * tl.where(group < 4, first & 63, (third & 15) + 16 * (first >> 6))
        minimum = _half(head + 2) * tl.where(group < 4, second & 63, (third >> 4) + 16 * (second >> 6)) * gain
    if CODEC == "IQ4_XS":
        values = _iq4(words, scale * gain)
    else:
        values = _integers(words, scale * gain, 32 * (CODEC == "Q6_K") + 4 * (CODEC == "Q3_K"), 8)
    return values - minimum[:, None]


@triton.jit
def decode_bytes(codes, row_start, unit, gain, CODEC: tl.constexpr):
    words = _aligned_words(codes, row_start + unit * 16, 4)
    if CODEC == "int8":
        values = _integers(words ^ (EACH_BYTE * 128 - (1 << 32)), gain, 128, 8)
    elif CODEC == "e4m3" or CODEC == "mxfp8":
        values = e4m3(_bytes(words)) * gain[:, None]
    else:
        values = (_bytes(words) << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * gain[:, None]
    return values


@triton.jit
def _one_of_eight(code, a, b, c, d, e, f, g, h):
    """A table that costs no load. The code's three lowest bits choose."""
    odd, second = (code & 1) != 0, (code & 2) != 0
    low = tl.where(second, tl.where(odd, d, c), tl.where(odd, b, a))
    return tl.where((code & 4) != 0, tl.where(second, tl.where(odd, h, g), tl.where(odd, f, e)), low)


@triton.jit
def _nf4(code):
    low = _one_of_eight(code, -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0)
    high = _one_of_eight(code, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0)
    return tl.where((code & 8) != 0, high, low)


@triton.jit
def _bnb_fp4(code):
    size = _one_of_eight(code, 0.0, 0.0625 / 12, 8 / 12, 1.0, 4 / 12, 0.5, 2 / 12, 0.25)
    return tl.where((code & 8) != 0, -size, size)


@triton.jit
def decode_nibbles(codes, row_start, unit, gain, CODEC: tl.constexpr):
    words = _aligned_words(codes, row_start + unit * 8, 2)
    if CODEC == "int4":
        values = _integers(words ^ (EACH_BYTE * 0x88 - (1 << 32)), gain, 8, 4)
    elif CODEC == "uint4":
        values = _integers(words, gain, 0, 4)
    elif CODEC == "nf4" or CODEC == "bnb_fp4":
        code = _as_units(words[:, :, None] >> (4 * (tl.arange(0, 8) ^ 1))[None, None, :])
        values = (_nf4(code) if CODEC == "nf4" else _bnb_fp4(code)) * gain[:, None]
    else:
        nibble = tl.arange(0, 8)[None, None, :] ^ (1 if CODEC == "e2m1_high_first" else 0)
        values = _as_units(_small_float(words[:, :, None] << (28 - 4 * nibble), 4, 2)) * gain[:, None]
    return values


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """Round to the nearest value of the output type. The conversion to FP8 saturates by itself."""
    if dtype == tl.int8:
        values = tl.floor(tl.clamp(values, -127.0, 127.0) + 0.5)
    return values.to(dtype)
