"""Replays an encoder's blocks as CUDA graphs. Python takes four times as long to launch them as they take to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...blocks.arguments import Arguments, by_name
from ...blocks.discovery import Block
from ...blocks.streams import Streams
from ...host import other_packs
from ...host.faults import is_out_of_memory
from ...host.torch_internals import tree_flatten
from ...host.torch_modules import class_name
from ..compile.called_functions import functions_behind
from ..compile.cuda_graphs import Graphs
from .padding import MOST_TOKENS

# These launch the same kernels whatever their inputs hold, and keep nothing from call to call.
REPLAYED = (
    "comfy.text_encoders.llama.TransformerBlock",
    "comfy.text_encoders.llama.TransformerBlockGemma2",
    "comfy.text_encoders.t5.T5Block",
    "comfy.clip_model.CLIPLayer",
)
LEAST_FREE_BYTES = 512 << 20  # before the encoder is loaded. On a fuller card the graphs' pool is not worth its room
_STREAM = Streams((("x", None),), tree_flatten(0)[1], is_regular=True, in_place=(False,))

# What a block returns after its stream, each by the name of the argument that it hands on. None for no tuple at all.
Rest = tuple[str, ...] | None


class Replays(Graphs):
    """With what each block's first call has shown."""

    def __init__(self) -> None:
        super().__init__()
        self.rests: dict[str, Rest] = {}
        self.has_room = False  # in this encoding
        self._functions: int | None = None  # likewise

    def __deepcopy__(self, _: Any) -> Replays:
        return Replays()

    def start_encoding(self, device: torch.device) -> None:
        self.start_run()
        self._functions = None
        self.has_room = comfy.model_management.get_free_memory(device) >= LEAST_FREE_BYTES

    def retried_without_graphs(self, encode: Callable[[], Any]) -> Any:
        """The pager makes room for a block that is called, but a graph's launch fails where there is none."""
        try:
            return encode()
        except Exception as fault:
            if not (self.shapes and is_out_of_memory(fault)):
                raise
        self.has_room = False
        self.release()
        return encode()

    def _learn(self, block: Block, named: dict[str, Any], result: Any) -> None:
        """One that makes a second tensor, as T5's first block makes the positions' bias, is never replayed."""
        if isinstance(result, Tensor):
            self.rests[block.name] = None
        elif type(result) is tuple:
            names = [next((name for name, value in named.items() if value is part), None) for part in result[1:]]
            self.rests |= {} if None in names else {block.name: tuple(map(str, names))}

    def _replayed(self, block: Block, call: Callable[..., Any], named: dict[str, Any], mode: str) -> Any:
        rest, functions = self.rests[block.name], {name: value for name, value in named.items() if callable(value)}

        def run(_: tuple[Any, ...], data: dict[str, Any]) -> Tensor:
            result = call(**data, **functions)
            return result if rest is None else result[0]

        data = {name: value for name, value in named.items() if name not in functions}
        self._functions = self._functions or functions_behind(block.parts)
        depends_on = self._functions, *functions.values()
        if (streams := self.replay(block, _STREAM, mode, depends_on, run, ((), data))) is None:
            return None
        x = streams[0].clone()  # the encoder may keep it
        return x if rest is None else (x, *(named[name] for name in rest))

    def result(self, block: Block, call: Callable[..., Any], arguments: Arguments, mode: str) -> Any:
        """`mode` stands for whatever else `call` depends on."""
        named = by_name(block.module, arguments)
        x, is_known = named.get("x"), class_name(block.module) in REPLAYED
        fits = is_known and self.has_room and isinstance(x, Tensor) and x.shape[:-1].numel() <= MOST_TOKENS
        if fits and block.name in self.rests and not other_packs.has_own_logic(block.parts):
            is_alone = named.get("past_key_value") is None
            if is_alone and (result := self._replayed(block, call, named, mode)) is not None:
                return result
        result = call(*arguments[0], **arguments[1])
        if is_known and block.name not in self.rests:
            self._learn(block, named, result)
        return result
