"""What differs between two runs, other than their times."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

# Results of a run that sit among its settings, and differ from one run to the next.
_NOT_SETTINGS = ("self_check", "races", "measured", "types", "bytes")


def _flat(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and key not in _NOT_SETTINGS:
            yield from _flat(value, f"{prefix}{key}.")
        elif key not in _NOT_SETTINGS:
            yield prefix + key, value


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    before, after = dict(_flat(old)), dict(_flat(new))
    return [
        f"{key}: {before.get(key)} -> {after.get(key)}" for key in before | after if before.get(key) != after.get(key)
    ]
