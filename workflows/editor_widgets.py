"""The editor saves a node's values as a bare list. This gives each its input's name, as the editor does on loading."""

from __future__ import annotations

import datetime
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

from .node_inputs import DYNAMIC_COMBO, Input, inputs_of

# The types that the editor gives a widget, each with the value that it starts from.
_WIDGETS: dict[str, Any] = {"INT": 0, "FLOAT": 0, "BOOLEAN": False, "COMBO": None, DYNAMIC_COMBO: None}
_WIDGETS |= dict.fromkeys(("STRING", "MARKDOWN", "TEXTAREA", "PAINTER"), "") | {"IMAGECOMPARE": ["", ""]}
_WIDGETS |= dict.fromkeys(("COLOR", "COLORS", "BOUNDING_BOX", "BOUNDING_BOXES", "CURVE", "RANGE"))


def _kind(input: Input) -> str:
    return input.options.get("widgetType") or input.kind


def has_widget(input: Input) -> bool:
    return _kind(input) in _WIDGETS and not input.options.get("forceInput")


def _default(input: Input) -> Any:
    return input.options.get("default", next(iter(input.choices), _WIDGETS.get(_kind(input))))


def _has_control(input: Input) -> bool:
    """A second widget, which says how the value changes after each run."""
    control = input.options.get("control_after_generate")
    return bool(_kind(input) == "INT" and input.name in ("seed", "noise_seed") if control is None else control)


def _read(inputs: Iterable[Input], saved: deque[Any] | dict[str, Any], found: dict[str, tuple[Input, Any]]) -> None:
    for input in filter(has_widget, inputs):
        if isinstance(saved, dict):  # as some packs save them
            value = saved.get(input.name, _default(input))
        else:
            value = saved.popleft() if saved else _default(input)
            if _has_control(input) and saved:
                saved.popleft()
                if _kind(input) == "COMBO" and saved:
                    saved.popleft()  # the control's filter
        if value is None and input.choices:
            value = input.choices[0]
        found[input.name] = input, value
        _read(input.inputs_for(value), saved, found)


def named_values(node_type: dict[str, Any], saved: Any) -> tuple[dict[str, tuple[Input, Any]], list[Any]]:
    """Each widget's input and value, and the values that were left over."""
    inputs = list(inputs_of(node_type))
    if not isinstance(saved, dict):
        saved = list(saved or ())
        # An older editor kept a value for each input that must be linked, too.
        places = [
            forced and not control
            for input in inputs
            if (forced := bool(input.options.get("forceInput"))) or has_widget(input)
            for control in range(1 + bool(input.options.get("control_after_generate")))
        ]
        if len(places) == len(saved):
            saved = [value for value, forced in zip(saved, places, strict=True) if not forced]
        saved = deque(saved)
    found: dict[str, tuple[Input, Any]] = {}
    _read(inputs, saved, found)
    return found, [] if isinstance(saved, dict) else list(saved)


def fits(input: Input, value: Any) -> bool:
    """One that does not shows that the values have slipped: a pack's own script added a widget, or the node changed."""
    if _kind(input) in ("INT", "FLOAT"):
        return isinstance(value, (int, float)) or bool(re.fullmatch(r"[-+.\de]+", str(value)))
    if _kind(input) == "BOOLEAN":
        return not isinstance(value, (str, list, dict)) or value == ""
    return True


def _first_choices(text: str) -> str:
    """Of each {a|b} the editor takes one at random. Runs that are compared need the same, so this takes the first."""
    kept: list[str] = []
    passed_over: list[bool] = []  # for each open brace, whether its first choice has ended
    for token in re.findall(r"\\.|.", re.sub(r"/\*.*?\*/|//[^\n]*", "", text, flags=re.DOTALL), re.DOTALL):
        if token == "{":
            passed_over.append(bool(passed_over and passed_over[-1]))
        elif token == "}" and passed_over:
            passed_over.pop()
        elif token == "|" and passed_over:
            passed_over[-1] = True
        elif not (passed_over and passed_over[-1]):
            kept.append(token[1] if token in ("\\{", "\\}", "\\|") else token)
    return "".join(kept)


def _dated(text: str) -> str:
    now = datetime.datetime.now()
    parts = {"d": now.day, "M": now.month, "h": now.hour, "m": now.minute, "s": now.second}

    def part(found: re.Match[str]) -> str:
        letters = found[0]
        return str(now.year)[-len(letters) :] if letters[0] == "y" else f"{parts[letters[0]]:0{len(letters)}}"

    return re.sub(r"%date:([^%]*)%", lambda date: re.sub(r"yyyy|yy|dd?|MM?|hh?|mm?|ss?", part, date[1]), text)


def as_sent(input: Input, value: Any) -> Any:
    if isinstance(value, str) and input.options.get("dynamicPrompts"):
        return _first_choices(value)
    if isinstance(value, str) and input.name == "filename_prefix":
        return _dated(value)
    if isinstance(value, list) and _kind(input) == "CURVE":
        return {"__type__": "CURVE", "__value__": value}
    return wrapped(value)


def wrapped(value: Any) -> Any:
    return {"__value__": value} if isinstance(value, list) else value  # a bare list is a link
