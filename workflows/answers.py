"""What ComfyUI's answers to a prompt mean, whether it was sent over HTTP or put on the queue."""

from __future__ import annotations

from typing import Any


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


def was_cancelled(history: dict[str, Any]) -> bool:
    return any(kind == "execution_interrupted" for kind, _ in history["status"]["messages"])
