"""Python's complex arithmetic where it differs from NumPy's: it preserves infinities, and raises on overflow."""

from collections.abc import Callable

from polyopt.frontend.python.semantics import numpy_complex
from polyopt.frontend.python.semantics.casts import cast_scalar
from polyopt.frontend.python.semantics.numpy_complex import ComplexExpr, is_finite, is_infinite
from polyopt.frontend.python.symbolic.builder import Builder
from polyopt.frontend.python.symbolic.values import COMPLEX128, FLOAT64, Scalar
from polyopt.ir import F64, Const, Expr, const
from polyopt.ir.builder import eq, fold_cast, fold_op, logical_and, logical_not, logical_or, lt, select
from polyopt.support.unpatched_modules import math

_ONE = ComplexExpr(const(1, F64), const(0, F64))
_MAX_SQUARING_EXPONENT = 100


def apply_complex_operator(cx: Builder, name: str, a: Scalar, b: Scalar) -> tuple[Expr, Expr] | None:
    """Return the components of the operator `name` applied to `a` and `b`, or None if NumPy's formula applies.

    A real operand is not promoted: a zero imaginary part would turn infinities into NaN and change the signs of zeros.
    """
    left, right = (x.parts if x.dtype.kind == "c" else cast_scalar(x, FLOAT64).parts for x in (a, b))
    match name, left, right:
        case ("add", (real, imag), (x,)) | ("add", (x,), (real, imag)):
            return fold_op("add", real, x), imag
        case "subtract", (real, imag), (x,):
            return fold_op("sub", real, x), imag
        case "subtract", (x,), (real, imag):
            return fold_op("sub", x, real), fold_op("neg", imag)
        case ("multiply", (real, imag), (x,)) | ("multiply", (x,), (real, imag)):
            return fold_op("mul", real, x), fold_op("mul", imag, x)
        case "multiply", z, w:
            return _compute_product(cx, ComplexExpr(*z), ComplexExpr(*w))
        case "divide", (real, imag), (x,):
            cx.emit_check(logical_not(eq(x, 0)), ZeroDivisionError, "division by zero")
            return fold_op("div", real, x), fold_op("div", imag, x)
        case "divide", (x,), w:
            return _compute_quotient(cx, ComplexExpr(x, const(-0.0, F64)), ComplexExpr(*w))
        case "divide", z, w:
            return _compute_quotient(cx, ComplexExpr(*z), ComplexExpr(*w))
        case "power", _, _:
            return _compute_power(
                cx, *(_capture_complex(cx, ComplexExpr(*cast_scalar(x, COMPLEX128).parts)) for x in (a, b))
            )
    return None


def check_finite_modulus(cx: Builder, z: ComplexExpr, modulus: Expr) -> None:
    """Check `modulus`, which is `abs(z)`, for overflow. Testing the components first avoids the square root."""
    has_small_parts = logical_and(*(lt(fold_op("abs", part), 1e308) for part in z))
    cx.emit_check(
        logical_or(has_small_parts, is_infinite(z), logical_not(fold_op("isinf", modulus))),
        OverflowError,
        "absolute value too large",
    )


def _capture_complex(cx: Builder, z: ComplexExpr) -> ComplexExpr:
    return ComplexExpr(cx.capture_value(z.real), cx.capture_value(z.imag))


def _compute_direction(z: ComplexExpr) -> ComplexExpr:
    """Return an infinite `z` with components reduced to ±0 or ±1, and any other `z` with NaN replaced by zero."""
    unit_parts = (fold_op("copysign", fold_cast(fold_op("isinf", part), F64), part) for part in z)
    non_nan_parts = (select(fold_op("isnan", part), const(0, F64), part) for part in z)
    return numpy_complex.select_complex(is_infinite(z), ComplexExpr(*unit_parts), ComplexExpr(*non_nan_parts))


