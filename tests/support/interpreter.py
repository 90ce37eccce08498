"""Triton's CPU interpreter, made to round as a GPU does and rid of two costs that buy our kernels nothing."""

import dataclasses

import numpy
import torch
import triton.language as tl
from triton.runtime import interpreter

_convert, _call = interpreter._convert_float, interpreter.InterpretedFunction.__call__


def _convert_float(values, source, target, rounding):
    """Its own drops the carry when it rounds to FP8, and so halves about one value in thirty."""
    if (source, target) != (tl.float32, tl.float8e4nv):
        return _convert(values, source, target, rounding)
    floats = torch.from_numpy(numpy.array(values).view(numpy.float32))
    return floats.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).numpy()


def _call_device_function(function, *args, **kwargs):
    """Its own patches `tl` anew for each call, though the kernel's launch has done so."""
    if function.fn.__globals__.get("tl") is tl:
        return function.rewrite()(*args, **kwargs)
    return _call(function, *args, **kwargs)


def adjust():
    interpreter._convert_float = _convert_float
    interpreter.InterpretedFunction.__call__ = _call_device_function
    # It works out each integer operation again in 64 bits, for an assertion that is only made with `debug`.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
