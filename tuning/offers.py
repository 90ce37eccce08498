"""What can be tried on one workflow, and the edits that a setting stands for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

from ..workflows.edits import Edit, Insert, SetValue
from ..workflows.graph import Graph, Socket
from ..workflows.speed_up import SPEED_UP, bare_decoders
from .levers import LEVERS, QUALITIES, STEP_SHARES, Choice, Ladder
from .setting import ORIGINAL, WHOLE, Menu, Setting, acting_parts, distinct

_STEP_NUMBERS = ("steps", "start_at_step", "end_at_step")
_WHOLE_NUMBER = re.compile(r"[0-9]{1,9}(\.0*)?")  # the server takes 30.0 and "30" too
_TO_THE_END = 1000  # an end_at_step from here up is a way to say "all"
_ITS_OWN = "the workflow has its own. Bypass that node to have it tuned"


def _step_numbers(graph: Graph, running: set[str]) -> dict[Socket, bool] | None:
    """Where each is typed in, and whether it is a count. Two experts' hand-over must move with their count."""
    found = dict[Socket, bool]()
    for node in graph.prompt:
        if node in running and (graph.runs_a_model(node) or "SIGMAS" in graph.gives(node)):
            for name in ("step",) if graph.kind(node) == "SplitSigmas" else _STEP_NUMBERS:
                if name in graph.prompt[node]["inputs"]:
                    origin = graph.origin(Socket(node, name))
                    if origin is None or not _WHOLE_NUMBER.fullmatch(str(graph.value(origin))):
                        return None
                    found[origin] = found.get(origin, False) or name == "steps"
    return found if any(found.values()) else None


def _fewer_steps(graph: Graph, numbers: dict[Socket, bool]) -> Ladder:
    counts = [socket for socket, is_count in numbers.items() if is_count]
    given = {socket: int(float(graph.value(socket))) for socket in numbers}
    old = {socket: n for socket, n in given.items() if n > 0 and (numbers[socket] or n < _TO_THE_END)}
    rungs: dict[str, Choice] = {}
    for share in STEP_SHARES:
        new = {socket: max(1, round(share * number)) for socket, number in old.items()}
        # Numbers that fall together would leave a sampler with nothing to do.
        if new != old and len(set(new.values())) == len(set(old.values())):
            label = " and ".join(dict.fromkeys(str(new.get(socket, 0)) for socket in counts))
            label += " step" if label == "1" else " steps"
            rungs.setdefault(label, Choice("steps", label, {"numbers": new}))
    return tuple(rungs.values())


