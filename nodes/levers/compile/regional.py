"""Swaps compiled blocks in for the length of each model call."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import asdict, replace
from typing import Any

import torch
from comfy.ldm.modules.attention import BasicTransformerBlock
from comfy.patcher_extension import WrappersMP, get_all_wrappers

from ....profiling.finding import Finding
from ...blocks.arguments import Arguments, copied, tensors_in
from ...blocks.families import blocks_to_compile, family_of
from ...blocks.hooks import Depth, around_blocks
from ...host.journal import journal_of
from ...host.overlap import overlap_steps
from ...host.wrappers import OVERRIDE, options_of, set_wrapper, uncompiled, wrap_model_calls
from ..attention import chunked as chunked_attention
from ..attention.override import only_launches_kernels
from .compiled_kind import CompiledKind, CompileSettings
from .cuda_graphs import Graphs
from .speedup import size_of

KEY = "dyno.compile"
STOCK_KEY = "torch.compile"
RECOMPILE_LIMIT = 32

_kinds: dict[str, CompiledKind] = {}


def _remedy(failure: str) -> str:
    text = failure.lower()
    if "python.h" in text:
        return (
            "Install Python's headers: "
            "python3-dev on Linux, or the include and libs folders for portable ComfyUI. Then restart."
        )
    if "triton" in text:
        return "Install the Triton that matches your torch (triton-windows on Windows), and restart ComfyUI."
    if "too long" in text or "filenotfound" in text and os.name == "nt":
        return "Set TORCHINDUCTOR_CACHE_DIR and TRITON_CACHE_DIR to a short path, such as C:\\tc, and restart ComfyUI."
    if "compiler" in text or "c++" in text:
        return "Install a C++ compiler (g++ on Linux, Visual Studio's Build Tools on Windows), and restart ComfyUI."
    return "Bypass Dyno Compile for this model, and report this message."


def _kind(name: str, module: Any, settings: CompileSettings) -> CompiledKind:
    layout = [(key, tuple(p.shape), p.dtype) for key, p in module.named_parameters()]
    identity = f"{type(module).__module__} {type(module).__name__} {name} {layout} {settings}"
    if identity not in _kinds:
        _kinds[identity] = CompiledKind(name, identity, settings)
    return _kinds[identity]


class _Run:
    def __init__(self, settings: CompileSettings, network: Any, graphs: Graphs) -> None:
        family = family_of(network)
        self.settings, self.known, self.graphs = settings, family is not None, graphs
        self.stacks = {stack.name: stack for stack in (*family.stacks, *family.also_compiled)} if family else {}
        self.replays: Counter[str] = Counter()
        self.lists = blocks_to_compile(network)
        self.kinds = {
            f"{name}.{i}": _kind(name.rpartition(".")[2], block, settings)
            for name, blocks in self.lists.items()
            for i, block in enumerate(blocks)
        }
        self.whole = _kind("model", network, settings) if settings.scope == "model" else None
        self.calls: Counter[CompiledKind] = Counter()
        self.sizes: dict[CompiledKind, int] = {}  # of each one's first call
        self.recompiles: list[str] = []

    def _count(self, kind: CompiledKind, arguments: Arguments) -> None:
        self.calls[kind] += 1
        if kind not in self.sizes:
            self.sizes[kind] = size_of(arguments)

    def _block(self, name: str, block: Any, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("transformer_options") or {}
        unet = isinstance(block, BasicTransformerBlock)
        patched = bool(options.get("patches") or (unet and options.get("patches_replace")))
        if (self.known or unet) and options and not patched:
            # These blocks read nothing else of it, and the rest differs from block to block and step to step.
            kwargs["transformer_options"] = {key: options[key] for key in (OVERRIDE,) if key in options}
        if (self.known or unet) and args:
            # Wan's first block alone is given a transposed view, which would be a second graph.
            args = (args[0].contiguous(), *args[1:])
        self._count(kind := self.kinds[name], (args, kwargs))

        def run(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return kind(block, args, kwargs, self.recompiles, not patched)

        # Another pack's patch could keep a block's result, which a later replay would overwrite.
        alone = self.known and not patched and not options.get("patches_replace") and only_launches_kernels(options)
        if not self.settings.cuda_graphs or not alone or kind.failure:
            return run(args, kwargs)
        list_name, _, index = name.rpartition(".")
        stack = self.stacks[list_name]
        streams = kind.keeps_its_streams and self.graphs.replay(stack, name, block, kind.title, run, (args, kwargs))
        if streams:
            self.replays[list_name] += 1
            return stack.result(copied(streams) if int(index) == len(self.lists[list_name]) - 1 else streams)
        result = run(args, kwargs)
        before, after = (
            [(t.shape, t.dtype) for t in side] for side in (stack.inputs(args, kwargs), tensors_in(result))
        )
        kind.keeps_its_streams = before == after
        return result

    def model_call(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        model = executor.class_obj
        config = torch._dynamo.config
        with config.patch(recompile_limit=RECOMPILE_LIMIT) if hasattr(config, "recompile_limit") else nullcontext():
            if self.whole is None:
                try:
                    with around_blocks(self.lists, Depth.COMPILE, self._block):
                        return executor(*args, **kwargs)
                finally:
                    self.graphs.end_call()
            options = options_of(args, kwargs)
            # Other packs' wrappers and patches may count the calls that timing would add.
            quiet = not options.get("patches") and not get_all_wrappers(WrappersMP.DIFFUSION_MODEL, options)
            network = model._modules["diffusion_model"]
            model._modules["diffusion_model"] = _WholeModel(network, lambda *a, **k: self._whole(network, a, k, quiet))
            try:
                return executor(*args, **kwargs)
            finally:
                model._modules["diffusion_model"] = network

    def _whole(self, network: Any, args: tuple[Any, ...], kwargs: dict[str, Any], quiet: bool) -> Any:
        assert self.whole is not None
        self._count(self.whole, (args, kwargs))
        return self.whole(network, args, kwargs, self.recompiles, quiet)

    def findings(self) -> list[Finding]:
        refusals = {kernel: why for kind in self.calls for kernel, why in kind.refusals.items()}
        evidence = " ".join(f"The one for {kernel} was tried, and {why}." for kernel, why in refusals.items())
        remedy = "None is needed: the plain code ran, and the picture is the same."
        found = [Finding("fusion_refused", "A fused kernel was not used", evidence, remedy)] if refusals else []
        if self.graphs.refusal and self.settings.cuda_graphs:
            evidence = f"One was tried on a real block, and {self.graphs.refusal}."
            found.append(Finding("cuda_graphs_refused", "CUDA graphs were not used", evidence, remedy))
        return found

    def _savings(self) -> dict[str, float]:
        """Over this run. Empty unless every kind of block ran compiled, and was timed at about this size."""
        timed = [
            (kind.saving, count)
            for kind, count in self.calls.items()
            if kind.saving and not kind.failure and kind.saving.holds_for(self.sizes[kind])
        ]
        if not timed or len(timed) < len(self.calls):
            return {}
        # A replay launches the same kernels, so one that was timed as slower was disturbed.
        replays = sum(max(0.0, self.graphs.saved_ms.get(name, 0.0)) * count for name, count in self.replays.items())
        return {
            "saved_ms": replays + sum(saving.ms * count for saving, count in timed),
            "most_saved_ms": replays + sum(saving.most_ms * count for saving, count in timed),
            "timed_ms": sum(saving.compiled_ms * count for saving, count in timed) - replays,
        }

    def facts(self) -> dict[str, Any]:
        failures = list(dict.fromkeys(kind.failure for kind in self.calls if kind.failure))
        return self._savings() | {
            "replayed_blocks": self.replays.total(),
            "owner": next(iter(self.calls), None),
            "recompiles": self.recompiles,
            "fallbacks": failures,
            "remedy": _remedy(failures[0]) if failures else None,
            "total_ms": sum(kind.total_ms for kind in self.calls),
        }


class _WholeModel:
    def __init__(self, network: Any, call: Callable[..., Any]) -> None:
        self.__dict__.update(_orig_mod=network, _call=call)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._orig_mod, attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)


def _without_dynamic_vram(patcher: Any) -> Any:
    """Paging a weight in cannot be compiled. The host's way out loads the model again, so that copy is kept."""
    if not patcher.is_dynamic():
        return patcher.clone()
    twin = patcher.clone(disable_dynamic=True, model_override=getattr(patcher.model, "dyno_static_twin", None))
    patcher.model.dyno_static_twin = twin.get_clone_model_override()
    return twin


