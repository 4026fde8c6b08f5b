"""C arithmetic on IR expressions: literals, conversions and operators."""

import re
from dataclasses import dataclass

from polyopt.frontend.c.types import C_INT, DOUBLE, FLOAT, Scalar, Target
from polyopt.ir import BOOL, INT, Const, Expr, Op, cast, const, op
from polyopt.ir.builder import fold_constants, fold_op

_OPERATORS = {
    "+": "add", "-": "sub", "*": "mul", "/": "truncdiv", "%": "truncmod",
    "&": "and", "|": "or", "^": "xor", "<<": "shl", ">>": "shr",
}  # fmt: skip
_MAX_AFFINE_COEFFICIENT = 1 << 16
"""An unsigned multiplication by a larger constant is treated as a hash, which is expected to wrap."""
_ESCAPES = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))


@dataclass(frozen=True)
class Number:
    """An arithmetic value `expr`. An integer may also have an exact form `index`, for subscripts and loop bounds."""

    ctype: Scalar
    expr: Expr
    index: Expr | None = None
    """An `INT` expression that is congruent to the value modulo 2**bits wherever `preconditions` hold."""
    preconditions: tuple[Expr, ...] = ()
    may_wrap: bool = False
    """Whether `index` may lie outside the range of the type."""

    @property
    def exactness_conditions(self) -> tuple[Expr, ...]:
        """The conditions under which `index` equals the value."""
        return self.preconditions + (
            build_range_conditions(self.index, self.ctype) if self.index and self.may_wrap else ()
        )


def build_range_conditions(index: Expr, ctype: Scalar) -> tuple[Expr, ...]:
    """Return the conditions under which `index` is representable in `ctype`."""
    low, high = ctype.type.limits
    if ctype.type.bits == 64:
        return (op("le", 0, index),) if ctype.is_unsigned else ()
    return op("le", low, index), op("le", index, high)


def wrap_expression(ctype: Scalar, value: Expr) -> Number:
    """Return the `Number` for `value`, which is computed in `ctype`."""
    if ctype.type.is_float:
        return Number(ctype, value)
    if (
        isinstance(value, Const)
        and ctype.is_unsigned
        and ctype.type.bits >= 32
        and value.value - 2**ctype.type.bits > -_MAX_AFFINE_COEFFICIENT
    ):
        return Number(ctype, value, const(value.value - 2**ctype.type.bits), may_wrap=True)  # as in `i + -1`
    if isinstance(value, Const):
        return Number(ctype, value, const(value.value) if abs(value.value) < 2**62 else None)
    return Number(ctype, value, fold_constants(cast(value, INT)), may_wrap=ctype.type.limits[1] >= 2**63)


def wrap_index(ctype: Scalar, index: Expr, *, may_wrap: bool = False) -> Number:
    """Return the `Number` of type `ctype` whose exact form is `index`."""
    return Number(ctype, fold_constants(cast(index, ctype.type)), index, may_wrap=may_wrap)


def wrap_condition(condition: Expr) -> Number:
    """Return the `int` that is 1 if `condition` holds and 0 otherwise."""
    condition = fold_constants(condition)
    return Number(C_INT, fold_constants(cast(condition, C_INT.type)), fold_constants(cast(condition, INT)))


def build_nonzero_test(number: Number) -> Expr:
    """Return the Boolean expression for `number != 0`."""
    match number.expr:
        case Op("cast", (condition,)) if condition.type == BOOL:
            return condition
    return number.expr if number.expr.type == BOOL else fold_op("ne", number.expr, 0)


def parse_literal(text: str, target: Target) -> Number | None:
    """Return the value of the C literal `text`, or None for an unsupported one, such as a string or a long double."""
    if match := re.fullmatch(r"'(?:([ -\[\]-~])|\\([0-7]{1,3})|\\x([0-7]?\w)|\\(.))'", text):
        code = int(match[2], 8) if match[2] else int(match[3], 16) if match[3] else None
        code = ord(match[1] or _ESCAPES.get(match[4], match[4])) if code is None else code
        return wrap_index(C_INT, const(code)) if code < 128 else None
    if match := re.fullmatch(r"(0x[\da-f]+|0b[01]+|\d+)([ul]*)", text.lower()):
        return _parse_integer_literal(match[1], match[2], target)
    if match := re.fullmatch(r"(0x[\da-f.]+p[-+]?\d+|[\d.]+(?:e[-+]?\d+)?)(f?)", text.lower()):
        ctype = FLOAT if match[2] else DOUBLE
        return Number(ctype, const(float.fromhex(match[1]) if "x" in match[1] else float(match[1]), ctype.type))
    return None


def _parse_integer_literal(digits: str, suffix: str, target: Target) -> Number | None:
    value = int(digits, 8) if re.fullmatch(r"0[0-7]+", digits) else int(digits, 0)
    unsigned_options = [True] if "u" in suffix else [False] if digits[0] != "0" else [False, True]
    ranks = ("int", "long", "long long")[suffix.count("l") :]
    for ctype in (target.get_integer_type(rank, unsigned=unsigned) for rank in ranks for unsigned in unsigned_options):
        if value <= ctype.type.limits[1]:
            return wrap_index(ctype, const(value)) if value < 2**62 else Number(ctype, const(value, ctype.type))
    return None


