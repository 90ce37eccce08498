from __future__ import annotations

from typing import Any

from comfy_api.latest import io

from .fast_vae import fast_vae, is_supported

READY = "Ready. If its first use is slower than the usual VAE, or differs from it, the usual one runs."
UNKNOWN = "Passed through unchanged. Dyno knows the VAEs of SD, SDXL, FLUX, Wan, Qwen-Image, HunyuanVideo and LTX."


class DynoFastVAE(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="DynoFastVAE",
            display_name="Dyno Fast VAE",
            category="Dyno",
            has_intermediate_output=True,
            description="Decodes and encodes pictures and video sooner. The result stays the same.",
            inputs=[io.Vae.Input("vae", tooltip="From any loader. It stays as it is for other nodes.")],
            outputs=[io.Vae.Output(tooltip="For the stock decode and encode nodes, tiled or not.")],
        )

    @classmethod
    def execute(cls, vae: Any) -> io.NodeOutput:
        return io.NodeOutput(fast_vae(vae), ui={"dyno_status": [READY if is_supported(vae) else UNKNOWN]})
