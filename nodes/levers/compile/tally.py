"""What the compiled blocks of one sampling run did, and the report's facts and findings from that."""

from __future__ import annotations

from collections import Counter
from typing import Any

import torch

from ....profiling.finding import Finding
from ...blocks.arguments import Arguments
from ...blocks.discovery import Block
from ...host.remedies import remedy_for
from ...kernels.selfcheck import Verdict
from .compiled_kind import CompiledKind, CompileSettings
from .cuda_graphs import Graphs
from .speedup import size_of


class Tally:
    def __init__(self, settings: CompileSettings, graphs: Graphs, device: torch.device) -> None:
        self.settings, self.graphs, self.device = settings, graphs, device
        self.blocks = 0
        self.has_untimed_blocks = False  # as a UNet's convolutional ones are
        self.calls: Counter[CompiledKind] = Counter()
        self.replays: Counter[str] = Counter()
        self.sizes: dict[CompiledKind, int] = {}  # of each one's first call
        self.recompiles: list[str] = []
        self.eager: dict[Block, str] = {}  # blocks that ran uncompiled, and why
        self.slower: set[str] = set()  # kinds that ran uncompiled because that is quicker
        self.not_whole: str | None = None  # why scope = model compiled by block
        self.refusals: dict[str, Verdict] = {}  # of the kernels for convolutional blocks

    def count(self, kind: CompiledKind, arguments: Arguments) -> None:
        self.calls[kind] += 1
        if kind not in self.sizes:
            self.sizes[kind] = size_of(arguments)

    def findings(self) -> list[Finding]:
        tables = self.refusals, *(kind.refusals for kind in self.calls)
        refusals = {name: verdict.refusal for table in tables for name, verdict in table.items()}
        evidence = " ".join(f"The one for {kernel} was tried, and {why}." for kernel, why in refusals.items())
        remedy = "None is needed: the plain code ran, and the picture is the same."
        found = [Finding("fusion_refused", "A fused kernel was not used", evidence, remedy)] if refusals else []
        if self.settings.cuda_graphs and self.graphs.refusal:
            evidence = f"One was tried on a real block, and {self.graphs.refusal.problem}."
            found.append(Finding("cuda_graphs_refused", "CUDA graphs were not used", evidence, remedy))
        elif self.settings.cuda_graphs and self.graphs.lacks_room:
            evidence = "The card is so full that their memory is of more use to the weights and the activations."
            found.append(Finding("cuda_graphs_no_room", "CUDA graphs stepped aside", evidence, remedy))
        if self.eager:
            reasons = Counter(self.eager.values())
            evidence = " ".join(f"{n} of {self.blocks} blocks, because {why}." for why, n in reasons.items())
            remedy = "The picture is right. To have them compiled, bypass that node."
            found.append(Finding("blocks_not_compiled", "Some blocks ran uncompiled", evidence, remedy))
        if self.slower:
            evidence = f"On this GPU {', '.join(sorted(self.slower))} took longer compiled, and so ran uncompiled."
            found.append(Finding("compile_stepped_aside", "Compiling does not pay here", evidence, remedy))
        if self.not_whole:
            title, remedy = "The model was compiled by block, not as one", "Set scope to blocks."
            found.append(Finding("compiled_by_block", title, f"{self.not_whole}.", remedy))
        return found

    def _savings(self) -> dict[str, float]:
        """Over this run. Empty unless every kind of block ran compiled, and was timed at about this size."""
        timed = [
            (kind.speedup, count)
            for kind, count in self.calls.items()
            if kind.speedup and not kind.failure and kind.speedup.holds_for(self.sizes[kind])
        ]
        if not timed or len(timed) < len(self.calls) or self.has_untimed_blocks:
            return {}
        # A replay launches the same kernels, so one that was timed as slower was disturbed.
        replays = sum(max(0.0, self.graphs.saved_ms.get(name, 0.0)) * count for name, count in self.replays.items())
        return {
            "saved_ms": replays + sum(speedup.ms * count for speedup, count in timed),
            "most_saved_ms": replays + sum(speedup.most_ms * count for speedup, count in timed),
            "timed_ms": sum(speedup.compiled_ms * count for speedup, count in timed) - replays,
        }

    def facts(self) -> dict[str, Any]:
        failures = list(dict.fromkeys(kind.failure for kind in self.calls if kind.failure))
        return self._savings() | {
            "replayed_blocks": self.replays.total(),
            "owner": next(iter(self.calls), None),
            "has_breaks": any(kind.has_breaks for kind in self.calls),
            "recompiles": self.recompiles,
            "fallbacks": failures,
            "remedy": remedy_for(failures[0], self.device) if failures else None,
            "total_ms": sum(kind.total_ms for kind in self.calls),
        }
