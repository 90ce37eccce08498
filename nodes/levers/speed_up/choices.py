"""Chooses each lever for one model, and notes why. What the user has wired already is kept."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from comfy.patcher_extension import WrappersMP

from ...blocks.discovery import find_blocks
from ...engine.binding import COMPUTE_OPTION, PRODUCT_OPTION, engine_of
from ...engine.dispatch import QUICKEST
from ...host import cards, facts
from ...host.remedies import missing_for_triton
from ...kernels.backends import runs_triton
from ...making.eight_bit import DoesNotPay, in_eight_bits
from ..attention import override
from ..attention.budget import DEFAULT_MAX_ERROR
from ..attention.node import DynoAttention
from ..cache import run as cache
from ..cache.node import DynoCache
from ..compile import regional
from ..compile.compiled_kind import CompileSettings
from ..vae.fast_vae import fast_vae, is_supported

QUALITIES = ("same", "close", "draft")
_BACKENDS = {"same": "auto", "close": "8bit", "draft": "sparse"}
_CLOSE_ERROR = 0.02  # on trained attention, both 8-bit kernels keep within it
_WIRED = "the workflow has its own, which is kept"


def _has(model: Any, key: str) -> bool:
    return bool(model.get_wrappers(WrappersMP.SAMPLER_SAMPLE, key))


def _is_packed(patcher: Any) -> bool:
    return bool(getattr(getattr(patcher.model, "dyno_engine", None), "layers", None))


def _why_no_triton(device: torch.device) -> str | None:
    if not runs_triton(device):
        return f"it takes an NVIDIA or AMD GPU, and this runs on {device.type}"
    remedy = missing_for_triton()
    return remedy and f"Triton cannot run. {remedy}"


def _products_of(patcher: Any) -> tuple[set[str], dict[str, Any]]:
    """Those below 16 bits that its layers take, and the plan's findings by id."""
    plan = engine_of(patcher).plan_for(patcher)
    products = {path.precision for path in plan.paths.values()} - {"exact", "fp16"}
    return products, {finding.id: finding for finding in plan.findings}


def _with_option(patcher: Any, key: str, value: str) -> Any:
    patcher = patcher.clone()
    patcher.model_options[key] = value
    return patcher


