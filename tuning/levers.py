"""What can be tried on one workflow with one server's nodes, and the edits that each choice stands for."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..workflows.edits import Edit, Insert, SetValue, by_source
from ..workflows.graph import Graph, Socket
from ..workflows.node_inputs import Input, inputs_of
from ..workflows.speed_up import SPEED_UP

# In the order in which their nodes are put in. Dyno Speed Up comes last, so that it sees the others and keeps them.
LEVERS = ("attention", "compile", "vae", "cache", "steps", "products")
THRESHOLDS = (0.005, 0.01, 0.02, 0.03, 0.05, 0.08, 0.12, 0.2, 0.32)
STEP_SHARES = (0.85, 0.7, 0.55, 0.4)
ERROR_SHARES = (0.5, 1.0, 2.0, 4.0)  # of Dyno Attention's own error budget
_WIRED = {
    "attention": ("DynoAttention",),
    "compile": ("DynoCompile", "TorchCompileModel"),
    "cache": ("DynoCache", "EasyCache", "LazyCache"),
}
_STEP_NUMBERS = ("steps", "start_at_step", "end_at_step")
_WHOLE = re.compile(r"[0-9]{1,9}(\.0*)?")  # the server takes 30.0 and "30" too
_TO_THE_END = 1000  # an end_at_step from here up is a way to say "all"


@dataclass(frozen=True)
class Choice:
    lever: str
    label: str
    edits: tuple[Edit, ...] = field(default=(), compare=False)
    lossy: bool = field(default=True, compare=False)

    @property
    def skips(self) -> bool:
        """It saves model calls. So it needs no warm-up, and two such choices would spend one allowance twice."""
        return self.lever in ("cache", "steps")


Ladder = tuple[Choice, ...]  # each is quicker than the last, and further from the original


@dataclass(frozen=True)
class Setting:
    choices: tuple[Choice, ...] = ()

    def only(self, keep: Callable[[Choice], bool]) -> Setting:
        return Setting(tuple(filter(keep, self.choices)))

    def plus(self, new: Choice) -> Setting:
        kept = self.only(lambda old: old.lever != new.lever and not (old.skips and new.skips))
        return Setting(tuple(sorted((*kept.choices, new), key=lambda choice: LEVERS.index(choice.lever))))

    @property
    def edits(self) -> list[Edit]:
        return [edit for choice in self.choices for edit in choice.edits]

    def __str__(self) -> str:
        return " + ".join(choice.label for choice in self.choices) or "original"


ORIGINAL = Setting()


class Menu:
    """`ladders` are in the order in which to try them. `left_out` says what cannot be tried, and why."""

    def __init__(self, graph: Graph, running: set[str], without: Collection[str] = ()) -> None:
        self.graph, self.running, self.without = graph, running, without
        self.models = graph.model_sockets(running)
        self.left_out: list[str] = []
        makers = (self._attention, self._vae, self._compile, self._products, self._cache, self._steps)
        ladders = [ladder for make in makers if make.__name__[1:] not in without for ladder in make() if ladder]
        self.ladders = sorted(ladders, key=lambda ladder: (ladder[0].skips, ladder[0].lossy))

    def _inputs(self, kind: str) -> dict[str, Input]:
        return {input.name: input for input in inputs_of(self.graph.node_types.get(kind, {}))}

    def _bare(self, lever: str) -> list[Socket]:
        """The models that lack this lever. What the user has wired is kept as it is."""

        def has_it(node: str) -> bool:
            if self.graph.kind(node) != SPEED_UP:
                return self.graph.kind(node) in _WIRED.get(lever, ())
            return lever != "cache" or self.graph.value(Socket(node, "quality")) == "draft"

        bare = [socket for socket in self.models if not any(map(has_it, self.graph.model_chain(socket)))]
        if not bare:
            self.left_out.append(f"{lever}: the workflow has its own. Bypass that node to have it tuned.")
        return bare

    def _inserts(self, kind: str, sockets: Iterable[Socket], input: str = "model", **values: Any) -> tuple[Edit, ...]:
        return tuple(Insert(kind, {input: group}, values) for group in by_source(self.graph, sockets))

    def _attention(self) -> Iterator[Ladder]:
        def choice(label: str, lossy: bool = True, **values: Any) -> Choice:
            return Choice("attention", label, self._inserts("DynoAttention", models, **values), lossy)

        if not (models := self._bare("attention")):
            return
        inputs = self._inputs("DynoAttention")
        yield (choice("attention", lossy=False),)
        yield (choice("lossy attention", allow_lossy=True),)
        if "8bit" in inputs["backend"].choices:
            yield (choice("8-bit attention", backend="8bit"),)
        if "sparse" in inputs["backend"].choices:
            budgets = (round(share * inputs["max_error"].options["default"], 3) for share in ERROR_SHARES)
            yield tuple(choice(f"sparse attention {most:g}", backend="sparse", max_error=most) for most in budgets)

    def _vae(self) -> Iterator[Ladder]:
        after = self.graph.downstream(socket.node for socket in self.models) & self.running
        sockets = [
            socket
            for socket in self.graph.sockets((node for node in after if "IMAGE" in self.graph.gives(node)), "VAE")
            if self.graph.kind(self.graph.value(socket)[0]) not in (SPEED_UP, "DynoFastVAE")
        ]
        if sockets:
            yield (Choice("vae", "fast VAE", self._inserts("DynoFastVAE", sockets, "vae"), lossy=False),)

    def _compile(self) -> Iterator[Ladder]:
        if models := self._bare("compile"):
            yield (Choice("compile", "compile", self._inserts("DynoCompile", models), lossy=False),)

    def _products(self) -> Iterator[Ladder]:
        graph = self.graph

        def loaders(socket: Socket) -> list[str]:
            chain = sorted(graph.model_chain(socket))
            return [node for node in chain if graph.kind(node).startswith("Dyno") and "product" in graph.takes(node)]

        ours = list(dict.fromkeys(node for socket in self.models for node in loaders(socket)))
        for product in self._inputs("DynoLoadModel")["product"].choices if ours else ():
            wanted = {"compute": "fast", "product": product}.items()
            edits = tuple(
                SetValue(Socket(node, name), value)
                for node in ours
                for name, value in wanted
                if graph.prompt[node]["inputs"].get(name, "auto") != value and name not in graph.links(node)
            )
            if edits:
                yield (Choice("products", f"{'fast' if product == 'auto' else product} products", edits),)
        # Only Dyno Speed Up gives another loader's model 8-bit products, and it compiles too.
        if SPEED_UP in graph.node_types and "compile" not in self.without:
            others = [socket for socket in self.models if not loaders(socket)]
            if bare := [socket for socket in others if SPEED_UP not in map(graph.kind, graph.model_chain(socket))]:
                yield (Choice("products", "Speed Up at close", self._inserts(SPEED_UP, bare, quality="close")),)

    def _cache(self) -> Iterator[Ladder]:
        if not (models := self._bare("cache")):
            return
        for method in self._inputs("DynoCache")["method"].choices:
            fixed: dict[str, Any] = {"method": method} | ({"corrector": True} if method == "forecast" else {})
            yield tuple(
                Choice("cache", f"{method} {limit:g}", self._inserts("DynoCache", models, **fixed, threshold=limit))
                for limit in THRESHOLDS
            )

    def _step_numbers(self) -> dict[Socket, bool] | None:
        """Where each is typed in, and whether it is a count. Two experts' hand-over must move with their count."""
        graph, found = self.graph, dict[Socket, bool]()
        samplers = {socket.node for socket in self.models}
        for node in graph.prompt:
            if node in self.running and (node in samplers or "SIGMAS" in graph.gives(node)):
                for name in ("step",) if graph.kind(node) == "SplitSigmas" else _STEP_NUMBERS:
                    if name in graph.prompt[node]["inputs"]:
                        origin = graph.origin(Socket(node, name))
                        if origin is None or not _WHOLE.fullmatch(str(graph.value(origin))):
                            return None
                        found[origin] = found.get(origin, False) or name == "steps"
        return found if any(found.values()) else None

    def _steps(self) -> Iterator[Ladder]:
        if (numbers := self._step_numbers()) is None:
            self.left_out.append("steps: their number is computed, or the sigmas are typed in.")
            return
        counts = [socket for socket, is_count in numbers.items() if is_count]
        old = {
            socket: n
            for socket in numbers
            if (n := int(float(self.graph.value(socket)))) > 0 and (socket in counts or n < _TO_THE_END)
        }
        rungs: dict[str, Choice] = {}
        for share in STEP_SHARES:
            new = {socket: max(1, round(share * number)) for socket, number in old.items()}
            # Numbers that fall together would leave a sampler with nothing to do.
            if new != old and len(set(new.values())) == len(set(old.values())):
                label = " and ".join(dict.fromkeys(str(new.get(socket, 0)) for socket in counts))
                label += " step" if label == "1" else " steps"
                rungs.setdefault(label, Choice("steps", label, tuple(SetValue(*pair) for pair in new.items())))
        yield tuple(rungs.values())
