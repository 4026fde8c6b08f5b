"""Evaluation of operations and expressions on constants."""

from collections.abc import Mapping
from contextlib import suppress

from polyopt.ir.expr import Const, Expr, Op, Var, const
from polyopt.ir.ops import OPERATIONS
from polyopt.ir.traversal import collect_nodes
from polyopt.ir.types import F64, INT, Type
from polyopt.support.unpatched_modules import math, np

Number = bool | int | float

_EXACT_INT_OPERATIONS = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__, "neg": int.__neg__}
_EXACT_LIBM_FUNCTIONS = ("sqrt", "floor", "ceil", "trunc", "rint", "round", "copysign", "fmin", "fmax")
_LIBM_FUNCTIONS = {
    name
    for name, operation in OPERATIONS.items()
    if operation.is_libm and hasattr(math, name) and name not in (*_EXACT_LIBM_FUNCTIONS, "hypot", "lgamma")
}
"""The functions for which `math` calls libm, as generated code does. NumPy's results may differ in the last bit."""


def evaluate_operation(name: str, args: tuple[Const, ...], type_: Type) -> Const | None:
    """Return the operation `name` on `args` as a constant of `type_`, or None if it is known only at run time."""
    evaluator = OPERATIONS[name].evaluator
    if type_ == INT and name in _EXACT_INT_OPERATIONS:
        return const(_EXACT_INT_OPERATIONS[name](*(arg.value for arg in args)))  # type: ignore[operator]
    if type_ == F64 and name in _LIBM_FUNCTIONS:
        with suppress(ValueError, OverflowError):
            return const(getattr(math, name)(*(arg.value for arg in args)), F64)
    if evaluator is None or any(arg.type == INT and not -(2**63) <= arg.value < 2**63 for arg in args):
        return None
    with np.errstate(all="ignore"):
        value = evaluator(*(arg.type.dtype.type(arg.value) for arg in args))
        is_float_to_int = name == "cast" and args[0].type.is_float and type_.is_integer
        if is_float_to_int and not type_.limits[0] - 1 < float(value) < type_.limits[1] + 1:
            return None
        return const(np.asarray(value).astype(type_.dtype)[()] if name == "cast" else value, type_)


def evaluate_expr(root: Expr, bindings: Mapping[Var, Number]) -> Number | None:
    """Return the value of `root`, or None if it depends on a load or on a variable that is not in `bindings`."""
    values: dict[Expr, Const | None] = {}
    for node in collect_nodes(root):
        args = tuple(value for child in node.children if (value := values[child]))
        match node:
            case Const():
                values[node] = node
            case Var() if node in bindings:
                values[node] = const(bindings[node], node.type)
            case Op("select", (condition, a, b)) if condition_value := values[condition]:
                values[node] = values[a if condition_value.value else b]
            case Op(name, operands, type_) if len(args) == len(operands):
                values[node] = evaluate_operation(name, args, type_)
            case _:
                values[node] = None
    result = values[root]
    return result.value if result else None
