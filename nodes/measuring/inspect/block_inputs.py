"""Samples as far as one step, to see what one block's linear layers are really given."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from typing import Any

from comfy.patcher_extension import WrappersMP
from torch import Tensor

from ...blocks.discovery import find_blocks, main_stacks
from ...engine.matmul import FEWEST_FAST_ROWS
from ...host.malloc_graph import sample_without_comfy_compiler
from ..sampling_setup import Setup, without_levers


class _Seen(Exception):
    """Ends the sampling early."""


def find_block(network: Any, wanted: str) -> str:
    """`wanted` is a block's name, or its number among the main blocks."""
    every = find_blocks(network)
    main = [block.name for blocks in main_stacks(every) for block in blocks]
    wanted = wanted.strip()
    if wanted.isdecimal() and int(wanted) < len(main):
        return main[int(wanted)]
    if any(wanted == block.name for block in every):
        return wanted
    raise ValueError(
        f'This model has no block "{wanted[:100]}". '
        f"Give a number from 0 to {len(main) - 1}, or a name such as {main[:1]}."
    )


def layer_inputs(model: Any, setup: Setup, block_name: str, step: int) -> dict[str, tuple[Any, Tensor]]:
    """Each wide layer of the block with its input at that step, counted from 1. The model is left loaded."""
    if step > setup.steps:
        raise ValueError(f"There is no step {step} in a run of {setup.steps}. Lower step, or raise steps.")
    model, seen = without_levers(model), {}
    sigmas: list[float] = []
    block = model.get_model_object("diffusion_model").get_submodule(block_name)

    def keep(name: str, layer: Any, args: tuple[Any, ...]) -> None:
        if args[0].numel() >= FEWEST_FAST_ROWS * layer.in_features:  # not a modulation vector
            seen[name] = layer, args[0].clone()

    def watch(executor: Any, x: Tensor, sigma: Tensor, *args: Any, **kwargs: Any) -> Any:
        if float(sigma.max()) > sigmas[step - 1] * (1 + 1e-6):
            return executor(x, sigma, *args, **kwargs)
        with ExitStack() as hooks:
            for name, layer in block.named_modules():
                if hasattr(layer, "in_features"):
                    hooks.enter_context(layer.register_forward_pre_hook(lambda m, a, name=name: keep(name, m, a)))
            executor(x, sigma, *args, **kwargs)
        raise _Seen

    def note_sigmas(executor: Any, guider: Any, schedule: Tensor, *args: Any, **kwargs: Any) -> Any:
        sigmas.extend(schedule.tolist())
        return executor(guider, schedule, *args, **kwargs)

    model.add_wrapper(WrappersMP.SAMPLER_SAMPLE, note_sigmas)
    model.add_wrapper(WrappersMP.APPLY_MODEL, watch)
    sample_without_comfy_compiler(model)
    with suppress(_Seen):
        setup.sample(model)
    if not seen:
        raise ValueError(
            f"No linear layer of {block_name} ran in step {step}. Bypass other packs' caches, or choose another block."
        )
    return seen
