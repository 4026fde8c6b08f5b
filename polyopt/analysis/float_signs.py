"""Signs of floating-point expressions."""

from collections.abc import Mapping

from polyopt.ir import Const, Expr, Op


def is_never_negative(value: Expr, definitions: Mapping[Expr, Expr], depth: int = 12) -> bool:
    """Return whether the float `value` is provably not less than zero. It may be NaN.

    Variables are expanded through `definitions`, and the search is limited to `depth` levels.
    """
    match definitions.get(value, value):
        case _ if not depth:
            return False
        case Const(number):
            return number >= 0
        case Op("mul", (a, b)) if a is b:
            return True
        case Op("abs" | "exp" | "sqrt" | "cosh" | "hypot"):
            return True
        case Op("add" | "mul", args) | Op("select", (_, *args)):
            return all(is_never_negative(arg, definitions, depth - 1) for arg in args)
        case Op("cast", (a,)):
            return a.type.kind in "ub" or (a.type.is_float and is_never_negative(a, definitions, depth - 1))
    return False


def is_never_positive(value: Expr, definitions: Mapping[Expr, Expr], depth: int = 6) -> bool:
    """Return whether the float `value` is provably not greater than zero. Parameters are as in `is_never_negative`."""
    match definitions.get(value, value):
        case Const(number):
            return number <= 0
        case Op("neg", (a,)):
            return is_never_negative(a, definitions)
        case Op("mul", (Op("neg", (a,)), b)) if a is b:
            return True
        case Op("mul", (a, b)) if depth:
            return any(
                is_never_positive(x, definitions, depth - 1) and is_never_negative(y, definitions)
                for x, y in ((a, b), (b, a))
            )
    return False
