"""Rewrite rules written as text: `Rule("add-zero", INTEGERS, "x + 0", "x")`.

A pattern is a Python expression. Operators and calls denote IR operations. `x`, `y` and `z` match any operand
of the rule's type, `c` and `d` any constant of that type, and `p` and `q` any boolean. A literal matches exactly
that value, so `0.0` does not match `-0.0`. Commutative operations match in either operand order.
"""

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Literal

from polyopt.ir import BOOL, Const, Expr, MathMode, Op, Type, const
from polyopt.ir.ops import OPERATIONS
from polyopt.support.unpatched_modules import math

Phase = Literal["early", "late", "both"]
Pattern = str | bool | int | float | tuple["Pattern", ...]
"""A variable, a literal, or an operation's name followed by its operands."""
Bindings = dict[str, Expr]


@dataclass(frozen=True)
class Rule:
    """A rewrite of the pattern `before` to the pattern `after`."""

    name: str
    kinds: str
    """The kinds of `Type` that `x`, `y`, `z`, `c` and `d` may have."""
    before: str
    after: str
    when: str = "True"
    """A side condition that value range analysis must prove."""
    eager: str = ""
    """Pattern variables that `after` evaluates although `before` may not. They must not contain loads."""
    math: MathMode = "strict"
    """The strictest mode that enables the rule: "default" for an error of a few ulp, "fast" for real-number algebra."""
    phase: Phase = "both"


_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr",
    ast.USub: "neg", ast.Invert: "not", ast.Not: "not", ast.And: "and", ast.Or: "or",
    ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne",
}  # fmt: skip
_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "eq", "ne")


def _is_power_of_two(c: Const) -> bool:
    """Return whether `c` is a power of two. For a float, the reciprocal must also be a normal number."""
    if c.type.is_float:
        return abs(math.frexp(c.value)[0]) == 0.5 and 2.0**-126 <= abs(c.value) <= 2.0**126
    return c.value > 0 and int(c.value).bit_count() == 1


CONSTANT_FUNCTIONS: dict[str, Callable[[Const], Const]] = {
    "is_power_of_two": lambda c: const(_is_power_of_two(c), BOOL),
    "exponent": lambda c: const(int(c.value).bit_length() - 1, c.type),
}
"""Functions that a condition or a replacement may apply to a constant."""


@cache
def parse_pattern(text: str) -> Pattern:
    """Return the pattern that the Python expression `text` denotes."""
    return _convert_ast(ast.parse(text, mode="eval").body)


def _convert_ast(node: ast.expr) -> Pattern:
    match node:
        case ast.Name(name):
            return name
        case ast.Constant(int() | float() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as value)):
            return -value
        case ast.UnaryOp(operator, a):
            return _OPERATORS[type(operator)], _convert_ast(a)
        case ast.BinOp(a, symbol, b) | ast.BoolOp(symbol, [a, b]) | ast.Compare(a, [symbol], [b]):
            return _OPERATORS[type(symbol)], _convert_ast(a), _convert_ast(b)
        case ast.Compare(a, [first, second], [b, c]):
            return "and", _convert_ast(ast.Compare(a, [first], [b])), _convert_ast(ast.Compare(b, [second], [c]))
        case ast.IfExp(condition, a, b):
            return "select", _convert_ast(condition), _convert_ast(a), _convert_ast(b)
        case ast.Call(ast.Name(name), operands):
            return name, *map(_convert_ast, operands)
    raise ValueError(f"unsupported syntax in rule pattern: {ast.unparse(node)}")


def match_pattern(pattern: Pattern, node: Expr, kinds: str, bindings: Bindings) -> Iterator[Bindings]:
    """Yield every extension of `bindings` under which `pattern` matches `node`. `kinds` is as in `Rule.kinds`."""
    if isinstance(pattern, tuple):
        if isinstance(node, Op) and node.name == pattern[0]:
            yield from _match_operands(pattern[1:], node.args, kinds, bindings)
            if node.name in _COMMUTATIVE or (node.name in ("min", "max") and not node.type.is_float):
                yield from _match_operands(pattern[1:], node.args[::-1], kinds, bindings)
    elif isinstance(pattern, str):
        is_type_match = node.type == BOOL if pattern in "pq" else node.type.kind in kinds
        if is_type_match and bindings.get(pattern, node) is node and (pattern not in "cd" or isinstance(node, Const)):
            yield {**bindings, pattern: node}
    elif isinstance(node, Const):
        is_type_match = node.type.kind in ("b" if isinstance(pattern, bool) else kinds)
        if is_type_match and node is const(pattern, node.type):
            yield bindings


def _match_operands(
    patterns: tuple[Pattern, ...], nodes: tuple[Expr, ...], kinds: str, bindings: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bindings
        return
    for extended in match_pattern(patterns[0], nodes[0], kinds, bindings):
        yield from _match_operands(patterns[1:], nodes[1:], kinds, extended)


def instantiate_pattern(pattern: Pattern, bindings: Bindings, type_: Type, postprocess: Callable[[Expr], Expr]) -> Expr:
    """Return `pattern` with `bindings` substituted and literals of `type_`. Apply `postprocess` to each new node."""
    if isinstance(pattern, str):
        return bindings[pattern]
    if not isinstance(pattern, tuple):
        return const(pattern, BOOL if isinstance(pattern, bool) else type_)
    name = str(pattern[0])
    operands = tuple(instantiate_pattern(operand, bindings, type_, postprocess) for operand in pattern[1:])
    if name in CONSTANT_FUNCTIONS:
        assert isinstance(operands[0], Const)
        return CONSTANT_FUNCTIONS[name](operands[0])
    if name == "cast":
        result_type = type_
    elif OPERATIONS[name].is_predicate:
        result_type = BOOL
    else:
        result_type = operands[-1].type
    return postprocess(Op(name, operands, result_type))


def infer_literal_type(node: Expr, bindings: Bindings) -> Type:
    """Return the type of a rule's numeric literals when the rule matches `node` with `bindings`."""
    return next((value.type for name, value in bindings.items() if name not in "pq"), node.type)
