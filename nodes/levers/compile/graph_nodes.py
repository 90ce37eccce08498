"""What can be told of the nodes in a graph that Dynamo has traced."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...host.custom_ops import NAMESPACE
from ...host.torch_internals import OPERATORS

_IN_PLACE = {
    "setitem",
    *(f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul", "and", "or")),
}
_ON_SIZES = ("not_", "and_", "or_")  # Python's operators, which a dynamic graph applies to its sizes

_VIEWS = {"getitem", "view", "reshape", "flatten", "unsqueeze", "transpose", "movedim", "permute", "chunk", "split"}
_FUSED_AWAY = ("mul", "addcmul", "silu", "gelu", "dropout", "rms_norm", "layer_norm", "cat", "to")
_MOST_PICTURES = 64  # a matrix with more rows is not a vector for each picture


def name_of(node: Any) -> str:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if isinstance(node.target, (str, *OPERATORS)):
        return str(node.target).removesuffix(".default")
    return getattr(node.target, "__name__", "")


def value_of(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def writes(node: Node) -> bool:
    name = name_of(node)
    flagged = node.kwargs.get("out") is not None or node.kwargs.get("inplace") or (name == "silu" and True in node.args)
    return bool(flagged) or name in _IN_PLACE or (name.endswith("_") and name not in _ON_SIZES)


def undisturbed(first: Node, last: Node | None = None) -> bool:
    """Whether nothing is changed in place from one node to another, so that a read may move between them."""
    node = first
    while node is not last and node.op != "output":
        if writes(node):
            return False
        node = node.next
    return True


def is_private(node: Any) -> bool:
    """Whether its one user alone can see its memory: it is a layer's or an activation's result, or a part of one."""
    if not isinstance(node, Node) or len(node.users) != 1:
        return False
    if node.target is operator.getitem and name_of(parts := node.args[0]) in ("chunk", "split"):
        return is_private(parts.args[0])  # type: ignore[union-attr]
    return name_of(node) in ("silu", "linear", f"{NAMESPACE}.linear") and not writes(node)


def without_idle_cast(node: Any) -> Any:
    while name_of(node) == "to" and (source := value_of(node.args[0])) is not None:
        if (source.dtype, source.device) != (value_of(node).dtype, value_of(node).device):
            break
        node = node.args[0]
    return node


def without_idle_dropout(node: Any) -> Any:
    return (
        node.args[0] if name_of(node) == "dropout" and (node.args[1:2] == (0,) or node.args[2:3] == (False,)) else node
    )


def is_one_for_each_picture(vector: Any, stream: Any) -> bool:
    """Whether `vector` is [batch or 1, 1, width], where `stream` is [batch, tokens, width]."""
    a, b = value_of(vector), value_of(stream)
    if not isinstance(a, torch.Tensor) or a.ndim != 3 or b.ndim != 3:
        return False
    return statically_known_true(a.shape[1] == 1) and statically_known_true(a.shape[2] == b.shape[2])


def same_kind(first: Any, second: Any) -> bool:
    a, b = value_of(first), value_of(second)
    return isinstance(a, torch.Tensor) and a.dtype == b.dtype and statically_known_true(sym_eq(a.shape, b.shape))


def drop_unused(graph: Graph) -> None:
    """Of what a fused kernel has replaced. One that is only asked its size hands that question to its input."""
    for node in reversed(graph.nodes):
        if name_of(node) not in _FUSED_AWAY or writes(node) or any(name_of(user) != "size" for user in node.users):
            continue
        if alike := [source for source in node.all_input_nodes if same_kind(source, node)]:
            node.replace_all_uses_with(alike[0])
        if not node.users:
            graph.erase_node(node)


def _is_vector(value: torch.Tensor) -> bool:
    few_rows = value.ndim < 2 or statically_known_true(value.shape[0] <= _MOST_PICTURES)
    return few_rows and all(statically_known_true(size == 1) for size in value.shape[1:-1])


def is_worth_fusing(node: Node) -> bool:
    """Whether it makes a pass of its own over a large tensor, which Inductor might spare."""
    name, value = name_of(node), value_of(node)
    if node.op in ("placeholder", "output") or name in (*_VIEWS, "size", "linear"):
        return False
    if name.startswith(f"{NAMESPACE}."):
        return name == f"{NAMESPACE}.quantise"
    if isinstance(value, torch.Tensor):
        return without_idle_cast(node) is node and not _is_vector(value)
    return not isinstance(value, (int, torch.SymInt, torch.SymBool))
