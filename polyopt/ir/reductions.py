"""Recognize reduction updates, such as `s += x` or `if x < best: best = x`."""

from dataclasses import dataclass

from polyopt.ir.effects import Symbol
from polyopt.ir.expr import Const, Expr, Load, Op, Var, const, op, to_terms
from polyopt.ir.stmt import Assign, If, MathMode, Stmt
from polyopt.ir.traversal import collect_nodes
from polyopt.ir.types import INT, Type
from polyopt.support.unpatched_modules import math

_COMMUTATIVE = ("add", "mul", "and", "or", "xor", "minimum", "maximum")


@dataclass(frozen=True)
class ReductionUpdate:
    """`target = operator(target, operand)`, where `operator` is associative and `operand` does not use `target`."""

    target: Var | Load
    operator: str
    operand: Expr
    allow_reassociation: bool = False

    @property
    def symbol(self) -> Symbol:
        return self.target.buffer if isinstance(self.target, Load) else self.target

    def may_reorder(self, mode: MathMode) -> bool:
        """Return whether the math mode `mode` allows the updates to be reassociated."""
        is_exact = not self.target.type.is_float or self.operator != "add"
        return is_exact or self.allow_reassociation or mode != "strict"

    def has_order_dependent_ties(self, mode: MathMode) -> bool:
        """Return whether, in `mode`, ties make the update order observable: `max` keeps the first of 0.0 and -0.0.

        Consecutive updates may still be grouped.
        """
        may_tie = self.target.type.is_float and self.operator in ("min", "max") and mode != "fast"
        return may_tie and _may_be_negative_zero(self.operand, mode)


def _may_be_negative_zero(value: Expr, mode: MathMode) -> bool:
    """Return whether `value` may be -0.0.

    A sum is -0.0 only if both terms are. Unless `mode` is strict, that case is ignored, to allow min-plus products.
    """
    match value:
        case Const(number):
            return number == 0 and math.copysign(1, number) < 0
        case Op("abs" | "exp" | "hypot", _):
            return False
        case Op("mul", (a, b)):
            return a is not b
        case Op("cast" | "sqrt", (a,)):
            return a.type.is_float and _may_be_negative_zero(a, mode)
        case Op("sub", (a, _)):
            return _may_be_negative_zero(a, mode)
        case Op("add", addends):
            return mode == "strict" and all(_may_be_negative_zero(term, mode) for term in addends)
        case Op("select", (_, *arms)) | Op("min" | "max", arms):
            return any(_may_be_negative_zero(arm, mode) for arm in arms)
    return True


def get_reduction_identity(operator: str, type_: Type) -> Expr:
    """Return the identity element of `operator` on `type_`. For float addition it is -0.0."""
    low, high = (-math.inf, math.inf) if type_.is_float else type_.limits
    values = {"add": -0.0, "mul": 1, "and": -1, "or": 0, "xor": 0, "min": high, "minimum": high}
    return const(values.get(operator, low), type_)


def match_reduction_update(stmt: Stmt) -> ReductionUpdate | None:
    """Return `stmt` as a reduction update, or None if it is not one."""
    match stmt:
        case Assign(target, value, allow_reassociation):
            pass
        case If(condition, (Assign(target, new_value, allow_reassociation),), ()):
            value = op("select", condition, new_value, target)
        case _:
            return None
    decomposition = _decompose_update(target, value)
    if decomposition is None or target in collect_nodes(decomposition[1], *target.children):
        return None
    return ReductionUpdate(target, *decomposition, allow_reassociation)


def _decompose_update(target: Expr, value: Expr) -> tuple[str, Expr] | None:
    """Return `(operator, operand)` such that `value` is `operator(target, operand)`, or None.

    On floats, `max(x, target)` is not a reduction, because a NaN in `x` replaces the accumulator only until
    the next `x`. Chains such as `target + a + b` are reassociated, which a reduction permits.
    A float product is not a reduction either: another order may overflow or underflow where the source order does not.
    """
    is_exact = not target.type.is_float
    if target.type == INT and to_terms(value).get(target) == 1:
        return "add", value - target
    match value:
        case Op("select", (Op("lt" | "le" as test, (a, b)), x, y)) if {a, b} == {x, y} and target in (x, y):
            if is_exact or (test == "lt" and y is target):
                return "min" if a is x else "max", x if y is target else y
        case Op("select", (condition, x, y)) if target in (x, y):
            if inner := _decompose_update(target, x if y is target else y):
                arms = inner[1], get_reduction_identity(inner[0], target.type)
                return inner[0], op("select", condition, *(arms if y is target else reversed(arms)))
        case Op("mul", _) if not is_exact:
            return None
        case Op("sub", (a, b)):
            return _decompose_update(target, op("add", a, op("neg", b)))
        case Op(name, (a, b)) if name in (*_COMMUTATIVE, "min", "max"):
            operand_orders = [(a, b), (b, a)] if is_exact or name in _COMMUTATIVE else [(a, b)]
            for accumulator_side, operand_side in operand_orders:
                if accumulator_side is target:
                    return name, operand_side
                may_regroup = is_exact or name not in ("min", "max")
                if (
                    may_regroup
                    and target in collect_nodes(accumulator_side)
                    and (inner := _decompose_update(target, accumulator_side))
                    and inner[0] == name
                ):
                    return name, op(name, inner[1], operand_side)
    return None
