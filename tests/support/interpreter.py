"""Triton's CPU interpreter drops the carry when it rounds to FP8, and so halves about one value in thirty. A GPU
rounds to the nearest, as torch does."""

import numpy
import torch


def round_as_a_gpu_does():
    import triton.language as tl
    from triton.runtime import interpreter

    convert = interpreter._convert_float

    def convert_float(values, source, target, rounding):
        if (source, target) != (tl.float32, tl.float8e4nv):
            return convert(values, source, target, rounding)
        floats = torch.from_numpy(numpy.array(values).view(numpy.float32))
        return floats.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()

    interpreter._convert_float = convert_float
