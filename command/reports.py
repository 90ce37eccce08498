"""Reads a report that the command wrote."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from ..profiling.report import SCHEMA, Report
from ..workflows.errors import UserError
from ..workflows.files import read_json

_OPTIONAL: dict[str, Any] = dict.fromkeys(("label", "machine", "prompt_id"), str) | {"nodes": list, "outputs": list}
_OPTIONAL |= dict.fromkeys(("settings", "sampler_node", "environment"), dict)


def read_report(path: Path) -> Report:
    report = read_json(path)
    match report:
        case {"schema": int(version) | float(version)} if version > SCHEMA:
            raise UserError(f"{path} is a report of format {version}, from a newer Dyno. Update Dyno to read it.")
        case {"schema": int() | float(), "environment": dict(), "runs": list(runs)} if all(map(_is_run, runs)):
            return report
    raise UserError(f"{path} is not a Dyno report. Write one with `dyno run WORKFLOW --json FILE`.")


def _is_run(run: Any) -> bool:
    if not isinstance(run, dict) or not isinstance(steps := run.get("steps"), list):
        return False
    if not all(isinstance(run.get(key), kind | None) for key, kind in _OPTIONAL.items()):
        return False
    return (
        all(isinstance(step, dict) and _is_time(step.get("ms")) for step in steps)
        and all(isinstance(node, dict) for node in run.get("nodes") or ())
        and (not run.get("sampler_node") or run["sampler_node"].keys() >= {"id", "title"})
    )


def _is_time(ms: Any) -> bool:
    return type(ms) in (int, float) and 0 <= ms < math.inf  # NaN would pass any gate
