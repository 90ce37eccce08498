"""Where these nodes' classes were released. Scripts import them from here."""

from ..making.nodes import DynoQuantize
from .loader_nodes import DynoLoadModel, DynoLoadTextEncoder

__all__ = ["DynoLoadModel", "DynoLoadTextEncoder", "DynoQuantize"]