def _scale_complex(factor: float, z: ComplexExpr) -> ComplexExpr:
    return ComplexExpr(*(fold_op("mul", factor, part) for part in z))


def _recover_from_nan(cx: Builder, result: ComplexExpr, recover: Callable[[ComplexExpr], ComplexExpr]) -> ComplexExpr:
    """Return `result`, or `recover(result)` if both its components are NaN, as C99 Annex G specifies."""
    result = _capture_complex(cx, result)
    return _capture_complex(
        cx,
        numpy_complex.select_complex(
            logical_and(*(fold_op("isnan", part) for part in result)), recover(result), result
        ),
    )


def _compute_square(cx: Builder, z: ComplexExpr) -> ComplexExpr:
    """Return `z * z`. If one component is NaN and the other's square is infinite, the real part is infinite."""
    real, imag = numpy_complex.multiply_complex(z, z)
    for factor, other, limit in (z.real, z.imag, math.inf), (z.imag, z.real, -math.inf):
        real = select(logical_and(fold_op("isnan", other), eq(factor * factor, math.inf)), const(limit, F64), real)
    return _capture_complex(cx, ComplexExpr(real, imag))


def _compute_product(cx: Builder, z: ComplexExpr, w: ComplexExpr) -> ComplexExpr:
    if z == w:
        return _compute_square(cx, _capture_complex(cx, z))
    z, w = _capture_complex(cx, z), _capture_complex(cx, w)
    has_infinity = logical_or(is_infinite(z), is_infinite(w), *(fold_op("isinf", a * b) for a in z for b in w))
    recovered = _scale_complex(math.inf, numpy_complex.multiply_complex(_compute_direction(z), _compute_direction(w)))
    return _recover_from_nan(
        cx,
        numpy_complex.multiply_complex(z, w),
        lambda nan_result: numpy_complex.select_complex(has_infinity, recovered, nan_result),
    )


def _compute_quotient(cx: Builder, z: ComplexExpr, w: ComplexExpr) -> ComplexExpr:
    z, w = _capture_complex(cx, z), _capture_complex(cx, w)
    cx.emit_check(logical_not(numpy_complex.is_zero(w)), ZeroDivisionError, "division by zero")
    numerator, denominator = numpy_complex.compute_scaled_fraction(z, w)
    infinite = _scale_complex(
        math.inf, numpy_complex.multiply_complex(_compute_direction(z), numpy_complex.conjugate_complex(w))
    )
    zero = _scale_complex(
        0.0, numpy_complex.multiply_complex(z, numpy_complex.conjugate_complex(_compute_direction(w)))
    )

    def recover_special_values(nan_result: ComplexExpr) -> ComplexExpr:
        otherwise = numpy_complex.select_complex(logical_and(is_infinite(w), is_finite(z)), zero, nan_result)
        return numpy_complex.select_complex(logical_and(is_infinite(z), is_finite(w)), infinite, otherwise)

    return _recover_from_nan(
        cx, ComplexExpr(*(fold_op("div", part, denominator) for part in numerator)), recover_special_values
    )


def _compute_power(cx: Builder, z: ComplexExpr, w: ComplexExpr) -> ComplexExpr:
    match w:
        case Const(count), Const(0) if abs(count) <= _MAX_SQUARING_EXPONENT and count == int(count):
            result = numpy_complex.exponentiate_by_squaring(z, abs(int(count)), lambda a, b: _compute_product(cx, a, b))
            result = result if count >= 0 else _compute_quotient(cx, _ONE, result)
        case _:
            is_defined = logical_or(
                logical_not(numpy_complex.is_zero(z)), logical_and(logical_not(lt(w.real, 0)), eq(w.imag, 0))
            )
            cx.emit_check(is_defined, ZeroDivisionError, "zero to a negative or complex power")
            result = _capture_complex(cx, numpy_complex.compute_power(z, w))
    cx.emit_check(logical_not(is_infinite(result)), OverflowError, "complex exponentiation")
    return result
