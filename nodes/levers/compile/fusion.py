"""Finds the patterns in the graph that Dynamo traced. What does not match exactly is left as it is."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...engine.layer import quantise_op
from ...host import cards
from ...host.custom_ops import NAMESPACE, opaque_operator
from ...kernels import fused, rope
from ...kernels.backends import runs_triton
from ...kernels.quantise import FP8
from ...kernels.selfcheck import Verdict, rehearse
from .graph_nodes import (
    drop_unused,
    is_one_for_each_picture,
    is_private,
    is_worth_fusing,
    name_of,
    same_kind,
    undisturbed,
    value_of,
    without_idle_cast,
    without_idle_dropout,
    writes,
)

_KITCHEN = "comfy_kitchen."

_widen_op = opaque_operator("widen(Tensor x, ScalarType dtype) -> Tensor", torch.Tensor.to, torch.Tensor.to)


def _gate_out_of_place(product: Node) -> None:
    """The host writes many a SwiGLU in place, to save memory. No pattern matches that, and no read may move past it."""
    silu, up = product.args
    if not isinstance(silu, Node) or name_of(silu) != "silu" or not same_kind(up, silu):
        return
    if writes(silu) and is_private(silu.args[0]):
        silu.args, silu.kwargs = silu.args[:1], {}
    if is_private(silu):
        product.op, product.target = "call_function", operator.mul


def _is_attention(node: Any) -> bool:
    while name_of(node) in ("flatten", "transpose"):
        node = node.args[0]
    return name_of(node) == f"{NAMESPACE}.attention"


class _Rewriter:
    """`passes` is given each self-check that a pattern needs. `thorough` also takes what Inductor fuses as well."""

    def __init__(self, graph: Graph, passes: Callable[[Callable[[], Verdict]], bool], thorough: bool) -> None:
        self.graph, self.passes, self.thorough = graph, passes, thorough

    def _proven(self, check: Callable[..., Verdict], like: Any, *sizes: Any) -> bool:
        return runs_triton(like.device) and self.passes(partial(check, like.device, like.dtype, *sizes))

    def _norm_before(self, x: Node, user: Node) -> tuple[Node, Node | None, float]:
        norm = without_idle_cast(x)
        if name_of(norm) == "rms_norm" and len(norm.args) == 4 and len(norm.args[1]) == 1 and undisturbed(norm, user):
            source, _, weight, epsilon = norm.args
            if (
                value_of(weight) is not None
                and value_of(weight).dtype == value_of(x).dtype
                and not isinstance(epsilon, Node)
            ):
                return source, weight, torch.finfo(torch.float32).eps if epsilon is None else epsilon
        return x, None, 0.0

    def _norm_of_heads(self, heads: Any, user: Node) -> tuple[Node, Node | None, float]:
        """Most networks norm each head. Wan norms a token's whole row, and then splits it into heads."""
        if name_of(heads) == "view" and not heads.kwargs:
            rows, weight, epsilon = self._norm_before(heads.args[0], user)
            split, whole = value_of(heads).shape, value_of(rows).shape
            is_split = (len(split), len(whole)) == (4, 3) and split[:2] == whole[:2]
            if weight is not None and is_split and whole[2] <= rope.WIDEST_NORM:
                with self.graph.inserting_before(user):
                    (view := self.graph.call_method("reshape", (rows, *heads.args[1:]))).meta = dict(heads.meta)
                return view, weight, epsilon
        return self._norm_before(heads, user)

    def rope(self, node: Node) -> None:
        """comfy-kitchen's operators are opaque to Inductor, and the norm before them takes a pass of its own."""
        name, args = name_of(node).removeprefix(_KITCHEN), node.args
        inputs: list[tuple[Any, Any, Any]]
        if name == "rms_rope":
            angles, inputs = args[2], [(args[0], args[3], args[5]), (args[1], args[4] or args[3], args[5])]
        else:
            angles, inputs = args[-1], [self._norm_of_heads(x, node) for x in args[:-1]]
        table = value_of(angles)
        for x, weight, epsilon in inputs:
            like, width = value_of(x), int(value_of(x).shape[-1])
            if not rope.is_usual(like, table) or isinstance(epsilon, Node):
                return
            if not self._proven(rope.check_norm_rope, like, width, 0 if weight is None else len(value_of(weight))):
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
        """Inductor works out a SwiGLU or a GELU twice: once for each row's largest value, and once for its codes."""
        product = without_idle_dropout(node.args[0])
        lead = None
        if name_of(product) == "cat" and len(product.args) == 2 and len(product.args[0]) == 2:
            if product.args[1] not in (-1, value_of(product).ndim - 1):
                return
            lead, product = product.args[0]
        if name_of(product) == "gelu" and product.kwargs == {"approximate": "tanh"}:
            activation, up = product, None
        elif name_of(product) == "mul" and name_of(product.args[0]) == "silu" and same_kind(*product.args[::-1]):
            activation, up = product.args
        else:
            return
        like = value_of(gate := activation.args[0])
        widths = int(like.shape[-1]), 0 if lead is None else int(value_of(lead).shape[-1])
        if not undisturbed(activation, node) or sum(widths) > fused.WIDEST_ROW:
            return
        if self._proven(fused.check_gate_quantise, like, *widths, up is None):
            with self.graph.inserting_before(node):
                self._replace(node, self.graph.call_function(fused.gate_quantise_op, (gate, up, lead)))

    def _modulated_norm(self, product: Any, user: Node) -> tuple[Node, Node, Node | None, float] | None:
        """The input, weight, modulation and epsilon, if `product` is an RMS norm times one vector for each picture."""
        like = value_of(product)
        if not isinstance(like, torch.Tensor) or like.ndim != 3 or name_of(product) not in ("mul", "rms_norm"):
            return None
        if like.shape[-1] > fused.WIDEST_ROW:
            return None
        if name_of(product) == "rms_norm":
            x, weight, epsilon = self._norm_before(product, user)
            return (x, weight, None, epsilon) if self.thorough and weight is not None else None
        for normed, vector in (product.args, product.args[::-1]):
            x, weight, epsilon = self._norm_before(normed, user)
            if weight is None or not undisturbed(product, user):
                continue
            if same_kind(x, product) and is_one_for_each_picture(vector, product):
                return x, weight, vector, epsilon
        return None

    def residual(self, node: Node) -> None:
        """Inductor works out a gate's tanh again for each token, and reads the norm's input twice."""
        residual, product = node.args
        if not (norm := self._modulated_norm(product, node)) or not same_kind(residual, product):
            return
        if self._proven(fused.check_add_norm, like := value_of(product), int(like.shape[-1]), True, bool(norm[2])):
            with self.graph.inserting_before(node):
                last = node.next.op == "output" and node.next.all_input_nodes == [node]
                operation = fused.last_add_norm_op if last else fused.add_norm_op
                self._replace(node, self.graph.call_function(operation, (residual, *norm)))

    def normed_input(self, node: Node) -> bool:
        """Inductor reads each row three times after a norm, and twice after attention."""
        source: Any = node.args[0]
        like, norm = value_of(source), self._modulated_norm(source, node)
        if not norm and not (_is_attention(source) and like.ndim == 3 and like.shape[-1] <= fused.WIDEST_ROW):
            return False
        if self._proven(fused.check_norm_quantise, like, int(like.shape[-1]), bool(norm), bool(norm and norm[2])):
            with self.graph.inserting_before(node):
                self._replace(node, self.graph.call_function(fused.norm_quantise_op, norm or (source, None, None, 0.0)))
        return True

    def layer_normed_input(self, node: Node) -> bool:
        """A layer norm that has weights, or that is modulated. Inductor reads each row three times."""
        source: Any = node.args[0]
        is_modulated = name_of(source) == "addcmul" and not source.kwargs
        norm = source.args[1] if is_modulated else source
        if name_of(norm) != "layer_norm" or len(norm.args) != 5 or not undisturbed(norm, node):
            return False
        x, axes, factor, shift, epsilon = norm.args
        if is_modulated:
            if factor is not None or shift is not None or not is_one_for_each_picture(source.args[0], x):
                return False
            shift, _, factor = source.args
        like = value_of(x)
        if shift is None or not (same_kind(factor, shift) and same_kind(x, source)) or isinstance(epsilon, Node):
            return False
        if len(axes) != 1 or like.ndim != 3 or like.shape[-1] > fused.WIDEST_ROW:
            return False
        if self._proven(fused.check_layer_norm_quantise, like, int(like.shape[-1])):
            with self.graph.inserting_before(node):
                self._replace(node, self.graph.call_function(fused.layer_norm_quantise_op, (x, factor, shift, epsilon)))
        return True

    def plain_input(self, node: Node) -> None:
        """A norm or a SwiGLU before a layer that takes 16 bits."""
        like, silu = value_of(node), node.args[0]
        if norm := self._modulated_norm(node, node):
            operation, inputs = fused.add_norm_op, (None, *norm)
            proven = self._proven(fused.check_add_norm, like, int(like.shape[-1]), False, bool(norm[2]))
        elif isinstance(silu, Node) and name_of(silu) == "silu" and undisturbed(silu, node):
            operation, inputs = fused.gate_op, (silu.args[0], node.args[1])  # type: ignore[assignment]
            alike = all(same_kind(part, node) for part in inputs)
            proven = alike and self._proven(fused.check_gate, like, int(like.shape[-1]))
        else:
            return
        if proven:
            with self.graph.inserting_before(node):
                self._replace(node, self.graph.call_function(operation, inputs))

    def shared_input(self, node: Node) -> None:
        """Two layers that read one tensor need one set of codes."""
        source: Any = node.args[0]
        first = next(user for user in source.users if user.target is quantise_op)
        if first is not node and undisturbed(first, node):
            self._replace(node, first)

    def widened(self, node: Node) -> None:
        """Before the RTX 40, Triton cannot read FP8, in which the stock loader may hold every weight."""
        source, result = value_of(node.args[0]), value_of(node)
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
            and len(node.args) - 1 == value_of(source).ndim
        )
        if once and all(name_of(user) == "flatten" for user in node.users) and undisturbed(node):
            node.replace_all_uses_with(source)
            self.graph.erase_node(node)

    def _replace(self, old: Node, new: Node) -> None:
        new.meta = new.meta or dict(old.meta)
        old.replace_all_uses_with(new)
        self.graph.erase_node(old)

    def run(self) -> None:
        for node in list(self.graph.nodes):
            if name_of(node) in ("mul_", "imul") and len(node.args) == 2:
                _gate_out_of_place(node)
            elif name_of(node) == "to":
                self.widened(node)
        for node in self.graph.find_nodes(op="call_function", target=quantise_op):
            self.shared_input(node)
        for node in list(self.graph.nodes):
            name = name_of(node)
            if name in (f"{_KITCHEN}apply_rope", f"{_KITCHEN}apply_rope1", f"{_KITCHEN}rms_rope") and not node.kwargs:
                self.rope(node)
            elif node.target is quantise_op and not (self.normed_input(node) or self.layer_normed_input(node)):
                self.gated(node)
            elif node.target is operator.add:
                self.residual(node)
            elif name == "repeat":
                self.idle_repeat(node)
        for name in ("mul", "rms_norm") if self.thorough else ():  # a norm alone is one that no product has taken
            drop_unused(self.graph)
            for node in [node for node in self.graph.nodes if name_of(node) == name]:
                self.plain_input(node)
        drop_unused(self.graph)


