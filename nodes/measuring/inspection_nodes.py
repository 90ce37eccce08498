"""Where these nodes' classes were released. Scripts import them from here."""

from .inspect.nodes import DynoCapture, DynoLayerBench, DynoReplay

__all__ = ["DynoCapture", "DynoLayerBench", "DynoReplay"]
