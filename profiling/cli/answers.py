"""The shapes of ComfyUI's answers, as far as the command relies on them, and what its refusals mean."""

from __future__ import annotations

from typing import Any


def _all(values: Any, kind: type) -> bool:
    return all(isinstance(value, kind) for value in (values.values() if isinstance(values, dict) else values))


def is_node_types(answer: Any) -> bool:
    return (
        isinstance(answer, dict) and bool(answer) and all(isinstance(n, dict) and "input" in n for n in answer.values())
    )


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


def rejection(answer: dict[str, Any]) -> str:
    faults = [
        f"node {node_id} ({node.get('class_type')}): {fault.get('message')}: {str(fault.get('details'))[:300]}"
        for node_id, node in (answer.get("node_errors") or {}).items()
        for fault in node.get("errors", ())
    ]
    error = answer.get("error")
    text = faults[0] if faults else str(error.get("message") if isinstance(error, dict) else error)
    remedy = (
        " If that is a model, put it in the server's models folder, or choose another, as with dyno run --set."
        if "not in" in text
        else ""
    )
    return f"The server refused the workflow: {text.rstrip('.')}.{remedy}"


def failure(history: dict[str, Any]) -> str | None:
    for kind, detail in history["status"]["messages"]:
        if kind == "execution_error":
            return f"Node {detail['node_id']} ({detail['node_type']}) failed: {detail['exception_message'].strip()}"
        if kind == "execution_interrupted":
            return "The run was cancelled on the server."
    return None
