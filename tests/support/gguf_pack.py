"""A model of ComfyUI-GGUF's linear layers, in Q8_0.

As in that pack, a weight is a tensor subclass that holds GGML's blocks and tells its type and its dense shape. The
patcher merges nothing into it, and hangs the patches on it, with their key. Each call unpacks it and merges them.
"""

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.utils
import torch
from architectures import is_block_matrix

from support import encoders


class Blocks(torch.Tensor):
    tensor_type, tensor_shape = encoders.GGML.Q8_0, None

    @property
    def shape(self):
        return self.tensor_shape or self.size()


class Linear(comfy.ops.manual_cast.Linear):
    def forward_comfy_cast_weights(self, x):
        blocks = self.weight.to(x.device).view(-1, 34)
        scales, codes = blocks[:, :2].contiguous().view(torch.float16), blocks[:, 2:].view(torch.int8)
        weight = torch.Tensor((scales.to(x.dtype) * codes).view(self.out_features, self.in_features))
        for patches, key in self.weight.patches:
            weight = comfy.lora.calculate_weight(patches, weight, key)
        return torch.nn.functional.linear(x, weight, None if self.bias is None else self.bias.to(x))

    def _apply(self, *_, **__):
        return self

    def _save_to_state_dict(self, destination, prefix, _):
        destination[f"{prefix}weight"] = torch.empty(self.weight.shape, device="meta")


class Patcher(comfy.model_patcher.ModelPatcher):
    def patch_weight_to_device(self, key, *args, **kwargs):
        if not isinstance(weight := comfy.utils.get_attr(self.model, key), Blocks):
            return super().patch_weight_to_device(key, *args, **kwargs)
        weight.patches = [(self.patches[key], key)] if key in self.patches else []
        return None


def loaded(architecture, weights):
    """The model, and the dense weights that it stands for."""
    model, dense = architecture.patcher(weights), dict(weights)
    for name in (name for name, weight in weights.items() if is_block_matrix(name, weight.shape)):
        data, dense[name] = encoders.ggml_blocks(weights[name], "Q8_0")
        layer = model.model.diffusion_model.get_submodule(name.removesuffix(".weight"))
        layer.__class__, layer._parameters["weight"] = Linear, torch.from_numpy(data).as_subclass(Blocks)
        layer.weight.tensor_shape, layer.weight.patches = weights[name].shape, []
    model.__class__ = Patcher
    return model, dense
