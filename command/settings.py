"""`--set`: changing a workflow's inputs, and sweeping them."""

from __future__ import annotations

import copy
import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..workflows.errors import UserError
from ..workflows.graph import Prompt, title_of
from ..workflows.node_inputs import Input, declared_inputs
from ..workflows.record import SECRET

_SWITCH = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(("false", "off", "no", "0"), False)


class NoSuchNode(UserError):
    pass


class Setting(NamedTuple):
    node: str
    input: str
    value: Any


def _as_json(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text, parse_constant=str)
    except (ValueError, RecursionError):
        return text


def _number(text: str, whole: bool) -> int | float:
    try:
        number = int(text) if re.fullmatch(r"\s*[-+]?\d+\s*", text) else float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number) or (whole and number % 1):
        raise ValueError("a whole number" if whole else "a number, with a point for decimals")
    return int(number) if whole else number


def _typed(text: str, input: Input | None, present: Any) -> Any:
    """The server would take any word for a switch that is on, and cut 8.7 steps down to 8."""
    kind = input.kind if input else "BOOLEAN" if isinstance(present, bool) else None
    if kind == "STRING":
        return text
    if isinstance(value := _as_json(text), list):  # a link
        return value
    if kind == "BOOLEAN":
        options = input.options if input else {}
        words = {str(options[f"label_{s}"]).lower(): s == "on" for s in ("on", "off") if options.get(f"label_{s}")}
        if (switch := (words | _SWITCH).get(text.strip().lower())) is None:
            raise ValueError("on or off")
        return switch
    if kind in ("INT", "FLOAT"):
        return _number(text, whole=kind == "INT")
    return next((choice for choice in (input.choices if input else ()) if str(choice) == text), value)


def parse_setting(text: str, workflow: Prompt, node_types: dict[str, Any]) -> Setting:
    """NODE is an id, a title or a type. Titles and inputs can both hold dots, so every split is tried."""
    target, equals, value = text.partition("=")  # the value may be a secret, so no message repeats it
    splits = [(target[:at], target[at + 1 :]) for at, character in enumerate(target) if character == "."]
    if not equals or not splits:
        raise UserError(f"--set {target} is not NODE.INPUT=VALUE. For example: --set KSampler.steps=8")
    for name, input in splits:
        ids = [name] if name in workflow else [i for i, n in workflow.items() if name in (title_of(n), n["class_type"])]
        if len(ids) > 1:
            raise UserError(f"--set {target}: nodes {', '.join(ids)} are all called {name}. Use one of those ids.")
        if ids:
            node = workflow[ids[0]]
            declared = declared_inputs(node_types.get(node["class_type"], {}), node["inputs"])
            if input not in (known := declared.keys() | node["inputs"].keys()):
                raise UserError(f"--set {target}: {name} has no input {input}. It has {', '.join(sorted(known))}.")
            try:
                return Setting(ids[0], input, _typed(value, declared.get(input), node["inputs"].get(input)))
            except ValueError as wanted:
                raise UserError(f"--set {target}: the value must be {wanted}.") from None
    nodes = ", ".join(f"{node_id} ({node['class_type']})" for node_id, node in workflow.items())
    raise NoSuchNode(f"--set {target}: the workflow has no node {splits[0][0]}. It has {nodes}.")


def variants_of(workflow: Prompt, settings: Sequence[Setting]) -> Iterator[tuple[str, Prompt]]:
    """A variant for each combination of the inputs that were given several values, named after those."""
    choices: dict[tuple[str, str], list[Setting]] = {}
    for setting in settings:
        choices.setdefault(setting[:2], []).append(setting)

    def name(setting: Setting) -> str:
        hidden = isinstance(setting.value, str) and SECRET.search(setting.input)
        value = f"#{choices[setting[:2]].index(setting) + 1}" if hidden else setting.value
        return f"{setting.node}.{setting.input}={value}"

    for combination in itertools.product(*choices.values()):
        variant = copy.deepcopy(workflow)
        for setting in combination:
            variant[setting.node]["inputs"][setting.input] = setting.value
        yield ", ".join(name(setting) for setting in combination if len(choices[setting[:2]]) > 1), variant
