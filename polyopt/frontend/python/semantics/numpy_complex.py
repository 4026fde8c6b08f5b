"""NumPy's complex arithmetic, expanded into operations on the real and imaginary components."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from polyopt.ir import FALSE, Const, Expr, const
from polyopt.ir.builder import eq, fold_op, le, logical_and, logical_not, logical_or, lt, select
from polyopt.support.unpatched_modules import math

_MAX_EXPONENTS = {32: 88, 64: 709}
"""The largest integer whose exponential is finite, by the bit width of the float type."""


class ComplexExpr(NamedTuple):
    real: Expr
    imag: Expr


def _create_constant_like(z: ComplexExpr, real: float, imag: float = 0.0) -> ComplexExpr:
    return ComplexExpr(const(real, z.real.type), const(imag, z.real.type))


def select_complex(condition: Expr, z: ComplexExpr, w: ComplexExpr) -> ComplexExpr:
    """Return `z if condition else w`."""
    return ComplexExpr(select(condition, z.real, w.real), select(condition, z.imag, w.imag))


def multiply_complex(z: ComplexExpr, w: ComplexExpr) -> ComplexExpr:
    """Return `z * w`, without special handling of infinities."""
    return ComplexExpr(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def conjugate_complex(z: ComplexExpr) -> ComplexExpr:
    return ComplexExpr(z.real, fold_op("neg", z.imag))


def compute_scaled_fraction(z: ComplexExpr, w: ComplexExpr) -> tuple[ComplexExpr, Expr]:
    """Return `z / w` as a complex numerator and a real denominator.

    Smith's algorithm scales by the larger component of `w`, which avoids intermediate overflow.
    """
    is_real_larger = le(fold_op("abs", w.imag), fold_op("abs", w.real))
    large, small = select_complex(is_real_larger, w, ComplexExpr(w.imag, w.real))
    first, second = select_complex(is_real_larger, z, ComplexExpr(z.imag, z.real))
    ratio = fold_op("div", small, large)
    imag = select(is_real_larger, second - first * ratio, first * ratio - second)
    return ComplexExpr(first + second * ratio, imag), large + small * ratio


def divide_complex(z: ComplexExpr, w: ComplexExpr) -> ComplexExpr:
    """Return `z / w`. Division by zero gives infinite or NaN components."""
    numerator, denominator = compute_scaled_fraction(z, w)
    scale = fold_op("div", 1, denominator)
    by_zero = ComplexExpr(*(fold_op("div", part, fold_op("abs", w.real)) for part in z))
    return select_complex(is_zero(w), by_zero, ComplexExpr(numerator.real * scale, numerator.imag * scale))


def is_finite(z: ComplexExpr) -> Expr:
    return logical_and(*(fold_op("isfinite", part) for part in z))


def is_infinite(z: ComplexExpr) -> Expr:
    return logical_or(*(fold_op("isinf", part) for part in z))


def is_zero(z: ComplexExpr) -> Expr:
    return logical_and(eq(z.real, 0), eq(z.imag, 0))


def _multiply_by_exponential(name: str, x: Expr, factor: Expr) -> Expr:
    """Return `factor * f(x)`, where `name` selects exp, sinh or cosh. It can be finite even if `f(x)` overflows."""
    magnitude = x if name == "exp" else fold_op("abs", x)
    root = fold_op("exp", magnitude * const(0.5, x.type))
    coefficient = {"exp": const(1, x.type), "cosh": const(0.5, x.type), "sinh": fold_op("copysign", 0.5, x)}[name]
    is_large = lt(_MAX_EXPONENTS[x.type.bits], magnitude)
    return select(is_large, root * factor * coefficient * root, fold_op(name, x) * factor)


def _apply_exponential(real_name: str, imag_name: str, z: ComplexExpr) -> ComplexExpr:
    """Return `f(x) cos(y) + g(x) sin(y) i` for `z = x + y i`, with the special values of C99 Annex G.

    `real_name` names `f`, and `imag_name` names `g`.
    """
    x, y = z
    real, imag = (
        _multiply_by_exponential(real_name, x, fold_op("cos", y)),
        _multiply_by_exponential(imag_name, x, fold_op("sin", y)),
    )
    has_no_phase = logical_not(fold_op("isfinite", y))
    is_real_exact = logical_or(fold_op("isinf", x), eq(x, 0) if real_name == "sinh" else FALSE)
    real = select(logical_and(has_no_phase, is_real_exact), fold_op(real_name, x), real)
    if imag_name != "cosh":
        imag = select(logical_and(has_no_phase, eq(x, 0 if imag_name == "sinh" else -math.inf)), const(0, x.type), imag)
    return ComplexExpr(real, select(eq(y, 0), y * fold_op("copysign", 1, x) if imag_name == "sinh" else y, imag))


compute_exp = partial(_apply_exponential, "exp", "exp")
compute_sinh = partial(_apply_exponential, "sinh", "cosh")
compute_cosh = partial(_apply_exponential, "cosh", "sinh")


def _multiply_by_i(z: ComplexExpr) -> ComplexExpr:
    return ComplexExpr(fold_op("neg", z.imag), z.real)


def _divide_by_i(z: ComplexExpr) -> ComplexExpr:
    return ComplexExpr(z.imag, fold_op("neg", z.real))


def compute_log(z: ComplexExpr) -> ComplexExpr:
    """Return the principal logarithm of `z`. Near the unit circle, `log1p` avoids the loss of precision in `log`."""
    modulus = fold_op("hypot", *z)
    a, b = fold_op("abs", z.real), fold_op("abs", z.imag)
    large, small = fold_op("max", a, b), fold_op("min", a, b)
    near_unit_circle = fold_op("log1p", (large - 1) * (large + 1) + small * small) * const(0.5, modulus.type)
    return ComplexExpr(
        select(logical_and(lt(0.7, modulus), lt(modulus, 1.4)), near_unit_circle, fold_op("log", modulus)),
        fold_op("atan2", z.imag, z.real),
    )


def compute_sqrt(z: ComplexExpr) -> ComplexExpr:
    """Return the principal square root of `z`."""
    half = const(0.5, z.real.type)
    large = fold_op("sqrt", fold_op("abs", z.real) * half + fold_op("hypot", z.real * half, z.imag * half))
    small = select(eq(large, 0), large, fold_op("div", fold_op("abs", z.imag) * half, large))
    real, imag = select_complex(le(0, z.real), ComplexExpr(large, small), ComplexExpr(small, large))
    root = ComplexExpr(real, fold_op("copysign", imag, z.imag))
    return select_complex(fold_op("isinf", z.imag), ComplexExpr(const(math.inf, half.type), z.imag), root)


def compute_power(z: ComplexExpr, w: ComplexExpr) -> ComplexExpr:
    """Return `z ** w`. A small constant integer exponent uses exponentiation by squaring."""
    match w:
        case Const(count), Const(0) if abs(count) < 100 and count == int(count):
            result = exponentiate_by_squaring(z, abs(int(count)), multiply_complex)
            return result if count >= 0 else divide_complex(_create_constant_like(z, 1), result)
    power_of_zero = select_complex(
        lt(0, w.real), _create_constant_like(z, 0), _create_constant_like(z, math.nan, math.nan)
    )
    return select_complex(
        is_zero(w),
        _create_constant_like(z, 1),
        select_complex(is_zero(z), power_of_zero, compute_exp(multiply_complex(w, compute_log(z)))),
    )


def exponentiate_by_squaring(
    z: ComplexExpr, exponent: int, multiply: Callable[[ComplexExpr, ComplexExpr], ComplexExpr]
) -> ComplexExpr:
    """Return `z ** exponent` for a nonnegative `exponent`, using `multiply` for each product."""
    if exponent < 2:
        return z if exponent else _create_constant_like(z, 1)
    half = exponentiate_by_squaring(z, exponent // 2, multiply)
    return multiply(multiply(half, half), z) if exponent % 2 else multiply(half, half)


def _is_equal(z: ComplexExpr, w: ComplexExpr) -> Expr:
    return logical_and(eq(z.real, w.real), eq(z.imag, w.imag))


FORMULAS: dict[str, Callable[..., ComplexExpr | Expr]] = {
    "add": lambda z, w: ComplexExpr(*(fold_op("add", a, b) for a, b in zip(z, w, strict=True))),
    "subtract": lambda z, w: ComplexExpr(*(fold_op("sub", a, b) for a, b in zip(z, w, strict=True))),
    "multiply": multiply_complex,
    "divide": divide_complex,
    "power": compute_power,
    "float_power": compute_power,
    "square": lambda z: multiply_complex(z, z),
    "reciprocal": lambda z: divide_complex(_create_constant_like(z, 1), z),
    "positive": lambda z: z,
    "negative": lambda z: ComplexExpr(fold_op("neg", z.real), fold_op("neg", z.imag)),
    "conjugate": conjugate_complex,
    "absolute": lambda z: fold_op("hypot", *z),
    "rint": lambda z: ComplexExpr(fold_op("rint", z.real), fold_op("rint", z.imag)),
    "sqrt": compute_sqrt,
    "exp": compute_exp,
    "log": compute_log,
    "sin": lambda z: _divide_by_i(compute_sinh(_multiply_by_i(z))),
    "cos": lambda z: compute_cosh(_multiply_by_i(z)),
    "sinh": compute_sinh,
    "cosh": compute_cosh,
    "equal": _is_equal,
    "not_equal": lambda z, w: logical_not(_is_equal(z, w)),
    "isnan": lambda z: logical_or(*(fold_op("isnan", part) for part in z)),
    "isinf": is_infinite,
    "isfinite": is_finite,
}
"""The ufuncs that are supported for complex operands."""
