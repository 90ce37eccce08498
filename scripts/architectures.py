"""The host's real networks, at true size for benchmarks and tiny for tests. Call `host.enter` first."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import comfy.model_patcher
import comfy.nested_tensor
import comfy.sample
import comfy.supported_models
import torch
from torch import Tensor

Shape = tuple[int, ...]
Draw = Callable[..., Tensor]  # seeded normal noise of the given sizes


@dataclass(frozen=True)
class Architecture:
    kind: str  # a class in comfy.supported_models
    settings: dict[str, Any]
    latents: tuple[Shape, ...]
    context: Shape
    steps: int = 3
    title: str = ""
    hints: Callable[[Draw], dict[str, Any]] = lambda draw: {}  # what the network's own nodes add to a conditioning
    shrink: Callable[[Any], None] = lambda network: None  # for the large parts whose size no setting reaches
    beside: Callable[[], dict[str, Tensor]] = dict  # what a checkpoint holds for the model outside its network

    def changed(self, latents: tuple[Shape, ...], context: Shape, **settings: Any) -> Architecture:
        return replace(self, settings=self.settings | settings, latents=latents, context=context, steps=3)

    def config(self, dtype: torch.dtype = torch.float32) -> Any:
        stock = getattr(comfy.supported_models, self.kind)

        def get_model(config: Any, *args: Any, **kwargs: Any) -> Any:
            model = stock.get_model(config, *args, **kwargs)
            self.shrink(model.diffusion_model)
            return model

        config = type(self.kind, (stock,), {"get_model": get_model})(dict(self.settings))
        config.unet_config |= self.settings  # some classes overwrite the sizes
        config.set_inference_dtype(dtype, None)
        return config

    def model(self, dtype: torch.dtype = torch.float32, device: torch.device | None = None) -> Any:
        return self.config(dtype).get_model(self.beside(), "", device=device)

    def shapes(self) -> dict[str, Shape]:
        # ACE-Step 1.5 reads a tensor while it is built, which the meta device cannot do.
        network = self.model(device=torch.device("cpu" if self.kind == "ACEStep15" else "meta")).diffusion_model
        return {name: tuple(tensor.shape) for name, tensor in network.state_dict().items()}

    def weights(self, device: str = "cpu", seed: int = 0) -> Iterator[tuple[str, Tensor]]:
        """Random weights that keep activations near unit size."""
        generator = torch.Generator(device).manual_seed(seed)
        for name, shape in self.shapes().items():
            noise = torch.randn(shape, generator=generator, device=device)
            if len(shape) > 1:
                yield name, noise * noise[0].numel() ** -0.5
            else:
                yield name, noise * 0.05 + (not name.endswith("bias"))

    def patcher(self, weights: dict[str, Tensor], dtype: torch.dtype = torch.float32) -> Any:
        """A stock dense model, built without detection, which knows some networks at true size only."""
        model = self.model(dtype)
        model.diffusion_model.load_state_dict(weights)
        memory = comfy.model_management
        return comfy.model_patcher.ModelPatcher(model, memory.get_torch_device(), memory.unet_offload_device())

    def conditioning(self, seed: int = 1) -> list[Any]:
        generator = torch.Generator().manual_seed(seed)
        pooled = torch.randn(1, 1280 if self.kind.startswith("SDXL") else 768, generator=generator)
        context = torch.randn(self.context, generator=generator)
        hints = self.hints(lambda *sizes: torch.randn(sizes, generator=generator))
        return [[context, {"pooled_output": pooled} | hints]]

    def latent(self) -> Any:
        parts = [torch.zeros(shape) for shape in self.latents]
        return parts[0] if len(parts) == 1 else comfy.nested_tensor.NestedTensor(parts)

    def sample(self, model: Any, seed: int = 0, **options: Any) -> Tensor:
        latent = self.latent()
        settings = {"steps": self.steps, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple"}
        settings |= {"positive": self.conditioning(), "negative": self.conditioning(2), "disable_pbar": True}
        with torch.inference_mode():
            noise = comfy.sample.prepare_noise(latent, seed)
            out = comfy.sample.sample(model, noise, latent_image=latent, seed=seed, **settings | options)
        return torch.cat([part.flatten() for part in out.unbind()]) if out.is_nested else out


Z_IMAGE = Architecture(
    "ZImage",
    {
        "image_model": "lumina2", "patch_size": 2, "in_channels": 16, "dim": 3840, "cap_feat_dim": 2560, "n_layers": 30,
        "qk_norm": True, "n_heads": 30, "n_kv_heads": 30, "axes_dims": [32, 48, 48], "axes_lens": [1536, 512, 512],
        "rope_theta": 256.0, "ffn_dim_multiplier": 8 / 3, "z_image_modulation": True, "time_scale": 1000.0,
        "pad_tokens_multiple": 32,
    },
    ((1, 16, 128, 128),), (1, 64, 2560), steps=8,
)  # fmt: skip
KLEIN_9B = Architecture(
    "Flux2",
    {
        "image_model": "flux2", "axes_dim": [32] * 4, "num_heads": 32, "mlp_ratio": 3.0, "theta": 2000,
        "out_channels": 128, "in_channels": 128, "global_modulation": True, "mlp_silu_act": True, "qkv_bias": False,
        "ops_bias": False, "txt_ids_dims": [3], "patch_size": 1, "hidden_size": 4096, "context_in_dim": 12288,
        "vec_in_dim": None, "depth": 8, "depth_single_blocks": 24, "guidance_embed": False,
    },
    ((1, 128, 64, 64),), (1, 512, 12288), steps=4,
)  # fmt: skip
HUNYUAN_VIDEO_15 = Architecture(
    "HunyuanVideo15",
    {
        "image_model": "hunyuan_video", "in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1],
        "vec_in_dim": None, "axes_dim": [16, 56, 56], "meanflow": False, "context_in_dim": 3584, "hidden_size": 2048,
        "mlp_ratio": 4.0, "num_heads": 16, "depth": 54, "depth_single_blocks": 0, "theta": 256, "qkv_bias": True,
        "byt5": True, "guidance_embed": False, "use_cond_type_embedding": True, "vision_in_dim": 1152,
        "meanflow_sum": True,
    },
    ((1, 32, 7, 20, 32),), (1, 128, 3584), steps=4,  # 512 x 320, 25 frames
)  # fmt: skip
MINIMAX_H3 = Architecture(
    "MiniMaxH3", {"image_model": "minimax_h3", "num_layers": 50}, ((1, 24, 7, 40, 64), (1, 32, 2, 40)), (1, 128, 5120)
)

TINY = {
    "flux2": KLEIN_9B.changed(
        ((1, 128, 4, 4),), (1, 8, 256), hidden_size=256, num_heads=2, context_in_dim=256, depth=2, depth_single_blocks=2
    ),
    "flux": Architecture(
        "Flux",
        {
            "image_model": "flux", "axes_dim": [16, 56, 56], "num_heads": 2, "mlp_ratio": 4.0, "theta": 10000,
            "out_channels": 16, "in_channels": 16, "qkv_bias": True, "txt_ids_dims": [], "patch_size": 2,
            "hidden_size": 256, "context_in_dim": 256, "vec_in_dim": 768, "depth": 2, "depth_single_blocks": 2,
            "guidance_embed": True,
        },
        ((1, 16, 8, 8),), (1, 12, 256),
    ),
    "z_image": Z_IMAGE.changed(
        ((1, 16, 8, 8),), (1, 12, 256), dim=256, n_heads=2, n_kv_heads=2, cap_feat_dim=256, n_layers=3
    ),
    "qwen_image": Architecture(
        "QwenImage",
        {"image_model": "qwen_image", "num_layers": 3, "num_attention_heads": 2, "joint_attention_dim": 256},
        ((1, 16, 1, 8, 8),), (1, 12, 256),
    ),
    "wan": Architecture(
        "WAN21_T2V",
        {
            "image_model": "wan2.1", "model_type": "t2v", "dim": 256, "out_dim": 16, "in_dim": 16, "num_heads": 2,
            "ffn_dim": 512, "num_layers": 3,
        },
        ((1, 16, 2, 8, 8),), (1, 12, 4096),
    ),
    "hunyuan_video": HUNYUAN_VIDEO_15.changed(
        ((1, 32, 2, 4, 4),), (1, 12, 256), hidden_size=256, num_heads=2, context_in_dim=256, depth=3, byt5=False
    ),
    "minimax_h3": MINIMAX_H3.changed(
        ((1, 24, 2, 8, 8), (1, 32, 2, 6)), (1, 12, 512), hidden_size=256, num_layers=3, num_attention_heads=2,
        ffn_hidden_size=512, text_dim=512, time_embed_hidden_size=256, time_embed_dim=256,
    ),
    "sdxl": Architecture(
        "SDXL",
        {
            "use_checkpoint": False, "image_size": 32, "out_channels": 4, "use_spatial_transformer": True,
            "legacy": False, "num_classes": "sequential", "adm_in_channels": 2816, "in_channels": 4,
            "model_channels": 64, "num_res_blocks": [1, 1], "transformer_depth": [0, 2], "channel_mult": [1, 2],
            "transformer_depth_middle": 2, "use_linear_in_transformer": True, "context_dim": 128,
            "transformer_depth_output": [0, 0, 2, 2], "use_temporal_attention": False, "use_temporal_resblock": False,
        },
        ((1, 4, 8, 8),), (1, 12, 128),
    ),
}  # fmt: skip


SDXL = TINY["sdxl"].changed(
    ((1, 4, 128, 128),), (1, 77, 2048), model_channels=320, num_res_blocks=[2, 2, 2], channel_mult=[1, 2, 4],
    transformer_depth=[0, 0, 2, 2, 10, 10], transformer_depth_middle=10, context_dim=2048,
    transformer_depth_output=[0, 0, 0, 2, 2, 2, 10, 10, 10],
)  # fmt: skip
QWEN_IMAGE = Architecture(
    "QwenImage", {"image_model": "qwen_image", "num_layers": 60}, ((1, 16, 1, 128, 128),), (1, 64, 3584)
)
FLUX_1 = TINY["flux"].changed(
    ((1, 16, 128, 128),), (1, 256, 4096), hidden_size=3072, num_heads=24, context_in_dim=4096, depth=19,
    depth_single_blocks=38,
)  # fmt: skip
LTX_2B = Architecture("LTXV", {"image_model": "ltxv"}, ((1, 128, 13, 16, 24),), (1, 128, 4096))  # 768 x 512, 97 frames
WAN_14B = TINY["wan"].changed(
    ((1, 16, 21, 60, 104),), (1, 512, 4096), dim=5120, num_heads=40, ffn_dim=13824, num_layers=40
)


def is_block_matrix(name: str, shape: Shape) -> bool:
    """The layers that published quantised files pack."""
    in_block = any(part in name for part in ("layers.", "refiner.", "blocks.", "encoder.block."))
    return in_block and len(shape) == 2 and min(shape) >= 256 and shape[1] % 256 == 0 and "adaLN" not in name
