"""Regional compilation: each kind of block is compiled once, and runs in every such block's place."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import comfy.model_management
from comfy.patcher_extension import CallbacksMP, WrappersMP
from torch import Tensor
from torch.nn import Module

from ....profiling.finding import Finding
from ....profiling.private_names import is_compiled
from ...blocks.arguments import PLAIN, Arguments, is_data, options_in, with_options
from ...blocks.discovery import Block, find_blocks
from ...blocks.hooks import Depth, around_blocks, around_network
from ...blocks.quirks import quirks_of
from ...blocks.streams import known_layout, surveying
from ...engine import streaming
from ...host import other_packs
from ...host.casting import casting_alike
from ...host.journal import journal_of
from ...host.overlap import overlap_steps
from ...host.preferred_attention import layers_with_preferred_attention
from ...host.remedies import remedy_for
from ...host.torch_internals import recompile_limit
from ...host.wrappers import OVERRIDE, set_callback, set_wrapper, uncompiled, wrap_model_calls
from ..attention import uncompiled as attention
from ..attention.context import token_grid
from ..attention.override import is_capturable
from .block_state import behaviour_of
from .called_functions import functions_behind
from .compiled_kind import CompiledKind, CompileSettings
from .cuda_graphs import Graphs, Nameless, suits_a_graph
from .kept.conditions import portable
from .speedup import size_of
from .token_axes import Lengths

KEY = "dyno.compile"
STOCK_KEY = "torch.compile"
RECOMPILE_LIMIT = 32
_NO_PLACE = {"block_index": -1}  # code that has read this option would have to compile again, and so is not shared

_kinds: dict[str, CompiledKind] = {}


def _kind(name: str, module: Module, settings: CompileSettings) -> CompiledKind:
    if quirks_of(module).takes_token_counts:
        settings = replace(settings, dynamic=True)
    layout = [(key, tuple(p.shape), p.dtype) for key, p in module.named_parameters()]
    identity = f"{portable(type(module).__module__)} {type(module).__name__} {name} {layout} {settings}"
    if identity not in _kinds or _kinds[identity].deserves_another_try:
        _kinds[identity] = CompiledKind(name, identity, settings)
    return _kinds[identity]


def _constants(options: dict[str, Any]) -> Hashable:
    """The options that compiled code could have been specialised on."""
    plain = ((key, value) for key, value in options.items() if isinstance(value, PLAIN) and type(value) is not slice)
    return options.get(OVERRIDE), *plain


class _Run:
    def __init__(self, settings: CompileSettings, patcher: Any, graphs: Graphs) -> None:
        self.settings, self.graphs, self.model, self.is_dynamic = settings, graphs, patcher.model, patcher.is_dynamic()
        self.network, self.device = uncompiled(self.model.diffusion_model), patcher.load_device
        self.blocks = find_blocks(self.network)
        self.layout = known_layout(self.network, self.blocks)
        worthwhile = [block for block in self.blocks if quirks_of(block.module).worth_compiling]
        self.kinds = {block: _kind(block.stack.rpartition(".")[2], block.module, settings) for block in worthwhile}
        self.whole = _kind("model", self.network, settings) if settings.scope == "model" else None
        for kind in {*self.kinds.values(), self.whole}:
            if kind and kind.kept:
                kind.kept.start_run()
        self.has_own_logic = {block for block in self.blocks if other_packs.has_own_logic(block.parts)}
        self.behaviours: dict[Block, Hashable] = {}  # as each was in its first call, with its weights in place
        self.calls: Counter[CompiledKind] = Counter()
        self.replays: Counter[str] = Counter()
        self.sizes: dict[CompiledKind, int] = {}  # of each one's first call
        self.recompiles: list[str] = []
        self.lengths = Lengths()  # of this model call
        self.eager: dict[str, str] = {}  # blocks that ran uncompiled, and why
        self.slower: set[str] = set()  # kinds that ran uncompiled because that is quicker
        self.not_whole: str | None = None  # why scope = model compiled by block

    @cached_property
    def _functions(self) -> int:
        return hash(functions_behind(dict.fromkeys(type(part) for block in self.blocks for part in block.parts)))

    def _count(self, kind: CompiledKind, arguments: Arguments) -> None:
        self.calls[kind] += 1
        if kind not in self.sizes:
            self.sizes[kind] = size_of(arguments)

    def _obstacle(self, block: Block, options: dict[str, Any], arguments: Arguments) -> str | None:
        if names := other_packs.patches_inside_blocks(options):
            return f"another node's patch runs inside them ({', '.join(names)})"
        if other_packs.attention_override(options) and any(map(callable, (*arguments[0], *arguments[1].values()))):
            return "they are handed a function that leads to another node's attention"
        if is_compiled(block.module):
            return "another node has compiled them"
        if other_packs.is_patched(block.parts):
            return "another node has hooked or replaced one of their layers"
        if self.is_dynamic and streaming.run_of(self.model) is None:
            return "this ComfyUI pages their weights in a way that Dyno does not know"
        return None

    def _allows_replay(self, options: dict[str, Any]) -> bool:
        """Another pack's patch could keep a block's result, which a later replay would overwrite."""
        return self.settings.cuda_graphs and not other_packs.patch_names(options) and is_capturable(options)

    def _is_slower(self, block: Block, options: dict[str, Any], bare: Arguments) -> bool:
        """Compiled code rounds otherwise, so the answer has to be the same for a block's first call as for its last.
        One that will be replayed is judged by its replay, which takes no Python."""
        kind = self.kinds[block]
        if not (self.settings.only_if_quicker and kind.is_slower_at(self.sizes[kind])):
            return False
        if self._allows_replay(options) and suits_a_graph(block, bare):
            return False
        if not kind.said_slower:
            kind.said_slower = True
            logging.info("Dyno Compile: %s took longer compiled on this GPU, and runs as it is.", kind.name)
        self.slower.add(kind.name)
        return True

    def _replayed(self, block: Block, options: dict[str, Any], run: Any, bare: Arguments) -> Any:
        """The block's result, or None if it has to be called."""
        kind, streams = self.kinds[block], self.layout and self.layout.streams.get(block.stack)
        if not (streams and streams.is_regular and kind.has_run and self._allows_replay(options)):
            return None
        if kind.failure or kind.has_breaks or kind.reads_options:  # a replay would leave out Python, or a new tensor
            return None
        if (behaviour := self.behaviours.get(block)) is None:
            behaviour = self.behaviours[block] = behaviour_of(block.parts), self._functions
        depends_on, nameless = (behaviour, _constants(options)), None
        if kind.traces_made < RECOMPILE_LIMIT:  # past it, Dynamo runs what it has no code for uncompiled
            anywhere = options | _NO_PLACE if _NO_PLACE.keys() <= options.keys() else options
            nameless = Nameless((behaviour, _constants(anywhere)), partial(run, anywhere))
        results = self.graphs.replay(block, streams, kind.title, depends_on, partial(run, options), bare, nameless)
        if results is None:
            return None
        self.replays[block.stack] += 1
        return streams.returned(results)

    def _block(self, block: Block, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        comfy.model_management.throw_exception_if_processing_interrupted()  # compiled layers do not ask
        if args and isinstance(view := args[0], Tensor) and view.ndim == 3 and not view.is_contiguous():
            # Wan's first block alone is given a transposed view, which would be a second graph.
            result = self._result(block, proceed, (copy := view.contiguous(), *args[1:]), kwargs)
            if 0 not in view.stride():
                view.copy_(copy)  # the block may have worked in place
        else:
            result = self._result(block, proceed, args, kwargs)
        return self.graphs.handed_over(block.stack, result) if block.is_last else result

    def _result(self, block: Block, proceed: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, kind = block.module, self.kinds[block]
        given = options_in(module, (args, kwargs))
        narrowed = quirks_of(module).own_options
        options = narrowed(given) if narrowed else given
        if why := self._obstacle(block, options, (args, kwargs)):
            self.eager[block.name] = why
            return proceed(*args, **kwargs)
        bare = with_options(module, (args, kwargs), {})
        self._count(kind, bare)
        overridden = other_packs.attention_override(options) is not None
        traced = options | {OVERRIDE: attention.deferred_override} if overridden else options
        alone = not overridden and block not in self.has_own_logic

        is_slower = partial(self._is_slower, block, options, bare)

        def run(its_options: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            time_it = alone and kind.speedup is None and is_data((args, kwargs))
            call = with_options(module, (args, kwargs), its_options)
            with attention.deferring_to(given):
                return kind(module, *call, self.recompiles, time_it, self.lengths, is_slower)

        if is_slower():
            return proceed(*args, **kwargs)
        replayed = self._replayed(block, options, run, bare) if alone else None
        result = run(traced, *bare) if replayed is None else replayed
        if traced is not given:  # a block may leave something in the options for those after it
            given.update({key: value for key, value in traced.items() if key != OVERRIDE})
        return result

    def _network(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        placing = streaming.run_of(self.model)
        if self.whole is not None and self.not_whole is None:
            if other_packs.inside_network(self.network, options_in(self.network, (args, kwargs))):
                self.not_whole = "Another node's code runs inside the network, and has to see each call"
            elif (placing is None and self.is_dynamic) or (placing and not placing.holds_everything()):
                self.not_whole = "The weights do not all fit on the card, and are fetched between blocks"
            else:
                self._count(self.whole, bare := with_options(self.network, (args, kwargs), {}))
                with placing.everything_in_place() if placing else ExitStack():
                    return self.whole(self.network, args, kwargs, self.recompiles, is_data(bare), self.lengths)
            journal_of(self.model).settings["compile"] = asdict(replace(self.settings, scope="blocks"))
        if self.settings.cuda_graphs:
            self.graphs.start_call(self.device, placing)
        with ExitStack() as hooks:
            hooks.callback(self.graphs.end_call)
            if self.layout is None:
                hooks.enter_context(surveying(self.network, self.blocks))
            hooks.enter_context(around_blocks(self.kinds, Depth.COMPILE, self._block))
            result = proceed(*args, **kwargs)
        self.layout = self.layout or known_layout(self.network, self.blocks)
        return result

    def model_call(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if executor.class_obj is not self.model:  # a copy on another GPU
            return executor(*args, **kwargs)
        grid = token_grid(self.network, (kwargs.get("latent_shapes") or [args[0].shape])[0])
        text = kwargs.get("c_crossattn", args[3] if len(args) > 3 else None)
        self.lengths = Lengths(math.prod(grid or [0]), text.shape[1] if isinstance(text, Tensor) else 0)
        with recompile_limit(RECOMPILE_LIMIT), around_network(self.network, Depth.COMPILE, self._network):
            return executor(*args, **kwargs)

    def findings(self) -> list[Finding]:
        refusals = {name: verdict.refusal for kind in self.calls for name, verdict in kind.refusals.items()}
        evidence = " ".join(f"The one for {kernel} was tried, and {why}." for kernel, why in refusals.items())
        remedy = "None is needed: the plain code ran, and the picture is the same."
        found = [Finding("fusion_refused", "A fused kernel was not used", evidence, remedy)] if refusals else []
        if self.settings.cuda_graphs and self.graphs.refusal:
            evidence = f"One was tried on a real block, and {self.graphs.refusal.problem}."
            found.append(Finding("cuda_graphs_refused", "CUDA graphs were not used", evidence, remedy))
        elif self.settings.cuda_graphs and self.graphs.lacks_room:
            evidence = "The card is so full that their memory is of more use to the weights and the activations."
            found.append(Finding("cuda_graphs_no_room", "CUDA graphs stepped aside", evidence, remedy))
        if self.eager:
            reasons = Counter(self.eager.values())
            evidence = " ".join(f"{n} of {len(self.blocks)} blocks, because {why}." for why, n in reasons.items())
            remedy = "The picture is right. To have them compiled, bypass that node."
            found.append(Finding("blocks_not_compiled", "Some blocks ran uncompiled", evidence, remedy))
        if self.slower:
            evidence = f"On this GPU {', '.join(sorted(self.slower))} took longer compiled, and so ran uncompiled."
            found.append(Finding("compile_stepped_aside", "Compiling does not pay here", evidence, remedy))
        if self.not_whole:
            title, remedy = "The model was compiled by block, not as one", "Set scope to blocks."
            found.append(Finding("compiled_by_block", title, f"{self.not_whole}.", remedy))
        return found

    def _savings(self) -> dict[str, float]:
        """Over this run. Empty unless every kind of block ran compiled, and was timed at about this size."""
        timed = [
            (kind.speedup, count)
            for kind, count in self.calls.items()
            if kind.speedup and not kind.failure and kind.speedup.holds_for(self.sizes[kind])
        ]
        if not timed or len(timed) < len(self.calls):
            return {}
        # A replay launches the same kernels, so one that was timed as slower was disturbed.
        replays = sum(max(0.0, self.graphs.saved_ms.get(name, 0.0)) * count for name, count in self.replays.items())
        return {
            "saved_ms": replays + sum(speedup.ms * count for speedup, count in timed),
            "most_saved_ms": replays + sum(speedup.most_ms * count for speedup, count in timed),
            "timed_ms": sum(speedup.compiled_ms * count for speedup, count in timed) - replays,
        }

    def facts(self) -> dict[str, Any]:
        failures = list(dict.fromkeys(kind.failure for kind in self.calls if kind.failure))
        return self._savings() | {
            "replayed_blocks": self.replays.total(),
            "owner": next(iter(self.calls), None),
            "has_breaks": any(kind.has_breaks for kind in self.calls),
            "recompiles": self.recompiles,
            "fallbacks": failures,
            "remedy": remedy_for(failures[0], self.device) if failures else None,
            "total_ms": sum(kind.total_ms for kind in self.calls),
        }


def _on_detach(patcher: Any, unpatch_all: bool) -> None:
    if unpatch_all and (graphs := getattr(patcher.model, "dyno_graphs", None)):
        graphs.release()


def compiled(source: Any, settings: CompileSettings) -> Any:
    if settings.scope == "blocks" and not find_blocks(source.get_model_object("diffusion_model")):
        raise ValueError("This model has no repeated blocks that Dyno can find. Set scope to model.")
    patcher = source.clone()
    patcher.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, STOCK_KEY)
    patcher.model_options.pop("torch_compile_kwargs", None)

    def sample(executor: Any, guider: Any, sigmas: Any, extra_args: dict[str, Any], *rest: Any, **more: Any) -> Any:
        model, device = guider.model_patcher.model, guider.model_patcher.load_device
        # A block cache decides between blocks, which one graph of the whole model cannot allow.
        by_block = guider.model_options.get("dyno_block_cache") and settings.scope == "model"
        actual = replace(settings, scope="blocks") if by_block else settings
        graphs = model.dyno_graphs = getattr(model, "dyno_graphs", None) or Graphs()
        graphs.start_run()
        run, journal = _Run(actual, guider.model_patcher, graphs), journal_of(model)
        journal.settings["compile"] = asdict(actual)
        if attention.chunked_is_the_default() and not layers_with_preferred_attention(run.network):
            extra_args["model_options"]["transformer_options"].setdefault(OVERRIDE, attention.host_attention)
        wrap_model_calls(extra_args, KEY, run.model_call)
        try:
            with casting_alike(run.network):
                return executor(guider, sigmas, extra_args, *rest, **more)
        finally:
            journal.compile = run.facts()
            journal.findings += run.findings()
            graphs.end_run(device)

    streaming.add_streaming(patcher)
    set_wrapper(patcher, WrappersMP.SAMPLER_SAMPLE, KEY, sample)
    set_callback(patcher, CallbacksMP.ON_DETACH, KEY, _on_detach)
    overlap_steps(patcher)
    return patcher
