"""A UNet's residual blocks, and its up- and downsampling. SDXL has sixteen kinds of them, too many to trace. So they
take the VAE's quicker layers, which work channels-last, and are replayed as they are."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock, Upsample
from torch import Tensor
from torch.nn import Module

from ...blocks.discovery import Block
from ...blocks.hooks import Depth, around_blocks, around_network
from ...blocks.quirks import CONVOLUTIONAL, quirks_of
from ...host import other_packs
from ...host.module_hooks import Hook, hooked
from ...host.torch_modules import class_name, has_its_own_convolution, modules_in
from ...kernels.backends import runs_triton
from ...kernels.selfcheck import MAX_KERNEL_ERROR, Trial, Verdict, random_source, rehearse, self_check
from ..conv_layers import hooks_for
from .block_state import Behaviours
from .cuda_graphs import MOST_INPUT_BYTES, Again, Results
from .repeats import Repeats
from .tally import Tally

SAMPLE = (2, 320, 64, 64)  # the self-check's input, as in SDXL's second level

Paddings = tuple[str | None, ...]


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


def _through(hooks: dict[Module, Hook], call: Callable[..., Tensor], args: Any, kwargs: Any) -> Tensor:
    with hooked(hooks.items(), depth=0):
        return call(*args, **kwargs)


def check(device: torch.device, dtype: torch.dtype) -> Verdict:
    """One verdict for all blocks, and before the first of them, so that every call of a seed rounds alike."""

    def trial() -> Trial:
        random, width = random_source(device, dtype), SAMPLE[1]
        x, step = random(*SAMPLE), random(SAMPLE[0], 4 * width)
        block = ResBlock(width, 4 * width, 0.0, 2 * width, dtype=dtype, device="meta")
        block.emb_layers[1] = torch.nn.Linear(4 * width, 2 * width, device="meta")  # the host's may have no weight yet
        shapes = {name: like.shape for name, like in block.state_dict().items()}
        block.load_state_dict({name: random(*s) * s[1:].numel() ** -0.5 for name, s in shapes.items()}, assign=True)
        block.requires_grad_(False)
        quick = partial(_through, hooks_for(modules_in(block), device), block, (_channels_last(x), step), {})
        return Trial([(quick(), block(x, step))], quick, partial(block, x, step), calls=4)

    checked = partial(self_check, "a UNet's residual blocks", trial, MAX_KERNEL_ERROR, device, dtype)
    rehearse(checked, device)
    return checked()


def _is_usual(module: Any) -> bool:
    """Not a video UNet's, nor one that modulates between its norm and its SiLU."""
    is_flat = not any(isinstance(part, torch.nn.Conv3d) for part in modules_in(module))
    return class_name(module) in CONVOLUTIONAL and is_flat and not getattr(module, "use_scale_shift_norm", False)


def _outside(network: Module, blocks: list[Block]) -> list[Module]:
    inside = {part for block in blocks for part in block.parts}
    return [module for module in modules_in(network) if module not in inside]


def _is_changed(modules: list[Module]) -> bool:
    return other_packs.is_patched(modules) or any(map(has_its_own_convolution, modules))


def _paddings(modules: list[Module]) -> Paddings:
    """Packs for seamless textures change them in mid-run."""
    return tuple([vars(module).get("padding_mode") for module in modules])


def _in_plain_order(proceed: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    return proceed(*args, **kwargs).contiguous()


class Convolutions:
    """Of one network, for one run."""

    def __init__(
        self, network: Module, blocks: list[Block], tally: Tally, repeats: Repeats, behaviours: Behaviours
    ) -> None:
        found = [block for block in blocks if quirks_of(block.module).is_convolutional]
        self.blocks = found if all(_is_usual(block.module) for block in found) else []
        self.network, self.tally, self.repeats, self.behaviours = network, tally, repeats, behaviours
        self.outside = _outside(network, blocks) if self.blocks else []
        self._is_quick: bool | None = None
        self.outer_hooks: dict[Paddings, dict[Module, Hook]] = {}
        self.is_watched = self.replays = False  # in this call

    @cached_property
    def _is_theirs(self) -> bool:
        """Asked in the first call, by when other packs' wrappers have made their changes."""
        modules = self.outside + [part for block in self.blocks for part in block.parts]
        return other_packs.has_own_logic(modules) or other_packs.has_replaced_forward(modules)

    def _takes_quick_layers(self, x: Tensor) -> bool:
        if self._is_quick is None:
            verdict = check(x.device, x.dtype) if runs_triton(x.device) else None
            self._is_quick = verdict is not None and not verdict.refusal
            self.tally.refusals |= {verdict.path: verdict} if verdict and verdict.refusal else {}
        return self._is_quick

    def _block(self, block: Block, proceed: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self._is_theirs or _is_changed(block.parts):
            return proceed(x.contiguous(), *args, **kwargs)
        is_quick = self._takes_quick_layers(x)

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
            return _through(hooks_for(block.parts, x.device) if is_quick else {}, proceed, args, kwargs)

        def offer(replay: Again) -> None:
            def again(tensors: list[Tensor], _options: dict[str, Any]) -> Tensor | None:
                return self._returned(block, replay(tensors)) if _paddings(block.parts) == paddings else None

            self.repeats.offer(block, again)

        arguments, paddings = ((_channels_last(x) if is_quick else x, *args), kwargs), _paddings(block.parts)
        if self.replays and (4 * x.nbytes <= MOST_INPUT_BYTES or not isinstance(block.module, Upsample)):
            kind, depends_on = f"{block.module.out_channels} channels", (self.behaviours.of(block), is_quick, paddings)
            results = self.tally.graphs.replay(block, None, kind, depends_on, run, arguments, offer=offer)
            if (result := self._returned(block, results)) is not None:
                return result
        return run(*arguments).contiguous() if self.is_watched else run(*arguments)

    def _returned(self, block: Block, results: Results) -> Tensor | None:
        if results is None:
            return None
        self.tally.replays[block.stack] += 1
        return results[0].clone(memory_format=torch.contiguous_format if self.is_watched else torch.preserve_format)

    @contextmanager
    def around_call(self, x: Tensor, options: dict[str, Any], replays: bool) -> Iterator[None]:
        self.tally.has_untimed_blocks, self.replays = True, replays
        # Another pack's `view` could fail on a tensor that is channels-last, and its wrapper could yet change a layer.
        self.is_watched = other_packs.runs_between_blocks(options) or self._is_theirs or _is_changed(self.outside)
        with ExitStack() as hooks:
            hooks.enter_context(around_blocks(self.blocks, Depth.COMPILE, self._block))
            if not self.is_watched and self._takes_quick_layers(x):
                if (paddings := _paddings(self.outside)) not in self.outer_hooks:
                    self.outer_hooks[paddings] = hooks_for(self.outside, x.device)
                hooks.enter_context(hooked(self.outer_hooks[paddings].items(), depth=0))
                if (head := getattr(self.network, "out", None)) is not None:
                    hooks.enter_context(around_network(head, Depth.COMPILE, _in_plain_order))
            yield
