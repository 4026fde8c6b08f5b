"""Kahan-Babuska-Neumaier summation, which the builtin `sum` applies to Python floats and complex numbers."""

from itertools import zip_longest

from polyopt.frontend.python.semantics.casts import cast_scalar
from polyopt.frontend.python.semantics.ufuncs import apply_operator
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.values import (
    COMPLEX128,
    FLOAT64,
    Scalar,
    Value,
    scalar_from_constant,
    scalar_from_parts,
)
from polyopt.ir import F64, Expr, const
from polyopt.ir.builder import fold_op, le, logical_and, ne, select


def _is_compensated(total: Scalar) -> bool:
    return total.is_python and total.dtype.kind in "fc"


def _compute_rounding_error(a: Expr, b: Expr) -> Expr:
    """Return the rounding error of `a + b`."""
    rounded = fold_op("add", a, b)
    errors = (fold_op("add", fold_op("sub", large, rounded), small) for large, small in ((a, b), (b, a)))
    return select(le(fold_op("abs", b), fold_op("abs", a)), *errors)


def add_compensated(cx: Builder, total: Value, compensation: Scalar, item: Value) -> tuple[Value, Value]:
    """Add `item` to `total`, and return the new total and compensation.

    If `item` changes the type of `total`, `compensation` is applied first.
    """
    if (
        isinstance(total, Scalar)
        and isinstance(item, Scalar)
        and _is_compensated(total)
        and item.is_python
        and item.dtype <= total.dtype
    ):
        return apply_operator(cx, "add", total, item), _update_compensation(compensation, total, item)
    return apply_operator(cx, "add", apply_compensation(cx, total, compensation), item), scalar_from_constant(0.0)


def _update_compensation(compensation: Scalar, total: Scalar, item: Scalar) -> Scalar:
    errors = map(
        _compute_rounding_error,
        total.parts,
        item.parts if item.imag is not None else cast_scalar(item, FLOAT64).parts,
        strict=False,
    )
    parts = [fold_op("add", *pair) for pair in zip_longest(compensation.parts, errors, fillvalue=const(0, F64))]
    return scalar_from_parts(parts, COMPLEX128 if len(parts) > 1 else FLOAT64, is_python=True)


def apply_compensation(cx: Builder, total: Value, compensation: Scalar) -> Value:
    """Return `total` plus the finite, nonzero components of `compensation`."""
    if not (isinstance(total, Scalar) and _is_compensated(total)) or compensation.constant_value == 0:
        return total
    parts = [
        select(logical_and(ne(error, 0), fold_op("isfinite", error)), fold_op("add", part, error), part)
        for part, error in zip(total.parts, cast_scalar(compensation, total.dtype).parts, strict=True)
    ]
    return scalar_from_parts(parts, total.dtype, is_python=True)
