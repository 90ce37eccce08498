"""What differs between two runs, other than their times. web/charts/changes.js is a port, and a test holds the two
together."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

# Results of a run that sit among its settings, and differ from one run to the next.
_NOT_SETTINGS = ("self_check", "races", "measured", "types", "bytes", "choices")
_WATCHERS = ("DynoProfiler", "DynoReport")
SEEDS = ("seed", "noise_seed")

Nodes = Sequence[dict[str, Any]]  # as a run lists them


class Change(NamedTuple):
    text: str
    values: tuple[Any, Any] | None = None
    label: str = ""  # the widget's

    @property
    def is_seed(self) -> bool:
        return self.label in SEEDS

    def stands_for(self, setting: str, values: tuple[Any, Any]) -> bool:
        """A setting's name is its widget's, or part of that, as `sampler` is of `sampler_name`."""
        return values == self.values and setting.rpartition(".")[2] in self.label.replace(" ", "_")


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key not in _NOT_SETTINGS:
            yield from _flat(value, f"{prefix}{key}.")
        elif key not in _NOT_SETTINGS:
            yield prefix + key, value


def differences(old: dict[str, Any], new: dict[str, Any], known: Sequence[Change] = ()) -> list[str]:
    """Without those that only repeat a widget's change that is `known`."""
    before, after = dict(_flat(old)), dict(_flat(new))
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return [
        f"{key}: {was} -> {now}"
        for key, (was, now) in pairs.items()
        if was != now and not any(change.stands_for(key, (was, now)) for change in known)
    ]


def has_inputs(nodes: Nodes) -> bool:
    """Reports of Dyno 0.1 and of the library have none."""
    return any("inputs" in node for node in nodes)


def _name(node: dict[str, Any]) -> str:
    return f"{node.get('title')} #{node.get('id')}"


def _input_changes(old: dict[str, Any], new: dict[str, Any], in_one_only: Sequence[Any]) -> Iterator[Change]:
    before, after = old.get("inputs"), new.get("inputs")
    if not isinstance(before, dict) or not isinstance(after, dict):
        return
    for label in before | after:
        was, now = values = before.get(label), after.get(label)
        sources = [value[0] for value in values if isinstance(value, list) and value]
        if was == now or any(source in in_one_only for source in sources):  # that node is named already
            continue
        is_text = any(str(value).startswith("text #") for value in values)
        shown = ("none" if value is None else str(value).lower() if type(value) is bool else value for value in values)
        what = "another link" if sources else "changed" if is_text else "{} -> {}".format(*shown)
        yield Change(f"{_name(new)}, {label}: {what}", values, label)


def workflow_changes(old: Nodes, new: Nodes) -> list[Change]:
    if not has_inputs(old) or not has_inputs(new):
        return []
    before, after = ({str(n.get("id")): n for n in side if n.get("type") not in _WATCHERS} for side in (old, new))
    in_one_only = [key for key in before | after if key not in before or key not in after]
    found = [Change(f"{_name((before | after)[key])}: {'added' if key in after else 'removed'}") for key in in_one_only]
    for key in (key for key in before if key in after):
        if before[key].get("type") != after[key].get("type"):
            found.append(Change(f"{_name(after[key])}: {before[key].get('type')} -> {after[key].get('type')}"))
        found += _input_changes(before[key], after[key], in_one_only)
    return found
