"""Holds output/dyno to as many reports as an operator allows. Presets, captures and calibrations are never removed."""

from __future__ import annotations

import functools
import logging
import os
import re
from contextlib import suppress
from pathlib import Path

from . import outputs

VARIABLE = "DYNO_KEEP_REPORTS"
_REPORT = re.compile(r"(\d{8}-\d{6}_([A-Za-z0-9-]+_)?[0-9a-f]{6}|prompt_[A-Za-z0-9-]+)\.json")  # as we name them
_CLOCK_SLACK = 0.05  # seconds by which a file's time can lag the clock's


@functools.cache
def _limit(text: str) -> int | None:
    if text.strip().isdecimal() and int(text) > 0:
        return int(text)
    if text:
        logging.warning("Dyno keeps every report, since %s is not a whole number from 1 up.", VARIABLE)
    return None


def _beyond(limit: int, paths: list[Path], before: float) -> list[Path]:
    written = {}
    for path in paths:
        with suppress(OSError):  # another server was quicker
            written[path] = path.stat().st_mtime
    oldest_first = sorted(written, key=written.__getitem__)
    return [path for path in oldest_first[:-limit] if written[path] < before - _CLOCK_SLACK]


def remove_old_reports(before: float) -> None:
    """With their traces and pictures. What was written since `before` stays, as its client has yet to fetch it."""
    if (limit := _limit(os.environ.get(VARIABLE, ""))) is None:
        return
    folder = outputs.folder()
    reports = [path for path in folder.glob("*.json") if _REPORT.fullmatch(path.name)]
    doomed = _beyond(limit, list(folder.glob("prompts/*.json")), before)
    for report in _beyond(limit, reports, before):
        doomed += [report, report.with_suffix(".png"), *folder.glob(f"{report.stem}.trace*.json")]
    for path in doomed:
        with suppress(OSError):
            path.unlink()
