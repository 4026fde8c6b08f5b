"""Arithmetic on Python numbers, which raises where NumPy's arithmetic wraps around or returns infinity."""

import errno
import operator
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, overload

from polyopt.analysis.float_signs import is_never_negative
from polyopt.analysis.interval import INT_RANGE, is_subinterval
from polyopt.frontend.python.semantics import python_complex, ufunc_scalar, unions
from polyopt.frontend.python.semantics.casts import cast_scalar, check_int64, get_truth_value, to_exact_int
from polyopt.frontend.python.semantics.numpy_complex import ComplexExpr
from polyopt.frontend.python.semantics.union_dispatch import apply_either
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.values import (
    BOOLEAN,
    COMPLEX128,
    FLOAT64,
    Scalar,
    scalar_from_constant,
    scalar_from_parts,
    to_python_bool,
    to_python_int,
)
from polyopt.ir import F64, FALSE, INT, ONE, TRUE, Const, Expr, Op, const
from polyopt.ir.builder import eq, fold_cast, fold_op, le, logical_and, logical_not, logical_or, lt, ne, select
from polyopt.support.unpatched_modules import math, np

OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "floor_divide": operator.floordiv, "remainder": operator.mod, "power": operator.pow,
    "left_shift": operator.lshift, "right_shift": operator.rshift,
    "bitwise_and": operator.and_, "bitwise_or": operator.or_, "bitwise_xor": operator.xor,
    "negative": operator.neg, "positive": operator.pos, "invert": operator.invert, "absolute": abs,
    "less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
    "equal": operator.eq, "not_equal": operator.ne,
}  # fmt: skip
"""Python's operators, by the name of the corresponding ufunc."""

POWER_TYPE_MESSAGE = "the type of a power of Python numbers depends on their values"
_POWER_OVERFLOW_MESSAGE = str(OverflowError(errno.ERANGE, os.strerror(errno.ERANGE)))
_BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor", "invert": "not"}


