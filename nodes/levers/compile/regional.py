"""Regional compilation: each kind of block is compiled once, and runs in every such block's place."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import Any

import comfy.model_management
from torch import Tensor
from torch.nn import Module

from ....profiling.private_names import is_compiled
from ...blocks.arguments import Arguments, is_data, options_in, outer_tensors, with_options
from ...blocks.discovery import Block, find_blocks
from ...blocks.hooks import Depth, around_blocks, around_network
from ...blocks.quirks import quirks_of
from ...blocks.streams import Streams, known_layout, surveying
from ...engine import streaming
from ...host import other_packs
from ...host.casting import casting_alike
from ...host.journal import journal_of
from ...host.torch_internals import recompile_limit
from ...host.torch_modules import class_name, modules_in, own_parameters
from ...host.wrappers import OVERRIDE, latent_shape_of, network_of
from ..attention import uncompiled as attention
from ..attention.context import token_grid
from ..attention.override import is_capturable, sampling
from .block_state import Behaviours
from .compiled_kind import CompiledKind, CompileSettings
from .convolutions import Convolutions
from .cuda_graphs import Again, Nameless, Results, suits_a_graph
from .kept.conditions import portable
from .patched_cross_attention import HalvedCall, can_be_halved, is_only_replaced
from .pieces import Piece, children_of, halves_of
from .repeats import Repeats, constants
from .tally import Tally
from .text_projections import TextProjections, only_projecting_text, taking_projections
from .token_axes import Lengths

RECOMPILE_LIMIT = 32
_NO_PLACE = {"block_index": -1}  # code that has read this option would have to compile again, and so is not shared
_OWN_LOOP = "forward_timestep_embed_patch"  # with which a pack calls a UNet's layers itself
_REST_COMPILED = ". The parts that it leaves alone were compiled"

_kinds: dict[Hashable, CompiledKind] = {}


def _kind(name: str, parts: list[Module], settings: CompileSettings) -> CompiledKind:
    """Of the first of the `parts`, which holds the others."""
    if quirks_of(module := parts[0]).takes_token_counts:
        settings = replace(settings, dynamic=True)
    weights = (entry for part in parts for entry in own_parameters(part).items())
    layout = tuple([(key, weight.shape, weight.dtype) for key, weight in weights if weight is not None])
    if (key := (class_name(module), name, layout, repr(settings))) not in _kinds or _kinds[key].deserves_another_try:
        identity = f"{portable(type(module).__module__)} {type(module).__name__} {name} {layout} {settings}"
        _kinds[key] = CompiledKind(name, identity, settings)
    return _kinds[key]


class NetworkRun:
    """One network's share of a sampling run."""

    def __init__(self, patcher: Any, tally: Tally, control_options: dict[str, Any] | None = None) -> None:
        """`control_options` are for a ControlNet, whose blocks the host gives none."""
        self.tally, self.graphs, self.added_options = tally, tally.graphs, control_options
        self.settings = tally.settings if control_options is None else replace(tally.settings, scope="blocks")
        self.model, self.is_dynamic, self.device = patcher.model, patcher.is_dynamic(), patcher.load_device
        self.network = network_of(patcher)
        self.blocks = find_blocks(self.network)
        self.layout = known_layout(self.network, self.blocks)
        self.compiled = [block for block in self.blocks if quirks_of(block.module).worth_compiling]
        self.kinds = {
            block: _kind(block.stack.rpartition(".")[2], block.parts, self.settings) for block in self.compiled
        }
        is_whole = self.settings.scope == "model"
        self.whole = _kind("model", modules_in(self.network), self.settings) if is_whole else None
        for kind in {*self.kinds.values(), self.whole}:
            if kind and kind.kept:
                kind.kept.start_run()
        self.has_own_logic = {block for block in self.blocks if other_packs.has_own_logic(block.parts)}
        self.repeats = Repeats(patcher, self.blocks)
        self.behaviours = Behaviours(self.blocks)
        self.convolutions = Convolutions(self.network, self.blocks, tally, self.repeats, self.behaviours)
        self.texts = TextProjections(patcher)
        self.pieces: dict[Hashable, list[Piece]] = {}  # of the blocks that another pack's code runs in
        self.lengths = Lengths()  # of this model call
        tally.blocks += len(self.blocks)

    @cached_property
    def _projecting_text(self) -> set[Block]:
        return only_projecting_text([block for block in self.compiled if block not in self.has_own_logic])

    @property
    def _is_unplaced(self) -> bool:
        return self.is_dynamic and streaming.run_of(self.model) is None

    def _obstacle(self, block: Block, options: dict[str, Any], arguments: Arguments) -> str | None:
        """Other than a patch."""
        if other_packs.attention_override(options) and any(map(callable, (*arguments[0], *arguments[1].values()))):
            return "they are handed a function that leads to another node's attention"
        if is_compiled(block.module):
            return "another node has compiled them"
        if other_packs.is_patched(block.parts):
            return "another node has hooked or replaced one of their layers"
        if self._is_unplaced:
            return "this ComfyUI pages their weights in a way that Dyno does not know"
        return None

    def _allows_replay(self, block: Block, options: dict[str, Any]) -> bool:
        """Another pack's patch could keep a block's result, which a later replay would overwrite."""
        patches = other_packs.patch_names(options)
        is_hidden = isinstance(block, Piece) or (quirks_of(block.module).is_enclosed and _OWN_LOOP not in patches)
        return self.settings.cuda_graphs and (is_hidden or not patches) and is_capturable(options)

    def _is_slower(self, block: Block, options: dict[str, Any], bare: Arguments) -> bool:
        """Compiled code rounds otherwise, so the answer has to be the same for a block's first call as for its last.
        One that will be replayed is judged by its replay, which takes no Python."""
        kind = self.kinds[block]
        if not (self.settings.only_if_quicker and kind.is_slower_at(self.tally.sizes[kind])):
            return False
        if self._allows_replay(block, options) and suits_a_graph(block, bare):
            return False
        if not kind.said_slower:
            kind.said_slower = True
            logging.info("Dyno Compile: %s took longer compiled on this GPU, and runs as it is.", kind.name)
        self.tally.slower.add(kind.name)
        return True

    def _replayed(self, block: Block, options: dict[str, Any], run: Any, bare: Arguments, projects: bool) -> Any:
        """The block's result, or None if it has to be called."""
        kind, streams = self.kinds[block], self.layout.streams.get(block.stack) if self.layout else None
        if not (kind.has_run and self.layout and (isinstance(block, Piece) or (streams and streams.is_regular))):
            return None
        if kind.failure or kind.has_breaks or kind.reads_options:  # a replay would leave out Python, or a new tensor
            return None
        behaviour = self.behaviours.of(block)
        depends_on, nameless = (behaviour, projects, constants(options)), None
        if kind.traces_made < RECOMPILE_LIMIT:  # past it, Dynamo runs what it has no code for uncompiled
            anywhere = options | _NO_PLACE if _NO_PLACE.keys() <= options.keys() else options
            nameless = Nameless((behaviour, projects, constants(anywhere)), partial(run, anywhere))

        def offer(replay: Again) -> None:
            self.repeats.offer(block, partial(self._repeated, block, streams, projects, replay))

        call = partial(run, options), bare, nameless, offer
        return self._returned(block, streams, self.graphs.replay(block, streams, kind.title, depends_on, *call))

    def _returned(self, block: Block, streams: Streams | None, results: Results) -> Any:
        if results is None:
            return None
        self.tally.replays[block.stack] += 1
        return streams.returned(results) if streams else results[0].clone()

    def _repeated(
        self, block: Block, streams: Streams | None, projects: bool, replay: Again, tensors: list[Any], _options: Any
    ) -> Any:
        if projects:
            if (projections := self.texts.known(block, tensors[1])) is None:
                return None
            tensors = [tensors[0], projections]
        if (result := self._returned(block, streams, replay(tensors))) is None:
            return None
        self.tally.calls[self.kinds[block]] += 1
        return self.graphs.handed_over(block.stack, result) if block.is_last else result

    def _block(self, block: Block, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        comfy.model_management.throw_exception_if_processing_interrupted()  # compiled layers do not ask
        if args and isinstance(view := args[0], Tensor) and view.ndim == 3 and not view.is_contiguous():
            # Wan's first block alone is given a transposed view, which would be a second graph.
            result = self._result(block, proceed, (copy := view.contiguous(), *args[1:]), kwargs)
            self.repeats.offered = None  # it is for the copy
            if 0 not in view.stride():
                view.copy_(copy)  # the block may have worked in place
        else:
            result = self._result(block, proceed, args, kwargs)
        return self.graphs.handed_over(block.stack, result) if block.is_last else result

    def _pieces_of(self, block: Block, cut: Callable[..., list[Piece]], *how: Any) -> list[Piece]:
        if (key := (block, block.module, cut, *how)) not in self.pieces:
            self.pieces[key] = cut(block, *how)
            for piece in self.pieces[key]:
                kind = _kind(piece.key, piece.parts, self.settings)
                if kind.kept and kind not in self.kinds.values():
                    kind.kept.start_run()
                self.kinds[piece] = kind
                self.has_own_logic |= {piece} if other_packs.has_own_logic(piece.parts) else set()
        return self.pieces[key]

    def _in_halves(self, block: Block, x: Tensor, text: Tensor, options: dict[str, Any]) -> Tensor:
        pieces = self._pieces_of(block, halves_of, is_replaced := is_only_replaced(options))
        if not is_replaced:
            pieces = pieces + self._pieces_of(block, children_of, "attn2")
        return HalvedCall(block, pieces, self._block, self.repeats, self.texts)(x, text, options)

    def _in_pieces(self, block: Block, why: str, call: Callable[[], Any]) -> Any:
        pieces = [] if is_compiled(block.module) or self._is_unplaced else self._pieces_of(block, children_of)
        if not isinstance(block, Piece):
            self.tally.eager[block] = why + _REST_COMPILED * bool(pieces)
        with around_blocks(pieces, Depth.REPEAT, self.repeats.hook), around_blocks(pieces, Depth.COMPILE, self._block):
            return call()

    def _result(self, block: Block, proceed: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module, kind = block.module, self.kinds[block]
        given = options_in(module, (args, kwargs))
        narrowed = quirks_of(module).own_options
        options = narrowed(given) if narrowed else given
        options = options | self.added_options if self.added_options else options
        projects = block in self._projecting_text and len(args) == 1 and isinstance(kwargs.get("context"), Tensor)
        why = self._obstacle(block, options, (args, kwargs))
        if not isinstance(block, Piece) and (names := other_packs.patches_inside_blocks(options)):
            is_halved = why is None and projects and can_be_halved(module, options)
            why = f"another node's patch runs inside them ({', '.join(names)})"
            if is_halved:
                self.tally.eager[block] = why + _REST_COMPILED
                return self._in_halves(block, args[0], kwargs["context"], options)
        if why:
            return self._in_pieces(block, why, partial(proceed, *args, **kwargs))
        bare = with_options(module, (args, kwargs), {})
        if projects:
            bare = bare[0], bare[1] | {"context": self.texts.of(block, kwargs["context"])}
        self.tally.count(kind, bare)
        overridden = other_packs.attention_override(options) is not None
        traced = options | {OVERRIDE: attention.deferred_override} if overridden else options
        alone = not overridden and block not in self.has_own_logic

        is_slower = partial(self._is_slower, block, given, bare)

        def run(its_options: dict[str, Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            time_it = alone and kind.speedup is None and is_data((args, kwargs))
            call = with_options(module, (args, kwargs), its_options)
            with attention.deferring_to(given), taking_projections(module) if projects else nullcontext():
                return kind(module, *call, self.tally.recompiles, time_it, self.lengths, is_slower)

        if is_slower():
            return proceed(*args, **kwargs)
        replayed = (
            self._replayed(block, options, run, bare, projects) if alone and self._allows_replay(block, given) else None
        )
        result = run(traced, *bare) if replayed is None else replayed
        if traced is not given:  # a block may leave something in the options for those after it
            given.update({key: value for key, value in traced.items() if key != OVERRIDE})
        return result

    def _network(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        placing, tally = streaming.run_of(self.model), self.tally
        options = options_in(self.network, (args, kwargs))
        sampling().is_compiled = True
        if self.whole is not None and tally.not_whole is None:
            if other_packs.inside_network(self.network, options):
                tally.not_whole = "Another node's code runs inside the network, and has to see each call"
            elif (placing is None and self.is_dynamic) or (placing and not placing.holds_everything()):
                tally.not_whole = "The weights do not all fit on the card, and are fetched between blocks"
            else:
                tally.count(self.whole, bare := with_options(self.network, (args, kwargs), {}))
                with placing.everything_in_place() if placing else ExitStack():
                    return self.whole(self.network, args, kwargs, tally.recompiles, is_data(bare), self.lengths)
            journal_of(self.model).settings["compile"] = asdict(replace(self.settings, scope="blocks"))
        if self.settings.cuda_graphs:
            self.graphs.start_call(self.device, placing)
        self.repeats.start_call(placing)
        with ExitStack() as hooks:
            hooks.callback(self.graphs.end_call)
            hooks.callback(self.texts.end_call)
            if self.layout is None:
                hooks.enter_context(surveying(self.network, self.blocks))
            hooks.enter_context(around_blocks(self.compiled, Depth.COMPILE, self._block))
            if self.settings.cuda_graphs and self.graphs.shapes:
                hooks.enter_context(around_blocks(self.blocks, Depth.REPEAT, self.repeats.hook))
            if self.convolutions.blocks:
                # As and when the other blocks are, since each turn between called and replayed ones waits for the GPU.
                replays = self.settings.cuda_graphs and self.layout is not None and is_capturable(options)
                hooks.enter_context(self.convolutions.around_call(outer_tensors((args, kwargs))[0], options, replays))
            result = proceed(*args, **kwargs)
        self.layout = self.layout or known_layout(self.network, self.blocks)
        return result

    def model_call(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if executor.class_obj is not self.model:  # a copy on another GPU
            return executor(*args, **kwargs)
        grid = token_grid(self.network, latent_shape_of(args, kwargs))
        text = kwargs.get("c_crossattn", args[3] if len(args) > 3 else None)
        picture = math.prod(grid) if grid and math.prod(grid[:-2]) == 1 else 0
        self.lengths = Lengths(picture, text.shape[1] if isinstance(text, Tensor) else 0)
        with recompile_limit(RECOMPILE_LIMIT), around_network(self.network, Depth.COMPILE, self._network):
            return executor(*args, **kwargs)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """What it holds on the card is freed at the end, and does not wait for Python to collect garbage."""
        with casting_alike(self.network), ExitStack() as ending:
            ending.callback(self.texts.end_run)
            ending.callback(self.repeats.end_run)
            yield

    def control_call(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with recompile_limit(RECOMPILE_LIMIT):
            return self._network(proceed, *args, **kwargs)
