"""A setting is some choices of levers, and a menu is what one search may try."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from .levers import LEVERS, Choice, Ladder

WHOLE = "speed up"  # Dyno Speed Up as one lever. It keeps any other that is wired before it
_ORDER = (WHOLE, *LEVERS)


@dataclass(frozen=True)
class Setting:
    choices: tuple[Choice, ...] = ()

    def only(self, keep: Callable[[Choice], bool]) -> Setting:
        return Setting(tuple(filter(keep, self.choices)))

    def plus(self, *more: Choice) -> Setting:
        choices = list(self.choices)
        for new in more:
            choices = [old for old in choices if not _gives_way(old, new)] + [new]
        return Setting(tuple(sorted(choices, key=lambda choice: (_ORDER.index(choice.lever), choice.model))))

    @property
    def parts(self) -> list[Choice]:
        """With Dyno Speed Up taken apart."""
        return [part for choice in self.choices for part in choice.parts or [choice]]

    @property
    def is_exact(self) -> bool:
        """It changes only rounding."""
        return not any(part.lossy for part in self.parts)

    @property
    def skips(self) -> bool:
        return any(part.skips for part in self.parts)

    def __str__(self) -> str:
        return " + ".join(map(str, self.choices)) or "original"


def _gives_way(old: Choice, new: Choice) -> bool:
    if old.lever == new.lever:
        return new.model in ("", old.model)
    return old.skips and new.skips


ORIGINAL = Setting()


def acting_parts(quality: str, acts: Callable[[Choice], bool]) -> list[Choice]:
    """What Dyno Speed Up turns on. Where a lever cannot act at this quality, it is as at the next gentler one."""
    found = []
    for lever in LEVERS.values():
        qualities = list(lever.speed_up)
        allowed = qualities[: qualities.index(quality) + 1] if quality in qualities else []
        found += [choice for choice in map(lever.speed_up.__getitem__, allowed) if acts(choice)][-1:]
    return found


def distinct(settings: Iterable[Setting]) -> list[Setting]:
    """The first of those that do the same."""
    found: dict[tuple[Choice, ...], Setting] = {(): ORIGINAL}
    for setting in settings:
        found.setdefault(tuple(setting.parts), setting)
    return list(found.values())[1:]


@dataclass
class Menu:
    speed_ups: Sequence[Setting] = ()  # Dyno Speed Up's own settings, the gentlest first
    ladders: Sequence[Ladder] = ()
    models: Sequence[str] = ()  # each can have a choice of its own
    has_seeds: bool = True
    left_out: list[str] = field(default_factory=list)  # what cannot be tried, and why
