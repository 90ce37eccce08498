"""The prompt that the editor would queue for a workflow that it saved.

comfy-cli has a converter, but it is private to that tool, under the GPL, and would bring its 23 dependencies.
`scripts/check_templates.py` holds this one to the frontend's own export."""

from __future__ import annotations

from typing import Any

from . import editor_widgets as widgets
from .editor_graph import EXPORT, Document, Node, Value
from .graph import Prompt
from .node_inputs import DYNAMIC_GROUP


def _scripts_values(node: Node) -> dict[str, Any]:
    """A pack's script may add widgets, which the editor sends by name. Whatever cannot be sent is spoken of."""
    document, name, unplaced = node.graph.document, f"Node {node.id} ({node.type})", node.widgets.unplaced()
    sent = {}
    if str((node.declared or {}).get("python_module")).startswith("custom_nodes"):
        if any(isinstance(value, dict) for value in unplaced.values()):
            document.doubts.append(f"{name} has settings that only its pack's own script can read. {EXPORT}")
        sent = {key: widgets.wrapped(value) for key, value in unplaced.items() if isinstance(key, str)}
    if dropped := [key if isinstance(key, str) else f"value {key + 1}" for key in unplaced if key not in sent]:
        said = f"{name} was saved with more values than it has inputs: {', '.join(dropped)}. If they matter: {EXPORT}"
        document.warnings.append(said)
    return sent


def _inputs(node: Node) -> dict[str, Any]:
    values = {name: pair for name, pair in node.widgets.values.items() if pair[0].kind != DYNAMIC_GROUP}
    inputs = {name: widgets.as_sent(*pair) for name, pair in values.items()}
    if node.type == "CustomCombo":  # its index and its options are widgets that the editor adds
        options = list(node.widgets.left_over.values())[1:]
        inputs["index"] = options.index(inputs["choice"]) if inputs["choice"] in options else -1
    elif node.declared:
        inputs |= _scripts_values(node)
    for name in node.sockets | node.broadcasts:
        match node.input(name):
            case Value(value, True) if name in values:
                inputs[name] = widgets.as_sent(values[name][0], value)
            case Value(value, False):
                inputs[name] = widgets.wrapped(value)
            case list(link):
                inputs[name] = list(link)
    for name, (input, value) in values.items():
        if inputs[name] is value and not widgets.fits(input, value):
            said = f"Node {node.id} ({node.type}) was saved with values that do not fit its input {name}. {EXPORT}"
            node.graph.document.doubts.append(said)
    return inputs


def to_prompt(document: Document) -> Prompt:
    prompt = {}
    for node in document.root.active():
        if node.is_decoration:
            continue
        if node.type.startswith(("workflow>", "workflow/")):
            document.doubts.append(f"Node {node.id} is a group node, which only the editor can unpack. {EXPORT}")
        title = node.saved.get("title") or (node.declared or {}).get("display_name") or node.type
        prompt[node.id] = {"inputs": _inputs(node), "class_type": node.type, "_meta": {"title": title}}
    return prompt
