"""The doctor's result as Markdown that also reads well in a terminal, and is safe to publish."""

from __future__ import annotations

import getpass
import re
from contextlib import suppress
from typing import Any, NamedTuple

from ...kernels.selfcheck import Verdict

_TITLES = ("Path", "Verdict", "ms", "Speed-up", "Error")
# A path may hold spaces and quotes, so nothing tells where it ends.
_FROM_A_PATH_ON = re.compile(r"\S*[/\\].*", re.DOTALL)


class Row(NamedTuple):
    path: str
    verdict: str  # works, slower, unused, failed or unavailable
    ms: str = ""
    speedup: str = ""
    error: str = ""
    reason: str = ""
    remedy: str = ""

    def as_data(self) -> dict[str, Any]:
        """With numbers for the figures, and None for what is empty."""
        figures = {"ms": self.ms, "speedup": self.speedup.partition("x")[0], "error_percent": self.error.rstrip("%")}
        texts = {name: getattr(self, name) or None for name in ("path", "verdict", "reason", "remedy")}
        return texts | {name: float(figure) if figure else None for name, figure in figures.items()}


def anonymous(text: str) -> str:
    """Other programs' messages name the user's folders."""
    text = _FROM_A_PATH_ON.sub("(a path, and what followed it)", text)
    with suppress(KeyError, OSError):  # a container's user may have no name
        text = re.sub(rf"(?<!\w){re.escape(getpass.getuser())}(?!\w)", "(user)", text, flags=re.IGNORECASE)
    return " ".join(text.split())


def unavailable(path: str, reason: str, remedy: str) -> Row:
    return Row(path, "unavailable", reason=reason, remedy=remedy)


def judged(path: str, verdict: Verdict, remedy: str, against: str = "") -> Row:
    """`remedy` is shown if the path is off."""
    figures = (
        "" if verdict.ms is None else f"{verdict.ms:.3f}",
        f"{verdict.baseline_ms / verdict.ms:.2f}x {against}" if verdict.ms and verdict.baseline_ms else "",
        "" if verdict.error is None else f"{verdict.error:.2%}",
    )
    if not verdict.refusal:
        return Row(path, "works", *figures)
    remedy = remedy if verdict.lasting else "Free some memory, or unload the models, and run this again."
    return Row(path, "failed" if verdict.problem else "slower", *figures, anonymous(verdict.refusal), remedy)


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], tuple("-" * width for width in widths), *rows[1:]]
    return [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]


def lines(versions: dict[str, str], rows: list[Row], method: str) -> list[str]:
    off: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        if row.reason:
            off.setdefault((row.reason.rstrip("."), row.remedy), []).append(row.path)
    return [
        *_table([_TITLES, *(row[: len(_TITLES)] for row in rows)]),
        "",
        method,
        "",
        *(f"- {'; '.join(paths)}: {reason}. {remedy}" for (reason, remedy), paths in off.items()),
        "",
        *_table([("Machine", ""), *versions.items()]),
    ]
