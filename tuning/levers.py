"""The one table of levers: what each can be set to, and what Dyno Speed Up sets it to at each quality.

Dyno Speed Up, the search and presets all read it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

QUALITIES = ("same", "close", "draft")
CACHE_METHODS = ("forecast", "first_block")
BOUNDED = ("8bit", "sparse")  # the attention back ends that keep to an error budget
QUICKEST = "quickest"  # a product: as auto, whatever it costs the picture
DEFAULT_THRESHOLD, DEFAULT_MAX_ERROR = 0.12, 0.05
THRESHOLDS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.08, DEFAULT_THRESHOLD, 0.2, 0.32)
MAX_ERRORS = (0.025, DEFAULT_MAX_ERROR, 0.1, 0.2)
STEP_SHARES = (0.85, 0.7, 0.55, 0.4)
_CLOSE_ERROR = 0.02  # on trained attention, both 8-bit kernels keep within it


@dataclass(frozen=True)
class Choice:
    """One lever, set one way. `inputs` are those of its node."""

    lever: str
    label: str
    inputs: Mapping[str, Any] = field(default_factory=dict, compare=False)
    lossy: bool = field(default=True, compare=False)
    need: str = field(default="", compare=False)  # what a machine or a model may lack for it: nodes/levers/obstacles.py
    model: str = ""  # the node whose model alone it is for, in place of what the others get
    parts: tuple[Choice, ...] = field(default=(), compare=False)  # of Dyno Speed Up, those that act here

    @property
    def skips(self) -> bool:
        """It saves model calls. So it needs no warm-up, and two such levers would spend one allowance twice."""
        return self.lever in ("cache", "steps")

    def __str__(self) -> str:
        return f"{self.label} for node {self.model}" if self.model else self.label


Ladder = tuple[Choice, ...]  # each is quicker than the last, and further from the original


def attention(backend: str = "auto", max_error: float = DEFAULT_MAX_ERROR) -> Choice:
    if backend == "auto":
        return Choice("attention", "attention", {"backend": backend}, lossy=False)
    label = "8-bit attention" if backend == "8bit" else f"{backend} attention"
    label += "" if (backend, max_error) == ("8bit", DEFAULT_MAX_ERROR) else f" {max_error:g}"
    return Choice("attention", label, {"backend": backend, "max_error": max_error}, need="8-bit attention")


def cache(method: str, threshold: float, corrector: bool = True) -> Choice:
    inputs = {"method": method, "threshold": threshold, "corrector": corrector}
    return Choice("cache", f"{method} {threshold:g}", inputs, need=method)


def products(product: str = "auto") -> Choice:
    """For a loader of Dyno's."""
    label, need = ("fast", "8-bit products") if product in ("auto", QUICKEST) else (product, f"{product} products")
    return Choice("products", f"{label} products", {"compute": "fast", "product": product}, need=need)


def compute(mode: str) -> Choice:
    """For a model that Dyno has loaded already."""
    return Choice("products", mode, {"compute": mode})


COMPILE = Choice("compile", "compile", lossy=False, need="compile")
FAST_VAE = Choice("vae", "fast VAE", lossy=False, need="fast VAE")
_SAGE = Choice("attention", "lossy attention", {"allow_lossy": True}, need="SageAttention")


class Lever(NamedTuple):
    node: str | None  # None where it sets the inputs of nodes that are there
    ladders: tuple[Ladder, ...]
    speed_up: Mapping[str, Choice]  # by quality
    rivals: tuple[str, ...] = ()  # other nodes that do its job


# In the order in which they are applied.
LEVERS = {
    "products": Lever(
        None,
        tuple((products(product),) for product in ("auto", "fp8", "int8", "4bit")),
        {"close": products(), "draft": products(QUICKEST)},
    ),
    "attention": Lever(
        "DynoAttention",
        ((attention(),), (attention("8bit"),), tuple(attention("sparse", most) for most in MAX_ERRORS), (_SAGE,)),
        {"same": attention(), "close": attention("8bit", _CLOSE_ERROR), "draft": attention("sparse")},
    ),
    "compile": Lever("DynoCompile", ((COMPILE,),), dict.fromkeys(QUALITIES, COMPILE), ("TorchCompileModel",)),
    "vae": Lever("DynoFastVAE", ((FAST_VAE,),), dict.fromkeys(QUALITIES, FAST_VAE)),
    "cache": Lever(
        "DynoCache",
        tuple(tuple(cache(method, threshold) for threshold in THRESHOLDS) for method in CACHE_METHODS),
        {"draft": cache("forecast", DEFAULT_THRESHOLD)},
        ("EasyCache", "LazyCache"),
    ),
    "steps": Lever(None, (), {}),  # its rungs are shares of a workflow's own number
}
