"""Model files from encoders that are not ours. Each gives the stored tensors and the dense weights that
they stand for, decoded by the encoder's own side."""

import ctypes
import functools
import importlib.util
import json
from pathlib import Path

import gguf
import numpy as np
import torch
from architectures import is_block_matrix
from comfy.quant_ops import QuantizedTensor
from comfy_kitchen import float_utils
from safetensors.torch import save_file

GGML = gguf.GGMLQuantizationType
NATIVE = {
    "fp8": ({"format": "float8_e4m3fn"}, "TensorCoreFP8E4M3Layout", {"scale": "recalculate"}),
    "fp8_e5m2": ({"format": "float8_e5m2"}, "TensorCoreFP8E5M2Layout", {"scale": "recalculate"}),
    "nvfp4": ({"format": "nvfp4"}, "TensorCoreNVFP4Layout", {}),
    "mxfp8": ({"format": "mxfp8"}, "TensorCoreMXFP8Layout", {}),
    "convrot_w4a4": ({"format": "convrot_w4a4"}, "TensorCoreConvRotW4A4Layout", {}),
    "int8_tensor": ({"format": "int8_tensorwise"}, "TensorWiseINT8Layout", {}),
    "int8_row": ({"format": "int8_tensorwise"}, "TensorWiseINT8Layout", {"per_channel": True}),
    "int8_rotated": (
        {"format": "int8_tensorwise", "convrot": True},
        "TensorWiseINT8Layout",
        {"per_channel": True, "convrot": True},
    ),
}


@functools.cache
def _ggml():
    folder = Path(importlib.util.find_spec("libggml").submodule_search_locations[0])
    library = ctypes.CDLL(str(min(p for p in folder.rglob("*ggml-base*") if p.suffix in (".so", ".dll", ".dylib"))))
    pointer, size = ctypes.c_void_p, ctypes.c_int64
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, size, size, size, pointer]
    return library


@functools.lru_cache(256)
def _ggml_blocks(content, shape, kind, importance=None):
    values = np.frombuffer(content, np.float32).reshape(shape)
    data = np.empty(gguf.quants.quant_shape_to_byte_shape(shape, kind), np.uint8)
    rows, cols = values.size // shape[-1], shape[-1]
    _ggml().ggml_quantize_chunk(kind, values.ctypes.data, data.ctypes.data, 0, rows, cols, importance)
    return data, gguf.quants.dequantize(data, kind)


def ggml_blocks(weight, kind, importance=None):
    """llama.cpp's own quantiser, which is slow and so remembered, and what the gguf package reads back."""
    kind, values = GGML[kind], np.ascontiguousarray(weight.float().numpy())
    if kind in (GGML.F32, GGML.F16, GGML.BF16):
        data = gguf.quants.quantize(values, kind)
        return data, torch.tensor(gguf.quants.dequantize(data, kind))
    data, dense = _ggml_blocks(
        values.tobytes(), values.shape, kind, None if importance is None else importance.numpy().tobytes()
    )
    return data.copy(), torch.tensor(dense)


def write_gguf(path, weights, kind_of, label="flux", extra=None, importance_of=lambda name: None, **options):
    writer, dense = gguf.GGUFWriter(path, label or "", **options), {}
    if label is None:
        writer.kv_data[0].clear()
    if extra:
        extra(writer)
    for name, weight in weights.items():
        kind = kind_of(name, weight)
        data, dense[name] = ggml_blocks(weight, kind, importance_of(name))
        writer.add_tensor(name, data, raw_dtype=GGML[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return dense


def blocks_as(kind):
    return lambda name, weight: kind if is_block_matrix(name, weight.shape) else "F32"


def marker(content):
    return torch.tensor(list(json.dumps(content).encode()), dtype=torch.uint8)


def native(weights, format, packs=is_block_matrix):
    """comfy-kitchen's encoders: (stored tensors without markers, markers by layer, dense weights)."""
    content, layout, options = NATIVE[format]
    tensors, markers, dense = {}, {}, dict(weights)
    for name, weight in weights.items():
        if packs(name, weight.shape):
            quantised = QuantizedTensor.from_float(weight, layout, **options)
            tensors |= quantised.state_dict(name)
            markers[name.removesuffix(".weight")], dense[name] = (
                dict(content),
                quantised.to("cpu").to(torch.float32).dequantize(),
            )
        else:
            tensors[name] = weight
    return tensors, markers, dense


def with_markers(tensors, markers):
    return tensors | {f"{layer}.comfy_quant": marker(content) for layer, content in markers.items()}


def as_modelopt(tensors, layers):
    tensors = dict(tensors)
    for layer in layers:
        codes, scales = tensors[f"{layer}.weight"], tensors[f"{layer}.weight_scale"]
        tensors[f"{layer}.weight"] = float_utils.swap_nibbles(codes)
        tensors[f"{layer}.weight_scale"] = float_utils.from_blocked(scales, len(codes), codes.shape[1] // 8)
    return tensors


def save(path, tensors, metadata=None):
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, path, metadata)
    return path
