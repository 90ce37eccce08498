"""A node type's inputs, as `/object_info` declares them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

DYNAMIC_COMBO = "COMFY_DYNAMICCOMBO_V3"


class Input(NamedTuple):
    name: str
    kind: str
    options: dict[str, Any]

    @property
    def choices(self) -> list[Any]:
        choices = self.options.get("options") or []
        return [choice["key"] for choice in choices] if self.kind == DYNAMIC_COMBO else choices

    def inputs_for(self, choice: Any) -> Iterator[Input]:
        """Those that a dynamic combo adds for this choice."""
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
    return found
