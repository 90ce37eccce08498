"""Two video models that take turns, on a machine whose main memory holds a part of them."""

import gc
import itertools
import os
import random
import weakref
from collections import Counter, deque
from concurrent.futures import Future, wait
from types import SimpleNamespace

import comfy.memory_management
import comfy.model_management
import psutil
import pytest
import torch
from architectures import TINY
from comfy_execution.utils import CurrentNodeContext

from comfyui_dyno.nodes.engine.streaming import add_streaming, hand_over, read_ahead, staging, streamer
from comfyui_dyno.nodes.engine.streaming import run as streaming
from comfyui_dyno.nodes.host import file_cache, transfers
from support import pager
from support.profiles import profile

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the pager is modelled for the CPU")

WAN = TINY["wan"].changed(((1, 16, 2, 4, 4),), (1, 4, 4096), num_layers=8)
WEIGHTS = [dict(WAN.weights(seed=seed)) for seed in (0, 1)]
SPARE = 2 << 30  # what the host leaves free when it pins


@pytest.fixture
def machine(monkeypatch):
    """Its card holds six of a model's eight blocks, and its main memory `machine.blocks` pinned blocks."""
    models, cards, loaders, pagers = [WAN.patcher(dict(weights)) for weights in WEIGHTS], [], {}, {}
    expected = [WAN.sample(WAN.patcher(dict(weights)), steps=2) for weights in WEIGHTS]
    memory, serials = comfy.model_management, itertools.count()
    for model in models:
        add_streaming(model)
        cards.append(pager.small_card(monkeypatch, model, 1.0))
        cards[-1].room = 13 * sum(p.nbytes for p in model.model.diffusion_model.blocks[0].parameters()) // 2
        loaders[model.model], pagers[model.model] = memory.load_models_gpu, streaming.pager_of
    machine = SimpleNamespace(models=models, cards=cards, blocks=10, events=[])

    def available():
        size, pinned = max(bundle.size for bundle in staging._noted if bundle.name), cards[-1].pinned
        return SPARE + comfy.memory_management.RAM_CACHE_HEADROOM + machine.blocks * size - sum(pinned.values())

    def load(patchers, **options):
        for model, card in zip(models, cards, strict=True):  # the pager takes all of the other's pages
            if model.model is not patchers[0].model:
                card.vbar.set_watermark(0)
        loaders[patchers[0].model](patchers, **options)

    def prompt(*turns):
        machine.events.clear()
        with CurrentNodeContext(f"prompt {next(serials)}", "sampler"):
            results = [profile(WAN, models[turn], steps=2) for turn in turns]
        assert all(torch.equal(video, expected[turn]) for turn, (video, _) in zip(turns, results, strict=True))
        return [run["memory"]["streaming"] for _, run in results]

    def warm(sources):
        machine.events.append(("warmed", id(sources[0])))
        return Future()

    real_load = streamer.Bundle.load
    monkeypatch.setattr(
        streamer.Bundle,
        "load",
        lambda b, *rest: machine.events.append(("read", id(b.entries[0].source))) or real_load(b, *rest),
    )
    monkeypatch.setattr(file_cache, "warm_in_background", warm)
    monkeypatch.setattr(
        file_cache, "drop_in_background", lambda sources, _: machine.events.append(("dropped", id(sources[0])))
    )
    monkeypatch.setattr(streamer, "read_ahead", read_ahead.ReadAhead())
    monkeypatch.setattr(streaming, "read_ahead", streamer.read_ahead)
    monkeypatch.setattr(staging, "_noted", weakref.WeakKeyDictionary())
    monkeypatch.setattr(staging, "_prompts", deque(maxlen=2))
    monkeypatch.setattr(
        transfers, "psutil", SimpleNamespace(virtual_memory=lambda: SimpleNamespace(available=available()))
    )
    monkeypatch.setattr(comfy.memory_management, "RAM_CACHE_HEADROOM", psutil.virtual_memory().total // 10)
    monkeypatch.setattr(memory, "ensure_pin_budget", lambda size: size + SPARE <= available())
    monkeypatch.setattr(memory, "load_models_gpu", load)
    monkeypatch.setattr(memory, "loaded_models", lambda: models)
    monkeypatch.setattr(hand_over, "is_in_this_prompt", lambda _: True)
    for module in (streaming, hand_over):
        monkeypatch.setattr(module, "pager_of", lambda patcher: pagers[patcher.model](patcher))
    machine.prompt = prompt
    return machine


def without_a_copy(model):
    return sorted(int(b.name.split(".")[1]) for b in model.model.dyno_placement.bundles if b.staged is None)


def test_both_models_get_the_same_share_of_it_from_the_first_prompt_on(machine):
    for _ in range(3):
        machine.prompt(0, 1)
        # Ten copies leave the host its headroom. The blocks without one are those that are first to stay on the card.
        assert [without_a_copy(model) for model in machine.models] == [[1, 2, 4], [1, 2, 4]]
    assert len({source for kind, source in machine.events if kind == "read"}) == 6


def test_nothing_is_read_again_that_would_have_fitted(machine):
    machine.blocks = 16
    machine.prompt(0, 1)
    machine.prompt(0, 1)
    assert machine.events == []


def test_a_model_that_is_no_longer_used_gives_way(machine):
    machine.prompt(0, 1)
    machine.prompt(1)
    assert len(without_a_copy(machine.models[1])) == 3
    machine.prompt(1)
    machine.prompt(1)
    assert len(without_a_copy(machine.models[0])) > 3 and all(kind != "read" for kind, _ in machine.events)


def with_a_cache_of(blocks, machine, monkeypatch):
    size = sum(p.nbytes for p in machine.models[0].model.diffusion_model.blocks[0].parameters())
    monkeypatch.setattr(file_cache, "room", lambda: 1.01 * blocks * size)
    monkeypatch.setattr(file_cache, "OTHER_BYTES", 0)
    monkeypatch.setattr(read_ahead, "LEAST_BYTES", 0)


def test_the_systems_cache_holds_what_comes_next_across_models_and_prompts(machine, monkeypatch):
    with_a_cache_of(4, machine, monkeypatch)  # six blocks have no copy
    machine.prompt(0, 1)
    cached = {source for kind, source in machine.events if kind == "warmed"}
    assert len(cached) == 2  # for the second prompt's start
    for settled in (False, True):
        machine.prompt(0, 1)
        for kind, source in machine.events:
            assert kind != "read" or source in cached or not settled
            cached = cached - {source} if kind == "dropped" else cached | {source}
            assert len(cached) <= 3 or not settled
    assert Counter(kind for kind, _ in machine.events)["dropped"] == 6


@pytest.mark.parametrize(("room", "dropped"), [(4, 12), (12, 0)])
def test_nothing_is_dropped_that_this_prompt_reads_again_or_that_would_fit(machine, monkeypatch, room, dropped):
    machine.blocks = 4  # so twelve blocks have no copy, and most of them are read in each step
    with_a_cache_of(room, machine, monkeypatch)
    for _ in range(3):
        machine.prompt(0, 1)
    drops = [at for at, (kind, _) in enumerate(machine.events) if kind == "dropped"]
    assert len(drops) == dropped
    assert not any(("read", machine.events[at][1]) in machine.events[at:] for at in drops)


def test_a_prompt_runs_after_the_last_ones_blocks_have_been_freed(machine):
    machine.blocks = 16
    machine.prompt(0)
    block = weakref.ref(machine.models[0].model.dyno_placement.bundles[-1])
    del machine.models[0].model.dyno_placement  # as when its loader is given another file
    gc.collect()
    assert block() is None
    machine.prompt(1)


@pytest.mark.parametrize("seed", range(5))
def test_blocks_may_be_freed_pinned_or_refused_between_any_two_fetches(monkeypatch, seed):
    class Block:
        def __init__(self):
            self.size, self.sources = 1 << 29, []
            self.staged, self.was_refused = choose.choice([(True, False), (None, False), (None, True)])

    choose, ahead, prompt = random.Random(seed), read_ahead.ReadAhead(), 0
    monkeypatch.setattr(read_ahead, "current_prompt", lambda: prompt)
    monkeypatch.setattr(file_cache, "room", lambda: 3 << 30)
    blocks, most_asked = [Block() for _ in range(12)], 0
    for _ in range(500):
        prompt += choose.random() < 0.1
        ahead.fetched(choose.choice(blocks), in_every_step=choose.random() < 0.2)
        if choose.random() < 0.1:
            blocks[choose.randrange(12)] = Block()
        if choose.random() < 0.1:
            choose.choice(blocks).__init__()
            ahead.sampler_ended()
        most_asked = max(most_asked, len(ahead.asked))
    assert most_asked == 3  # half of the room


def test_no_read_from_a_file_waits_for_the_block_that_the_gpu_was_just_given(machine, monkeypatch):
    """A ticket is the number of blocks that had been queued. The copy stream works in order."""
    queued, stream, slack = [], [0], []

    class Link(transfers.Link):
        def computed(self):
            return len(queued)

        def copy(self, work, after, pinned_bytes=0):
            stream.append(max(stream[-1], after))
            if not pinned_bytes and len(queued) % 8:  # before a call's first block there is nothing to hide behind
                slack.append(len(queued) - stream[-1])
            work()

    def counted(self, block, proceed, *args, **kwargs):
        return real(
            self, block, lambda *args, **kwargs: queued.append(block) or proceed(*args, **kwargs), *args, **kwargs
        )

    machine.blocks, real = 8, streaming.Run._block
    machine.prompt(0, 1)
    monkeypatch.setattr(streaming.Run, "_block", counted)
    monkeypatch.setattr(streaming, "Link", Link)
    machine.prompt(0, 1)
    assert len(slack) >= 8 and min(slack) >= 1


def test_the_second_models_first_block_is_on_the_card_when_the_first_finishes(machine):
    assert [facts["blocks_found_in_place"] for facts in machine.prompt(0, 1)] == [0, 0]
    first, second = machine.prompt(0, 1)
    assert (first["blocks_found_in_place"], second["blocks_found_in_place"]) == (0, 1)
    assert first["streamed_blocks"] == second["streamed_blocks"]  # it left no room while it ran
    machine.prompt(0)  # a follower that is due gets the slots' pages, and no more
    size, (ended, due) = machine.models[0].model.dyno_placement.bundles[0].size, (card.vbar for card in machine.cards)
    assert due.loaded_size() >= size and ended.loaded_size() + due.loaded_size() <= machine.cards[0].room
    assert not any(pins for card in machine.cards for pins in card.vbar.pins.values())


def test_each_byte_of_a_weight_is_asked_of_its_file_once(monkeypatch):
    asked, weights = [], [torch.zeros(size, dtype=torch.uint8) for size in (10, 4, 7)]
    for weight, offset in zip(weights, (100, 300), strict=False):  # the last is in no file
        place = comfy.memory_management.TensorFileSlice("file", None, offset, len(weight))
        weight.untyped_storage()._comfy_tensor_file_slice = place
    monkeypatch.setattr(file_cache, "_PIECE", 4)
    monkeypatch.setattr(
        file_cache, "_scratch", lambda: SimpleNamespace(read_file_slice=lambda *call: asked.append(call))
    )
    file_cache.warm_in_background(weights).result()
    assert asked == [("file", 100, 4), ("file", 104, 4), ("file", 108, 2), ("file", 300, 4)]


@pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="only some systems can be told to drop pages")
def test_a_large_weight_is_dropped_from_the_cache_once_no_thread_is_reading_it(monkeypatch, tmp_path):
    asked, warming, weights = [], Future(), [torch.zeros(size, dtype=torch.uint8) for size in (1 << 20, 1 << 20, 9)]
    monkeypatch.setattr(os, "posix_fadvise", lambda *call: asked.append((warming.done(), *call)))
    with (tmp_path / "model").open("wb") as file:
        for weight, handle, offset in zip(weights, (file, file.fileno(), file), (8, 1 << 21, 0), strict=True):
            place = comfy.memory_management.TensorFileSlice(handle, None, offset, len(weight))
            weight.untyped_storage()._comfy_tensor_file_slice = place
        dropping = file_cache.drop_in_background(weights, warming)
        assert not wait([dropping], timeout=0.05).done
        warming.set_result(None)
        dropping.result()
        assert asked == [(True, file.fileno(), at, 1 << 20, os.POSIX_FADV_DONTNEED) for at in (8, 1 << 21)]
