"""A node's values as the editor saves them: by name, and as a bare list. It restores the names where there are any."""

from __future__ import annotations

import datetime
import re
from collections import deque
from collections.abc import Iterable
from typing import Any

from .node_inputs import DYNAMIC_COMBO, DYNAMIC_GROUP, Input, inputs_of

LISTED, NAMED = "widgets_values", "widgets_values_named"
# The types that the editor gives a widget, each with the value that it starts from.
_WIDGETS: dict[str, Any] = {"INT": 0, "FLOAT": 0, "BOOLEAN": False, "COMBO": None, DYNAMIC_COMBO: None}
_WIDGETS |= dict.fromkeys(("STRING", "MARKDOWN", "TEXTAREA", "PAINTER"), "") | {"IMAGECOMPARE": ["", ""]}
_WIDGETS |= dict.fromkeys(("COLOR", "COLORS", "BOUNDING_BOX", "BOUNDING_BOXES", "CURVE", "RANGE"))
_WIDGETS |= {DYNAMIC_GROUP: 0, "COMPOSITOR": {}, "VIDEO_CONCAT": {"order": []}, "LIGHT_INFO_PREVIEW": []}
_WIDGETS["VIDEO_EDIT"] = {"trim": {"start_time": 0, "duration": 0}, "crop": {"x": 0, "y": 0, "width": 0, "height": 0}}
# The editor's own widgets, which no node reads: how a number changes after each run, buttons and previews.
_CONTROLS = ("fixed", "increment", "decrement", "randomize", "increment-wrap")
_BUTTONS = ("image", "upload", "video", "audio")
_NOT_FOR_THE_NODE = re.compile(r"control_(after_generate|filter_list)|upload|audioUI|preview", re.IGNORECASE)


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


def _without_linked(inputs: list[Input], saved: list[Any]) -> list[Any]:
    """An older editor kept a value for each input that must be linked, too."""
    places = [
        forced and not control
        for input in inputs
        if (forced := bool(input.options.get("forceInput"))) or has_widget(input)
        for control in range(1 + bool(input.options.get("control_after_generate")))
    ]
    if len(places) != len(saved) or any(input.kind == DYNAMIC_GROUP for input in inputs):
        return saved
    return [value for value, forced in zip(saved, places, strict=True) if not forced]


class Widgets:
    """`values` has each widget's input and value. `left_over` has what is no input's, by name or by place."""

    def __init__(self, node_type: dict[str, Any], saved: Any) -> None:
        inputs = list(inputs_of(node_type))
        self.values: dict[str, tuple[Input, Any]] = {}
        self.listed: list[Any] = []  # all of them, as an editor with these nodes would list them
        self.places: dict[str, int] = {}
        self._named = dict(saved) if isinstance(saved, dict) else None
        self._waiting = deque(_without_linked(inputs, list(saved or ())) if self._named is None else ())
        self._read(inputs)
        self.left_over: dict[Any, Any] = self._named or dict(enumerate(self._waiting, len(self.listed)))
        self.listed += self._waiting

    def _next(self, default: Any) -> Any:
        self.listed.append(self._waiting.popleft() if self._waiting else default)
        return self.listed[-1]

    def _read(self, inputs: Iterable[Input]) -> None:
        for input in inputs:
            # A value with an input's name is that input's, even where its type of widget is newer than this file.
            if not has_widget(input) and (input.options.get("forceInput") or input.name not in (self._named or ())):
                continue
            self.places[input.name] = len(self.listed)
            value = self._next(self._named.pop(input.name, _default(input)) if self._named else _default(input))
            if _has_control(input):
                self._next("fixed")
                if _kind(input) == "COMBO":
                    self._next("")  # the control's filter
            if value is None and input.choices:
                value = input.choices[0]
            self.values[input.name] = input, value
            self._read(input.inputs_for(value))

    def unplaced(self) -> dict[Any, Any]:
        """Of those that are left over, all that could matter."""
        return {
            key: value
            for key, value in self.left_over.items()
            if value not in (None, "", [], {}, *_CONTROLS, *_BUTTONS) and not _NOT_FOR_THE_NODE.search(str(key))
        }


def restored(node_type: dict[str, Any], node: dict[str, Any]) -> Widgets:
    saved = node.get(NAMED) if isinstance(node.get(NAMED), dict) else node.get(LISTED)
    if isinstance(saved, list) and (names := node_type.get("fallbackWidgetsValuesNames")):  # their order has changed
        saved = dict(zip(names, saved, strict=False))
    return Widgets(node_type, saved)


def write(node_type: dict[str, Any], node: dict[str, Any], name: str, value: Any) -> None:
    """In each form that the node has, so that old editors and new ones read the same."""
    if isinstance(node.get(NAMED), dict):
        node[NAMED][name] = value
    if isinstance(node.get(LISTED), dict):  # as some packs save them
        node[LISTED][name] = value
    elif name in (listed := Widgets(node_type, node.get(LISTED))).places:
        listed.listed[listed.places[name]] = value
        node[LISTED] = listed.listed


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
    if value is not None and _kind(input) == "CURVE":
        return {"__type__": "CURVE", "__value__": value}
    return wrapped(value)


def wrapped(value: Any) -> Any:
    return {"__value__": value} if isinstance(value, list) else value  # a bare list is a link
