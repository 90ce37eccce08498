"""The shapes of ComfyUI's answers, as far as the command relies on them."""

from __future__ import annotations

from typing import Any


def _all(values: Any, kind: type) -> bool:
    return all(isinstance(value, kind) for value in (values.values() if isinstance(values, dict) else values))


def is_node_types(answer: Any) -> bool:
    return (
        isinstance(answer, dict) and bool(answer) and all(isinstance(n, dict) and "input" in n for n in answer.values())
    )


def is_replacements(answer: Any) -> bool:
    return isinstance(answer, dict) and all(isinstance(some, list) and some for some in answer.values())


def is_files(answer: Any) -> bool:
    return isinstance(answer, dict) and answer.keys() == {"stamp", "changed_at"}


def is_receipt(answer: Any) -> bool:
    match answer:
        case {"prompt_id": str()} | {"error": _, "node_errors": _}:
            return True
    return False


def is_queue(answer: Any) -> bool:
    match answer:
        case {"queue_running": list(running), "queue_pending": list(pending)}:
            return all(isinstance(item, list) and len(item) > 1 for item in running + pending)
    return False


def _is_entry(entry: Any) -> bool:
    match entry:
        case {"outputs": dict(outputs), "status": {"messages": list(messages)}}:
            return _all(outputs, dict) and all(isinstance(pair, list) and len(pair) == 2 for pair in messages)
    return False


def is_history(answer: Any) -> bool:
    return isinstance(answer, dict) and all(map(_is_entry, answer.values()))


def is_report(answer: Any) -> bool:
    match answer:
        case {"status": str(), "environment": dict(), "runs": list(runs)}:
            return all(isinstance(run, dict) and run.keys() >= {"label", "started_at", "steps"} for run in runs)
    return False