def _tried_on_a_copy(graph: Graph, thorough: bool) -> tuple[Graph, list[Any]]:
    """As it would be if every check passed, and those checks."""
    copy, checks = Graph(), list[Any]()
    copy.output(copy.graph_copy(graph, {}))
    _Rewriter(copy, lambda check: not checks.append(check), thorough).run()  # type: ignore[func-returns-value]
    return copy, checks


def rewrite(module: GraphModule, refusals: dict[str, Verdict], may_be_final: bool = False) -> bool:
    """Whether it has left nothing for Inductor to fuse, which it tries only if `may_be_final`. Notes in `refusals` each
    kernel that failed its self-check."""

    def passes(check: Callable[[], Verdict]) -> bool:
        if (verdict := check()).refusal:
            refusals[verdict.path] = verdict
        return verdict.refusal is None

    copy, checks = _tried_on_a_copy(module.graph, thorough=True)
    if not (thorough := may_be_final and bool(checks) and not any(map(is_worth_fusing, copy.nodes))):
        checks = _tried_on_a_copy(module.graph, thorough=False)[1]
    if checks:
        rehearse(lambda: [check() for check in checks], checks[0].args[0])
    _Rewriter(module.graph, passes, thorough).run()
    module.recompile()
    return thorough and not any(map(is_worth_fusing, module.graph.nodes))
