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
from ..cache.node import cached_for_any_sampler
from ..compile import lever as compiling
from ..compile.compiled_kind import CompileSettings
from ..obstacles import packed_layers
from ..text_encoder.fast_encoder import fast_encoder
from ..vae.fast_vae import fast_vae

_EARLIER = "An earlier node has set it, and that stays."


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


def _matmuls(products: set[str]) -> str:
    return f"{' and '.join(sorted(products))} matmuls"


@dataclass
class Choices:
    quality: str
    on: list[str] = field(default_factory=list)
    off: dict[str, list[str]] = field(default_factory=dict)  # by the reason

    @property
    def lines(self) -> list[str]:
        off = (f"Off: {', '.join(levers)}. {why[0].upper()}{why[1:]}." for why, levers in self.off.items())
        return [*(f"On: {line}" for line in self.on), *off]

    def _turn_on(self, lever: str, effect: str) -> None:
        self.on.append(f"{lever}. {effect}")

    def _leave_off(self, lever: str, why: str) -> None:
        self.off.setdefault(why.removesuffix("."), []).append(lever)

    def _inputs(self, name: str) -> Mapping[str, Any]:
        return LEVERS[name].speed_up[self.quality].inputs

    def _takes(self, lever: str, name: str, obstacle: str | None = None, is_on_already: bool = False) -> bool:
        """`name` is the lever's in the table. One that is for a bolder quality is not mentioned, unless it runs."""
        is_wanted = self.quality in LEVERS[name].speed_up
        if is_on_already:
            self._turn_on(lever, _EARLIER)
        elif is_wanted and obstacle:
            self._leave_off(lever, obstacle)
        return is_wanted and not (is_on_already or obstacle)

    def _eight_bit(self, model: Any, is_uncompiled: bool) -> Any:
        lever = "8-bit matmuls"
        no_cores = obstacles.why_no_eight_bits(model.load_device)
        if packed_layers(model) and (own := _products_of(model)[0]) and (self.quality == "same" or no_cores):
            self._turn_on(_matmuls(own), _EARLIER)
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
            self._leave_off(lever, "they were no quicker on your card")
            return model
        self._turn_on(_matmuls(products), "Coarser arithmetic, so quicker steps. Fine detail can change.")
        return fast

    def _four_bit(self, model: Any) -> Any:
        if self.quality != "draft" or not packed_layers(model):
            return model
        if "four_bit_available" in _products_of(model)[1]:
            forced = _with_option(model, PRODUCT_OPTION, "4bit")
            if "forced_product" not in _products_of(forced)[1]:  # some kind of layer would be emulated, or slower
                self._turn_on("4-bit matmuls", "They are quicker still, and change the picture visibly.")
                return forced
        if "4bit" not in _products_of(model)[0]:
            self._leave_off("4-bit matmuls", "they are no quicker for this file on your card")
        return model

    def _attention(self, model: Any) -> Any:
        if not self._takes("quicker attention", "attention", is_on_already=_has(model, override.KEY)):
            return model
        inputs = self._inputs("attention")
        lever = {"8bit": "8-bit attention", "sparse": "sparse attention"}.get(inputs["backend"])
        if lever and (why := obstacles.why_no_triton(model.load_device)):
            self._leave_off(lever, why)
            inputs, lever = {}, None
        if lever:
            self._turn_on(lever, "It is for video and very large pictures, whose detail can change.")
        else:
            self._turn_on("quicker attention", "It keeps the picture.")
        return DynoAttention.execute(model, **inputs).result[0]

    def _cache(self, model: Any) -> Any:
        is_cached = _has(model, cache.KEY) or "easycache" in model.model_options["transformer_options"]
        if not self._takes("cache", "cache", is_on_already=is_cached):
            return model
        self._turn_on("cache", "It skips steps, which changes details. It gains little below a dozen steps.")
        return cached_for_any_sampler(model, **self._inputs("cache"))

    def model(self, model: Any) -> Any:
        is_compiled = _has(model, compiling.KEY) or facts.compile_wrapper(model) is not None
        obstacle = None if is_compiled else obstacles.why_uncompiled(model)
        model = self._attention(self._four_bit(self._eight_bit(model, bool(obstacle))))
        if self._takes("compile", "compile", obstacle, is_compiled):
            self._turn_on("compile", "Runs after the first are quicker.")
            model = compiling.compiled(model, CompileSettings(only_if_quicker=True))
        return self._cache(model)

    def vae(self, vae: Any) -> Any:
        if not self._takes("fast VAE", "vae", obstacles.why_no_fast_vae(vae)):
            return vae
        self._turn_on("fast VAE", "Pictures are decoded sooner.")
        return fast_vae(vae)

    def clip(self, clip: Any) -> Any:
        if why := obstacles.why_no_fast_encoder(clip):
            self._leave_off("fast text encoder", why)
        else:
            self._turn_on("fast text encoder", "Text is read sooner.")
            clip = fast_encoder(clip)
        return self._eight_bit_encoder(clip) if packed_layers(clip.patcher) else clip

    def _eight_bit_encoder(self, clip: Any) -> Any:
        is_fast = bool(_products_of(clip.patcher)[0])
        if not self._takes(lever := "8-bit text encoder", "products", is_on_already=is_fast):
            return clip
        fast = clip.clone()
        fast.patcher.model_options[COMPUTE_OPTION] = "fast"
        if not _products_of(fast.patcher)[0]:
            self._leave_off(lever, "it was no quicker on your card")
            return clip
        self._turn_on(lever, "Detail can change.")
        return fast
