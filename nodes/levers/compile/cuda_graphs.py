"""Records each compiled block's launches once, and replays them. On a quick GPU, Python takes longer to
launch a block's kernels than they take to run.

Inductor's own CUDA graphs refuse ComfyUI's default allocator, so these are plain ones.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor
from torch.nn import Module

from ....profiling.timers import time_calls
from ...blocks.arguments import Arguments, copied, described, mapped
from ...blocks.discovery import Block
from ...blocks.streams import Streams
from ...engine.streaming import Run as Placing
from ...host.allocator import give_back_memory, graph_pool_bytes, has_graphs
from ...host.dynamic_vram import clear_room, keeping_every_page
from ...host.faults import is_passing, reason_of
from ...host.torch_internals import is_profiling
from ...host.torch_modules import MovesItself
from ...host.triton_capture import launching_by_address
from ...kernels.fused import ending_in
from ...kernels.selfcheck import MAX_KERNEL_ERROR, Trial, Verdict, self_check
from ..attention import override as attention
from .block_state import Weights, on_copies, weights_of, working_tensors
from .buffers import Buffers, LoneBuffers, Run, Scratch, buffers_for
from .sharing import SharedGraph, Sharing

# Graphs keep a block's working memory, some fifteen times its inputs. Larger blocks hide their launches anyway.
MOST_INPUT_BYTES = 64 << 20
SMALL_BYTES = 4 << 20  # of inputs, as a text's
LEAST_FREE_BYTES = 4 << 30  # where no plan has left room for the activations
SPARE_BYTES = 1 << 30  # beside the copy of a block that a shared graph reads
POOL_MARGIN_BYTES = 128 << 20  # for a longer text than the one at which an encoder's pool was measured
MOST_SHAPES = 192  # SDXL has 32 at once, and more for each pass at another size
MOST_IDLE_BYTES = 256 << 20  # in the buffers of shapes that this run has not met
MOST_GRAPHS = 256  # for one shape
MOST_HABITS = 4096
NAME = "CUDA graph"
_CANCELLED = Verdict(NAME, "the prompt was cancelled")

Results = list[Tensor] | None
Again = Callable[[list[Tensor]], Results]  # replays a graph on other tensors of the same sizes


@contextlib.contextmanager
def _collecting_only_its_own_garbage() -> Iterator[Callable[[], int]]:
    """Freeing an older tensor or graph while recording would spoil the recording."""
    was_on = gc.isenabled()
    gc.disable()
    gc.collect(0)
    try:
        yield functools.partial(gc.collect, 0)
    finally:
        if was_on:
            gc.enable()


def suits_a_graph(block: Block, arguments: Arguments) -> bool:
    """As far as can be told before the block has ever run."""
    tensors: list[Tensor] = []
    if described(arguments, tensors) is None or not has_graphs(device := tensors[0].device):
        return False
    return sum(t.nbytes for t in tensors) <= MOST_INPUT_BYTES and weights_of(block.parts, device) is not None


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _on_side_stream(device: torch.device, work: Callable[[], Any]) -> Any:
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            return work()
    finally:
        main.wait_stream(side)


def _is_short(device: torch.device) -> bool:
    return bool(comfy.model_management.get_free_memory(device) < 4 * LEAST_FREE_BYTES)


def _refusal(fault: Exception) -> Verdict:
    return Verdict(NAME, reason_of(fault), lasting=not is_passing(fault))


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    written: set[int]  # the inputs that its block changes in place
    races: dict[Hashable, Any]  # that chose its attention, for the report


class Nameless(NamedTuple):
    """A block's call, as it would be if the block did not know its place in the list."""

    options: Hashable
    run: Run


class _Call(NamedTuple):
    block: Block
    kind: str
    options: Hashable
    weights: Weights
    run: Run
    tensors: list[Tensor]
    arguments: Arguments
    nameless: Nameless | None

    @property
    def graph_key(self) -> Hashable:
        return self.block.name, self.weights, self.options

    @property
    def habit_key(self) -> Hashable:
        form = described(self.arguments, [], with_sizes=False)
        return self.block.name, self.kind, self.weights.layout, self.options, form


class _Habits(NamedTuple):
    """What a block has been seen to do at one size, and so does at any."""

    written: set[int]
    copied_each_time: set[int]  # that size's own set, to which later blocks may still add


@dataclass
class _Shape:
    """The buffers for one list of blocks at one size, and the graphs that use them."""

    buffers: Buffers
    stack: str
    graphs: dict[Hashable, _Recording] = field(default_factory=dict)
    proven: bool = False  # in this run, since weights, LoRAs and paths can change between runs
    warm: set[Hashable] = field(default_factory=set)  # the layouts with which a block has been called in this run
    sharing: Sharing | None = None  # during a run in which its blocks are recorded