class Offers:
    """Models and VAEs go by the first node that takes each. `obstacles` are the server's, from its first run."""

    def __init__(self, graph: Graph, running: set[str], without: Collection[str] = ()) -> None:
        self.graph, self.without = graph, without
        self.models = {group[0].node: group for group in graph.by_source(graph.lever_sockets(running))}
        sampled = graph.downstream(socket.node for socket in graph.model_sockets(running)) & running
        self.vaes = {group[0].node: group for group in graph.by_source(bare_decoders(graph, sampled))}
        self.obstacles: dict[str, dict[str, dict[str, str]]] = {}  # by kind, by node and by need
        self._numbers = _step_numbers(graph, running)
        speed_ups = graph.of_kinds([SPEED_UP])
        self._wired = {WHOLE: graph.after(speed_ups, "MODEL")}
        for name, lever in LEVERS.items():
            own = [n for n in speed_ups if (graph.value(Socket(n, "quality")) or QUALITIES[0]) in list(lever.speed_up)]
            self._wired[name] = graph.after([*own, *graph.of_kinds([lever.node or "", *lever.rivals])], "MODEL")
        self._loaders = [n for n in graph.prompt if graph.kind(n).startswith("Dyno") and "product" in graph.takes(n)]

    def to_examine(self) -> dict[str, dict[str, Any]]:
        """The link of each model and VAE, by kind and by node."""
        kinds = {"models": self.models, "vaes": self.vaes}
        return {kind: {node: self.graph.value(group[0]) for node, group in of.items()} for kind, of in kinds.items()}

    def _obstacle(self, choice: Choice, node: str) -> str | None:
        if choice.lever != "vae" and self.graph.value(self.models[node][0])[0] in self._wired[choice.lever]:
            return _ITS_OWN
        return self.obstacles.get("vaes" if choice.lever == "vae" else "models", {}).get(node, {}).get(choice.need)

    def _targets(self, choice: Choice) -> list[str]:
        nodes = self.vaes if choice.lever == "vae" else self.models
        return [node for node in nodes if choice.model in ("", node) and not self._obstacle(choice, node)]

    def _loader_edits(self, choice: Choice, models: list[str]) -> list[Edit]:
        graph, chain = self.graph, self.graph.before([self.models[node][0] for node in models], "MODEL")
        return [
            SetValue(Socket(node, name), value)
            for node in self._loaders
            for name, value in choice.inputs.items()
            if node in chain
            and graph.prompt[node]["inputs"].get(name, "auto") != value
            and name not in graph.links(node)
        ]

    def _speed_ups(self) -> Iterator[Setting]:
        """It cannot be told to leave a lever off, so one that would use an unwanted lever is not tried."""
        for quality in QUALITIES:
            parts = acting_parts(quality, lambda choice: bool(self._targets(choice)))
            own = tuple(part for part in parts if part.lever != "vae")
            choice = Choice(WHOLE, f"Speed Up at {quality}", {"quality": quality}, quality != "same", parts=own)
            if own and self._targets(choice) and not any(part.lever in self.without for part in own):
                yield ORIGINAL.plus(choice, *(p for p in parts if p.lever == "vae" and "vae" not in self.without))

    def menu(self, has_seeds: bool) -> Menu:
        ladders, hindered = [], defaultdict(list)
        for name, lever in LEVERS.items():
            for ladder in lever.ladders if name not in self.without else ():
                if targets := self._targets(ladder[0]):
                    ladders += [ladder] if name != "products" or self._loader_edits(ladder[0], targets) else []
                elif node := next(iter(self.vaes if name == "vae" else self.models), None):
                    why = self._obstacle(ladder[0], node)
                    hindered[why].append(name if why == _ITS_OWN else ladder[0].need)
        if "steps" not in self.without:
            if self._numbers is None:
                hindered["their number is computed, or the sigmas are typed in"].append("fewer steps")
            elif ladder := _fewer_steps(self.graph, self._numbers):
                ladders.append(ladder)
        left_out = [
            f"Not tried: {', '.join(dict.fromkeys(what))}: {str(why).rstrip('.')}." for why, what in hindered.items()
        ]
        return Menu(distinct(self._speed_ups()), ladders, list(self.models), has_seeds, left_out)

    def edits(self, setting: Setting) -> list[Edit]:
        """Dyno Speed Up goes in last, so that it sees the others and keeps them."""
        found: list[Edit] = []
        for choice in sorted(setting.choices, key=lambda choice: choice.lever == WHOLE):
            if choice.lever == "steps":
                found += [SetValue(*pair) for pair in choice.inputs["numbers"].items()]
                continue
            taken = [node for node in self._targets(choice) if choice.model or not _has_own(setting, choice, node)]
            if choice.lever == "products":
                found += self._loader_edits(choice, taken)
                continue
            kind = SPEED_UP if choice.lever == WHOLE else str(LEVERS[choice.lever].node)
            input, groups = ("vae", self.vaes) if choice.lever == "vae" else ("model", self.models)
            found += [Insert(kind, {input: groups[node]}, choice.inputs) for node in taken]
        return found


def _has_own(setting: Setting, choice: Choice, node: str) -> bool:
    return any((other.lever, other.model) == (choice.lever, node) for other in setting.choices)
