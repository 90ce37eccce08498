"""One way of sampling, for the nodes that run a model themselves."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.samplers
import nodes as host_nodes
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from torch import Tensor

from ..levers.cache import run as cache
from ..levers.compile import lever as compiling


@dataclass(frozen=True)
class Setup:
    positive: Any
    latent_image: dict[str, Any]
    negative: Any = None
    seed: int = 0
    steps: int = 20
    cfg: float = 1.0
    sampler_name: str = "euler"
    scheduler: str = "simple"
    denoise: float = 1.0

    def sample(self, model: Any) -> Any:
        """As the stock KSampler does, without its previews."""
        if self.negative is None and self.cfg != 1:
            raise ValueError("A cfg other than 1 needs a negative conditioning. Connect one.")
        given = self.latent_image
        ratios = given.get("downscale_ratio_spacial"), given.get("downscale_ratio_temporal")
        latent = comfy.sample.fix_empty_latent_channels(model, given["samples"], *ratios)
        noise = comfy.sample.prepare_noise(latent, self.seed, given.get("batch_index"))
        return comfy.sample.sample(
            model, noise, self.steps, self.cfg, self.sampler_name, self.scheduler, self.positive,
            self.negative or self.positive, latent, denoise=self.denoise, noise_mask=given.get("noise_mask"),
            callback=lambda *_: comfy.model_management.throw_exception_if_processing_interrupted(),
            disable_pbar=True, seed=self.seed,
        )  # fmt: skip


def decode(vae: Any, latent: Any) -> Tensor:
    return host_nodes.VAEDecode().decode(vae, {"samples": latent})[0].float().cpu()


def without_levers(model: Any, keep_compile: bool = False) -> Any:
    """A clone in which every block really runs."""
    model = model.clone()
    model.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, cache.KEY)
    if not keep_compile:
        model.remove_wrappers_with_key(WrappersMP.SAMPLER_SAMPLE, compiling.KEY)
        model.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, compiling.STOCK_KEY)
    return model


def setup_inputs() -> list[Any]:
    same = "As on the stock KSampler."
    return [
        io.Conditioning.Input("positive", tooltip=same),
        io.Latent.Input("latent_image", tooltip=same),
        io.Conditioning.Input("negative", optional=True, tooltip="Needed unless cfg is 1."),
        io.Int.Input("seed", default=0, min=0, max=2**63, control_after_generate=False, optional=True, tooltip=same),
        io.Int.Input("steps", default=20, min=1, max=10000, optional=True, tooltip=same),
        io.Float.Input("cfg", default=1.0, min=0.0, max=100.0, step=0.1, optional=True, tooltip=same),
        io.Combo.Input(
            "sampler_name", options=comfy.samplers.KSampler.SAMPLERS, default="euler", optional=True, tooltip=same
        ),
        io.Combo.Input(
            "scheduler", options=comfy.samplers.KSampler.SCHEDULERS, default="simple", optional=True, tooltip=same
        ),
        io.Float.Input("denoise", default=1.0, min=0.01, max=1.0, step=0.01, optional=True, tooltip=same),
    ]
