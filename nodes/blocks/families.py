"""The one table of model families. A family that is not here gets what its repeated blocks allow."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import ModuleList

from ..host.wrappers import uncompiled
from .arguments import Arguments
from .hooks import repeated_blocks


@dataclass(frozen=True)
class Stack:
    """A list of blocks, each of which takes its streams of tokens and gives them back."""

    name: str
    streams: tuple[tuple[int, str], ...]  # each one's position and keyword, in the order in which they are returned
    image: int = 0  # which of them is the picture

    def inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        return [args[position] if position < len(args) else kwargs[keyword] for position, keyword in self.streams]

    @staticmethod
    def result(streams: list[Tensor]) -> Any:
        return streams[0] if len(streams) == 1 else tuple(streams)


@dataclass(frozen=True)
class Family:
    name: str
    network: str  # the host's class; its subclasses can run their blocks in other ways
    stacks: tuple[Stack, ...]
    also_compiled: tuple[Stack, ...] = ()
    # Parts of the image stream that must each be steady before a step is skipped.
    parts: Callable[[Arguments], list[slice]] | None = None


def _audio_and_video(arguments: Arguments) -> list[slice]:
    args, kwargs = arguments
    segments = args[2] if len(args) > 2 else kwargs["mod_segments"]
    return [slice(start, end) for start, end, *_ in segments[-2:]]


_X = ((0, "x"),)
_FLUX = (Stack("double_blocks", ((0, "img"), (1, "txt"))), Stack("single_blocks", _X))
FAMILIES = (
    Family("FLUX.1 and FLUX.2", "comfy.ldm.flux.model.Flux", _FLUX),
    Family("HunyuanVideo", "comfy.ldm.hunyuan_video.model.HunyuanVideo", _FLUX),
    Family(
        "Z-Image",
        "comfy.ldm.lumina.model.NextDiT",
        (Stack("layers", _X),),
        also_compiled=(Stack("noise_refiner", _X), Stack("context_refiner", _X)),
    ),
    Family(
        "Qwen-Image",
        "comfy.ldm.qwen_image.model.QwenImageTransformer2DModel",
        (Stack("transformer_blocks", ((1, "encoder_hidden_states"), (0, "hidden_states")), image=1),),
    ),
    Family("Wan", "comfy.ldm.wan.model.WanModel", (Stack("blocks", _X),)),
    Family("MiniMax H3", "comfy.ldm.minimax.model.MiniMaxH3Model", (Stack("blocks", _X),), parts=_audio_and_video),
)


def family_of(network: Any) -> Family | None:
    kind = type(uncompiled(network))
    return next((family for family in FAMILIES if family.network == f"{kind.__module__}.{kind.__name__}"), None)


def stacks_of(network: Any, family: Family) -> dict[str, ModuleList]:
    return {stack.name: getattr(network, stack.name) for stack in family.stacks if len(getattr(network, stack.name))}


def blocks_to_compile(network: Any) -> dict[str, ModuleList]:
    family = family_of(network)
    if family is None:
        return repeated_blocks(network)
    return stacks_of(network, family) | {stack.name: getattr(network, stack.name) for stack in family.also_compiled}
