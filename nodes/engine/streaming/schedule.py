"""When each streamed block is fetched, and into which slot. Plain logic, with no tensors."""

from __future__ import annotations

from collections.abc import Container, Sequence


class Schedule:
    """Blocks are fetched in the order in which they are expected, round and round, as far ahead as the slots allow.
    Any other order of calls is served too, only with waiting."""

    def __init__(self, order: Sequence[str], streamed: Container[str], slots: int, repeats: bool = True) -> None:
        """`order` has every block, resident or not."""
        self.repeats = repeats
        self.ring = [name for name in order if name in streamed]
        self.slot_of = {name: i % slots for i, name in enumerate(self.ring)}
        self.holds: list[str | None] = [None] * slots
        self._next: dict[str | None, int] = {None: 0}
        self.block_after = dict(zip((None, *order), order, strict=False))
        passed = 0
        for name in order:
            passed += name in self.slot_of
            self._next[name] = passed

    def is_fetched(self, name: str) -> bool:
        return self.holds[self.slot_of[name]] == name

    def due_after(self, name: str | None) -> list[str]:
        """The blocks to fetch once this one has been queued to run. None stands for the start of the network."""
        due, spoken_for = [], set()
        for ahead in range(len(self.ring) - (0 if self.repeats else self._next[name])):
            coming = self.ring[(self._next[name] + ahead) % len(self.ring)]
            if self.slot_of[coming] in spoken_for:
                break
            spoken_for.add(self.slot_of[coming])
            if not self.is_fetched(coming):
                due.append(coming)
        return due
