"""Where these nodes' classes were released. Scripts import them from here."""

from .profiler.nodes import DynoProfiler, DynoReport

__all__ = ["DynoProfiler", "DynoReport"]
