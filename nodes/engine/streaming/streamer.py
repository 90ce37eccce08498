"""Carries out a plan: fills the resident blocks' pages, and passes the other blocks through a ring of slots."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from ...host import dynamic_vram
from ...host.dynamic_vram import Pager, Span
from ...host.transfers import Link, PinFailed, Pinned, PinRefused, Ticket
from .bundle import Bundle, Place
from .placement import Placement
from .plan import MemoryPlan, streaming_from
from .read_ahead import read_ahead
from .schedule import Schedule
from .staging import note_use, stage


class Streamer:
    """For one run. The copies stay outside the blocks, so compiled code sees only weights that are on the card."""

    def __init__(
        self, patcher: Any, placement: Placement, pager: Pager | None, link: Link, repeats: bool = True
    ) -> None:
        """Unless the network `repeats`, its first blocks are not fetched again after its last."""
        self.repeats = repeats
        self.patcher, self.placement, self.pager, self.link = patcher, placement, pager, link
        self.by_name = {bundle.name: bundle for bundle in placement.bundles}
        self.sizes = [bundle.size for bundle in placement.bundles]
        self.plan, self.most_slots = MemoryPlan(len(self.sizes), 0, 0), 1
        self.schedule = Schedule(placement.order, (), 0)
        self.slots: list[Tensor] = []
        self.slot_span: Span | None = None  # None if they come from the allocator
        self.slot_signature: bytes | None = None  # of their pages, when they were last claimed
        self.slots_are_pinned = False
        self.freed: list[Ticket] = []  # when each slot's last block had run
        self.arrived: list[Ticket] = []
        self.planned = link.computed()  # what was queued before it may have had a slot where a home now is
        self.places: dict[str, Place] = {}
        self.fetched_bytes = self.reclaimed_bytes = 0
        self.fetched: set[Bundle] = set()
        self.unpinned: str | None = None  # why
        self.cannot_pin = False

    @property
    def streamed(self) -> list[Bundle]:
        return self.placement.bundles[self.plan.resident :]

    @property
    def allocated_bytes(self) -> int:
        return 0 if self.slot_span else sum(slot.nbytes for slot in self.slots)

    def _stage(self, bundle: Bundle) -> Pinned | None:
        """A model that fits is fetched once, and needs no copy in main memory. A patcher without dynamic VRAM has
        pinned the weights where they lie."""
        if self.pager is None or self.cannot_pin or not (self.streamed or bundle.fetches):
            return None
        if bundle.was_refused and bundle in self.fetched:  # it asks once in a run
            return None
        try:
            return stage(bundle, self.link.drain)
        except PinRefused as refusal:
            self.unpinned, self.cannot_pin = str(refusal), isinstance(refusal, PinFailed)
            return None

    def _fetch(self, bundle: Bundle, place: Place, after: Ticket) -> Ticket:
        self.fetched_bytes += bundle.size
        staged = bundle.staged
        pinned = self._stage(bundle) if staged is None else None
        self.fetched.add(bundle)

        def load() -> None:
            bundle.load(place, self.patcher, self.link.stream)
            if pinned is not None:  # back from the card, so that no later fetch has to cast or merge
                pinned.bytes.copy_(place.bytes, non_blocking=True)

        if staged is not None:
            arrival = self.link.copy(lambda: place.bytes.copy_(staged.bytes, non_blocking=True), after, bundle.size)
        else:
            arrival = self.link.copy(load, after)
            bundle.staged, bundle.fetches = pinned, bundle.fetches + 1
        read_ahead.fetched(bundle, in_every_step=self.repeats and bundle.name in self.schedule.slot_of)
        return arrival

    def _claim_home(self, bundle: Bundle) -> Place | None:
        """Pins the bundle's pages, and has them filled if they have lost their contents."""
        assert self.pager is not None
        home = self.placement.homes[bundle.name]
        if (signature := self.pager.claim(home.span)) is None:
            return None
        try:
            home.place = home.place or bundle.place_in(self.pager.tensor(home.span))
            if signature != home.signature:
                home.signature = None
                last_read = self.link.computed() if dynamic_vram.host_has_paged_in(bundle.modules) else self.planned
                dynamic_vram.mark_as_overwritten(bundle.modules)
                home.arrival, home.signature = self._fetch(bundle, home.place, last_read), signature
        except BaseException:
            self.pager.unpin(home.span)
            raise
        return home.place

    def send_home(self, bundle: Bundle) -> bool:
        """False if the pager has no room for it."""
        if self.pager is None or self._claim_home(bundle) is None:
            return False
        self.pager.unpin(self.placement.homes[bundle.name].span)
        return True

    def _claim_slots(self, pager: Pager, size: int) -> Tensor | None:
        """In the pages where the streamed blocks would lie. So a plan always has the same addresses, and a block's
        CUDA graph serves in the next run too."""
        homes = [self.placement.homes[bundle.name] for bundle in self.streamed]
        for bundle, home in zip(self.streamed, homes, strict=True):
            home.signature = None
            dynamic_vram.mark_as_overwritten(bundle.modules)
        start = homes[0].span[0]
        pager.keep_up_to(start + size)
        if (signature := pager.claim((start, size))) is None:
            pager.keep_up_to(start)
            return None
        self.slot_span, self.slot_signature, self.slots_are_pinned = (start, size), signature, True
        return pager.tensor(self.slot_span)

    def _make_slots(self, plan: MemoryPlan) -> None:
        self.release()
        self.plan, size, memory = plan, plan.slots * plan.slot_bytes, None
        if self.pager and size:
            memory = self._claim_slots(self.pager, size)
        elif self.pager:
            self.pager.keep_up_to(None)
        if memory is None:  # the pager makes room for the allocator at any cost
            memory = torch.empty(size, dtype=torch.uint8, device=self.link.device)
        self.slots = list(memory.view(plan.slots, plan.slot_bytes))
        self.planned = self.link.computed()
        self.freed, self.arrived = [self.planned] * plan.slots, [None] * plan.slots
        self.schedule = Schedule(
            self.placement.order, {bundle.name for bundle in self.streamed}, plan.slots, self.repeats
        )

    def _give_way(self, bundle: Bundle) -> None:
        """The pager has the last word: it has no room for this block, and so none for those of lower priority."""
        resident = self.placement.bundles.index(bundle)
        self.reclaimed_bytes += sum(self.sizes[resident : self.plan.resident])
        self._make_slots(streaming_from(resident, self.sizes, self.most_slots))

    def _unpin_slots(self) -> None:
        if self.pager and self.slot_span and self.slots_are_pinned:
            self.pager.unpin(self.slot_span)
        self.slots_are_pinned = False

    def _pin_slots(self, pager: Pager, span: Span) -> None:
        if (signature := pager.claim(span)) is not None:
            if signature != self.slot_signature:  # what was fetched ahead is lost
                self.schedule.holds = [None] * len(self.slots)
            self.slot_signature, self.slots_are_pinned = signature, True
        elif resident := self.placement.bundles[: self.plan.resident]:  # the slots have to move down
            homes = self.placement.homes
            self._give_way(next((b for b in resident if not pager.allows(homes[b.name].span)), resident[-1]))
        else:
            self._make_slots(self.plan)

    @contextmanager
    def using_slots(self) -> Iterator[None]:
        """Around a call of the network. Between calls the host counts what the pager could give back, and logs a
        warning for every page that is pinned."""
        try:
            if self.pager and self.slot_span and not self.slots_are_pinned:
                self._pin_slots(self.pager, self.slot_span)
            yield
        finally:
            self._unpin_slots()

    def follow(self, plan: MemoryPlan, most_slots: int, changed_order: bool = False) -> None:
        """Between calls of the network. Resident blocks that are not on the card yet are sent for at once."""
        self.most_slots = plan.slots or most_slots
        note_use(self.placement, self.repeats)
        if plan != self.plan or changed_order or len(self.slots) != plan.slots:
            self._make_slots(plan)
        for name in self.placement.order if self.pager else ():
            bundle = self.by_name.get(name)
            if bundle is None or name in self.schedule.slot_of or bundle.staged is None:
                continue  # from pageable memory a copy holds Python up, so it gains nothing by coming early
            if not self.send_home(bundle):
                self._give_way(bundle)

    def _fetch_into_slot(self, name: str) -> None:
        slot, bundle = self.schedule.slot_of[name], self.by_name[name]
        if name not in self.places:
            self.places[name] = bundle.place_in(self.slots[slot])
        self.schedule.holds[slot] = None
        self.arrived[slot] = self._fetch(bundle, self.places[name], self.freed[slot])
        self.schedule.holds[slot] = name

    def prefetch(self, after: str | None) -> None:
        """Python waits for a block that is read from its file, and for all that the copy stream has to do first. So
        such a block is read while the GPU is at `after`, into memory that `after` does not need."""
        slot_of, coming = self.schedule.slot_of, self.by_name.get(self.schedule.block_after.get(after, ""))
        if coming and coming.was_refused and coming.name not in slot_of:
            self.send_home(coming)
        for name in self.schedule.due_after(after):
            if after and self.by_name[name].was_refused and slot_of[name] == slot_of.get(after):
                break
            self._fetch_into_slot(name)

    @contextmanager
    def at_home(self, bundle: Bundle, lends: bool = True) -> Iterator[bool]:
        """Gives False if the pager has no room for it."""
        if self.pager is None or (place := self._claim_home(bundle)) is None:
            yield False
            return
        home = self.placement.homes[bundle.name]
        try:
            self.link.wait(home.arrival)
            home.arrival = None
            with bundle.lent(place) if lends else nullcontext():
                yield True
        finally:
            self.pager.unpin(home.span)

    @contextmanager
    def _in_slot(self, bundle: Bundle, lends: bool) -> Iterator[None]:
        if not self.schedule.is_fetched(bundle.name):
            self._fetch_into_slot(bundle.name)
        slot = self.schedule.slot_of[bundle.name]
        self.link.wait(self.arrived[slot])
        self.arrived[slot] = None
        try:
            with bundle.lent(self.places[bundle.name]) if lends else nullcontext():
                yield
        finally:
            self.freed[slot] = self.link.computed()

    @contextmanager
    def on_the_card(self, name: str, lends: bool = True) -> Iterator[None]:
        """Around the call of that block. Unless it `lends`, the layers are not told, which is enough for a replay."""
        with ExitStack() as lending:
            if (bundle := self.by_name.get(name)) is not None:
                if name not in self.schedule.slot_of and not lending.enter_context(self.at_home(bundle, lends)):
                    self._give_way(bundle)
                if name in self.schedule.slot_of:
                    lending.enter_context(self._in_slot(bundle, lends))
            yield
        self.prefetch(name)

    def lent(self, name: str) -> AbstractContextManager[None]:
        """Tells the layers of a block that is `on_the_card` and has not been lent."""
        if (bundle := self.by_name.get(name)) is None:
            return nullcontext()
        place = self.places[name] if name in self.schedule.slot_of else self.placement.homes[name].place
        assert place is not None
        return bundle.lent(place)

    def release(self) -> None:
        """No copy is under way afterwards, so nothing can land in memory that has been given back."""
        self.link.drain()
        self._unpin_slots()
        self.slots, self.slot_span, self.places = [], None, {}
        self.schedule = Schedule(self.placement.order, (), 0)
