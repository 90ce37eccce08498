"""Tries the block levers on a tiny instance of each network, and writes the table in docs/networks.md.
tests/blocks/test_networks.py holds that table to the same trials."""

from __future__ import annotations

import functools
from typing import Any

import host

if __name__ == "__main__":
    host.enter(["--cpu", "--use-pytorch-cross-attention"])

import comfy.sample
import comfy.samplers
import templates
import torch
from architectures import Architecture
from zoo import ZOO

from comfyui_dyno.nodes.blocks.discovery import find_blocks
from comfyui_dyno.nodes.blocks.streams import known_layout
from comfyui_dyno.nodes.host.journal import Journal
from comfyui_dyno.nodes.levers.cache.deep_features import deep_layers
from comfyui_dyno.nodes.levers.cache.node import DynoCache
from comfyui_dyno.nodes.levers.compile import compiled_kind, regional
from comfyui_dyno.nodes.levers.compile.node import DynoCompile
from comfyui_dyno.profiling.quality import relative_error

PAGE = host.ROOT / "docs" / "networks.md"
HEADER = "| Network | Templates | `first_block` skips | Compiles |\n|---|--:|---|---|\n"
REFUSED = "no: use `forecast`"

_kinds: dict[Any, dict[str, Any]] = {}  # networks with the same blocks, at the same size, share their graphs


@functools.cache
def _templates() -> list[list[str]]:
    return list(templates.networks_by_template().values())


def _answers(architecture: Architecture, model: Any, calls: int) -> tuple[list[torch.Tensor], Journal]:
    """The model's answers to one latent, at noise levels that differ only in their last bit."""
    answers: list[torch.Tensor] = []

    def ask(model: Any, x: torch.Tensor, sigmas: torch.Tensor, extra_args: Any, **_: Any) -> torch.Tensor:
        answers.extend(model(x, sigma.expand(len(x)), **extra_args) for sigma in sigmas[::2][:calls])
        return x

    latent, conditioning = architecture.latent(), architecture.conditioning()
    model.model.dyno_journal = journal = Journal()
    noise, sampler = comfy.sample.prepare_noise(latent, 0), comfy.samplers.KSAMPLER(ask)
    sigmas = torch.tensor([0.9, 0, 0.9 * (1 - 1e-7), 0])  # a mean-flow model looks up where each step ends
    comfy.sample.sample_custom(model, noise, 1.0, sampler, sigmas, conditioning, conditioning, latent, seed=0)
    return answers, journal


def _first_block(architecture: Architecture, model: Any, expected: torch.Tensor, drift: float) -> str:
    """When nothing has changed, a skipped call has to give the computed answer, hints and all."""
    try:
        (cached,) = DynoCache.execute(model, "first_block", 10.0).result
    except ValueError as refusal:
        assert "Set method to forecast" in str(refusal)
        return REFUSED
    (first, second), journal = _answers(architecture, cached, 2)
    assert torch.equal(first, expected) and relative_error(second, expected) < 1e-4 + 2 * drift
    if not journal.events[1]["skipped"]:
        assert "Set method to forecast" in journal.findings[0].remedy
        return REFUSED
    network = model.model.diffusion_model
    if deep_layers(network):
        return "all but the outermost level"
    layout = known_layout(network, find_blocks(network))
    assert layout is not None
    return ", ".join(f"`{stack}`" for stack in layout.trunk)


def _compile(architecture: Architecture, model: Any, expected: torch.Tensor) -> str:
    (answer,), journal = _answers(architecture, DynoCompile.execute(model).result[0], 1)
    assert relative_error(answer, expected) < 1e-4
    if journal.compile["fallbacks"] or "blocks_not_compiled" in {finding.id for finding in journal.findings}:
        return "no"
    assert journal.compile["owner"].has_run
    return "with graph breaks" if journal.compile["has_breaks"] else "yes"


def row(key: str) -> str:
    """Blocks are traced by Dynamo and run as traced. Inductor would take half a minute a network."""
    architecture, real = ZOO[key], (compiled_kind.generate_code, regional._kinds)
    uses = sum(key in keys for keys in _templates())
    compiled_kind.generate_code = lambda graph, *_: graph
    regional._kinds = _kinds.setdefault((architecture.latents, architecture.context), {})
    try:
        with torch.inference_mode():
            model = architecture.patcher(dict(architecture.weights()))
            (expected, next_one), _ = _answers(architecture, model, 2)
            drift = relative_error(next_one, expected)  # what that last bit does to the stock model
            cells = _first_block(architecture, model, expected, drift), _compile(architecture, model, expected)
    finally:
        compiled_kind.generate_code, regional._kinds = real
    return f"| {architecture.title} | {uses} | {' | '.join(cells)} |"


def summary(rows: dict[str, str]) -> tuple[int, int, int]:
    """Templates that get both levers, those that this ComfyUI can run, and those that need a newer one."""
    every = _templates()
    runnable = [keys for keys in every if not set(keys) & templates.NOT_IN_THIS_HOST.keys()]
    served = {key for key, text in rows.items() if REFUSED not in text and not text.endswith("| no |")}
    return sum(set(keys) <= served for keys in runnable), len(runnable), len(every) - len(runnable)


def sentence(rows: dict[str, str]) -> str:
    served, runnable, newer = summary(rows)
    return (
        f"Both levers serve {served} of the {runnable} official templates that have a stock sampler and run on "
        f"ComfyUI 0.30 ({served / runnable:.0%}). Another {newer} need a newer ComfyUI."
    )


if __name__ == "__main__":
    torch.set_num_threads(1)  # with more, two calls of one network can round differently
    rows = {key: row(key) for key in sorted(ZOO, key=lambda key: ZOO[key].title.lower())}
    introduction = PAGE.read_text().partition("Both levers serve")[0]
    PAGE.write_text(f"{introduction}{sentence(rows)}\n\n{HEADER}" + "".join(f"{text}\n" for text in rows.values()))