def call_at_compile_time(cx: Builder, function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call the pure `function` during lowering. If it raises, emit a raise of the exception at the current point."""
    try:
        with np.errstate(all="ignore"):
            return function(*args, **keywords)
    except (ArithmeticError, ValueError, TypeError, IndexError) as error:
        error_class: type[BaseException] = type(error)
        if error_class is not np.exceptions.AxisError:
            error_class = next(base for base in error_class.__mro__ if base.__module__ == "builtins")
        cx.emit_raise(error_class, str(error))


@overload
def apply_python_operator(
    cx: Builder, name: Literal["absolute", "positive", "divide"], *operands: Scalar
) -> Scalar: ...
@overload
def apply_python_operator(cx: Builder, name: str, *operands: Scalar) -> unions.AnyNumber: ...
def apply_python_operator(cx: Builder, name: str, *operands: Scalar) -> unions.AnyNumber:
    """Apply the operator `name` to `operands`. The result is a `Scalar`, except that a power may be a `NumberUnion`."""
    constants = [operand.constant_value for operand in operands]
    if all(number is not None for number in constants):
        return scalar_from_constant(call_at_compile_time(cx, OPERATORS[name], *constants))
    call_at_compile_time(cx, OPERATORS[name], *(operand.type(1) for operand in operands))
    kinds = {operand.dtype.kind for operand in operands}
    if kinds == {"b"} and name.startswith("bitwise"):
        return to_python_bool(ufunc_scalar.compute_element(cx, name, operands, BOOLEAN).real)
    if kinds <= {"b", "i"} and (name != "divide" or not _can_divide_as_floats(cx, *(x.real for x in operands))):
        return _apply_integer_operator(cx, name, *(to_exact_int(cx, operand.real) for operand in operands))
    if kinds == {"i", "f"} and name in ufunc_scalar.COMPARISONS:
        return to_python_bool(_compare_int_with_float(cx, name, *(operand.real for operand in operands)))
    if "c" in kinds and len(operands) == 2 and (parts := python_complex.apply_complex_operator(cx, name, *operands)):
        return scalar_from_parts(parts, COMPLEX128, is_python=True)
    return _apply_float_operator(
        cx, name, *(cast_scalar(operand, COMPLEX128 if "c" in kinds else FLOAT64) for operand in operands)
    )


def _can_divide_as_floats(cx: Builder, a: Expr, b: Expr) -> bool:
    """Return whether converting the ints `a` and `b` to floats preserves `a / b`, adding a guard if necessary."""

    def is_exact_as_float(value: Expr) -> Expr:
        if isinstance(value, Const):
            return TRUE if _get_odd_part(value) < 2**53 else FALSE
        is_in_range = is_subinterval(cx.facts.compute_range(value), (-(2**53), 2**53))
        return (
            TRUE if is_in_range else logical_and(le(-(2**53), fold_cast(value, INT)), le(fold_cast(value, INT), 2**53))
        )

    return (isinstance(b, Const) and _get_odd_part(b) <= 1) or cx.facts.try_assume(
        logical_and(is_exact_as_float(a), is_exact_as_float(b))
    )


def _get_odd_part(constant: Const) -> int:
    """Return `abs(constant)` divided by its largest power-of-two factor, or 0 for zero."""
    magnitude = abs(int(constant.value))
    return magnitude // (magnitude & -magnitude) if magnitude else 0


def _compare_int_with_float(cx: Builder, name: str, a: Expr, b: Expr) -> Expr:
    """Compare an int with a float exactly. If the rounded int equals the float, compare them as ints."""
    comparison = ufunc_scalar.COMPARISONS[name]
    int_operand, float_operand = (a, b) if a.type == INT else (b, a)
    rounded = comparison(fold_cast(a, F64), fold_cast(b, F64))
    is_safe_constant = isinstance(float_operand, Const) and not 2**53 <= abs(float_operand.value) <= 2**63
    if is_safe_constant or is_subinterval(cx.facts.compute_range(int_operand), (-(2**53), 2**53)):
        return rounded
    # A float of 2**63 is greater than every int64.
    tie = select(
        lt(float_operand, 2.0**63),
        comparison(fold_cast(a, INT), fold_cast(b, INT)),
        comparison(ONE, const(0)) if a is float_operand else comparison(const(0), ONE),
    )
    return select(eq(fold_cast(int_operand, F64), float_operand), tie, rounded)


def _apply_float_operator(cx: Builder, name: str, *operands: Scalar) -> unions.AnyNumber:
    if name in ("divide", "floor_divide", "remainder"):
        cx.emit_check(get_truth_value(operands[1]), ZeroDivisionError, "division by zero")
    if name == "power":
        return _compute_float_power(cx, *operands)
    dtype = BOOLEAN if name in ufunc_scalar.COMPARISONS else FLOAT64 if name == "absolute" else operands[0].dtype
    result = ufunc_scalar.compute_element(cx, name, operands, dtype)
    if name == "absolute" and operands[0].imag is not None:
        python_complex.check_finite_modulus(cx, ComplexExpr(*operands[0].parts), result.real)
    return scalar_from_parts(result.parts, dtype, is_python=True)


def _compute_float_power(cx: Builder, base: Scalar, exponent: Scalar) -> unions.AnyNumber:
    """Return `base ** exponent`. A negative `base` with a fractional `exponent` gives a complex number."""
    is_real = is_real_power(cx, base.real, exponent.real)
    if cx.facts.decide_condition(is_real) is False:
        return apply_python_operator(
            cx, "power", *(replace(cast_scalar(operand, COMPLEX128), is_python=True) for operand in (base, exponent))
        )
    is_defined = logical_or(get_truth_value(base), logical_not(lt(exponent.real, 0)))
    cx.emit_check(is_defined, ZeroDivisionError, "zero to a negative power")
    if not cx.decisions.exact_powers or cx.facts.can_prove(is_real):
        cx.emit_check(is_real, ValueError, POWER_TYPE_MESSAGE, reruns=True)
        is_real = TRUE
    power = fold_op("pow", select(is_real, base.real, fold_op("neg", base.real)), exponent.real)
    modulus = check_float_overflow(cx, power, base.real, exponent.real, message=_POWER_OVERFLOW_MESSAGE)
    phase = fold_op("mul", math.pi, exponent.real)
    rotated = scalar_from_parts(
        [fold_op("mul", modulus, fold_op(name, phase)) for name in ("cos", "sin")], COMPLEX128, is_python=True
    )
    return unions.select_number(cx, is_real, Scalar(modulus, FLOAT64, is_python=True), rotated)


def is_real_power(cx: Builder, base: Expr, exponent: Expr) -> Expr:
    """Return the condition that `base ** exponent` is a real number."""
    is_integer = isinstance(exponent, Op) and exponent.name == "cast" and not exponent.args[0].type.is_float
    if is_integer or is_never_negative(base, cx.assigned_values):
        return TRUE
    return logical_not(logical_and(lt(base, 0), lt(-math.inf, base), lt(fold_op("floor", exponent), exponent)))


def check_float_overflow(cx: Builder, result: Expr, *args: Expr, message: str = "math range error") -> Expr:
    """Return `result`, with a check that raises OverflowError if it is infinite and none of `args` is."""
    result = cx.capture_value(result)
    allowed = logical_or(logical_not(fold_op("isinf", result)), *(fold_op("isinf", arg) for arg in args))
    cx.emit_check(allowed, OverflowError, message)
    return result


def _apply_integer_operator(cx: Builder, name: str, a: Expr, b: Expr = ONE) -> unions.AnyNumber:
    if name in ufunc_scalar.COMPARISONS:
        return to_python_bool(ufunc_scalar.COMPARISONS[name](a, b))
    if name in ("divide", "floor_divide", "remainder"):
        cx.emit_check(lt(0, b) if cx.facts.try_assume(lt(0, b)) else ne(b, 0), ZeroDivisionError, "division by zero")
    if name.endswith("shift"):
        cx.emit_check(le(0, b), ValueError, "negative shift count")
    match name:
        case "positive":
            return to_python_int(a)
        case "divide":
            return scalar_from_parts([fold_op("ratio", a, b)], FLOAT64, is_python=True)
        case "negative" | "absolute":
            negated = apply_checked_operator(cx, "subtract", const(0), a)
            return to_python_int(negated if name == "negative" else fold_op("abs", a))
        case "invert":
            return to_python_int(-a - 1)
        case "bitwise_and" if isinstance(b, Const) and 0 < b.value < 2**16 and not int(b.value) & (int(b.value) + 1):
            return to_python_int(a % (b + 1) if cx.facts.is_data_independent(a) else fold_op("and", a, b))
        case "bitwise_and" | "bitwise_or" | "bitwise_xor":
            return to_python_int(fold_op(_BITWISE[name], a, b))
        case "right_shift":
            return to_python_int(fold_op("shr", a, b))
        case "left_shift":
            return to_python_int(_shift_left(cx, a, b))
        case "power":
            return _compute_integer_power(cx, a, b)
    return to_python_int(apply_checked_operator(cx, name, a, b))


def apply_checked_operator(cx: Builder, name: str, a: Expr, b: Expr) -> Expr:
    """Return `a + b`, `a - b`, `a * b`, `a // b` or `a % b` for `INT` operands, with an overflow check."""
    if (result := ufunc_scalar.try_exact_arithmetic(cx, name, a, b)) is not None:
        return result
    if name == "floor_divide":
        check_int64(
            cx, TRUE if cx.facts.compute_range(a)[0] > INT_RANGE[0] else logical_or(ne(a, INT_RANGE[0]), ne(b, -1))
        )
        return fold_op("floordiv", a, b)
    check_int64(cx, logical_not(fold_op(f"{name[:3]}_overflows", a, b)))
    return cx.emit_temporary(OPERATORS[name](a, b))


def _shift_left(cx: Builder, a: Expr, b: Expr) -> Expr:
    if isinstance(b, Const) and b.value < 63:
        return apply_checked_operator(cx, "multiply", a, const(1 << int(b.value)))
    shifted = fold_op("shl", a, b)
    if a is ONE:
        check_int64(cx, lt(b, 63))
    else:
        check_int64(cx, logical_and(logical_or(lt(b, 64), eq(a, 0)), eq(fold_op("shr", shifted, b), a)))
    return shifted


def _compute_integer_power(cx: Builder, a: Expr, b: Expr) -> unions.AnyNumber:
    """Return `a ** b` for ints. The result is a float if `b` is negative."""
    if isinstance(b, Const) and 0 <= b.value <= 4:
        result = ONE
        for _ in range(int(b.value)):
            result = apply_checked_operator(cx, "multiply", result, a)
        return to_python_int(result)
    is_nonnegative = cx.facts.decide_condition(le(0, b), required=True)
    compute_as_float = partial(
        _compute_float_power, cx, Scalar(fold_cast(a, F64), FLOAT64), Scalar(fold_cast(b, F64), FLOAT64)
    )
    if is_nonnegative is False:
        return compute_as_float()
    if is_nonnegative is None and (
        cx.decisions.exact_powers or cx.facts.is_data_independent(b) or cx.facts.compute_range(b)[1] <= 0
    ):
        return apply_either(cx, le(0, b), partial(_compute_nonnegative_power, cx, a, b), compute_as_float)
    cx.emit_check(le(0, b), ValueError, POWER_TYPE_MESSAGE, reruns=True)
    return _compute_nonnegative_power(cx, a, b)


def _compute_nonnegative_power(cx: Builder, a: Expr, b: Expr) -> Scalar:
    """Return `a ** b` for a nonnegative `b`, with an overflow check."""
    cannot_overflow = is_subinterval(cx.facts.compute_range(a), (-1, 1))
    magnitude = fold_op("abs", fold_op("pow", fold_cast(a, F64), fold_cast(b, F64)))
    check_int64(cx, logical_or(TRUE if cannot_overflow else FALSE, lt(magnitude, 2.0**63)))
    return to_python_int(cx.capture_value(fold_op("pow", a, b)))
