"""Where these nodes' classes were released. Scripts import them from here."""

from .compare.nodes import DynoCompare, DynoPreset, DynoTune

__all__ = ["DynoCompare", "DynoPreset", "DynoTune"]
