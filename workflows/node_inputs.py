"""A node type's inputs, as `/object_info` declares them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

DYNAMIC_COMBO, DYNAMIC_GROUP = "COMFY_DYNAMICCOMBO_V3", "COMFY_DYNAMICGROUP_V3"
MOST_ROWS = 256  # of a dynamic group, in the editor too


class Input(NamedTuple):
    name: str
    kind: str
    options: dict[str, Any]

    @property
    def choices(self) -> list[Any]:
        choices = self.options.get("options") or []
        return [choice["key"] for choice in choices] if self.kind == DYNAMIC_COMBO else choices

    def inputs_for(self, choice: Any) -> Iterator[Input]:
        """Those that a dynamic combo adds for this choice, or a dynamic group for this number of rows."""
        if self.kind == DYNAMIC_GROUP and type(choice) in (int, float):
            for row in range(max(self.options.get("min", 0), min(int(choice), MOST_ROWS))):
                yield from inputs_of({"input": self.options["template"]}, f"{self.name}.{row}.")
        for option in self.options["options"] if self.kind == DYNAMIC_COMBO else ():
            if option["key"] == choice:
                yield from inputs_of({"input": option["inputs"]}, f"{self.name}.")


def inputs_of(node_type: dict[str, Any], prefix: str = "") -> Iterator[Input]:
    """In the order of the node's widgets."""
    for group in ("required", "optional"):
        declared = (node_type.get("input") or {}).get(group) or {}
        for name in dict.fromkeys([*(node_type.get("input_order") or {}).get(group, ()), *declared]):
            if name in declared:
                kind, options = [*declared[name], None][:2]
                options = options if isinstance(options, dict) else {}
                if isinstance(kind, list):
                    kind, options = "COMBO", options | {"options": kind}
                yield Input(prefix + name, str(kind), options)


def declared_inputs(node_type: dict[str, Any], values: dict[str, Any]) -> dict[str, Input]:
    """With those of every choice of a dynamic combo, where the present choice's have the last word."""
    found, waiting = {}, list(inputs_of(node_type))
    for input in waiting:
        found[input.name] = input
        for choice in [*input.choices, values.get(input.name)] if input.kind == DYNAMIC_COMBO else ():
            waiting += input.inputs_for(choice)
        if input.kind == DYNAMIC_GROUP:
            rows = (re.match(rf"{re.escape(input.name)}\.([0-9]{{1,3}})\.", name) for name in values)
            waiting += input.inputs_for(max((int(row[1]) + 1 for row in rows if row), default=0))
    return found


def with_replaced(node_types: dict[str, Any], replacements: dict[str, Any]) -> dict[str, Any]:
    """Declares each old type that the server swaps for a new one as it queues a prompt (`/node_replacements`)."""
    old_types = {}
    for name, (replacement, *_) in replacements.items():
        if name in node_types or not (new := node_types.get(replacement["new_node_id"])):
            continue
        inputs, order = declared_inputs(new, {}), replacement.get("old_widget_ids") or []
        kept = {pair["old_id"]: pair["new_id"] for pair in replacement.get("input_mapping") or () if "old_id" in pair}
        required = {}
        for old in dict.fromkeys([*order, *kept]):
            like = inputs.get(kept.get(old, "")) or Input(old, "STRING" if old in order else "*", {})
            required[old] = [like.kind, like.options]
        slots = {pair["old_idx"]: pair["new_idx"] for pair in replacement.get("output_mapping") or ()}
        output = [new["output"][slots.get(slot, slot)] for slot in range(len(new["output"]))]
        old_types[name] = new | {"input": {"required": required}, "input_order": {}, "output": output}
    return node_types | old_types
