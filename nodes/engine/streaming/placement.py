"""What outlasts a run: one network's bundles, where each may lie on the card, and what its sizes have needed."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

from torch.nn import Module

from ...blocks.discovery import Block, main_stacks
from ...host import dynamic_vram
from ...host.dynamic_vram import Pager, Span
from ...host.transfers import Ticket
from .bundle import Bundle, Place, is_offloaded
from .plan import priority

OUTSIDE = ""  # the name of the bundle of all that is in no block


@dataclass
class Home:
    """A bundle's own addresses under dynamic VRAM."""

    span: Span
    place: Place | None = None
    signature: bytes | None = None  # of the pages when they were filled
    arrival: Ticket = None


@dataclass
class Needs:
    """Of one size of latent."""

    activations: int | None = None
    reclaimed: int = 0  # what the pager took back from a plan that left room for those


@dataclass
class Placement:
    bundles: list[Bundle] = field(default_factory=list)  # in order of priority
    outside: Bundle | None = None
    homes: dict[str, Home] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)  # in which the blocks last ran
    needs: dict[Hashable, Needs] = field(default_factory=dict)
    squeeze: int = 0  # how often the run that failed last ran out of memory
    laid_out: object = None
    followed_by: Callable[[], Any] | None = None  # gives the model that sampled after this one, if that is alive

    def __deepcopy__(self, _: Any) -> Placement:
        return Placement()

    @property
    def every_bundle(self) -> list[Bundle]:
        return [self.outside, *self.bundles] if self.outside else self.bundles

    @property
    def modules_merged_once(self) -> set[Module]:
        """Those whose LoRAs are in bytes that stay on the card, or in a pinned copy."""
        at_home = {name for name, home in self.homes.items() if home.signature}
        return {module for b in self.every_bundle if b.staged or b.name in at_home for module in b.modules}

    @property
    def outside_bytes(self) -> int:
        return self.outside.size if self.outside else 0

    def _bundle(self, blocks: list[Block], paths: dict[Module, str]) -> None:
        """Takes each block's modules out of `paths`."""
        skippable = {block for stack in main_stacks(blocks) for block in stack[1:]}
        ranked = [blocks[i] for i in priority([block not in skippable for block in blocks])]
        held = {block.name: {paths.pop(part): part for part in block.parts if part in paths} for block in ranked}
        self.bundles = [Bundle(name, modules) for name, modules in held.items() if modules]
        known = [name for name in self.order if name in held]
        self.order = list(dict.fromkeys([*known, *(block.name for block in blocks)]))

    def _lay_out(self, pager: Pager, blocks: list[Block], paths: dict[Module, str]) -> bool:
        wanted = id(pager.vbar), list(map(dynamic_vram.span_of, paths)), [block.name for block in blocks]
        if wanted == self.laid_out and all(bundle.is_current for bundle in self.every_bundle):
            return True
        modules, self.laid_out = list(paths), None
        self._bundle(blocks, paths)
        self.outside = Bundle(OUTSIDE, {path: module for module, path in paths.items()})
        if any(b.size != sum(dynamic_vram.paged_size(m) or 0 for m in b.modules) for b in self.every_bundle):
            return False  # a newer host keeps more there than we know of
        spans = pager.lay_out([bundle.modules for bundle in self.every_bundle])
        self.homes = {bundle.name: Home(span) for bundle, span in zip(self.every_bundle, spans, strict=True)}
        self.laid_out = wanted[0], list(map(dynamic_vram.span_of, modules)), wanted[2]
        return True

    def update(self, patcher: Any, pager: Pager | None, blocks: list[Block]) -> bool:
        """As a run starts. False if there is nothing to place."""
        named = patcher.model.named_modules()
        if pager is None:
            self._bundle(blocks, {m: path for path, m in named if is_offloaded(m, patcher.load_device)})
            self.outside, self.homes, self.laid_out = None, {}, None
        elif not self._lay_out(pager, blocks, {m: path for path, m in named if dynamic_vram.paged_size(m)}):
            return False
        for bundle in self.every_bundle:
            outdated = bundle.follow(patcher) or dynamic_vram.host_has_paged_in(bundle.modules)
            if outdated and bundle.name in self.homes:
                self.homes[bundle.name].signature = None
        return pager is not None or bool(self.bundles)


def placement_of(patcher: Any) -> Placement:
    return vars(patcher.model).setdefault("dyno_placement", Placement())


def unstage_on_detach(patcher: Any, unpatch_all: bool) -> None:
    for bundle in placement_of(patcher).every_bundle if unpatch_all else ():
        bundle.unstage()
