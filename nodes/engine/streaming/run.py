"""One sampling run: measures the activations, plans the memory, and hooks the streamer to the blocks."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP, WrappersMP

from ...blocks.arguments import by_name, options_in, outer_tensors
from ...blocks.discovery import Block, find_blocks, is_unet
from ...blocks.hooks import Depth, around_blocks, around_network
from ...host import facts, other_packs
from ...host.allocator import give_back_memory, used_and_held
from ...host.dynamic_vram import Pager, pager_of
from ...host.faults import is_out_of_memory
from ...host.journal import journal_of
from ...host.malloc_graph import sample_without_comfy_compiler
from ...host.preparing import prepare_once
from ...host.torch_internals import tree_map
from ...host.transfers import Link
from ...host.wrappers import latent_shape_of, network_of, options_of, set_callback, wrap_model_calls
from . import feed_forward
from .bundle import Bundle
from .findings import streaming_findings
from .hand_over import hand_over, note_turn
from .placement import Needs, Placement, placement_of, unstage_on_detach
from .plan import GUESSED_ACTIVATIONS, SLOTS, make_plan, streaming_from
from .read_ahead import read_ahead
from .streamer import Streamer

KEY = "dyno.streaming"
REPLAN_BYTES = 64 << 20  # a smaller change in the activations is not worth a new plan
MOST_RETRIES = 3
MOST_SIZES = 64


class Run:
    def __init__(self, patcher: Any, placement: Placement, pager: Pager | None, blocks: list[Block]) -> None:
        self.patcher, self.placement, self.pager, self.blocks = patcher, placement, pager, blocks
        self.network, self.device = network_of(patcher), patcher.load_device
        profiled = getattr(patcher.model, "dyno_journal", None) is not None
        self.streamer = Streamer(patcher, placement, pager, Link(self.device, profiled))
        self.feed_forwards: dict[Block, list[feed_forward.FeedForward]] = {}
        self.needs: Needs | None = None
        self.planned_for: int | None = None  # bytes of activations; None if a new plan is due
        self.room: int | None = None
        self.peak: int | None = None  # None until the allocator has been rid of the first call's checks and trials
        self.squeeze, self.retries, self.calls, self.chunks = placement.squeeze, 0, 0, 1
        self.called: list[str] = []
        self.reordered = self.is_whole = self.is_video = False
        # A UNet has dozens of small layers between its blocks, which the host would page one by one.
        self.between = placement.outside if is_unet(blocks) and placement.outside_bytes else None

    @property
    def is_streaming(self) -> bool:
        return bool(self.streamer.streamed)

    @property
    def suits_graphs(self) -> bool:
        """CUDA graphs need weights that keep their addresses, and a plan that has room for the activations."""
        is_steady = self.pager is not None and (self.streamer.slot_span is not None or not self.is_streaming)
        return is_steady and not self.squeeze and self.chunks == 1

    @property
    def addresses(self) -> object:
        """The same object for as long as every block keeps its place."""
        return self.streamer.schedule

    def only_on_the_card(self, block: Block) -> AbstractContextManager[None]:
        """Around a replay that does not pass through this run's hook."""
        self.called.append(block.name)
        return self.streamer.on_the_card(block.name, lends=False)

    def clear_room_for_graphs(self) -> None:
        if self.pager is not None:
            self.pager.clear(self.planned_for or 0)

    def _plan(self, activations: int) -> None:
        streamer, slots = self.streamer, max(1, SLOTS - self.squeeze)
        if self.pager is None:  # the host has chosen what is resident
            self.room = comfy.model_management.get_free_memory(self.device) + streamer.allocated_bytes
            plan = streaming_from(0, streamer.sizes, slots)
        else:
            self.room = self.pager.room() + streamer.allocated_bytes
            plan = make_plan(streamer.sizes, self._room_for_blocks(activations) >> self.squeeze, slots)
        if activations != self.planned_for:  # what the pager took from a wrong guess says nothing of this plan
            streamer.reclaimed_bytes = 0
        self.planned_for = activations
        streamer.follow(plan, slots, self.reordered)
        self.reordered = False

    def _room_for_blocks(self, activations: int) -> int:
        assert self.room is not None and self.needs is not None
        return self.room - self.placement.outside_bytes - activations - self.needs.reclaimed

    def _needs_of(self, shape: tuple[int, ...]) -> Needs:
        known = self.placement.needs
        if shape not in known and len(known) >= MOST_SIZES:
            del known[next(iter(known))]
        return known.setdefault(shape, Needs())

    def _block(self, block: Block, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_whole:
            return proceed(*args, **kwargs)
        self.called.append(block.name)
        with self.streamer.on_the_card(block.name):
            if not self.is_streaming and not self.squeeze:
                return proceed(*args, **kwargs)
            if block not in self.feed_forwards:
                self.feed_forwards[block] = feed_forward.feed_forwards(block.module)
            found, streams = self.feed_forwards[block], outer_tensors((args, kwargs))
            fitting = [t for t in streams if t.ndim > 1 and any(t.shape[-1] == ff.width for ff in found)]
            # Half of the card is left to the streams, attention and the slots.
            most_bytes = (self.room or 0) // 2 >> 2 * self.squeeze
            chunks = max((feed_forward.chunks_for(found, stream, most_bytes) for stream in fitting), default=1)
            self.chunks = max(self.chunks, chunks)
            with feed_forward.chunked(found, chunks):
                return proceed(*args, **kwargs)

    def _network(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        assert self.needs is not None
        options_in(self.network, (args, kwargs))["prefetch_dynamic_vbars"] = False  # it would fetch each block again
        if self.is_streaming and self.calls and self.peak is None:
            give_back_memory(self.device)
            self.peak = 0
        wanted = GUESSED_ACTIVATIONS if self.needs.activations is None else self.needs.activations
        with self.streamer.using_slots(), around_blocks(self.blocks, Depth.STREAMING, self._block):
            if self.planned_for is None or self.reordered or abs(wanted - self.planned_for) > REPLAN_BYTES:
                self._plan(wanted)
            self.streamer.prefetch(None)
            before, self.called = used_and_held(self.device)[0] if self.peak is not None else 0, []
            with self.streamer.at_home(self.between) if self.between else ExitStack():
                result = proceed(*args, **kwargs)
        self.calls += 1
        self._learn(before)
        return result

    def _learn(self, in_use_before: int) -> None:
        assert self.needs is not None
        order, called = self.placement.order, list(dict.fromkeys(self.called))
        if called != [name for name in order if name in set(called)]:
            self.placement.order, self.reordered = list(dict.fromkeys([*called, *order])), self.is_streaming
        if self.peak is not None and 2 * len(called) > len(self.blocks):  # a cached step needs less
            self.peak = max(self.peak, used_and_held(self.device)[1] - in_use_before)
            # Replayed blocks need a little less than called ones. A plan for that would have them recorded again.
            if not self.peak <= (self.needs.activations or 0) < 2 * self.peak:
                self.needs.activations = self.peak

    def _not_lent(self) -> list[Bundle]:
        return [bundle for bundle in self.placement.every_bundle if bundle.size and bundle is not self.between]

    def holds_everything(self) -> bool:
        """Whether `everything_in_place` can be had, for a network that is compiled as one."""
        if self.pager is None or self.is_streaming:
            return False
        with ExitStack() as claims:
            return all(claims.enter_context(self.streamer.at_home(b)) for b in self._not_lent())

    @contextmanager
    def everything_in_place(self) -> Iterator[None]:
        with ExitStack() as claims:
            if not all(claims.enter_context(self.streamer.at_home(b)) for b in self._not_lent()):
                raise torch.OutOfMemoryError("The model's weights no longer fit on the card.")
            self.is_whole = True
            claims.callback(setattr, self, "is_whole", False)
            yield

    def _can_be_repeated(self, executor: Any, options: dict[str, Any]) -> bool:
        inner = executor.wrappers[executor.idx + 1 :]
        return all(map(other_packs.is_dynos, inner)) and not other_packs.inside_network(self.network, options)

    def model_call(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        if executor.class_obj is not self.patcher.model:  # a copy on another GPU
            return executor(*args, **kwargs)
        self.needs = self.needs or self._needs_of(tuple(args[0].shape))
        self.is_video = math.prod(latent_shape_of(args, kwargs)[2:-2]) > 1
        while True:
            # A UNet takes the ControlNet's residuals out of their lists.
            own = (*args[:4], tree_map(lambda leaf: leaf, args[4]), *args[5:]) if len(args) > 4 else args
            try:
                with around_network(self.network, Depth.STREAMING, self._network):
                    return executor(*own, **kwargs)
            except Exception as fault:
                if not is_out_of_memory(fault) or self.squeeze >= MOST_RETRIES:
                    raise
                self.squeeze += 1
                if not self._can_be_repeated(executor, options_of(args, kwargs)):
                    self.placement.squeeze = self.squeeze  # for when the user queues it again
                    raise
            logging.warning("Dyno: the GPU ran out of memory. Trying again with fewer weights on it.")
            self.retries, self.planned_for, self.peak = self.retries + 1, None, None
            self.streamer.release()
            give_back_memory(self.device)

    def control_call(self, proceed: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.needs = self.needs or self._needs_of(tuple(by_name(self.network, (args, kwargs))["x"].shape))
        return self._network(proceed, *args, **kwargs)

    def finish(self) -> None:
        streamer, needs, journal = self.streamer, self.needs, journal_of(self.patcher.model)
        streamer.release()
        read_ahead.sampler_ended()
        if needs is None or self.room is None or not (self.is_streaming or self.retries or self.chunks > 1):
            return
        if needs.activations is not None and abs(needs.activations - (self.planned_for or 0)) <= REPLAN_BYTES:
            # The pager counts the allocator's idle memory as taken, so it can ask for up to twice the activations.
            needs.reclaimed = min(needs.activations, needs.reclaimed + streamer.reclaimed_bytes)
        streamed, size = sum(bundle.size for bundle in streamer.streamed), self.patcher.model_size()
        journal.streaming = streamer.link.figures() | {
            "blocks": len(self.blocks),
            "streamed_blocks": len(streamer.streamed),
            "resident_bytes": max(0, size - streamed),
            "streamed_bytes": streamed,
            "fetched_bytes": streamer.fetched_bytes,
            "blocks_found_in_place": sum(b.name in self.called for b in {*self.placement.bundles} - streamer.fetched),
            "pinned": not streamer.unpinned if self.pager else comfy.model_management.MAX_PINNED_MEMORY > 0,
            "activation_bytes": needs.activations,
            "feed_forward_chunks": self.chunks,
        }
        would_fit = size - sum(streamer.sizes) + self._room_for_blocks(self.planned_for or 0) if self.pager else None
        unpacked = journal.settings.get("loader", {}).get("keep_unpacked", False)
        journal.findings += streaming_findings(journal.streaming, would_fit, streamer.unpinned, self.retries, unpacked)


def run_of(model: Any) -> Run | None:
    """The run that is placing the weights of this patcher's model now."""
    return vars(model).get("dyno_streaming")


def _start(patcher: Any) -> Run | None:
    # Weight hooks change the weights between model calls, and the stock compile node's graph would hold the blocks.
    if patcher.hook_patches or facts.compile_wrapper(patcher):
        return None
    placement, pager = placement_of(patcher), pager_of(patcher)
    if pager is None and not patcher.model.model_lowvram:
        return None
    blocks = find_blocks(network_of(patcher))
    if not placement.update(patcher, pager, blocks):
        return None
    run, placement.squeeze = Run(patcher, placement, pager, blocks), 0
    return run


@contextmanager
def _placing(patcher: Any) -> Iterator[Run | None]:
    model = patcher.model
    if run_of(model) is not None or (run := _start(patcher)) is None:
        yield None
        return
    vars(model)["dyno_streaming"] = run
    try:
        yield run
    finally:
        del vars(model)["dyno_streaming"]
        run.finish()
        if run.pager is None:
            run.placement.bundles = []  # the host is free to move these tensors now


@contextmanager
def placing_controlnet(patcher: Any) -> Iterator[None]:
    """For a sampling run. The host calls a ControlNet's network directly, through none of its patcher's wrappers."""
    set_callback(patcher, CallbacksMP.ON_DETACH, KEY, unstage_on_detach)
    with ExitStack() as hooks:
        if run := hooks.enter_context(_placing(patcher)):
            hooks.enter_context(around_network(run.network, Depth.STREAMING, run.control_call))
        yield


def _sample(executor: Any, guider: Any, sigmas: Any, extra_args: dict[str, Any], *rest: Any, **more: Any) -> Any:
    with _placing(guider.model_patcher) as run:
        if run:
            note_turn(guider.model_patcher.model)
            wrap_model_calls(extra_args, KEY, run.model_call)
        samples = executor(guider, sigmas, extra_args, *rest, **more)
        if run and run.is_video:
            hand_over(run.streamer)
        return samples


def add_streaming(patcher: Any) -> None:
    if not patcher.get_wrappers(WrappersMP.SAMPLER_SAMPLE, KEY):
        patcher.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, KEY, _sample)
        patcher.add_callback_with_key(CallbacksMP.ON_DETACH, KEY, unstage_on_detach)
        prepare_once(patcher)
        sample_without_comfy_compiler(patcher)
