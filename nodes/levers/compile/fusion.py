"""Finds the patterns in the graph that Dynamo traced. What does not match exactly is left as it is."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...engine.layer import quantise_op
from ...host import cards
from ...host.custom_ops import NAMESPACE, opaque_operator
from ...host.torch_internals import OPERATORS
from ...kernels import fused, rope
from ...kernels.backends import runs_triton
from ...kernels.quantise import FP8
from ...kernels.selfcheck import Verdict

_KITCHEN = "comfy_kitchen."
_IN_PLACE = {
    "setitem",
    *(f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "pow", "matmul", "and", "or")),
}
_ON_SIZES = ("not_", "and_", "or_")  # Python's operators, which a dynamic graph applies to its sizes

_widen_op = opaque_operator("widen(Tensor x, ScalarType dtype) -> Tensor", torch.Tensor.to, torch.Tensor.to)


def _name(node: Any) -> str:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    if isinstance(node.target, (str, *OPERATORS)):
        return str(node.target).removesuffix(".default")
    return getattr(node.target, "__name__", "")


def _value(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def _writes(node: Node) -> bool:
    name = _name(node)
    flagged = node.kwargs.get("out") is not None or node.kwargs.get("inplace") or (name == "silu" and True in node.args)
    return bool(flagged) or name in _IN_PLACE or (name.endswith("_") and name not in _ON_SIZES)


def _undisturbed(first: Node, last: Node | None = None) -> bool:
    """Whether nothing is changed in place from one node to another, so that a read may move between them."""
    node = first
    while node is not last and node.op != "output":
        if _writes(node):
            return False
        node = node.next
    return True


def _is_private(node: Any) -> bool:
    """Whether its one user alone can see its memory: it is a layer's or an activation's result, or a part of one."""
    if not isinstance(node, Node) or len(node.users) != 1:
        return False
    if node.target is operator.getitem and _name(parts := node.args[0]) in ("chunk", "split"):
        return _is_private(parts.args[0])  # type: ignore[union-attr]
    return _name(node) in ("silu", "linear", f"{NAMESPACE}.linear") and not _writes(node)


def _gate_out_of_place(product: Node) -> None:
    """The host writes many a SwiGLU in place, to save memory. No pattern matches that, and no read may move past it."""
    silu, up = product.args
    if not isinstance(silu, Node) or _name(silu) != "silu" or not _same_kind(up, silu):
        return
    if _writes(silu) and _is_private(silu.args[0]):
        silu.args, silu.kwargs = silu.args[:1], {}
    if _is_private(silu):
        product.op, product.target = "call_function", operator.mul


def _without_idle_cast(node: Any) -> Any:
    while _name(node) == "to" and (source := _value(node.args[0])) is not None:
        if (source.dtype, source.device) != (_value(node).dtype, _value(node).device):
            break
        node = node.args[0]
    return node


def _same_kind(first: Any, second: Any) -> bool:
    a, b = _value(first), _value(second)
    return isinstance(a, torch.Tensor) and a.dtype == b.dtype and statically_known_true(sym_eq(a.shape, b.shape))


def _is_attention(node: Any) -> bool:
    while _name(node) in ("flatten", "transpose"):
        node = node.args[0]
    return _name(node) == f"{NAMESPACE}.attention"


class _Rewriter:
    def __init__(self, module: GraphModule, refusals: dict[str, Verdict]) -> None:
        self.graph, self.refusals = module.graph, refusals

    def _proven(self, check: Callable[..., Verdict], like: Any, *sizes: Any) -> bool:
        if not runs_triton(like.device):
            return False
        if (verdict := check(like.device, like.dtype, *sizes)).refusal:
            self.refusals[verdict.path] = verdict
        return verdict.refusal is None

    def _norm_before(self, x: Node, user: Node) -> tuple[Node, Node | None, float]:
        norm = _without_idle_cast(x)
        if _name(norm) == "rms_norm" and len(norm.args) == 4 and len(norm.args[1]) == 1 and _undisturbed(norm, user):
            source, _, weight, epsilon = norm.args
            if _value(weight) is not None and _value(weight).dtype == _value(x).dtype and not isinstance(epsilon, Node):
                return source, weight, torch.finfo(torch.float32).eps if epsilon is None else epsilon
        return x, None, 0.0

    def rope(self, node: Node) -> None:
        """comfy-kitchen's operators are opaque to Inductor, and the norm before them takes a pass of its own."""
        name, args = _name(node).removeprefix(_KITCHEN), node.args
        inputs: list[tuple[Any, Any, Any]]
        if name == "rms_rope":
            angles, inputs = args[2], [(args[0], args[3], args[5]), (args[1], args[4] or args[3], args[5])]
        else:
            angles, inputs = args[-1], [self._norm_before(x, node) for x in args[:-1]]  # type: ignore[arg-type]
        table = _value(angles)
        for x, weight, epsilon in inputs:
            like, width = _value(x), int(_value(x).shape[-1])
            if not rope.is_usual(like, table) or isinstance(epsilon, Node):
                return
            if not self._proven(rope.check_norm_rope, like, width, weight is not None):
                return
        with self.graph.inserting_before(node):
            calls = [self.graph.call_function(fused.norm_rope_op, (x, angles, *norm)) for x, *norm in inputs]
        if len(calls) == 1:
            self._replace(node, calls[0])
        elif all(user.target is operator.getitem for user in node.users):
            for user in list(node.users):
                self._replace(user, calls[user.args[1]])  # type: ignore[index]
            self.graph.erase_node(node)

    def gated(self, node: Node) -> None:
        """Inductor reads a SwiGLU's inputs twice: once for each row's largest value, and once for its codes."""
        product: Any = node.args[0]
        lead = None
        if _name(product) == "cat" and len(product.args) == 2 and len(product.args[0]) == 2:
            if product.args[1] not in (-1, _value(product).ndim - 1):
                return
            lead, product = product.args[0]
        if _name(product) != "mul" or _name(silu := product.args[0]) != "silu" or not _undisturbed(silu, node):
            return
        gate, up = silu.args[0], product.args[1]
        like, other = _value(gate), _value(up)
        if not isinstance(other, torch.Tensor) or (like.shape, like.dtype) != (other.shape, other.dtype):
            return
        widths = int(like.shape[-1]), 0 if lead is None else int(_value(lead).shape[-1])
        if sum(widths) <= fused.WIDEST_ROW and self._proven(fused.check_gate_quantise, like, *widths):
            with self.graph.inserting_before(node):
                self._replace(node, self.graph.call_function(fused.gate_quantise_op, (gate, up, lead)))

    def _modulated_norm(self, product: Any, user: Node) -> tuple[Node, Node, Node, float] | None:
        """The input, weight, modulation and epsilon, if `product` is an RMS norm times one vector for each picture."""
        if _name(product) != "mul" or (like := _value(product)).ndim != 3 or like.shape[-1] > fused.WIDEST_ROW:
            return None
        for normed, vector in (product.args, product.args[::-1]):
            (x, weight, epsilon), factor = self._norm_before(normed, user), _value(vector)
            if weight is None or not isinstance(factor, torch.Tensor) or not _undisturbed(product, user):
                continue
            if _same_kind(x, product) and factor.ndim == 3 and statically_known_true(factor.shape[1] == 1):
                return x, weight, vector, epsilon
        return None

    def _factor(self, weight: Node, vector: Node) -> Node:
        return self.graph.call_function(operator.mul, (self.graph.call_method("float", (weight,)), vector))

    def residual(self, node: Node) -> None:
        """Inductor works out a gate's tanh again for each token, and reads the norm's input twice."""
        residual, product = node.args
        if not (found := self._modulated_norm(product, node)) or not _same_kind(residual, product):
            return
        (x, weight, vector, epsilon), like = found, _value(product)
        if self._proven(fused.check_add_norm, like, int(like.shape[-1])):
            with self.graph.inserting_before(node):
                inputs = residual, x, self._factor(weight, vector), epsilon
                last = node.next.op == "output" and node.next.all_input_nodes == [node]
                operation = fused.last_add_norm_op if last else fused.add_norm_op
                self._replace(node, self.graph.call_function(operation, inputs))

    def normed_input(self, node: Node) -> bool:
        """Inductor reads each row three times after a norm, and twice after attention."""
        source: Any = node.args[0]
        like, found = _value(source), self._modulated_norm(source, node)
        if not found and not (_is_attention(source) and like.ndim == 3 and like.shape[-1] <= fused.WIDEST_ROW):
            return False
        if self._proven(fused.check_norm_quantise, like, int(like.shape[-1]), bool(found)):
            with self.graph.inserting_before(node):
                inputs = (found[0], self._factor(*found[1:3]), found[3]) if found else (source, None, 0.0)
                self._replace(node, self.graph.call_function(fused.norm_quantise_op, inputs))
        return True

    def shared_input(self, node: Node) -> None:
        """Two layers that read one tensor need one set of codes."""
        source: Any = node.args[0]
        first = next(user for user in source.users if user.target is quantise_op)
        if first is not node and _undisturbed(first, node):
            self._replace(node, first)

    def widened(self, node: Node) -> None:
        """Before the RTX 40, Triton cannot read FP8, in which the stock loader may hold every weight."""
        source, result = _value(node.args[0]), _value(node)
        if not isinstance(source, torch.Tensor) or source.dtype != FP8 or result.itemsize == 1:
            return
        if source.device == result.device and (0, 0) < cards.capability(source.device) < cards.SINCE["fp8"][0]:
            with self.graph.inserting_before(node):
                self._replace(node, self.graph.call_function(_widen_op, (node.args[0], result.dtype)))

    def idle_repeat(self, node: Node) -> None:
        """Z-Image copies its keys and values in order to repeat them once."""
        source: Any = node.args[0]
        once = (
            all(type(count) is int and count == 1 for count in node.args[1:])
            and len(node.args) - 1 == _value(source).ndim
        )
        if once and all(_name(user) == "flatten" for user in node.users) and _undisturbed(node):
            node.replace_all_uses_with(source)
            self.graph.erase_node(node)

    def _replace(self, old: Node, new: Node) -> None:
        new.meta = new.meta or dict(old.meta)
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)


def rewrite(module: GraphModule, refusals: dict[str, Verdict]) -> None:
    """Notes in `refusals` each kernel that failed its self-check."""
    rewriter = _Rewriter(module, refusals)
    for node in list(module.graph.nodes):
        if _name(node) in ("mul_", "imul") and len(node.args) == 2:
            _gate_out_of_place(node)
        elif _name(node) == "to":
            rewriter.widened(node)
    for node in module.graph.find_nodes(op="call_function", target=quantise_op):
        rewriter.shared_input(node)
    for node in list(module.graph.nodes):
        name = _name(node)
        if name in (f"{_KITCHEN}apply_rope", f"{_KITCHEN}apply_rope1", f"{_KITCHEN}rms_rope") and not node.kwargs:
            rewriter.rope(node)
        elif node.target is quantise_op and not rewriter.normed_input(node):
            rewriter.gated(node)
        elif node.target is operator.add:
            rewriter.residual(node)
        elif name == "repeat":
            rewriter.idle_repeat(node)
    module.recompile()
