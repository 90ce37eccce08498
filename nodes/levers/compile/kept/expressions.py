"""Works out many expressions such as `L['module'].eps` at once, each common part only once. They are parsed and never
run as code, and can call nothing but the functions that they are given."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

MISSING = object()  # the value of an attribute or an item that is not there, and of all that is derived from it

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.USub: operator.neg,
    ast.Not: operator.not_, ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Is: operator.is_, ast.In: lambda key, held: key in held,
    ast.And: operator.and_, ast.Or: operator.or_,
}  # fmt: skip
_METHODS = ("size", "stride", "storage_offset")
_ABSENT = (AttributeError, LookupError, TypeError, ArithmeticError)


class Unsupported(Exception):
    pass


class Expressions:
    def __init__(self, texts: Sequence[str], functions: Mapping[str, Callable[..., Any]]) -> None:
        self._functions = functions
        self._start: list[Any] = [None, None]  # L and G, then constants and a gap for each step's result
        self._steps: list[tuple[int, Callable[..., Any], int, int | None]] = []
        self._places: dict[Any, int] = {}
        self._results = [self._place(ast.parse(text, mode="eval").body) for text in texts]

    def _constant(self, value: Any) -> int:
        if (key := (type(value), value)) not in self._places:
            self._places[key] = len(self._start)
            self._start.append(value)
        return self._places[key]

    def _step(self, function: Callable[..., Any], first: int, second: int | None = None) -> int:
        if (key := (function, first, second)) not in self._places:
            self._places[key] = len(self._start)
            self._steps.append((len(self._start), *key))
            self._start.append(None)
        return self._places[key]

    def _place(self, node: ast.expr) -> int:
        match node:
            case ast.Name("L" | "G" as name):
                return "LG".index(name)
            case ast.Constant(value):
                return self._constant(value)
            case ast.Attribute(owner, name):
                return self._step(getattr, self._place(owner), self._constant(name))
            case ast.Subscript(owner, key):
                return self._step(operator.getitem, self._place(owner), self._place(key))
            case ast.Call(ast.Name(name), [_] | [_, _] as args, []) if name in self._functions:
                return self._step(self._functions[name], *map(self._place, args))
            case ast.Call(ast.Attribute(owner, name), [], []) if name in _METHODS:
                return self._step(_method, self._place(owner), self._constant(name))
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return self._step(_OPERATORS[type(sign)], self._place(operand))
            case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) | ast.BoolOp(op, [a, b]) if type(op) in _OPERATORS:
                return self._step(_OPERATORS[type(op)], self._place(a), self._place(b))
            case ast.Compare(a, [first, second], [b, c]):
                halves = ast.Compare(a, [first], [b]), ast.Compare(b, [second], [c])
                return self._step(operator.and_, *map(self._place, halves))
        raise Unsupported(ast.unparse(node))

    def __call__(self, arguments: Mapping[str, Any], modules: Mapping[str, Any]) -> list[Any]:
        values = self._start.copy()
        values[:2] = arguments, modules
        for place, function, first, second in self._steps:
            try:
                a = values[first]
                values[place] = a if a is MISSING else function(a) if second is None else function(a, values[second])
            except _ABSENT:
                values[place] = MISSING
        return [values[place] for place in self._results]


def _method(owner: Any, name: str) -> Any:
    return getattr(owner, name)()
