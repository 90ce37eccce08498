"""Where these nodes' classes were released. Scripts import them from here."""

from .attention.node import DynoAttention
from .cache.node import DynoCache
from .compile.node import DynoCompile

__all__ = ["DynoAttention", "DynoCache", "DynoCompile"]