def convert_number(number: Number, target_type: Scalar) -> Number:
    """Return `number` converted to `target_type`."""
    if number.ctype.type == target_type.type:
        return Number(target_type, number.expr, number.index, number.preconditions, number.may_wrap)
    if target_type.type == BOOL:
        return wrap_expression(target_type, build_nonzero_test(number))
    expr = fold_constants(cast(number.expr, target_type.type))
    if number.index is None or target_type.type.is_float or isinstance(expr, Const):
        return wrap_expression(target_type, expr)
    (source_low, source_high), (low, high) = number.ctype.type.limits, target_type.type.limits
    is_widening = target_type.type.bits > number.ctype.type.bits
    preconditions = number.exactness_conditions if is_widening else number.preconditions
    if low <= source_low and source_high <= high:
        return Number(target_type, expr, number.index, preconditions)
    if target_type.is_unsigned:
        return Number(target_type, expr, number.index, preconditions, may_wrap=True)
    return Number(target_type, expr, number.index, preconditions + build_range_conditions(number.index, target_type))


def apply_arithmetic(operator: str, left: Number, right: Number) -> Number | None:
    """Return `left operator right` in the type of `left`, or None if C does not define it for floating-point operands.

    `right` must have the same type, except in a shift.
    """
    name, ctype = _OPERATORS[operator], left.ctype
    if ctype.type.is_float or right.ctype.type.is_float:
        name = {"truncdiv": "div"}.get(name, name)
        return Number(ctype, op(name, left.expr, right.expr)) if operator in "+-*/" else None
    expr = fold_op(name, left.expr, fold_constants(cast(right.expr, ctype.type)))
    if left.index is None or right.index is None or isinstance(expr, Const):
        return wrap_expression(ctype, expr)
    constant = int(right.index.value) if isinstance(right.index, Const) and not right.may_wrap else -1
    preconditions, may_wrap = left.preconditions + right.preconditions, ctype.is_unsigned
    is_hash = may_wrap and any(
        isinstance(operand.index, Const) and operand.index.value > _MAX_AFFINE_COEFFICIENT for operand in (left, right)
    )
    match operator:
        case "+":
            return Number(ctype, expr, left.index + right.index, preconditions, may_wrap)
        case "-":
            return Number(ctype, expr, left.index - right.index, preconditions, may_wrap)
        case "*" if not is_hash:
            return Number(ctype, expr, left.index * right.index, preconditions, may_wrap)
        case "/" | "%":
            name = {"/": "floordiv", "%": "mod"}[operator] if ctype.is_unsigned else name
            return Number(
                ctype, expr, op(name, left.index, right.index), left.exactness_conditions + right.exactness_conditions
            )
        case "<<" if 0 <= constant <= 16:
            return Number(ctype, expr, left.index * 2**constant, preconditions, may_wrap)
        case ">>" if 0 <= constant < 31:
            return Number(ctype, expr, left.index // 2**constant, left.exactness_conditions + right.preconditions)
        case "&" if 0 <= constant < _MAX_AFFINE_COEFFICIENT and not constant & (constant + 1):
            return Number(ctype, expr, left.index % (constant + 1), preconditions)
    return wrap_expression(ctype, expr)


def negate_number(number: Number) -> Number:
    """Return `-number`, which must already be promoted."""
    if number.ctype.type.is_float:
        return Number(number.ctype, fold_op("neg", number.expr))
    expr = fold_op("neg", number.expr)
    if number.index is None or isinstance(expr, Const):
        return wrap_expression(number.ctype, expr)
    return Number(number.ctype, expr, -number.index, number.preconditions, number.ctype.is_unsigned)


def build_comparison(operator: str, left: Expr, right: Expr) -> Expr:
    """Return the Boolean expression for `left operator right`."""
    name = {"<": "lt", "<=": "le", ">": "lt", ">=": "le", "==": "eq", "!=": "ne"}[operator]
    return fold_constants(op(name, right, left) if ">" in operator else op(name, left, right))


def select_number(condition: Expr, then: Number, otherwise: Number) -> Number:
    """Return `condition ? then : otherwise`. Both operands must have the same type."""
    if isinstance(condition, Const):
        return then if condition.value else otherwise
    expr = op("select", condition, then.expr, otherwise.expr)
    if then.index is None or otherwise.index is None:
        return wrap_expression(then.ctype, expr)
    preconditions = [op("or", op("not", condition), precondition) for precondition in then.preconditions] + [
        op("or", condition, else_precondition) for else_precondition in otherwise.preconditions
    ]
    return Number(
        then.ctype,
        expr,
        _select_index(condition, then.index, otherwise.index),
        tuple(preconditions),
        then.may_wrap or otherwise.may_wrap,
    )


def _select_index(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Return the selection as `min` or `max` if possible, which keeps iteration domains convex."""
    match condition:
        case Op("lt" | "le", (x, y)) if {x, y} == {then, otherwise}:
            return op("min" if x is then else "max", then, otherwise)
    return op("select", condition, then, otherwise)
