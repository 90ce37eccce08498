"""bitsandbytes' 4-bit layers, as `Linear4bit.state_dict()` gives them. Its wheel is over 100 MB, so this writes
them by its source. Where it is installed, a test holds the two side by side."""

import torch
from architectures import is_block_matrix

from support.encoders import marker

_normal = torch.distributions.Normal(0, 1).icdf
# As the QLoRA paper derives it.
_NF4 = torch.cat([-_normal(torch.linspace(0.9677083, 0.5, 8)), _normal(torch.linspace(0.9677083, 0.5, 9)[:-1]).flip(0)])
_FP4 = torch.tensor([0, 0.0625, 8, 12, 4, 6, 2, 3])
TABLES = {"nf4": _NF4 / _NF4.max(), "fp4": torch.cat([_FP4, -_FP4]) / 12}


def _blockwise(values, table, block):
    """Codes, each block's largest size, and what they stand for."""
    blocks = torch.nn.functional.pad(values, (0, -len(values) % block)).view(-1, block)
    peaks, (ordered, order) = blocks.abs().amax(dim=1, keepdim=True), table.sort()
    codes = order[torch.bucketize(blocks / peaks, (ordered[1:] + ordered[:-1]) / 2)]
    return codes.view(-1)[: len(values)].byte(), peaks.view(-1), (table[codes] * peaks).view(-1)[: len(values)]


def layer(weight, kind="nf4", nested=False, block=64):
    """What follows the weight's name in each stored tensor's, and the dense weight."""
    codes, peaks, _ = _blockwise(weight.flatten(), TABLES[kind], block)
    settings = {"quant_type": kind, "blocksize": block, "dtype": "float32", "shape": list(weight.shape)}
    stored = {"": (codes[::2] << 4 | codes[1::2])[:, None], ".absmax": peaks, ".quant_map": TABLES[kind]}
    if nested:
        table, offset = torch.linspace(-1, 1, 256) ** 3, float(peaks.mean())  # the file's table is the one that counts
        stored[".absmax"], stored[".nested_absmax"], rounded = _blockwise(peaks - offset, table, 256)
        stored[".nested_quant_map"], peaks = table, rounded + offset
        settings |= {"nested_blocksize": 256, "nested_dtype": "float32", "nested_offset": offset}
    dense = TABLES[kind][codes.long()] * peaks.repeat_interleave(block)[: len(codes)]
    return stored | {f".quant_state.bitsandbytes__{kind}": marker(settings)}, dense.view(weight.shape)


def model(weights, packs=is_block_matrix, **options):
    tensors, dense = dict(weights), dict(weights)
    for name, weight in weights.items():
        if packs(name, weight.shape):
            stored, dense[name] = layer(weight, **options)
            tensors |= {name + part: tensor for part, tensor in stored.items()}
    return tensors, dense
