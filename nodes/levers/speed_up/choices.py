"""Chooses each lever for one model, and notes why. What the user has wired already is kept."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from comfy.patcher_extension import WrappersMP

from ....tuning.levers import LEVERS
from ...engine.binding import COMPUTE_OPTION, PRODUCT_OPTION, engine_of
from ...host import facts
from ...making.eight_bit import DoesNotPay, in_eight_bits
from .. import obstacles
from ..attention import override
from ..attention.node import DynoAttention
from ..cache import run as cache
from ..cache.node import DynoCache
from ..compile import regional
from ..compile.compiled_kind import CompileSettings
from ..obstacles import packed_layers
from ..text_encoder.fast_encoder import fast_encoder
from ..vae.fast_vae import fast_vae

_WIRED = "the workflow has its own, which is kept"


def _has(model: Any, key: str) -> bool:
    return bool(model.get_wrappers(WrappersMP.SAMPLER_SAMPLE, key))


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

    def _inputs(self, name: str) -> Mapping[str, Any]:
        return LEVERS[name].speed_up[self.quality].inputs

    def _takes(self, lever: str, name: str, obstacle: str | None) -> bool:
        """`name` is the lever's in the table."""
        if self.quality not in LEVERS[name].speed_up:
            obstacle = f"that is for {' and '.join(LEVERS[name].speed_up)}"
        if obstacle:
            self._leave_off(lever, obstacle)
        return not obstacle

    def _eight_bit(self, model: Any, is_uncompiled: bool) -> Any:
        lever = "8-bit products"
        no_cores = obstacles.why_no_eight_bits(model.load_device)
        if packed_layers(model) and (own := _products_of(model)[0]) and (self.quality == "same" or no_cores):
            self._turn_on(f"{' and '.join(sorted(own))} products", "The loader chose them.")
            return model
        # Uncompiled, a packed layer needs more Python than a stock one, and a slow CPU then holds the GPU up.
        needs_compile = "without compile they can be slower" if is_uncompiled else None
        if not self._takes(lever, "products", no_cores or (None if packed_layers(model) else needs_compile)):
            return model
        product = self._inputs("products")["product"]
        try:
            fast = (
                _with_option(model, COMPUTE_OPTION, "fast") if packed_layers(model) else in_eight_bits(model, product)
            )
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
        if self.quality != "draft" or not packed_layers(model):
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
        if not self._takes("attention", "attention", _WIRED if _has(model, override.KEY) else None):
            return model
        inputs = self._inputs("attention")
        if (backend := inputs["backend"]) != "auto" and (why := obstacles.why_no_triton(model.load_device)):
            self._leave_off(f"{backend} attention", why)
            inputs, backend = {}, "auto"
        if backend == "auto":
            self._turn_on("attention", "The exact back ends are raced on each shape, ComfyUI's own among them.")
        else:
            self._turn_on(f"{backend} attention", "It runs on long sequences where it is quicker than any exact one.")
        return DynoAttention.execute(model, **inputs).result[0]

    def _cache(self, model: Any) -> Any:
        is_cached = _has(model, cache.KEY) or "easycache" in model.model_options["transformer_options"]
        if not self._takes("cache", "cache", _WIRED if is_cached else None):
            return model
        self._turn_on("cache", "It skips the steps that it can forecast, which takes a dozen or more to gain much.")
        return DynoCache.execute(model, **self._inputs("cache")).result[0]

    def model(self, model: Any) -> Any:
        is_compiled = _has(model, regional.KEY) or facts.compile_wrapper(model) is not None
        obstacle = None if is_compiled else obstacles.why_uncompiled(model)
        model = self._attention(self._four_bit(self._eight_bit(model, bool(obstacle))))
        if self._takes("compile", "compile", _WIRED if is_compiled else obstacle):
            self._turn_on("compile", "The first prompt takes longer, and times it. Where it is slower, it steps aside.")
            model = regional.compiled(model, CompileSettings(only_if_quicker=True))
        return self._cache(model)

    def vae(self, vae: Any) -> Any:
        if not self._takes("fast VAE", "vae", obstacles.why_no_fast_vae(vae)):
            return vae
        self._turn_on("fast VAE", "It is checked on its first use, and steps aside if it is slower.")
        return fast_vae(vae)

    def clip(self, clip: Any) -> Any:
        if why := obstacles.why_no_fast_encoder(clip):
            self._leave_off("fast text encoder", why)
        else:
            self._turn_on("fast text encoder", "It multiplies in 16 bits, and replays its blocks.")
            clip = fast_encoder(clip)
        return self._eight_bit_encoder(clip) if packed_layers(clip.patcher) else clip

    def _eight_bit_encoder(self, clip: Any) -> Any:
        if not self._takes(lever := "8-bit text encoder", "products", None):
            return clip
        fast = clip.clone()
        fast.patcher.model_options[COMPUTE_OPTION] = "fast"
        if not _products_of(fast.patcher)[0]:
            self._leave_off(lever, "no product was quicker on a real layer")
            return clip
        self._turn_on(lever, "It was quicker on a real layer.")
        return fast
