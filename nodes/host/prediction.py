"""How an SDXL predicts is in no weight. The host reads it from marker tensors that lie beside the network."""

from __future__ import annotations

from typing import Any

import comfy.latent_formats
import comfy.model_sampling as samplings
import comfy.supported_models
import torch
from torch import Tensor

V_PREDICTION = "v_pred"  # the only one that the host's `state_dict_for_saving` gives
PARTS = ("model_sampling", "latent_format")  # of a model, which the markers decide


def _markers(sampling: Any, latent: Any) -> dict[str, Tensor] | None:
    """None if no markers stand for this way of sampling."""
    match type(sampling).__bases__:
        case (samplings.ModelSamplingDiscrete, samplings.EPS) if not sampling.zsnr:
            return {}
        case (samplings.ModelSamplingDiscrete, samplings.V_PREDICTION):
            return {name: torch.tensor([]) for name in (V_PREDICTION, *["ztsnr"] * bool(sampling.zsnr))}
        case (samplings.ModelSamplingContinuousEDM, samplings.V_PREDICTION):
            ends = {"sigma_max": sampling.sigma_max, "sigma_min": sampling.sigma_min}
            return {f"edm_vpred.{name}": sigma.to("cpu", torch.float32, copy=True) for name, sigma in ends.items()}
        case (samplings.ModelSamplingContinuousEDM, samplings.EDM):
            if isinstance(latent, comfy.latent_formats.SDXL_Playground_2_5):
                return {"edm_mean": latent.latents_mean.float().clone(), "edm_std": latent.latents_std.float().clone()}
    return None


def _is_sdxl(patcher: Any) -> bool:
    return isinstance(patcher.model.model_config, comfy.supported_models.SDXL)


def is_in_the_markers(patcher: Any) -> bool:
    """Whether a file can say how this model samples, with whatever a sampling node has set."""
    return _is_sdxl(patcher) and _markers(*map(patcher.get_model_object, PARTS)) is not None


def markers_of(patcher: Any) -> dict[str, Tensor]:
    """For the way that a sampling node has set, if a file can say it, and otherwise for the model's own."""
    own = (patcher.object_patches_backup.get(name, getattr(patcher.model, name)) for name in PARTS)
    parts = map(patcher.get_model_object, PARTS) if is_in_the_markers(patcher) else own
    return (_markers(*parts) or {}) if _is_sdxl(patcher) else {}
