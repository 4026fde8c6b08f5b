"""Constant folding, and expression constructors that apply it. The front ends and the passes share them."""

from polyopt.ir import BOOL, FALSE, INT, ONE, TRUE, Const, Expr, Op, Type, all_of, any_of, cast, const, op, to_expr
from polyopt.ir.evaluate import evaluate_operation
from polyopt.ir.expr import from_terms, to_terms
from polyopt.ir.polynomial import Polynomial
from polyopt.support.unpatched_modules import math


def fold_constants(node: Expr) -> Expr:
    """Return the value of `node` if it is a foldable operation on constants, and otherwise `node`."""
    constants = tuple(arg for arg in node.children if isinstance(arg, Const))
    if isinstance(node, Op) and len(constants) == len(node.args):
        return evaluate_operation(node.name, constants, node.type) or node
    return node


def fold_node(node: Expr) -> Expr:
    """Return `node` as the constructors of this module would build it from its operands."""
    match node:
        case Op("cast", (operand,), type_):
            return fold_cast(operand, type_)
        case Op("select", operands):
            return select(*operands)
        case Op("and" | "or" as name, operands, type_) if type_ == BOOL:
            return logical_and(*operands) if name == "and" else logical_or(*operands)
    return fold_constants(node)


def fold_op(name: str, *args: Expr | float) -> Expr:
    """Apply the operation `name` to `args`, and fold it if all of them are constants."""
    return fold_constants(op(name, *args))


def fold_cast(value: Expr, type_: Type) -> Expr:
    """Return `value` converted to `type_`, folding constants and skipping lossless intermediate casts."""
    match value:
        case Op("cast", (inner,)) if value.type != type_ and _is_lossless_cast(value.type, inner.type):
            return fold_cast(inner, type_)
        case Const(int(number)) if type_.is_integer or abs(number) >= 2**63:
            return const(number, type_)
    return value if value.type == type_ else fold_constants(cast(value, type_))


def _is_lossless_cast(target_type: Type, source_type: Type) -> bool:
    if target_type.is_float or source_type.is_float:
        return target_type.is_float and source_type.is_float and target_type.bits >= source_type.bits
    return target_type.limits[0] <= source_type.limits[0] and source_type.limits[1] <= target_type.limits[1]


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    """Return `a if condition else b`, simplified if `condition` is constant or the arms make the select redundant."""
    if condition is TRUE or a is b:
        return a
    if condition is FALSE:
        return b
    if a is TRUE and b is FALSE:
        return condition
    return op("select", condition, a, b)


def fold_comparison(name: str, left: Expr | float, right: Expr | float) -> Expr:
    """Return the comparison `name` of `left` and `right`, folded to a constant if its result is evident."""
    node = op(name, left, right)
    a, b = node.children
    if a.type == INT and isinstance(difference := a - b, Const):
        value = difference.value
        results = {"lt": value < 0, "le": value <= 0, "eq": value == 0, "ne": value != 0}
        return const(results[name], BOOL)
    if any(map(_is_infinite, (a, b))):
        return fold_constants(op(name, *(const(0, x.type) if _is_converted_integer(x) else x for x in (a, b))))
    return fold_constants(node)


def _is_infinite(value: Expr) -> bool:
    return isinstance(value, Const) and value.type.is_float and math.isinf(value.value)


def _is_converted_integer(value: Expr) -> bool:
    return isinstance(value, Op) and value.name == "cast" and value.args[0].type.is_integer


def lt(a: Expr | float, b: Expr | float) -> Expr:
    """Return the folded comparison `a < b`."""
    return fold_comparison("lt", a, b)


def le(a: Expr | float, b: Expr | float) -> Expr:
    """Return the folded comparison `a <= b`."""
    return fold_comparison("le", a, b)


def eq(a: Expr | float, b: Expr | float) -> Expr:
    """Return the folded comparison `a == b`."""
    return fold_comparison("eq", a, b)


def ne(a: Expr | float, b: Expr | float) -> Expr:
    """Return the folded comparison `a != b`."""
    return fold_comparison("ne", a, b)


def logical_and(*conditions: Expr) -> Expr:
    """Return the conjunction of `conditions`, folding constants."""
    return FALSE if FALSE in conditions else all_of(*conditions)


def logical_or(*conditions: Expr) -> Expr:
    """Return the disjunction of `conditions`, folding constants."""
    return TRUE if TRUE in conditions else any_of(*conditions)


def logical_not(condition: Expr) -> Expr:
    """Return the negation of `condition`, distributed over `and` and `or` and merged into comparisons where exact."""
    match condition:
        case Op("not", (inner,)):
            return inner
        case Op("eq" | "ne" as name, (a, b)):
            return op("ne" if name == "eq" else "eq", a, b)
        case Op("lt" | "le" as name, (a, b)) if not a.type.is_float:
            return op("le" if name == "lt" else "lt", b, a)
        case Op("and", (a, b)):
            return logical_or(logical_not(a), logical_not(b))
        case Op("or", (a, b)):
            return logical_and(logical_not(a), logical_not(b))
    return fold_op("not", condition)


def to_nonnegative_form(condition: Expr) -> Expr | None:
    """Return an expression that is `>= 0` exactly when `condition` holds, or None if it is not an `INT` inequality."""
    match condition:
        case Op("le" | "lt" as name, (a, b)) if a.type == INT:
            return b - a - 1 if name == "lt" else b - a
    return None


def normalize_comparison(condition: Expr) -> Expr:
    """Move each term of the `INT` comparison `condition` to the side where it is positive; keep other conditions."""
    match condition:
        case Op("lt" | "le" | "eq" | "ne" as name, (a, b)) if a.type == INT:
            right = from_terms({atom: scale for atom, scale in to_terms(b - a).items() if scale > 0})
            return fold_comparison(name, right - (b - a), right)
    return condition


def make_nonnegative_test(value: Expr) -> Expr:
    """Return the normalized comparison `0 <= value`."""
    return normalize_comparison(le(0, value))


def floor_divide(a: Expr, b: Expr | int) -> Expr:
    """Return `a // b` on `INT`s, with a constant `b` canceled if it divides the coefficient of every variable term."""
    b = to_expr(b)
    if isinstance(b, Const) and b.value:
        coefficients = to_terms(a)
        if all(scale % b.value == 0 for atom, scale in coefficients.items() if atom is not ONE):
            return from_terms({atom: scale // int(b.value) for atom, scale in coefficients.items()})
    return op("floordiv", a, b)


def is_same_polynomial(a: Expr, b: Expr) -> bool:
    """Return whether `a` and `b` are equal after expanding products."""
    return a is b or not Polynomial.from_expr(a - b)


def divide_exactly(a: Expr, b: Expr) -> Expr | None:
    """Return `a / b` if `b` is a single monomial that divides every monomial of `a`, and otherwise None."""
    if len((divisor := Polynomial.from_expr(b)).terms) != 1:
        return None
    quotient, remainder = divmod(Polynomial.from_expr(a), divisor)
    return None if remainder else quotient.expr
