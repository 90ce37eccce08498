"""Which server runs what. Each takes a variant of its own, and when none is left it helps with another's runs."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from typing import Any

from ..workflows.graph import Prompt
from .client import Client


@dataclass(eq=False)
class Server:
    client: Client
    node_types: dict[str, Any]
    gpu: str


@dataclass(eq=False)
class Variant:
    name: str
    workflow: Prompt
    waiting: deque[int]  # the numbers of the runs that no server has taken
    gpu: str | None = None
    working: set[Server] = field(default_factory=set)
    failed_on: set[Server] = field(default_factory=set)


@dataclass
class Schedule:
    variants: list[Variant]
    servers: list[Server]

    def _may_run(self, server: Server, variant: Variant) -> bool:
        """Times from two kinds of GPU cannot be pooled, so a variant stays on its kind while one is left."""
        kinds = {other.gpu for other in self.servers if other not in variant.failed_on}
        return server not in variant.failed_on and (variant.gpu == server.gpu or variant.gpu not in kinds)

    def take(self, server: Server) -> Variant | None:
        choices = [variant for variant in self.variants if variant.waiting and self._may_run(server, variant)]
        variant = min(choices, key=lambda variant: len(variant.working) / len(variant.waiting), default=None)
        if variant is not None:
            variant.gpu = server.gpu
            variant.working.add(server)
        return variant

    @property
    def is_busy(self) -> bool:
        """While it is, a server that fails may still hand work back."""
        return any(variant.working for variant in self.variants) or any(
            variant.waiting and self._may_run(server, variant) for variant in self.variants for server in self.servers
        )
