"""Scalar conversions: NumPy's casts, range checks for Python numbers, and type promotion."""

from typing import Any

from polyopt.analysis.interval import INT_RANGE, is_subinterval
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.exceptions import LoweringError
from polyopt.frontend.python.symbolic.values import (
    INT64,
    PYTHON_TYPES,
    DType,
    NumericValue,
    Scalar,
    get_element_type,
    scalar_from_parts,
)
from polyopt.ir import BOOL, F64, INT, TRUE, U64, CheckKind, Const, Expr, Type, const
from polyopt.ir.builder import fold_cast, fold_op, le, logical_and, logical_not, logical_or, lt, ne
from polyopt.support.unpatched_modules import np


def get_truth_value(value: Scalar) -> Expr:
    """Return `bool(value)` as an IR condition."""
    return logical_or(*(part if part.type == BOOL else ne(part, 0) for part in value.parts))


def cast_scalar(value: Scalar, dtype: DType) -> Scalar:
    """Return `value.astype(dtype)`, without a range check."""
    if dtype.kind == "b":
        return Scalar(get_truth_value(value), dtype)
    if dtype == INT64 and value.real.type == INT:
        return Scalar(value.real, dtype)
    type_ = get_element_type(dtype)
    if dtype.kind == "c":
        return Scalar(fold_cast(value.real, type_), dtype, imag=fold_cast(value.imag or const(0, type_), type_))
    return value if value.dtype == dtype and not value.is_python else Scalar(fold_cast(value.real, type_), dtype)


def to_stored_parts(value: Scalar, dtype: DType) -> tuple[Expr, ...]:
    """Return the components of `value` as an array of `dtype` stores them."""
    return tuple(fold_cast(part, get_element_type(dtype)) for part in cast_scalar(value, dtype).parts)


def capture_scalar(cx: Builder, value: Scalar, name: str = "_t") -> Scalar:
    """Return `value` in a form that later statements cannot change."""
    parts = [cx.capture_value(part, name) for part in value.parts]
    return scalar_from_parts(parts, value.dtype, value.is_python)


def is_in_limits(cx: Builder, value: Expr, type_: Type) -> Expr:
    """Return the condition that `value`, truncated if it is a float, is in the range of the integer type `type_`."""
    type_min, type_max = type_.limits
    if value.type.is_float:
        value = fold_cast(value, F64)
        return logical_and(
            le(type_min, value) if type_min < -(2**53) else lt(type_min - 1, value), lt(value, type_max + 1)
        )
    low, high = cx.facts.compute_range(value)
    return logical_and(
        TRUE if low >= type_min else le(type_min, value), TRUE if high <= type_max else le(value, type_max)
    )


def check_int64(cx: Builder, condition: Expr) -> None:
    """Check `condition`, under which a Python int fits in 64 bits. The interpreter has no such limit."""
    message = "a Python int overflowed 64 bits in compiled code"
    cx.emit_check(condition, OverflowError, message, reruns=True, kind=CheckKind.INT_OVERFLOW)


def check_integer_conversion(cx: Builder, value: Expr, type_: Type) -> None:
    """Emit the checks of `int(value)` and of its conversion to `type_`, where `INT` denotes a Python int."""
    if value.type.is_float:
        cx.emit_check(logical_not(fold_op("isnan", value)), ValueError, "cannot convert float NaN to integer")
    if type_ == INT:
        check_int64(cx, is_in_limits(cx, value, type_))
    else:
        cx.emit_check(is_in_limits(cx, value, type_), OverflowError, f"integer out of bounds for {type_.dtype}")


def convert_operand(cx: Builder, value: Scalar, dtype: DType) -> Scalar:
    """Convert the operand `value` to `dtype`. A Python int that is out of range raises OverflowError."""
    if value.is_python and value.dtype.kind == "i" and dtype.kind in "iu":
        check_integer_conversion(cx, value.real, get_element_type(dtype))
    return cast_scalar(value, dtype)


def convert_for_store(cx: Builder, value: Scalar, dtype: DType, *, is_advanced_index: bool = False) -> Scalar:
    """Convert `value` for a store into an array of `dtype`.

    A NumPy scalar is range-checked only for a signed integer `dtype`, and not if `is_advanced_index` is true.
    """
    if value.is_python and value.dtype.kind == "c" and dtype.kind in "iuf":
        cx.emit_raise(TypeError, f"a complex number cannot be stored in an array of {dtype}")
    is_checked = dtype.kind in "iu" if value.is_python else dtype.kind == "i" and not is_advanced_index
    if is_checked and value.dtype.kind in "iuf":
        check_integer_conversion(cx, value.real, get_element_type(dtype))
    return cast_scalar(value, dtype)


def to_exact_int(cx: Builder, value: Expr) -> Expr:
    """Convert the integer or boolean `value` to an `INT`, with a range check for a uint64."""
    if value.type == U64:
        check_integer_conversion(cx, value, INT)
    reject_big_integer(value)
    return fold_cast(value, INT)


def reject_big_integer(value: Expr) -> Expr:
    """Return `value`, or raise `LoweringError` if it is a Python int constant that does not fit in 64 bits."""
    if isinstance(value, Const) and value.type == INT and not is_subinterval((int(value.value),) * 2, INT_RANGE):
        raise LoweringError("a Python integer of more than 64 bits", "use np.uint64, or a float")
    return value


def get_promotion_key(value: NumericValue) -> Any:
    """Return the argument that represents `value` in a call of `np.result_type`."""
    return value.type(0) if isinstance(value, Scalar) and value.is_python else value.dtype


def get_common_dtype(*values: NumericValue) -> DType:
    """Return `np.result_type(*values)`."""
    return np.result_type(*map(get_promotion_key, values))


def to_python_scalar(cx: Builder, value: Scalar) -> Scalar:
    """Return `value.item()`."""
    dtype: DType = np.dtype(PYTHON_TYPES[value.dtype.kind.replace("u", "i")])
    return scalar_from_parts(
        [to_exact_int(cx, value.real)] if dtype == INT64 else cast_scalar(value, dtype).parts, dtype, is_python=True
    )