class _Found(NamedTuple):
    """A block's graph, which is not kept alive by this: its memory may be needed in mid-run."""

    key: Hashable
    shape: weakref.ref[_Shape]
    graph: weakref.ref[torch.cuda.CUDAGraph]
    written: set[int]


class Graphs(MovesItself, Module):
    """Those of one network, and of the ControlNets that guide it. As a child of the host's model it hears when that is
    unloaded, by whichever patcher."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: dict[Hashable, _Shape] = {}
        self.habits: dict[Hashable, _Habits] = {}  # of the blocks that have had a proven graph
        self.in_this_run: set[Hashable] = set()
        self.refusal: Verdict | None = None
        self.lacks_room = False  # in this run
        self.saved_ms: dict[str, float] = {}  # by one call, for each list of blocks
        self._pool: Any = None
        self._scratch = Scratch()
        self._pool_bytes = 0  # the most that a proof has needed
        self._placing: Placing | None = None  # during a model call
        self._replaying: bool | None = None  # None until a run's first block
        self._has_recorded = False  # in this model call

    def __deepcopy__(self, _: Any) -> Graphs:
        return Graphs()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # CUDA may have shut down
            self.release()

    def move_own(self, move: Callable[[Tensor], Tensor]) -> None:
        self.release()

    def _turn_to(self, replaying: bool, device: torch.device) -> None:
        """Called and replayed blocks take their working memory from different pools. Only one is kept."""
        if (before := self._replaying) == replaying:
            return
        self._replaying = replaying
        if before is not None or not replaying or _is_short(device):
            give_back_memory(device)
            if replaying and self._placing:
                self._placing.clear_room_for_graphs()
            elif replaying:
                clear_room(device, self._pool_bytes + POOL_MARGIN_BYTES)

    def start_run(self) -> None:
        self.in_this_run, self.lacks_room, self._replaying = set(), False, None
        self.refusal = self.refusal if self.refusal and self.refusal.lasting else None
        for shape in self.shapes.values():
            shape.proven, shape.warm, shape.sharing = False, set(), None

    def end_run(self, device: torch.device) -> None:
        """Dynamic VRAM can take back weights for the VAE or the text encoder, but not the graphs' pool."""
        for shape in self.shapes.values():
            shape.sharing = None
        if self.shapes and _is_short(device):
            give_back_memory(device)

    def end_call(self) -> None:
        self._placing, self._has_recorded = None, False
        for shape in self.shapes.values():
            shape.buffers.forget_callers()

    def release(self) -> None:
        devices = {shape.buffers.device for shape in self.shapes.values()}
        self.shapes, self._pool = {}, None
        for device in devices:
            give_back_memory(device)

    def _record(self, shape: _Shape, run: Run) -> torch.cuda.CUDAGraph | Verdict:
        """This launches nothing. The block must have run before, so that it has nothing left to compile or tune."""
        if not any(other.graphs for other in self.shapes.values()):  # a pool ends with its last graph
            self._pool = torch.cuda.graph_pool_handle()
        graph, problem = torch.cuda.CUDAGraph(), None
        device = shape.buffers.device
        with _collecting_only_its_own_garbage() as collect, launching_by_address(), keeping_every_page(device):
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the server's thread uses CUDA too
            # What is made while recording must be freed while recording, or the process aborts. So no
            # traceback, with its tensors, may leave here.
            try:
                with ending_in(shape.buffers.results[0]):
                    shape.buffers.compute(run)
            except Exception as fault:
                problem = _refusal(fault)
            except comfy.model_management.InterruptProcessingException:  # uncompiled layers ask
                problem = _CANCELLED
            finally:
                collect()
                with warnings.catch_warnings():
                    if problem:  # it is reported, and torch's guess at the cause would mislead
                        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                    graph.capture_end()
        if problem is _CANCELLED:
            raise comfy.model_management.InterruptProcessingException
        return problem or graph

    def _prove(
        self, shape: _Shape, graph: torch.cuda.CUDAGraph, run: Run, inputs: list[Tensor],
        results: list[tuple[Tensor, Tensor]],
    ) -> Verdict:  # fmt: skip
        """A replay has to give what the block has just given. `results` are buffers, each with a copy of that."""
        device = inputs[0].device

        def trial() -> Trial:
            give_back_memory(device)
            shape.buffers.overwrite(inputs)
            graph.replay()
            return Trial(results, graph.replay, calls=4)

        # Apart from the trial, so that the two pools are not in use at once.
        plain_ms = time_calls(lambda: shape.buffers.compute(run), device, calls=4)
        verdict = self_check(NAME, trial, MAX_KERNEL_ERROR, device, device_only=False)
        self._pool_bytes = max(self._pool_bytes, graph_pool_bytes(device))
        give_back_memory(device)
        if verdict.ms is not None:
            shape.proven, self.saved_ms[shape.stack] = True, plain_ms - verdict.ms
        return verdict

    def _keep(self, shape: _Shape, key: Hashable, graph: torch.cuda.CUDAGraph, written: set[int]) -> None:
        if len(shape.graphs) >= MOST_GRAPHS:
            del shape.graphs[next(iter(shape.graphs))]
        shape.graphs[key] = _Recording(graph, written, dict(attention.sampling().races))

    def _call_and_record(self, shape: _Shape, call: _Call) -> None:
        """On the stream that records, so that cuBLAS makes its workspace for that stream outside a graph."""
        buffers, run, tensors = shape.buffers, call.run, call.tensors
        own = {buffer.data_ptr() for buffer in buffers.inputs}  # the block is about to overwrite these
        inputs = None if shape.proven else [copied(t) if t.data_ptr() in own else t for t in tensors]
        written = buffers.compute_and_watch(run, tensors)
        # Only now, since a layer's first call can make tensors that later ones read, such as its row scales.
        call = call._replace(weights=weights_of(call.block.parts, buffers.device) or call.weights)
        results = [(buffer, copied(buffer)) for buffer in buffers.holding_work(written)]
        try:
            if isinstance(graph := self._record(shape, run), Verdict):
                self.refusal = graph
            elif inputs is not None and (verdict := self._prove(shape, graph, run, inputs, results)).problem:
                self.refusal = verdict
            else:
                self._keep(shape, call.graph_key, graph, written)
                if len(self.habits) >= MOST_HABITS:
                    self.habits.clear()
                self.habits[call.habit_key] = _Habits(written, buffers.copied_each_time)
                shape.warm.add(call.weights.layout)
        except Exception as fault:  # whatever a driver can raise; from now on blocks are called as usual
            self.refusal = _refusal(fault)
        for buffer, result in results:
            buffer.copy_(result)
        buffers.write_back(tensors, written)

    def _recorded_aside(self, shape: _Shape, run: Run) -> torch.cuda.CUDAGraph | None:
        try:
            graph = _on_side_stream(shape.buffers.device, lambda: self._record(shape, run))
        except Exception:  # whatever a driver can raise
            return None
        return None if isinstance(graph, Verdict) else graph

    def _shared_graph(self, shape: _Shape, parts: list[Module], run: Run) -> SharedGraph | None:
        """None if it cannot be recorded, or its copy of the weights could push other weights off the card."""
        needed = SPARE_BYTES + sum(tensor.nbytes for tensor in working_tensors(parts))
        is_full = self._placing is not None and self._placing.is_streaming
        if is_full or comfy.model_management.get_free_memory(shape.buffers.device) < needed:
            return None
        with on_copies(parts):
            graph = self._recorded_aside(shape, run)
            return SharedGraph(graph, working_tensors(parts)) if graph else None

    def _shares(self, shape: _Shape, sharing: Sharing, call: _Call) -> bool:
        """Whether the block has run, through a graph that is not its own."""
        if call.nameless is None or not sharing.is_due(call.block.name):
            return False
        if (key := (call.weights.layout, call.nameless.options)) not in sharing.graphs:
            sharing.graphs[key] = self._shared_graph(shape, call.block.parts, call.nameless.run)
        if (shared := sharing.graphs[key]) is not None:
            self._turn_to(True, shape.buffers.device)
            shared.replay_with(working_tensors(call.block.parts))
        return shared is not None

    def _at_a_new_size(self, shape: _Shape, call: _Call, habits: _Habits) -> bool:
        """Nothing has to be watched or proven, so Python never waits for the GPU. One block is called, which compiles
        and plans whatever the size needs. The others are only recorded, and replayed at once."""
        buffers, device = shape.buffers, shape.buffers.device
        sharing = shape.sharing = shape.sharing or Sharing(device)
        buffers.copied_each_time |= habits.copied_each_time
        buffers.fill(call.tensors, checking=False)
        if is_first := call.weights.layout not in shape.warm:
            if buffers.size > SMALL_BYTES and _is_short(device):  # otherwise both pools have room for one block
                self._turn_to(False, device)
            _on_side_stream(device, lambda: buffers.compute(call.run))
            shape.warm.add(call.weights.layout)
        if is_first or not self._shares(shape, sharing, call):
            if (graph := self._recorded_aside(shape, call.run)) is None:
                del self.habits[call.habit_key]  # it takes the long way, which says why if that fails too
                if not is_first:
                    return False
            else:
                self._keep(shape, call.graph_key, graph, habits.written)
                sharing.block_recorded()
                if not is_first:
                    self._turn_to(True, device)
                    graph.replay()
        buffers.write_back(call.tensors, habits.written)
        return True

    def _make_room(self) -> bool:
        """For one more shape, at the cost of those that were used longest ago."""
        idle = {key: shape.buffers.size for key, shape in self.shapes.items() if key not in self.in_this_run}
        idle_bytes = sum(idle.values())
        for key, size in idle.items():
            if len(self.shapes) >= MOST_SHAPES or (size and idle_bytes > MOST_IDLE_BYTES):
                idle_bytes -= self.shapes.pop(key).buffers.size
        return len(self.shapes) < MOST_SHAPES

    def _shape(
        self, key: Hashable, block: Block, streams: Streams | None, arguments: Arguments, tensors: list[Tensor]
    ) -> _Shape | None:
        if key in self.in_this_run and key in self.shapes:
            return self.shapes[key]
        if (shape := self.shapes.pop(key, None)) is None:
            is_usual = all(t.device == tensors[0].device and 0 not in t.stride() for t in tensors)
            if not is_usual or sum(t.nbytes for t in tensors) > MOST_INPUT_BYTES or not self._make_room():
                return None
            shape = _Shape(
                buffers_for(block.module, streams, arguments) if streams else LoneBuffers(arguments, self._scratch),
                block.stack,
            )
        self.shapes[key] = shape  # last, as the one used most recently
        self.in_this_run.add(key)
        return shape

    def _step_aside(self) -> None:
        self.lacks_room = True
        self.release()

    def start_call(self, device: torch.device, placing: Placing | None) -> None:
        """Under dynamic VRAM their pool takes the place of the activations in the plan. Without it, they need memory
        to spare."""
        if not has_graphs(device):
            return
        self._placing = placing
        if not placing and not self.in_this_run and comfy.model_management.get_free_memory(device) < LEAST_FREE_BYTES:
            self._step_aside()

    def _is_available(self) -> bool:
        if self._placing and not self._placing.suits_graphs:
            self._step_aside()
        # A kernel capture has to see which layer launched what.
        return not (self.refusal or self.lacks_room or is_profiling())

    def _replay_again(self, found: _Found, tensors: list[Tensor]) -> Results:
        if self._has_recorded or not self._is_available():  # each turn between the pools waits for the GPU
            return None
        shape, graph = self.shapes.get(found.key), found.graph()
        if shape is None or graph is None or shape is not found.shape():
            return None
        shape.buffers.fill(tensors, checking=False)
        self._turn_to(True, shape.buffers.device)
        graph.replay()
        shape.buffers.write_back(tensors, found.written)
        if shape.sharing:
            shape.sharing.block_queued()
        return shape.buffers.results

    def replay(
        self, block: Block, streams: Streams | None, kind: str, options: Hashable, run: Run, arguments: Arguments,
        nameless: Nameless | None = None, offer: Callable[[Again], None] | None = None,
    ) -> Results:  # fmt: skip
        """The block's results, in buffers that the next block overwrites. None if it has to be called.
        `options` stands for whatever else the call depends on. Without `streams` it is a lone block, and without
        `nameless` it shares no graph. Once it has a graph of its own, `offer` is given the way to replay that."""
        if not self._is_available():
            return None
        tensors: list[Tensor] = []
        if (form := described(arguments, tensors)) is None or not has_graphs(device := tensors[0].device):
            return None
        if (weights := weights_of(block.parts, device)) is None:
            return None
        if (shape := self._shape(key := (block.stack, kind, form), block, streams, arguments, tensors)) is None:
            return None
        call = _Call(block, kind, options, weights, run, tensors, arguments, nameless)
        if recording := shape.graphs.get(call.graph_key):
            found = _Found(key, weakref.ref(shape), weakref.ref(recording.graph), recording.written)
            again = functools.partial(self._replay_again, found)
            attention.sampling().races.update(recording.races)
            if offer:
                offer(again)
            return again(tensors)
        if (
            self._has_recorded
            or not (habits := self.habits.get(call.habit_key))
            or not self._at_a_new_size(shape, call, habits)
        ):
            self._has_recorded = True
            shape.buffers.fill(tensors, checking=True)
            self._turn_to(False, device)
            _on_side_stream(device, lambda: self._call_and_record(shape, call))
        if shape.sharing:
            shape.sharing.block_queued()
        return shape.buffers.results

    def handed_over(self, stack: str, result: Any) -> Any:
        """A last block's result, replayed or not, with no buffer in it: the network may keep it."""
        for shape in self.shapes.values():
            if shape.stack == stack:
                result = mapped(result, shape.buffers.handed_over)
        return result