@dataclass
class Choices:
    quality: str
    on: list[str] = field(default_factory=list)
    off: list[str] = field(default_factory=list)

    @property
    def lines(self) -> list[str]:
        return [*(f"On: {line}" for line in self.on), *(f"Off: {line}" for line in self.off)]

    def _turn_on(self, lever: str, why: str) -> None:
        self.on.append(f"{lever}. {why}")

    def _leave_off(self, lever: str, why: str) -> None:
        self.off.append(f"{lever}, because {why.removesuffix('.')}.")

    def _takes(self, lever: str, least: str, obstacle: str | None) -> bool:
        """`least` is the closest quality that allows it."""
        if QUALITIES.index(self.quality) < QUALITIES.index(least):
            obstacle = f"that is for {' and '.join(QUALITIES[QUALITIES.index(least) :])}"
        if obstacle:
            self._leave_off(lever, obstacle)
        return not obstacle

    def _eight_bit(self, model: Any, why_uncompiled: str | None) -> Any:
        lever = "8-bit products"
        no_cores = None if cards.eight_bit_products(model.load_device) else "this device has none that is quicker"
        if _is_packed(model) and (own := _products_of(model)[0]) and (self.quality == "same" or no_cores):
            self._turn_on(f"{' and '.join(sorted(own))} products", "The loader chose them.")
            return model
        # Uncompiled, a packed layer needs more Python than a stock one, and a slow CPU then holds the GPU up.
        needs_compile = why_uncompiled and "without compile they can be slower"
        if not self._takes(lever, "close", no_cores or (None if _is_packed(model) else needs_compile)):
            return model
        product = QUICKEST if self.quality == "draft" else "auto"
        try:
            fast = _with_option(model, COMPUTE_OPTION, "fast") if _is_packed(model) else in_eight_bits(model, product)
        except DoesNotPay as why:
            self._leave_off(lever, str(why))
            return model
        if engine_of(fast).options.product == "auto":  # one that the user has forced is kept
            fast.model_options[PRODUCT_OPTION] = product
        if not (products := _products_of(fast)[0]):
            self._leave_off(lever, "none was quicker on a real layer")
            return model
        self._turn_on(f"{' and '.join(sorted(products))} products", "They were quicker on a real layer.")
        return fast

    def _four_bit(self, model: Any) -> Any:
        if self.quality != "draft" or not _is_packed(model):
            return model
        if offer := _products_of(model)[1].get("four_bit_available"):
            forced = _with_option(model, PRODUCT_OPTION, "4bit")
            if "forced_product" not in _products_of(forced)[1]:  # some kind of layer would be emulated, or slower
                self._turn_on("4-bit products, where a layer has them", offer.evidence)
                return forced
        if "4bit" not in _products_of(model)[0]:
            self._leave_off("4-bit products", "none is quicker for this file on this device")
        return model

    def _attention(self, model: Any) -> Any:
        if not self._takes("attention", "same", _WIRED if _has(model, override.KEY) else None):
            return model
        if (backend := _BACKENDS[self.quality]) != "auto" and (why := _why_no_triton(model.load_device)):
            self._leave_off(f"{backend} attention", why)
            backend = "auto"
        if backend == "auto":
            self._turn_on("attention", "The exact back ends are raced on each shape, ComfyUI's own among them.")
        else:
            self._turn_on(f"{backend} attention", "It runs on long sequences where it is quicker than any exact one.")
        budget = _CLOSE_ERROR if self.quality == "close" else DEFAULT_MAX_ERROR
        return DynoAttention.execute(model, backend, False, budget).result[0]

    def _cache(self, model: Any) -> Any:
        is_cached = _has(model, cache.KEY) or "easycache" in model.model_options["transformer_options"]
        if not self._takes("cache", "draft", _WIRED if is_cached else None):
            return model
        self._turn_on("cache", "It skips the steps that it can forecast, which takes a dozen or more to gain much.")
        return DynoCache.execute(model).result[0]

    def model(self, model: Any) -> Any:
        is_compiled = _has(model, regional.KEY) or facts.compile_wrapper(model) is not None
        why_uncompiled = None if is_compiled else _why_no_triton(model.load_device)
        if not (is_compiled or why_uncompiled or find_blocks(model.get_model_object("diffusion_model"))):
            why_uncompiled = "this network has no repeated blocks"
        model = self._attention(self._four_bit(self._eight_bit(model, why_uncompiled)))
        if self._takes("compile", "same", _WIRED if is_compiled else why_uncompiled):
            self._turn_on("compile", "The first prompt takes longer, and times it. Where it is slower, it steps aside.")
            model = regional.compiled(model, CompileSettings(only_if_quicker=True))
        return self._cache(model)

    def vae(self, vae: Any) -> Any:
        unknown = None if is_supported(vae) else "Dyno does not know this one"
        if not self._takes("fast VAE", "same", unknown or _why_no_triton(vae.device)):
            return vae
        self._turn_on("fast VAE", "It is checked on its first use, and steps aside if it is slower.")
        return fast_vae(vae)

    def clip(self, clip: Any) -> Any:
        lever = "8-bit text encoder"
        if not self._takes(lever, "close", None if _is_packed(clip.patcher) else "Dyno has not packed this one"):
            return clip
        fast = clip.clone()
        fast.patcher.model_options[COMPUTE_OPTION] = "fast"
        if not _products_of(fast.patcher)[0]:
            self._leave_off(lever, "no product was quicker on a real layer")
            return clip
        self._turn_on(lever, "It was quicker on a real layer.")
        return fast
