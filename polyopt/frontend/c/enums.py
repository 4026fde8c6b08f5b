"""The integer type that gcc and clang choose for an enumeration."""

import copy
from collections.abc import Callable

from pycparser import c_ast

from polyopt.frontend.c.arithmetic import Number
from polyopt.frontend.c.parse import ast_queries
from polyopt.frontend.c.types import Scalar, Target
from polyopt.ir import Const


def compute_enum_type(
    definition: c_ast.Enum, target: Target, evaluate: Callable[[c_ast.Node], Number | None], *, packed: bool
) -> Scalar:
    """Return the narrowest type that represents every enumerator of `definition`, unsigned unless one is negative.

    An enumerator that `evaluate` cannot compute counts as 0. The caller checks the type at build time.
    """
    values: dict[str, int] = {}
    value = -1
    for enumerator in definition.values.enumerators:
        value += 1
        if enumerator.value is not None:
            number = evaluate(_substitute_enumerators(enumerator.value, values))
            value = int(number.expr.value) if number and isinstance(number.expr, Const) else 0
        values[enumerator.name] = value
    low, high = min(values.values()), max(values.values())
    ranks = ("char", "short", "int", "long") if packed else ("int", "long")
    sign = "signed" if low < 0 else "unsigned"
    for ctype in (target.resolve_specifiers([sign, rank]) for rank in ranks):
        if isinstance(ctype, Scalar) and ctype.type.limits[0] <= low and high <= ctype.type.limits[1]:
            return ctype
    return target.get_integer_type("long long", unsigned=low >= 0)


def _substitute_enumerators(node: c_ast.Node, values: dict[str, int]) -> c_ast.Node:
    if (name := ast_queries.get_identifier(node)) in values:
        magnitude = c_ast.Constant("int", str(abs(values[name])), node.coord)
        return c_ast.UnaryOp("-", magnitude, node.coord) if values[name] < 0 else magnitude
    result = copy.copy(node)
    if isinstance(node, c_ast.UnaryOp | c_ast.BinaryOp):
        for field, child in node.children():
            setattr(result, field, _substitute_enumerators(child, values))
    return result