def compiled(source: Any, settings: CompileSettings) -> Any:
    if settings.scope == "blocks" and not blocks_to_compile(source.get_model_object("diffusion_model")):
        raise ValueError("This model has no repeated blocks that Dyno can find. Set scope to model.")
    patcher = _without_dynamic_vram(source)
    patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, STOCK_KEY)
    patcher.model_options.pop("torch_compile_kwargs", None)

    def sample(executor: Any, guider: Any, sigmas: Any, extra_args: dict[str, Any], *rest: Any, **more: Any) -> Any:
        model = guider.model_patcher.model
        # A block cache decides between blocks, which one graph of the whole model cannot allow.
        by_block = guider.model_options.get("dyno_block_cache") and settings.scope == "model"
        actual = replace(settings, scope="blocks") if by_block else settings
        graphs = model.dyno_graphs = getattr(model, "dyno_graphs", None) or Graphs()
        graphs.start_run()
        run, journal = _Run(actual, uncompiled(model.diffusion_model), graphs), journal_of(model)
        journal.settings["compile"] = asdict(actual)
        if chunked_attention.is_the_default():
            extra_args["model_options"]["transformer_options"].setdefault(OVERRIDE, chunked_attention.host_attention)
        wrap_model_calls(extra_args, KEY, run.model_call)
        try:
            return executor(guider, sigmas, extra_args, *rest, **more)
        finally:
            journal.compile = run.facts()
            journal.findings += run.findings()

    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, sample)
    overlap_steps(patcher)
    return patcher
