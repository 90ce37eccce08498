"""A layer's error on the activations of a trained transformer, which have outliers that noise lacks."""

import numpy as np
import pytest
import torch
from host import comfyui_dir
from PIL import Image

from comfyui_dyno.nodes.engine import matmul
from comfyui_dyno.nodes.formats.encoding import encode
from comfyui_dyno.nodes.formats.nunchaku_layers import read_svdquant
from comfyui_dyno.nodes.kernels.packed_weight import PackedWeight, Segment
from comfyui_dyno.profiling.quality import relative_error
from support import encoders, svdquant

pytestmark = pytest.mark.download

ROWS = 256  # of each matrix: the outliers are in its columns, and the outside encoders are slow


@pytest.fixture(scope="module")
def layers():
    from transformers import ViTModel

    model, seen = ViTModel.from_pretrained("google/vit-base-patch16-224", add_pooling_layer=False), []
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                lambda layer, inputs: seen.append((layer.weight.detach()[:ROWS], inputs[0][0]))
            )
    picture = np.array(Image.open(comfyui_dir() / "input" / "example.png").convert("RGB").resize((224, 224)))
    with torch.inference_mode():
        model(torch.from_numpy(picture).permute(2, 0, 1)[None] / 127.5 - 1)
    assert len(seen) == 72
    return seen


def pack(weight, format):
    if format == "gguf":
        return PackedWeight(
            "gguf", (Segment("Q4_K", torch.tensor(encoders.ggml_blocks(weight, "Q4_K")[0]), weight.shape[1]),)
        )
    if format == "svdquant":
        stored = svdquant.svdquant_layer(weight, None, fp4=False)[0]
        parts = {svdquant.NEW_NAMES.get(name, name): tensor for name, tensor in stored.items() if name != "smooth_orig"}
        return read_svdquant("layer", parts, False, weight.device)[0]
    return encode(weight, format)


@pytest.mark.parametrize("format", ["gguf", "nvfp4", "svdquant", "int8", "fp8"])
def test_fast_is_within_five_percent_of_exact_on_every_layer(layers, format):
    worst = {"fp8": 0.0, "int8": 0.0}
    for matrix, x in layers:
        weight = pack(matrix, format)
        exact = matmul.linear(x, weight, None, matmul.Matmul())
        for path in map(matmul.Matmul, worst):
            fast = matmul.linear(x, weight, None, path, matmul.weight_scale(weight, path, x.dtype))
            worst[path.precision] = max(worst[path.precision], relative_error(fast, exact))
    print(format, worst)
    assert all(0 < error <= 0.05 for error in worst.values())
